"""State paths: the most probable one (Bishop 13.68), and random ones."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxssm.core import linalg, relaxation
from jaxssm.core.hints import once
from jaxssm.hmm.band import Band, look_up
from jaxssm.hmm.chain import Chain, Link, Plan
from jaxssm.hmm.scans import scan_messages, scan_states


class Path(NamedTuple):
    log_likelihood: Array  # of the data and, for the best path, its states
    states: Array  # -1 in the padding, and throughout an impossible sequence


def viterbi_step(previous: Array, link: Link) -> tuple[Array, Array]:
    """ω_n less the best score of the step before, because small scores keep their precision."""
    top, matrix = linalg.reduce_axis(linalg.larger, previous), link.matrix
    if isinstance(matrix, Band):
        best = linalg.reduce_axis(linalg.larger, look_up(previous, matrix.sources) + matrix.entries)
    else:
        best = linalg.vecmat(previous, matrix, linalg.larger, jnp.add)
    score = link.evidence + jnp.where(link.exists, best - jnp.where(top == -jnp.inf, 0, top), link.otherwise)
    return score, score


def best_path(plan: Plan, chain: Chain) -> Path:
    """Scores are kept in place of back-pointers: a maximum is much cheaper than its index."""
    zeros = jnp.zeros((len(chain.initial), *chain.lanes), chain.initial.dtype)
    chunk = chain.chunk_length(plan.parallel, by_products=False)
    run: Any = relaxation.scan if plan.chunked else partial(scan_messages, chunk=chunk)
    scores = run(viterbi_step, zeros, chain.forwards(plan, jnp.log))[1]
    log_prob = once(jnp.where(chain.active[:, 0], linalg.reduce_axis(jnp.maximum, scores, 1), 0)).sum(0)
    states = trace_back(plan, chain._replace(log_emission=scores))
    if plan.chunked:
        disagreed = jnp.isnan(scores[-1, 0, 0]) | (states[0, 0] < 0)
        log_prob = jnp.where(disagreed, jnp.nan, log_prob)
    return Path(log_prob, jnp.where(jnp.isfinite(log_prob), states, -1))


def trace_back(plan: Plan, scored: Chain) -> Array:
    links = scored.backwards(plan._replace(bandwidth=None), jnp.log, jnp.zeros_like(scored.initial))
    if plan.chunked:
        states = relaxation.scan(pick, jnp.zeros(scored.lanes, jnp.int32), links, reverse=True)[1]
    else:
        states = scan_states(pick, links, chunk=scored.chunk_length(plan.parallel), reverse=True)
    return jnp.where(scored.active[:, 0], states, -1)


def pick(picked: Array, link: Link) -> tuple[Array, Array]:
    """The state with the best sum of its score and its log transition from the state just picked."""
    row = jnp.take_along_axis(link.matrix, picked[None, None], 0, mode="promise_in_bounds", wrap_negative_indices=False)
    picked = linalg.argmax(link.evidence + jnp.where(link.exists, row[0], link.otherwise))
    return picked, picked


def path_log_prob(chain: Chain, states: Array) -> Array:
    """log p(data, states) for one sequence."""
    time = jnp.arange(len(states))
    moves = chain.transition[jnp.minimum(time, len(chain.transition) - 1), states, jnp.roll(states, -1)]
    first = jnp.log(jnp.where(chain.length > 0, chain.initial[states[0]], 1))
    emitted = jnp.where(chain.active[:, 0], chain.log_emission[time, states], 0)
    total = first + jnp.log(jnp.where(chain.has_successor[:, 0], moves, 1)).sum() + emitted.sum()
    return jnp.where((states[0] < 0) & (chain.length > 0), jnp.nan, total)
