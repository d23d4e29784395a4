"""Functions that change no value, but steer the code that XLA generates for a CPU."""

import dataclasses
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core.routes import or_zeros

LIBRARY_SUM = 4096  # terms from which XLA hands a sum to a library
ONE_KERNEL_ENTRIES = 2**14  # in the arguments and results of a call that is worth compiling as one kernel
FLAT_ENTRIES = 128  # from which a loop moves a step's array by a copy of its own
SHORT_ROWS = range(8, 33)  # lengths worth vector code that LLVM would unroll into scalar code


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def once[Tree](tree: Tree) -> Tree:
    """Stop XLA from recomputing a value for each of its uses."""
    return lax.optimization_barrier(tree)


def vectorized(a: Array) -> Array:
    """`once`, and by vector code even if the rows are short. LLVM unrolls only the innermost loop, so add one."""
    if on_cpu() and a.shape[-1] in SHORT_ROWS and 2 * a.size < LIBRARY_SUM:
        a = jnp.where(jnp.arange(2).reshape(2, *(1,) * a.ndim) == 0, a, 0).sum(0)
    return once(a)


def once_if_large(a: Array) -> Array:
    """For a few numbers, a trip through memory costs more than computing them again."""
    return vectorized(a) if on_cpu() and a.size >= 64 else a


def fills_one_vector(row: int) -> bool:
    return on_cpu() and row == 4


def sum_by_loop(a: Array, axis: int) -> Array:
    """A sum that is the innermost loop, as in `vectorized`, at any size. XLA would hand a plain one to a library."""
    return lax.reduce(a, jnp.zeros((), a.dtype), lambda x, y: jnp.where(jnp.isnan(x), x, x + y), [axis])


def count_true(flags: Array, axis: int | None = None) -> Array:
    """Roughly, but 0 only for none. XLA sums floats several times faster than it reduces flags."""
    return flags.sum(axis, jnp.float32)


def rows_are_equal(a: Array) -> Array:
    """False if there is a NaN. Comparing each row with the first would write out a count for every entry."""
    rows = once(a.reshape(len(a), -1))
    return jnp.all(rows.max(0) == rows.min(0))


def move_axis[Tree](tree: Tree, source: int, destination: int) -> Tree:
    """From first to last or back, in a kernel of its own. Merged with others it is several times slower on a CPU."""

    def move(a: Array) -> Array:
        if not on_cpu():
            return once(jnp.moveaxis(a, 0, -1)) if source == 0 else jnp.moveaxis(once(a), -1, 0)
        moved, lanes = jnp.moveaxis(once(a), source, destination), a.shape[source]
        rows = (lanes, a.size // lanes) if destination == 0 else (a.size // lanes, lanes)
        return once(moved.reshape(rows)).reshape(moved.shape)  # the reshape fixes the layout

    return jax.tree.map(move, tree)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Flat:
    values: Array
    shape: tuple[int, ...] = jax.tree.static()


def flattened(tree: Any, axis: int = 0) -> Any:
    """Large arrays as one row from this axis on, for a loop to slice or stack.

    A product that is fused with its operand's slice runs as scalar code, and so does a copy of short rows.
    """

    def flatten(a: Array) -> Any:
        size = math.prod(a.shape[axis:])
        is_fixed = axis > 0 and len(a) == 1
        if not on_cpu() or is_fixed or size < FLAT_ENTRIES:
            return a
        return _Flat(once(a).reshape(*a.shape[:axis], size), a.shape[axis:])

    return jax.tree.map(flatten, tree)


def unflattened(tree: Any) -> Any:
    def restore(a: Any) -> Array:
        return once(a.values).reshape(*a.values.shape[:-1], *a.shape) if isinstance(a, _Flat) else a

    return jax.tree.map(restore, tree, is_leaf=lambda node: isinstance(node, _Flat))


def apart[Tree](function: Callable[..., Tree]) -> Callable[..., Tree]:
    """The function inside a branch that is always taken.

    In a loop that also touches large arrays, XLA would hand its small kernels to other threads, at a loss.
    """
    return partial(or_zeros, once(True), function) if on_cpu() else function


def in_one_kernel[Tree](function: Callable[..., Tree], *args: Any) -> Tree:
    """A small call as the body of a loop that runs once, because its separate kernels would wake other threads."""
    if not on_cpu():
        return function(*args)
    function = jax.jit(function)  # traced once, for its shapes and for the call
    shapes = jax.eval_shape(function, *args)
    if sum(leaf.size for leaf in jax.tree.leaves((args, shapes))) > ONE_KERNEL_ENTRIES:
        return function(*args)

    def body(state: tuple[Array, Tree]) -> tuple[Array, Tree]:
        # The barrier stops XLA from moving the work out of the loop.
        return ~state[0], function(*once((args, state[0]))[0])

    start = lax.optimization_barrier(True), jax.tree.map(jnp.zeros_like, shapes)
    return lax.while_loop(lambda state: state[0], body, start)[1]
