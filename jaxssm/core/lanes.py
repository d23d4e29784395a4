"""Let `jax.vmap` reach kernels that keep their batch in the last axis."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jaxssm.core.derivatives import automatic_score, differentiate_as, with_score
from jaxssm.core.hints import move_axis, on_cpu, rows_are_equal
from jaxssm.core.loops import blank, each_row, join
from jaxssm.core.routes import anywhere, route


def vectorize[Problem, Result](
    kernel: Callable[[Problem], Result], width: Callable[[Problem], int], often_equal: tuple[str, ...] = ()
) -> Callable[[Problem], Result]:
    """The kernel for one problem, a named tuple of arrays, such that any nest of `vmap`s runs in its lanes.

    Args:
        kernel: Takes arrays with a trailing lane axis, of length 1 if shared, or with none for a single problem.
        width: The lanes to run at a time on a CPU, given the arrays with their batch axis first.
        often_equal: Fields to share among the lanes if they turn out equal throughout the batch.
    """
    return _over_blocks(partial(_in_lanes, kernel), width, often_equal)


def blockwise[Problem, Result](
    function: Callable[[Problem], Result], width: Callable[[Problem], int]
) -> Callable[[Problem], Result]:
    """An ordinary function of one problem, which under `vmap` on a CPU runs on one block of the batch at a time.

    Its intermediate arrays then stay small. Large ones cost more in page faults than in arithmetic.
    """
    return differentiate_as(function, _over_blocks(partial(_by_vmap, function), width, ()))


def blockwise_scalar[Problem](
    function: Callable[[Problem], Array], width: Callable[[Problem], int], gradient_width: Callable[[Problem], int]
) -> Callable[..., Array]:
    """`blockwise` for a scalar, whose gradient is then also found block by block, for each problem on its own."""
    return with_score(
        blockwise(function, width),
        lambda problem, moving: blockwise(partial(automatic_score, function, moving), gradient_width)(problem),
    )


def rowwise[Result](function: Callable[[Any, Any], Result]) -> Callable[[Any, Any], Result]:
    """function(parameters, rows), which treats each row alone. Under `vmap` the sequences' rows run as one series."""
    merging = custom_vmap(function)

    @merging.def_vmap
    def _(size: int, mapped: list[Any], parameters: Any, rows: Any) -> tuple[Any, Any]:
        if any(jax.tree.leaves(mapped[0])) or not all(jax.tree.leaves(mapped[1])):
            axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
            result = jax.vmap(function, axes, axis_size=size)(parameters, rows)
        else:
            result = jax.tree.map(lambda leaf: leaf.reshape(size, -1, *leaf.shape[1:]), merging(parameters, join(rows)))
        return result, jax.tree.map(lambda _: True, result)

    return merging


def _over_blocks(
    run_block: Callable[[Any], Any], width: Callable[[Any], int], often_equal: tuple[str, ...]
) -> Callable[[Any], Any]:
    def compactly(batch: Any) -> Any:
        return _in_blocks(run_block, batch, width(batch) if on_cpu() else batch_size(batch))

    if on_host := route().on_host:
        compactly = jax.jit(compactly)  # traced once, for its shapes and for the call

    def run(batch: Any) -> Any:
        return _broadcast(compactly(batch), batch_size(batch))

    @custom_vmap
    def batched(batch: Any) -> Any:
        fields = {name: value for name in often_equal if len(value := getattr(batch, name)) > 1}
        if not fields:
            return run(batch)
        equal = jnp.stack([rows_are_equal(value) for value in fields.values()]).all()
        shared = batch._replace(**{name: value[:1] for name, value in fields.items()})
        return lax.cond(equal, lambda: _broadcast(run(shared), batch_size(batch)), lambda: run(batch))

    @batched.def_vmap
    def merge_axes(outer: int, mapped: list[Any], batch: Any) -> tuple[Any, Any]:
        if not outer:
            raise ValueError("there is no data: the axis that vmap runs over is empty")
        if not any(jax.tree.leaves(mapped)):
            result = batched(batch)
            return result, jax.tree.map(lambda _: False, result)
        batch = jax.tree.map(lambda leaf, is_mapped: leaf if is_mapped else leaf[None], batch, mapped[0])
        inner = max(leaf.shape[1] for leaf in jax.tree.leaves(batch))

        def merge(leaf: Array) -> Array:
            if leaf.shape[:2] == (1, 1):
                return leaf[0]
            return jnp.broadcast_to(leaf, (outer, inner, *leaf.shape[2:])).reshape(outer * inner, *leaf.shape[2:])

        def unmerge(leaf: Array, own: bool) -> Array:
            return leaf.reshape(outer, inner, *leaf.shape[1:]) if own else leaf[:inner]

        merged = jax.tree.map(merge, batch)
        result = batched(merged)
        # Only where no derivative follows: its rule is batched on its own, and might share less than the value does.
        shapes = jax.eval_shape(compactly, merged) if on_host else result
        varies = jax.tree.map(lambda leaf: len(leaf) == outer * inner, shapes)
        return jax.tree.map(unmerge, result, varies), varies

    return lambda problem: _first(batched(jax.tree.map(lambda leaf: jnp.asarray(leaf)[None], problem)))


