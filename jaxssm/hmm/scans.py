"""Scans of HMM messages and states: sequential, or parallel in time if they are given the length of a chunk.

A chunk's summary says where it takes each of the K states.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp

from jaxssm.core import linalg
from jaxssm.core.hints import on_cpu, once
from jaxssm.core.loops import Step, count_steps, join, scan, split
from jaxssm.core.parallel import chunk_starts, in_sequence, side_by_side
from jaxssm.hmm.chain import Link
from jaxssm.hmm.numbers import Logarithmic, Scaled

PRODUCT_STATES = 12  # from here on, summaries are joined by a matrix product, not by a sum of K³ exponentials


def scan_messages(
    step: Step, message: Any, links: Link, *, chunk: int | None, reverse: bool = False
) -> tuple[Any, Any]:
    """Scan a step over links of `Scaled` or `Logarithmic` numbers, or over plain logarithms for best paths.

    Summaries are always logarithms, because one state alone can be very improbable.
    """
    is_best_path = isinstance(message, Array)
    run = partial(scan, reverse=reverse, stride=1 if isinstance(message, Logarithmic) else _stride(links, is_best_path))
    if chunk is None:
        return run(step, message, links)
    log: Callable[[Any], Array] = (lambda x: x) if is_best_path else type(message).log
    total: Callable[..., Array] = jnp.max if is_best_path else logsumexp

    def combine(earlier: Array, later: Array) -> Array:
        return _less_largest(once(total(later[:, :, None] + earlier, axis=1)), (0, 1))

    def extend(summary: Array, link: Link) -> tuple[Array, None]:
        matrix = jnp.where(link.exists, linalg.transpose(log(link.matrix)), log(link.otherwise)[:, None])
        return combine(summary, log(link.evidence)[:, None] + matrix), None

    def has_forgotten(_: Array, prefix: Array) -> Array:
        columns, rounding = prefix - prefix.max(0), 16 * jnp.finfo(prefix.dtype).eps
        return jnp.isclose(columns, columns[:, :1], rounding, rounding).all()

    lanes, first = side_by_side(split(links, chunk)), log(message)[:, None, ..., None]
    units = linalg.identity(len(first), first) + jnp.zeros((*first.shape[:-1], lanes.exists.shape[-1]), first.dtype)
    if isinstance(message, Scaled):
        columns, log_scale = run(_extend_scaled, (Scaled(units), jnp.zeros_like(units[0])), lanes)[0]
        summaries = columns.log() + log_scale
        join_two = _combine_scaled if len(first) >= PRODUCT_STATES else combine
    else:
        summaries, join_two = run(extend, jnp.log(units), lanes)[0], combine
    starts = _less_largest(total(chunk_starts(first, summaries, join_two, has_forgotten, reverse), axis=1), 0)
    ends, found = run(step, starts if is_best_path else message.exp(starts), lanes)
    last = jax.tree.map(lambda leaf: leaf[..., 0 if reverse else -1], ends)
    return last, join(in_sequence(found), count_steps(links))


def _extend_scaled(summary: tuple[Scaled, Array], link: Link) -> tuple[tuple[Scaled, Array], None]:
    """The messages from the K starts are lanes of one product, each with a scale of its own."""
    columns, log_scale = summary
    moved = (columns @ link.matrix[:, :, None]).padded().where(link.exists, link.otherwise[:, None])
    total = columns.sum(0).where(link.exists, columns.one())
    return (moved * (link.evidence[:, None] / total), jnp.where(link.exists[0], log_scale + total.log()[0], 0)), None


def _combine_scaled(earlier: Array, later: Array) -> Array:
    """As a matrix product. What underflows in a column is less than the padding that the next step adds."""
    log_scale = later.max(0)
    weights = earlier + log_scale[:, None]
    top = weights.max(0)
    product = linalg.einsum("ik...,kj...->ij...", jnp.exp(later - log_scale), jnp.exp(weights - top))
    return jnp.log(product) + (top - top.max(0))


def scan_states(step: Step, links: Link, *, chunk: int | None, reverse: bool) -> Array:
    """Scan a step that maps one state to the next. Summaries are those maps, as tables."""
    run, (_, states, *lanes) = partial(scan, reverse=reverse, stride=_stride(links, True)), links.evidence.shape
    if chunk is None:
        return run(step, jnp.zeros(lanes, jnp.int32), links)[1]
    chunks = side_by_side(split(links, chunk))
    every_state = jax.lax.broadcasted_iota(jnp.int32, (states, *chunks.evidence.shape[2:]), 0)
    tables = run(jax.vmap(step, (0, None)), every_state, chunks)[0]
    starts = chunk_starts(
        0,
        tables,
        lambda earlier, later: jnp.take_along_axis(later, earlier, 0, mode="promise_in_bounds"),
        lambda _, tables: jnp.all(tables == tables[0]),
        reverse,
    )
    return join(in_sequence(run(step, starts[0], chunks)[1]), count_steps(links))


def _less_largest(logs: Array, axis: Any) -> Array:
    top = logs.max(axis)
    return logs - jnp.where(jnp.isfinite(top), top, 0)


def _stride(links: Link, is_light: bool) -> int:
    """Several steps in each iteration, where an iteration costs more than a step: on a GPU, or for a few numbers."""
    evidence = jax.tree.leaves(links.evidence)[0]
    return 4 if not on_cpu() or (is_light and evidence[0].size <= 6 and len(evidence) > 1024) else 1
