"""Sums Σ_k Aᵏ Q Aᵏᵀ, by doubling the number of terms."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core.hints import on_cpu
from jaxssm.core.linalg import dot, matmul, symmetrize

MOST_DOUBLINGS = 64


def gramian(transition: Array, noise: Array, terms: int) -> Array:
    """The sum of at least `terms` terms."""
    doublings = (terms - 1).bit_length()
    return lax.fori_loop(0, doublings, lambda _, state: double(*state), (transition, noise), unroll=not on_cpu())[1]


def stationary_cov(transition: Array, noise: Array) -> Array:
    """The P that solves P = A P Aᵀ + Q, or NaN if A is not stable. Derivatives solve the same equation."""

    def solve(matrix: Array, _: Any, right_side: Array) -> Array:
        def unfinished(state: tuple[Any, Array, Array]) -> Array:
            # Waiting for underflow takes a few more doublings than waiting for rounding, and ignores units.
            return (state[0] < MOST_DOUBLINGS) & (jnp.abs(state[1]).max() > 0)

        _, power, total = lax.while_loop(unfinished, lambda s: (s[0] + 1, *double(*s[1:])), (0, matrix, right_side))
        return total * jnp.where(jnp.all(power == 0), 1, jnp.nan)

    def residual(cov: Array) -> Array:
        return cov - dot(dot(transition, cov), transition.T)

    return symmetrize(
        lax.custom_linear_solve(residual, noise, partial(solve, transition), partial(solve, transition.T))
    )


def double(power: Array, total: Array) -> tuple[Array, Array]:
    return matmul(power, power), total + matmul(matmul(power, total), power.T)
