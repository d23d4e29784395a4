"""The choice between a fast kernel and a careful one.

Under a user's trace both are compiled, and a branch picks one at run time. Callers that hold concrete values can spare
that compilation by assuming a route. A wrong assumption gives a log-likelihood of NaN, never a wrong number.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap


class Route(NamedTuple):
    """What the kernels may assume. None leaves the choice to them."""

    careful: bool | None = None
    gaps: bool | None = None
    parallel: bool | None = None
    pattern: Any = None  # of the zeros in the model's transition: a `Pattern`, or an HMM's bandwidth
    on_host: bool = False  # whether the results go straight to NumPy, so that nothing will differentiate them


assume = jax.make_user_context(Route())  # part of the key of jit's cache


def route() -> Route:
    return assume.value


@custom_vmap
def anywhere(flags: Array) -> Array:
    """`any`, over `vmap`'s axes too. A branch on the result stays a branch, where `vmap` would run both sides."""
    return jnp.any(flags)


@anywhere.def_vmap
def _(size: int, batched: list[bool], flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


def or_zeros[Result](condition: Array | bool, function: Callable[..., Result], *args: Any) -> Result:
    function = jax.jit(function)  # traced once for both branches
    return lax.cond(
        condition, function, lambda *args: jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args)), *args
    )


def undefined[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """A stand-in that returns NaN in the shape of the function's result."""

    def fill(leaf: Any) -> Array:
        return jnp.full(leaf.shape, jnp.nan if jnp.issubdtype(leaf.dtype, jnp.floating) else 0, leaf.dtype)

    return lambda *args: jax.tree.map(fill, jax.eval_shape(function, *args))


def choose[Result](
    assumed: Route,
    is_hard: Callable[..., Array],
    careful: Callable[..., Result],
    fast: Callable[..., Result],
    *args: Any,
) -> Result:
    """Run the careful kernel if any sequence needs it, and the fast one otherwise."""
    if assumed.careful:
        return careful(*args)
    if assumed.careful is not None:
        fast = jax.jit(fast)  # traced once for both branches
        careful = undefined(fast)
    return lax.cond(anywhere(is_hard(*lax.stop_gradient(args))), careful, fast, *args)


def retry[Result](assumed: Route, careful: Callable[..., Result], fast: Callable[..., Any], *args: Any) -> Result:
    """Run the fast kernel, and then the careful one if the fast one's log-likelihood is NaN for any sequence."""
    if assumed.careful is not None:
        return (careful if assumed.careful else fast)(*args)
    result = fast(*args)
    log_likelihood = result["log_likelihood"] if isinstance(result, dict) else result.log_likelihood
    return lax.cond(anywhere(jnp.isnan(log_likelihood)), lambda: careful(*args), lambda: result)
