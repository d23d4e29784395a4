"""Parallel in time: cut a series into chunks, find where each chunk starts, then run all chunks as lanes.

Each recursion supplies a summary of what a chunk does to its carry, and an associative rule that joins two summaries.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core.loops import Step, count_steps, join, scan, split

CHUNK = 32
SHORTEST = 256  # steps; below this the extra pass outweighs the launches saved
SATURATION = 2**16  # multiplications in one step from which a device is busy without help


def is_worthwhile(requested: bool | None, steps: int, work_per_step: int) -> bool:
    """The one place where a kernel's sequential or parallel form is chosen."""
    if requested is not None:
        return requested and steps > CHUNK
    return jax.default_backend() != "cpu" and steps >= SHORTEST and work_per_step < SATURATION


def parallel_scan(
    step: Step,
    xs: Any,
    *,
    first: Any,
    nothing: Any,
    extend: Callable[[Any, Any], Any],
    combine: Callable[[Any, Any], Any],
    carry_of: Callable[[Any], Any],
    reverse: bool,
) -> tuple[Any, Any]:
    """The result of `scan(step, carry_of(first), xs)`.

    `nothing` is the summary of no steps, `extend` adds a step to a summary, and `first` holds the initial carry in the
    form of a summary. They have the lanes of the carry.
    """
    lanes = _side_by_side(xs)
    chunks = -(-count_steps(xs) // CHUNK)
    nothing = jnp.broadcast_to(nothing[..., None], (*nothing.shape, chunks))
    summaries, _ = scan(lambda summary, x: (extend(summary, x), None), nothing, lanes, reverse=reverse)
    starts = carry_of(chunk_starts(first[..., None], summaries, combine, reverse))
    ends, ys = scan(step, starts, lanes, reverse=reverse)
    return jax.tree.map(lambda leaf: leaf[..., 0 if reverse else -1], ends), _in_sequence(ys, count_steps(xs))


def _side_by_side(xs: Any) -> Any:
    """(steps, ...) to (CHUNK, ..., chunks)."""
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), split(xs, CHUNK))


def _in_sequence(xs: Any, steps: int | None = None) -> Any:
    return join(jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), xs), steps)


def chunk_starts(first: Any, summaries: Any, combine: Callable[[Any, Any], Any], reverse: bool = False) -> Any:
    """For each chunk, `first` combined with the summaries of all chunks that run before it.

    Chunks are the last axis. The scan doubles its stride in a loop, so its compile time is the same for any length.
    """
    chunks = max(leaf.shape[-1] for leaf in jax.tree.leaves(summaries))
    position = jnp.arange(chunks)[::-1] if reverse else jnp.arange(chunks)

    def earlier(tree: Any, stride: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.roll(leaf, -stride if reverse else stride, -1), tree)

    def select(mask: Array, chosen: Any, other: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(mask, a, b), chosen, other)

    def double(level: Array, prefix: Any) -> Any:
        return select(position >= 1 << level, combine(earlier(prefix, 1 << level), prefix), prefix)

    return lax.fori_loop(0, (chunks - 1).bit_length(), double, select(position == 0, first, earlier(summaries, 1)))
