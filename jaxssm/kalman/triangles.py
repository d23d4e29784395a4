"""Reduce the rows of a regression to a triangle with the same Gram matrix.

The data's column is first in a row but is eliminated last, so that one entry has all that is new about each unknown.
"""

import jax.numpy as jnp
from jax import Array

from jaxssm.core.loops import fold

BLOCK_ROWS = 512  # the rounding of a longer sum is biased enough to hide that columns are collinear


def are_few(rows: int, width: int) -> bool:
    """Whether it is cheaper to take so many rows one by one than to reduce them."""
    return rows <= 2 * width


def of(rows: Array) -> Array:
    """For rows of shape (..., count, 1 + n)."""
    *batch, count, width = rows.shape
    blocks = count // max(BLOCK_ROWS, 8 * width)
    if blocks < 4:
        return jnp.roll(jnp.linalg.qr(jnp.roll(rows, -1, -1), mode="r"), 1, -1)
    rows = jnp.pad(rows, [*[(0, 0)] * len(batch), (0, -count % blocks), (0, 0)])
    return of(of(rows.reshape(*batch, blocks, -1, width)).reshape(*batch, -1, width))


def extended(triangle: Array, rows: Array) -> Array:
    """By Givens rotations. Thousands of Householder updates would make collinear columns drift apart."""
    columns = jnp.arange(len(triangle))

    def rotate(row: Array, x: tuple[Array, Array]) -> tuple[Array, Array]:
        j, own = x
        length = jnp.hypot(own[j], row[j])
        cos, sin = jnp.where(length == 0, 1, own[j] / length), jnp.where(length == 0, 0, row[j] / length)
        return jnp.where(columns == j, 0, cos * row - sin * own), cos * own + sin * row

    def add(triangle: Array, row: Array) -> tuple[Array, None]:
        return fold(rotate, row, (jnp.roll(columns, -1), triangle), unroll=1)[1], None

    return fold(add, triangle, rows if are_few(*rows.shape) else of(rows), unroll=1)[0]
