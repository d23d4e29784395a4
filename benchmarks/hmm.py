"""HMM jobs with diagonal Gaussian emissions, timed from the observations."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
from dynamax import hidden_markov_model as dynamax
from hmmlearn.hmm import GaussianHMM

from benchmarks.timing import LONGEST_SEQUENTIAL, Contest, Job, compiled
from jaxssm import HMM, Diagonal, em_step, emissions, transitions

# states, channels, steps, sequences
SHAPES = [(4, 3, 100_000, 1), (16, 3, 50_000, 1), (4, 3, 500, 512), (16, 8, 500, 256), (64, 8, 500, 64)]
JOBS = ("log-likelihood", "smoother", "gradient", "Viterbi", "EM iteration")
logging.getLogger("hmmlearn").setLevel(logging.ERROR)


def problem(states, channels, steps, sequences, dtype="float64", left_to_right=False):
    rng = np.random.default_rng(0)
    family = emissions.Gaussian(
        1.5 * rng.normal(size=(states, channels)), Diagonal(rng.uniform(0.5, 1.5, (states, channels)))
    )
    model = HMM(
        np.full(states, 1 / states), 0.8 * np.eye(states) + 0.2 * rng.dirichlet(np.full(states, 5), states), family
    )
    if left_to_right:
        model = HMM(np.eye(states)[0], transitions.left_to_right(states, 1 - 2 * states / steps), family)
    y = np.stack([model.sample(seed, steps)[1] for seed in range(sequences)])
    return jax.tree.map(lambda leaf: leaf.astype(dtype), (model, y[0] if sequences == 1 else y))


def describe(shape):
    return f"K {shape[0]}, m {shape[1]}, T {shape[2]:,}" + f" × {shape[3]:,}" * (shape[3] > 1)


def contest(shape, kind, dtype="float64", left_to_right=False, with_jax_peers=True):
    model, y = problem(*shape, dtype, left_to_right)
    label = describe(shape) + ", left to right" * left_to_right
    ours = {
        "log-likelihood": (HMM.log_likelihood, lambda result: result.sum()),
        "smoother": (HMM.smooth, lambda result: result.probs),
        "gradient": (
            jax.value_and_grad(lambda model, y: model.log_likelihood(y).sum()),
            lambda result: result[1].emission.mean,
        ),
        "Viterbi": (HMM.viterbi, lambda result: _tally(result.states)),
        "EM iteration": (em_step, lambda result: result[0].transition),
    }
    on_gpu = jax.default_backend() != "cpu"
    function, answer = ours[kind]
    peers = _dynamax(model, y, kind, on_gpu) if with_jax_peers and not left_to_right else {}  # it is wrong on those
    if kind != "gradient" and not (on_gpu and peers):
        name, implementation = ("hmmlearn log", "log") if left_to_right else ("hmmlearn", "scaling")
        peers[name] = _hmmlearn(model, y, kind, implementation)
    eager = None if kind == "gradient" or on_gpu else Job(lambda: function(model, y), answer)
    return Contest(f"{label}: {kind}", compiled(function, model, y, answer=answer), peers, eager, dtype)


def _tally(states):
    return np.bincount(np.ravel(states))


def in_dynamax(model):
    """The peer's model, its parameters and their properties."""
    peer = dynamax.DiagonalGaussianHMM(
        *model.emission.mean.shape, initial_probs_concentration=1.0, transition_matrix_concentration=1.0
    )
    return peer, *peer.initialize(
        initial_probs=model.initial,
        transition_matrix=model.transition,
        emission_means=model.emission.mean,
        emission_scale_diags=np.sqrt(model.emission.cov.values),
    )


def _dynamax(model, y, kind, on_gpu):
    peer, parameters, properties = in_dynamax(model)

    def batched(function):
        return jax.vmap(function, (None, 0)) if y.ndim == 3 else function

    def smooth(parameters, y):
        result = peer.smoother(parameters, y)
        return result.smoothed_probs, result.trans_probs

    def iterate(parameters, y):
        statistics, log_likelihood = jax.vmap(peer.e_step, (None, 0))(parameters, y.reshape(-1, *y.shape[-2:]))
        return peer.m_step(parameters, properties, statistics, peer.initialize_m_step_state(parameters, properties))[
            0
        ], log_likelihood

    def in_parallel(function):
        return batched(lambda parameters, y: function(*peer._inference_args(parameters, y, None)))

    function, answer = {
        "log-likelihood": (batched(peer.marginal_log_prob), jnp.sum),
        "smoother": (batched(smooth), lambda result: result[0]),
        "gradient": (
            jax.value_and_grad(lambda p, y: batched(peer.marginal_log_prob)(p, y).sum()),
            lambda result: result[1].emissions.means,
        ),
        "Viterbi": (batched(peer.most_likely_states), _tally),
        "EM iteration": (iterate, lambda result: result[0].transitions.transition_matrix),
    }[kind]
    jobs = {"dynamax": compiled(function, parameters, y, answer=answer)}
    if on_gpu and kind in JOBS[:3] and y.shape[-2] > LONGEST_SEQUENTIAL:
        jobs = {}
    if on_gpu and kind == "log-likelihood":
        jobs["dynamax parallel"] = compiled(
            in_parallel(lambda *args: dynamax.parallel_hmm_filter(*args).marginal_loglik), parameters, y, answer=answer
        )
    if on_gpu and kind == "gradient":
        total = in_parallel(lambda *args: dynamax.parallel_hmm_filter(*args).marginal_loglik)
        gradient = jax.value_and_grad(lambda p, y: total(p, y).sum())
        jobs["dynamax parallel"] = compiled(gradient, parameters, y, answer=answer)
    if on_gpu and kind == "smoother":
        jobs["dynamax parallel"] = compiled(
            in_parallel(lambda *args: dynamax.parallel_hmm_smoother(*args).smoothed_probs),
            parameters,
            y,
        )
    return jobs


def _hmmlearn(model, y, kind, implementation):
    rows, lengths = y.reshape(-1, y.shape[-1]).astype(float), [y.shape[-2]] * (y.size // y.shape[-1] // y.shape[-2])

    def build():
        peer = GaussianHMM(model.num_states, "diag", init_params="", n_iter=1, implementation=implementation)
        peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = (
            leaf.astype(float) for leaf in jax.tree.leaves(model)
        )
        return peer

    peer = build()
    return {
        "log-likelihood": Job(lambda: peer.score(rows, lengths)),
        "smoother": Job(lambda: peer.predict_proba(rows, lengths)),
        "Viterbi": Job(lambda: peer.predict(rows, lengths), _tally),
        "EM iteration": Job(lambda: build().fit(rows, lengths).transmat_),
    }[kind]
