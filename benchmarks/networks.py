"""Gradients of a loss on a batch in float32, with respect to what a network would supply, beside dynamax."""

import jax
import jax.numpy as jnp
import numpy as np
from dynamax.hidden_markov_model import hmm_filter, hmm_smoother
from dynamax.linear_gaussian_ssm import lgssm_filter, lgssm_smoother
from dynamax.linear_gaussian_ssm.inference import make_lgssm_params

from benchmarks import kalman
from benchmarks.timing import Contest, compare, compiled, summarize, table
from jaxssm import Diagonal, hmm

SEQUENCES, STEPS = 32, 100
RNG = np.random.default_rng(0)
HMM_OUTPUTS = {
    "log-likelihood": (hmm.log_likelihood, lambda *chain: hmm_filter(*chain).marginal_loglik),
    "smoothed probabilities": (
        lambda *chain: hmm.smooth(*chain).probs,
        lambda *chain: hmm_smoother(*chain).smoothed_probs,
    ),
}
LDS_OUTPUTS = {
    "log-likelihood": (lambda model, y: model.log_likelihood(y), lambda *args: lgssm_filter(*args).marginal_loglik),
    "smoothed means": (lambda model, y: model.smooth(y).mean, lambda *args: lgssm_smoother(*args).smoothed_means),
}


def contest(name, ours, theirs, shared, batch):
    def job(function):
        def loss(shared, batch):
            return jnp.sum(jax.vmap(function, (None, 0))(shared, batch) ** 2)

        arguments = jax.tree.map(np.float32, (shared, batch))
        return compiled(jax.grad(loss, (0, 1)), *arguments, answer=lambda gradients: jax.tree.leaves(gradients)[-1])

    return Contest(name, job(ours), {"dynamax": job(theirs)}, precision="float32")


def hmm_contest(output, states, varying):
    def given(function):
        return lambda chain, row: function(chain[0], row[0] if varying else chain[1], row[1])

    chain = np.full(states, 1 / states), RNG.dirichlet(np.ones(states), states)
    moves = RNG.dirichlet(np.ones(states), (SEQUENCES, STEPS - 1, states)) if varying else None
    name = f"K {states}{', transitions for each step' * varying}: {output}"
    return contest(name, *map(given, HMM_OUTPUTS[output]), chain, (moves, RNG.normal(size=(SEQUENCES, STEPS, states))))


def lds_contest(output, states, channels, varying):
    (ours, theirs), (model, y) = LDS_OUTPUTS[output], kalman.problem(states, channels, STEPS, SEQUENCES, False)

    def in_jaxssm(model, row):
        return ours(model.replace(emission_cov=Diagonal(row[0])) if varying else model, row[1])

    def in_dynamax(model, row):
        *fields, variances = jax.tree.leaves(model)
        noise = (row[0] if varying else variances)[..., None] * jnp.eye(channels)
        return theirs(make_lgssm_params(*fields, noise), row[1])

    name = f"n {states}, m {channels}{', noise for each step' * varying}: {output}"
    return contest(name, in_jaxssm, in_dynamax, model, (RNG.uniform(0.5, 1.5, y.shape) if varying else None, y))


def contests():
    for shape in ((10, False), (40, False), (6, True)):
        yield from (hmm_contest(output, *shape) for output in HMM_OUTPUTS)
    for shape in ((4, 2, False), (16, 8, False), (8, 8, True)):
        yield from (lds_contest(output, *shape) for output in LDS_OUTPUTS)


def main():
    with jax.enable_x64(False):
        summarize("Networks", table("Networks", map(compare, contests())))
