"""One long series as a batch: cut it into chunks, guess where each starts, and mend the beginnings afterwards.

Most recursions forget where they started. A first sweep runs all chunks as lanes. A second starts each chunk where the
one before ended, and stops once it agrees with the first. If it never does, a sequential kernel takes over.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import loops
from jaxssm.core.hints import move_axis, on_cpu
from jaxssm.core.loops import Step, blank, count_steps, entry, join, split, with_piece
from jaxssm.core.routes import undefined

CHUNKS = 40  # the fewest lanes that XLA compiles well; longer chunks have more time to forget
SEGMENT = 32  # steps; a chunk is a whole number of these, and is compared at least this often
SHORTEST = 2**14  # steps in a series
EXACT_CHUNKS = 40, 48, 56, 64  # one of these divides any length that an eager call pads to, which saves a padded copy
SHORTEST_EXACT = 2**17  # steps, so that even the shortest chunks have time to forget


def chunk_length(requested: bool | None, steps: int) -> int | None:
    """None if the series is too short, or the caller or the platform prefers another way."""
    if requested is not None or not on_cpu() or steps < SHORTEST:
        return None
    exact = (count for count in EXACT_CHUNKS if steps >= SHORTEST_EXACT and steps % (count * SEGMENT) == 0)
    return -(-steps // (next(exact, CHUNKS) * SEGMENT)) * SEGMENT


def attempt[Result](
    worthwhile: Array, in_chunks: Callable[[], tuple[Array, Result]], sequential: Callable[[], Result]
) -> Result:
    """`in_chunks` gives a number that is NaN if they did not agree, and the result."""
    in_chunks = jax.jit(in_chunks)  # traced once for both branches
    check, result = lax.cond(worthwhile, in_chunks, undefined(in_chunks))
    return lax.cond(jnp.isnan(check), sequential, lambda: result)


def as_chunks(per_step: Any, length: int) -> Any:
    return move_axis(split(per_step, length), 0, -1)


def as_series(per_step: Any, steps: int) -> Any:
    return join(move_axis(per_step, -1, 0), steps)


def steps_left(length: Array, chunk: int, steps: int) -> Array:
    """The length of the series as seen from the start of each chunk."""
    return length - jnp.arange(0, steps, chunk, dtype=length.dtype)


def fold[Carry](
    step: Step, first: Carry, segments: Any, agree: Callable[[Carry, Carry], Array], *, reverse: bool = False
) -> tuple[Carry, Any]:
    """Scan over segments, in lanes that follow one another in time. `first` is also the guess for each lane.

    Without agreement, or once the carry has a NaN, the carry and the results of the last segment to run are NaN,
    or -1 for integers.
    """
    count, step = count_steps(segments), jax.jit(step)  # traced once, for its shapes and for the loop
    last = 0 if reverse else count - 1

    def handed_on(end: Array, start: Array) -> Array:
        parts = (end[..., 1:], start[..., -1:]) if reverse else (start[..., :1], end[..., :-1])
        return jnp.concatenate(parts, -1)

    def advance(state: tuple[Array, Array, Carry, Any]) -> tuple[Array, Array, Carry, Any]:
        done, _, carry, found = state
        index = count - 1 - done % count if reverse else done % count
        carry = jax.tree.map(lambda end, start: jnp.where(done == count, handed_on(end, start), end), carry, first)
        carry, results = step(carry, entry(segments, index))
        agreed = lax.cond(done >= count, agree, lambda *_: False, carry, entry(found[0], index))
        found = jax.tree.map(lambda whole, part: with_piece(whole, index, part[None]), found, (carry, results))
        return done + 1, agreed, carry, found

    def goes_on(state: tuple[Array, Array, Carry, Any]) -> Array:
        done, agreed, carry, _ = state
        return ~agreed & (done < 2 * count) & ~jnp.isnan(jax.tree.leaves(carry)[0].sum())

    shapes = jax.eval_shape(step, first, entry(segments, 0))
    found = blank(jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((count, *leaf.shape), leaf.dtype), shapes))
    _, agreed, _, found = lax.while_loop(goes_on, advance, (jnp.int32(0), jnp.zeros((), bool), first, found))

    def mark(whole: Array) -> Array:
        failure = jnp.nan if jnp.issubdtype(whole.dtype, jnp.floating) else -1
        return whole.at[last].set(jnp.where(agreed, whole[last], failure))

    ends, results = jax.tree.map(mark, found)
    return entry(ends, last), results


def scan(step: Step, first: Array, xs: Any, *, reverse: bool = False) -> tuple[Array, Any]:
    """`fold` step by step, for a carry that comes to agree exactly."""
    segment = partial(loops.scan, step, reverse=reverse)
    carry, ys = fold(segment, first, split(xs, SEGMENT), jnp.array_equal, reverse=reverse)
    return carry, join(ys)
