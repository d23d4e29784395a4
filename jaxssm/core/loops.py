"""The scan driver that every recursion uses.

Per-step arrays have time as their first axis. One of length 1 holds for every step and is not copied.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core.hints import flattened, on_cpu, unflattened

type Step = Callable[[Any, Any], tuple[Any, Any]]  # (carry, x) to (carry, y)

# Loops that XLA does not compile as one kernel run much faster if all their buffers are below this many bytes.
SMALL_BUFFER = 2**14
UNROLLED_STEPS = 3
PIECE_ENTRIES = 2**15  # of an array that stays in cache
FRESH_ENTRIES = 2**22  # from which an array needs fresh pages of memory for every call

_take = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)


def count_steps(xs: Any) -> int:
    return max(len(leaf) for leaf in jax.tree.leaves(xs))


def scan[Carry](step: Step, carry: Carry, xs: Any, *, reverse: bool = False, stride: int = 1) -> tuple[Carry, Any]:
    """`lax.scan` with `stride` steps in each iteration. Several make it run in chunks, to keep its buffers small."""
    steps = count_steps(xs)
    sizes = [leaf.size for leaf in jax.tree.leaves(carry)]
    sizes += [math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(xs) if len(leaf) > 1]
    longest = SMALL_BUFFER // (8 * max(sizes))

    def flat_step(carry: Carry, x: Any) -> tuple[Carry, Any]:
        carry, y = step(carry, x)
        return carry, flattened(y)

    if stride == 1 or longest < 4 or steps <= longest or not on_cpu():
        carry, ys = fold(flat_step, carry, xs, reverse=reverse, unroll=1, stride=stride)
        return carry, unflattened(ys)
    length = piece_length(steps, longest)
    if steps % length:
        step, xs = functools.partial(_unless_padding, step), (xs, jnp.ones(steps, bool))
    inner = functools.partial(fold, step, reverse=reverse, unroll=1, stride=stride)
    carry, ys = fold(inner, carry, split(xs, length), reverse=reverse, unroll=1)
    return carry, join(ys, steps)


def scan_matrices[Carry](step: Step, carry: Carry, xs: Any, *, reverse: bool = False) -> tuple[Carry, Any]:
    """`scan`, for a step that multiplies its inputs as matrices."""
    return scan(lambda carry, x: step(carry, unflattened(x)), carry, flattened(xs, 1), reverse=reverse)


def each_row(function: Callable[..., Any], *args: Any) -> Any:
    """`vmap`, over the arrays with more than one row. The others hold for all."""
    axes = jax.tree.map(lambda leaf: 0 if len(leaf) > 1 else None, args)
    rows = jax.tree.map(lambda leaf: leaf if len(leaf) > 1 else leaf[0], args)
    return jax.vmap(function, axes, axis_size=count_steps(args))(*rows)


def _unless_padding[Carry](step: Step, carry: Carry, x: tuple[Any, Array]) -> tuple[Carry, Any]:
    stepped, y = step(carry, x[0])
    return jax.tree.map(lambda new, old: jnp.where(x[1], new, old), stepped, carry), y


def fold[Carry](
    step: Step, carry: Carry, xs: Any, *, reverse: bool = False, unroll: int = UNROLLED_STEPS, stride: int = 1
) -> tuple[Carry, Any]:
    """A flat scan, written out when it has at most `unroll` steps."""
    steps = count_steps(xs)
    if steps <= unroll:
        ys = [None] * steps
        for t in reversed(range(steps)) if reverse else range(steps):
            carry, ys[t] = step(carry, jax.tree.map(lambda leaf, t=t: leaf[min(t, len(leaf) - 1)], xs))
        return carry, jax.tree.map(lambda *leaves: jnp.stack(leaves), *ys)

    leaves, structure = jax.tree.flatten(xs)
    fixed = [leaf[0] if len(leaf) == 1 else None for leaf in leaves]

    def body(carry: Carry, varying: list[Any]) -> tuple[Carry, Any]:
        x = [a if b is None else b for a, b in zip(varying, fixed, strict=True)]
        return step(carry, jax.tree.unflatten(structure, x))

    return lax.scan(body, carry, [None if len(leaf) == 1 else leaf for leaf in leaves], reverse=reverse, unroll=stride)


def entry(xs: Any, index: Any) -> Any:
    """The entry of each per-step array for one step."""
    return jax.tree.map(lambda leaf: leaf[0] if len(leaf) == 1 else _take(leaf, index), xs)


def with_piece(whole: Array, index: Array, piece: Array) -> Array:
    """Write the piece with this index. One that overhangs the end is cut short, and spoils the piece before it."""
    start = index * len(piece)
    if len(whole) % len(piece):
        overhang = jnp.maximum(start + len(piece) - len(whole), 0)
        piece = piece.at[jnp.arange(len(piece)) - overhang].get(mode="clip", wrap_negative_indices=False)
    return lax.dynamic_update_slice_in_dim(whole, piece, start, 0, allow_negative_indices=False)


def blank(shapes: Any) -> Any:
    """Arrays for a loop to fill. Their values differ, or XLA would make one and copy it for each."""
    values = itertools.count(1)
    return jax.tree.map(lambda leaf: jnp.full_like(leaf, next(values)), shapes)


def piece_length(steps: int, longest: int) -> int:
    """A length of at most `longest` to cut the steps into. One that divides them saves a padded copy."""
    pieces = -(-steps // longest)
    exact = (length for length in range(min(longest, steps), max(longest // 4, 1), -1) if steps % length == 0)
    return next(exact, -(-steps // pieces))


def split(xs: Any, length: int) -> Any:
    """Cut time into pieces of one length. Masks are padded with False, and numbers with their last entry."""

    def cut(leaf: Array) -> Array:
        if len(leaf) == 1:
            return leaf[None]
        if extra := -len(leaf) % length:
            filler = False if leaf.dtype == bool else leaf[-1]
            leaf = jnp.concatenate([leaf, jnp.broadcast_to(filler, (extra, *leaf.shape[1:]))])
        return leaf.reshape(-1, length, *leaf.shape[1:])

    return jax.tree.map(cut, xs)


def join(xs: Any, steps: int | None = None) -> Any:
    """Undo `split`."""
    return jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])[:steps], xs)


def in_pieces(function: Callable[[Any], Any], rows: Any, width: int, most_at_once: int = FRESH_ENTRIES) -> Any:
    """Run a function on pieces of the rows, so that its arrays, which have this width, stay in a CPU's cache.

    It gives a result for each row, or a single one for the piece. The last piece may be padded, as in `split`.
    """
    steps = count_steps(rows)
    if not on_cpu() or steps * width <= most_at_once:
        return function(rows)
    pieces = split(rows, piece_length(steps, max(PIECE_ENTRIES // width, 16)))
    return join(fold(lambda _, piece: (None, function(piece)), None, pieces, unroll=1)[1], steps)


def before(length: Array, steps: int) -> Array:
    """The mask of the steps t < length, of shape (steps, *lanes)."""
    return jnp.arange(steps, dtype=jnp.int32).reshape(steps, *(1,) * length.ndim) < length
