"""Parallel in time: cut a series into chunks, find where each chunk starts, then run all chunks as lanes.

Each recursion supplies a summary of what a chunk does to its carry, and an associative rule that joins two summaries.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core.hints import on_cpu

# Work is counted in the entries that one kernel of a step writes.
SHORTEST_CHUNK = 4
SHORTEST = 32  # steps; below this the extra pass outweighs the launches saved
LAUNCH = 2**17  # the work that takes a device as long as launching a step
SATURATION = 2**20  # the work in one step from which a device is busy without help


def chunk_length(requested: bool | None, steps: int, work_per_step: int) -> int | None:
    """The one place where a kernel's parallel form is chosen, or with None its sequential one.

    Longer chunks need more launches and fewer joins. This length makes the two cost about the same.
    """
    suits = steps >= SHORTEST and work_per_step < SATURATION
    length = max(1 << round(math.log2(steps * work_per_step / LAUNCH + 1) / 2), SHORTEST_CHUNK)
    return length if is_allowed(requested) and (requested or suits) and steps > length else None


def is_allowed(requested: bool | None) -> bool:
    """Whether the parallel form is chosen for any shape."""
    return not on_cpu() if requested is None else requested


def side_by_side(chunks: Any) -> Any:
    """From (chunks, steps in each, ...) to lanes."""
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), chunks)


def in_sequence(lanes: Any) -> Any:
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), lanes)


def chunk_starts(
    first: Any,
    summaries: Any,
    combine: Callable[[Any, Any], Any],
    has_forgotten: Callable[[Any, Any], Array],
    reverse: bool = False,
) -> Any:
    """For each chunk, `first` combined with the summaries of all chunks that run before it.

    Chunks are the last axis. The reach of the summaries doubles in a loop, so compile time is the same for any length.
    Most models forget. The loop ends early once `has_forgotten(before, after)` says of a doubling that the more distant
    past cannot matter.
    """
    chunks = max(leaf.shape[-1] for leaf in jax.tree.leaves(summaries))
    index = jnp.arange(chunks, dtype=jnp.int32)
    position = index[::-1] if reverse else index

    def earlier(tree: Any, reach: Any) -> Any:
        source = index + reach if reverse else index - reach
        return jax.tree.map(lambda leaf: leaf.at[..., source].get(mode="clip", wrap_negative_indices=False), tree)

    def select(mask: Array, chosen: Any, other: Any) -> Any:
        return jax.tree.map(lambda a, b: jnp.where(mask, a, b), chosen, other)

    def double(prefix: Any, reach: Array) -> Any:
        return select(position >= reach, combine(earlier(prefix, reach), prefix), prefix)

    def double_twice(state: tuple[Array, Any, Any]) -> tuple[Array, Any, Any]:
        """The host waits for each test of the loop's condition."""
        reach, _, prefix = state
        halfway = double(prefix, reach)
        prefix = double(halfway, 2 * reach)
        return 4 * reach, (4 * reach >= chunks) | has_forgotten(halfway, prefix), prefix

    start = jnp.int32(1), False, select(position == 0, first, earlier(summaries, 1))
    return lax.while_loop(lambda state: ~state[1], double_twice, start)[2]