def compact_vmap(function: Callable[..., Any], *args: Any) -> Any:
    """`vmap`, but with a single row for each result that is the same throughout the batch."""
    varies: list[Any] = []
    note = custom_vmap(lambda result: result)

    @note.def_vmap
    def _(size: int, mapped: list[Any], result: Any) -> tuple[Any, Any]:
        varies.append(mapped[0])
        return result, mapped[0]

    result = jax.vmap(lambda *args: note(function(*args)))(*args)
    return jax.tree.map(lambda leaf, keep: leaf if keep else leaf[:1], result, *varies)


@custom_vmap
def common_value(value: Array, others: Any) -> tuple[Array, Array]:
    """The first problem's value, which `vmap` then shares, and whether that may stand for each problem's.

    The answer is a constant False unless the value is mapped and the `others` are not, so its branch is not compiled.
    """
    return value, jnp.zeros((), bool)


@common_value.def_vmap
def _(size: int, mapped: list[Any], value: Array, others: Any) -> tuple[Any, Any]:
    if not mapped[0] or any(jax.tree.leaves(mapped[1])):
        return (value, jnp.zeros((), bool)), (mapped[0], False)
    return (value[0], ~anywhere(~rows_are_equal(value))), (False, False)


def lane_shape(arrays: Any, rank: int) -> tuple[int, ...]:
    """The broadcast shape of the last `rank` axes."""
    return jnp.broadcast_shapes(*(leaf.shape[leaf.ndim - rank :] for leaf in jax.tree.leaves(arrays)))


def shared(a: Array, shape: tuple[int, ...]) -> Array:
    """One lane for all, if the shape has one. The caller knows that they are the same."""
    return a[tuple(map(slice, shape))]


def batch_size(batch: Any) -> int:
    return max(len(leaf) for leaf in jax.tree.leaves(batch))


def _first(batch: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[0], batch)


def _broadcast(batch: Any, size: int) -> Any:
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (size, *leaf.shape[1:])), batch)


def _in_lanes(kernel: Callable[[Any], Any], block: Any) -> Any:
    if batch_size(block) == 1:
        return jax.tree.map(lambda leaf: leaf[None], kernel(_first(block)))
    return move_axis(kernel(move_axis(block, 0, -1)), -1, 0)


def _by_vmap(function: Callable[[Any], Any], block: Any) -> Any:
    return _in_lanes(function, block) if batch_size(block) == 1 else each_row(function, block)


def _in_blocks(run: Callable[[Any], Any], batch: Any, usual: int) -> Any:
    """Run blocks of about `usual` problems in turn, to stay in cache. A result that all share has one row."""
    size = batch_size(batch)
    blocks, multiple = round(size / usual), min(usual, 8)
    if blocks <= 1:
        return run(batch)
    width = -(-size // (multiple * blocks)) * multiple
    blocks, run = -(-size // width), jax.jit(run)  # traced once, for its shapes and for the loop

    def block_at(start: Any) -> Any:
        return jax.tree.map(
            lambda leaf: leaf if len(leaf) == 1 else lax.dynamic_slice_in_dim(leaf, start, width), batch
        )

    def write(index: Array, results: Any) -> Any:
        # Slices are clamped to the array, so the last block overlaps its neighbour and nothing needs padding.
        def place(whole: Array, part: Array) -> Array:
            return part if len(whole) == 1 else lax.dynamic_update_slice_in_dim(whole, part, index * width, 0)

        return jax.tree.map(place, results, run(block_at(index * width)))

    def for_all(part: Any) -> Any:
        return jax.ShapeDtypeStruct((size if len(part) == width else 1, *part.shape[1:]), part.dtype)

    return lax.fori_loop(0, blocks, write, blank(jax.tree.map(for_all, jax.eval_shape(run, block_at(0)))))
