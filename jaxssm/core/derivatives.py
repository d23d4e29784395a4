"""Derivative rules that let a kernel be fast without losing `grad`, `jvp` or `hessian`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero


def differentiate_as[Result](
    plain: Callable[..., Result], tuned: Callable[..., Result], *, tuned_value: bool = False
) -> Callable[..., Result]:
    """`tuned`, with the derivatives of `plain`, which computes the same values without shortcuts.

    Beside a derivative the value comes from `plain` too, which has to compute it anyway, unless `tuned_value` is set.
    """
    function = jax.custom_jvp(lambda *args: tuned(*args))

    def rule(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        leaves, structure = jax.tree.flatten(primals)
        moving = {index: tangent for index, tangent in enumerate(jax.tree.leaves(tangents)) if _moves(tangent)}

        def of_moving(values: dict[int, Array]) -> Result:
            return plain(*jax.tree.unflatten(structure, [values.get(index, leaf) for index, leaf in enumerate(leaves)]))

        value, change = jax.jvp(of_moving, ({index: leaves[index] for index in moving},), (moving,))
        return function(*primals) if tuned_value else value, change

    function.defjvp(rule, symbolic_zeros=True)
    return function


def with_score(
    value: Callable[..., Array], score: Callable[..., tuple[Array, dict[str, Array]]]
) -> Callable[..., Array]:
    """A scalar function of one pytree, whose gradient comes from `score(problem, paths of the leaves wanted)`."""
    function = jax.custom_jvp(lambda problem: value(problem))

    def rule(primals: tuple[Any], tangents: tuple[Any]) -> tuple[Array, Array]:
        moving = {path: tangent for path, tangent in by_path(tangents[0]).items() if _moves(tangent)}
        result, scores = score(primals[0], frozenset(moving))
        changes = [jnp.sum(scores[name] * tangent) for name, tangent in moving.items()]
        return result, sum(changes, jnp.zeros_like(result))

    function.defjvp(rule, symbolic_zeros=True)
    return function


def automatic_score(
    function: Callable[[Any], Array], moving: frozenset[str], problem: Any
) -> tuple[Array, dict[str, Array]]:
    """A score for `with_score`, by reverse mode."""
    leaves = by_path(problem)

    def of_moving(values: dict[str, Array]) -> Array:
        return function(jax.tree.unflatten(jax.tree.structure(problem), (leaves | values).values()))

    return jax.value_and_grad(of_moving)({path: leaves[path] for path in moving})


def by_path(tree: Any) -> dict[str, Any]:
    """The leaves under names that cannot collide. A named tuple's are those of its fields."""
    return {jax.tree_util.keystr(path).removeprefix("."): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def tangent_of(x: Array) -> Array:
    """Zero, with the derivatives of x."""
    return x - lax.stop_gradient(x)


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
