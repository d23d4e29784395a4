"""Filters, draws from the posterior and simulations, on some of the main shapes.

The libraries use random numbers differently, so it is the mean square of their draws that must agree.
"""

from functools import partial

import jax
import numpy as np
from dynamax.hidden_markov_model import hmm_posterior_sample
from dynamax.linear_gaussian_ssm import lgssm_filter, lgssm_joint_sample, lgssm_posterior_sample
from statsmodels.tsa.statespace.simulation_smoother import SIMULATION_STATE

from benchmarks import hmm, kalman
from benchmarks.timing import Contest, Job, compare, compiled, summarize, table

KEY = jax.random.key(0)


def mean_square(draws):
    return np.mean(np.square(draws))


def each_sequence(function, model, y):
    """function(model, key, y), as a job for a sequence or a batch."""
    if y.ndim == 2:
        return compiled(function, model, KEY, y, answer=mean_square)
    return compiled(jax.vmap(function, (None, 0, 0)), model, jax.random.split(KEY, len(y)), y, answer=mean_square)


def contests_for(label, model, y, filtered, peers):
    """`filtered` picks what the filters must agree on. `peers` has those of each call."""
    steps = y.shape[-2]
    calls = {
        "filter": (lambda model, key, y: model.filter(y), filtered),
        "sample_posterior": (lambda model, key, y: model.sample_posterior(key, y), mean_square),
        "sample": (lambda model, key, y: model.sample(key, steps)[1], mean_square),
    }
    for name, theirs in peers.items():
        call, answer = calls[name]
        ours, eager = compiled(call, model, KEY, y, answer=answer), Job(partial(call, model, KEY, y), answer)
        yield Contest(f"{label}: `{name}`", ours, theirs, eager, "float64" if name == "filter" else "random")


def linear(shape):
    model, y = kalman.problem(*shape)
    peers = {"filter": {}, "sample_posterior": {}}
    if y.ndim == 2:
        for univariate in (False, True):
            name, peer = "statsmodels" + " univariate" * univariate, kalman.in_statsmodels(model, y, univariate)
            smoother = peer.simulation_smoother(SIMULATION_STATE, rng=np.random.default_rng(1))  # 0 made the data
            peers["filter"][name] = Job(peer._filter, lambda found: np.asarray(found.filtered_state).T)
            peers["sample_posterior"][name] = Job(
                smoother.simulate, lambda _, s=smoother: mean_square(s.simulated_state)
            )
    if not shape[4]:
        theirs = kalman.in_dynamax(model)
        filtering = each_sequence(lambda model, _, y: lgssm_filter(model, y), theirs, y)
        peers["filter"]["dynamax"] = filtering._replace(answer=lambda found: found.filtered_means)
        peers["sample_posterior"]["dynamax"] = each_sequence(lambda m, k, y: lgssm_posterior_sample(k, m, y), theirs, y)
        if y.ndim == 2:
            peers["sample"] = {"dynamax": each_sequence(lambda m, k, y: lgssm_joint_sample(m, k, len(y))[1], theirs, y)}
    return contests_for(kalman.describe(shape), model, y, lambda found: found.mean, peers)


def hidden(shape):
    model, y = hmm.problem(*shape)
    peer, theirs, _ = hmm.in_dynamax(model)
    filtering = each_sequence(lambda model, _, y: peer.filter(model, y), theirs, y)
    jobs = {
        "filter": filtering._replace(answer=lambda found: found.filtered_probs),
        "sample_posterior": each_sequence(
            lambda model, key, y: hmm_posterior_sample(key, *peer._inference_args(model, y, None))[1], theirs, y
        ),
    }
    if y.ndim == 2:
        jobs["sample"] = each_sequence(lambda model, key, y: peer.sample(model, key, len(y))[1], theirs, y)
    peers = {name: {"dynamax": job} for name, job in jobs.items()}
    return contests_for(hmm.describe(shape), model, y, lambda found: found.probs, peers)


def contests():
    for index in (0, 2, 4, 6):
        yield from linear(kalman.SHAPES[index])
    for index in (0, 1, 3):
        yield from hidden(hmm.SHAPES[index])


def main():
    summarize("Filters and draws", table("Filters and draws", map(compare, contests())))
