"""Matrix algebra for the inside of a recursion.

A matrix here has shape (rows, columns, *lanes). The lanes hold independent problems, so that one vector instruction
serves several of them; a lane axis of length 1 is shared by all. Small operations avoid BLAS and LAPACK, whose call
costs more than their arithmetic and stops XLA from compiling a loop as one kernel.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxssm.core.hints import LIBRARY_SUM, on_cpu, once, once_if_large, vectorized
from jaxssm.core.loops import entry, fold, scan
from jaxssm.core.routes import anywhere

# The sizes at which one way to compute overtakes another on a CPU.
UNROLL_LIMIT = 16  # terms of a reduction that are written out
LONGEST_SUM = 64  # the same, in a matrix product
LONGEST_SEARCH = 128  # the same, for a maximum, which XLA would find one entry after another
SEARCH_GROUP = 32  # terms in each part of a longer one
REDUCED_PRODUCT = 2000  # multiplications below which a product without lanes is a plain reduction
BLAS_PRODUCT = 13000  # multiplications from which it goes to BLAS
BLAS_SHARED = 400  # entries from which a matrix shared by all lanes does
BLAS_VECTOR = 16  # rows and columns from which a matrix times a lone vector does
LAPACK_SIZE = 25
LOG_2PI = math.log(2 * math.pi)

einsum = functools.partial(jnp.einsum, precision="highest")  # GPUs would otherwise drop float32 to TF32
dot = functools.partial(jnp.matmul, precision="highest")


def absolute_dot(a: Array, b: Array) -> Array:
    """The size of the terms in each entry of a @ b, to which its rounding error is proportional."""
    return dot(jnp.abs(a), jnp.abs(b))


def transpose(a: Array) -> Array:
    return a.swapaxes(0, 1)


def to_lanes(a: Array) -> Array:
    """From the usual layout, (..., rows, columns)."""
    return jnp.moveaxis(a, (-2, -1), (0, 1))


def from_lanes(a: Array) -> Array:
    return jnp.moveaxis(a, (0, 1), (-2, -1))


def concatenate(arrays: list[Array], axis: int) -> Array:
    """Along an axis that only the lanes follow. Each array may have them or share one."""
    lanes = jnp.broadcast_shapes(*(a.shape[axis + 1 :] for a in arrays))
    return jnp.concatenate([jnp.broadcast_to(a, a.shape[: axis + 1] + lanes) for a in arrays], axis)


def symmetrize(a: Array) -> Array:
    return 0.5 * (a + transpose(a))


def tidy(cov: Array) -> Array:
    """A covariance to hand out: exactly symmetric, and with no variance that rounding has made negative."""
    cov = symmetrize(cov)
    return zeroed(cov, (identity(len(cov), cov) > 0) & (cov < 0))


def zeroed(a: Array, where: Array) -> Array:
    """With 0 for the entries that are only rounding noise. They keep their derivatives."""
    return jnp.where(where, a - lax.stop_gradient(a), a)


def identity(size: int, like: Array) -> Array:
    return jnp.eye(size, dtype=like.dtype).reshape(size, size, *(1,) * (like.ndim - 2))


def diagonal(a: Array) -> Array:
    """As a slice, which unlike `jnp.diagonal` needs no kernels of its own."""
    return lax.slice_in_dim(a.reshape(len(a) ** 2, *a.shape[2:]), 0, None, len(a) + 1)


def larger(a: Array, b: Array) -> Array:
    """A maximum that may drop a NaN, which makes it one instruction instead of three."""
    return jnp.where(a > b, a, b)


def reduce_axis(combine: Callable[[Array, Array], Array], a: Array, axis: int = 0) -> Array:
    """Fold one short axis with `larger` or a ufunc such as `jnp.add`."""
    longest = UNROLL_LIMIT if axis < a.ndim - 1 else UNROLL_LIMIT // 2
    if a.ndim == 1 and combine is not jnp.add and on_cpu():
        longest = LONGEST_SEARCH
    if 0 < a.shape[axis] <= longest:
        return _in_pairs(combine, list(jnp.unstack(a, axis=axis)))
    return _reduce(combine, a, axis)


def _reduce(combine: Callable[[Array, Array], Array], a: Array, axis: int) -> Array:
    return (jnp.maximum if combine is larger else combine).reduce(a, axis=axis)  # type: ignore[attr-defined]


def _in_pairs(combine: Callable[[Array, Array], Array], terms: list[Array]) -> Array:
    """As a tree, so that the operations do not each wait for the last."""
    half = len(terms) // 2
    return combine(_in_pairs(combine, terms[:half]), _in_pairs(combine, terms[half:])) if half else terms[0]


def argmax(a: Array) -> Array:
    """The first index of the largest entry along axis 0. XLA does not vectorise its own argmax."""
    a = once(a)
    index = jnp.arange(len(a), dtype=jnp.int32).reshape(len(a), *(1,) * (a.ndim - 1))
    return reduce_axis(jnp.minimum, jnp.where(a == reduce_axis(larger, a), index, len(a) - 1))


def matmul(a: Array, b: Array, plus: Any = jnp.add, times: Any = jnp.multiply) -> Array:
    """a @ b in every lane, over the ordinary or another semiring. A GPU does a small one as one reduction."""
    rows, terms, columns = *a.shape[:2], b.shape[1]
    size, a_lanes, b_lanes = rows * terms * columns, math.prod(a.shape[2:]), math.prod(b.shape[2:])
    if terms == 1:
        return times(a, b)
    if plus is jnp.add and a_lanes == 1 and _suits_dot(rows, terms, columns, b_lanes):
        multiply: Any = _vector_dot if min(rows, columns * b_lanes) == 1 else dot
        return multiply(a.reshape(rows, terms), b.reshape(terms, -1)).reshape(rows, *b.shape[1:])
    if not on_cpu():
        return _reduce(plus, times(a[:, :, None], b[None]), 1)
    if min(rows, columns) > 4 and b_lanes == 1:
        b = once(b)  # so that its rows are contiguous, even if it is a transpose
    if plus is not jnp.add and terms > LONGEST_SEARCH:
        return _search_in_groups(a, b, plus, times)
    if plus is jnp.add and (terms > LONGEST_SUM or (a_lanes == b_lanes == 1 and size < REDUCED_PRODUCT)):
        product = _reduce(plus, times(a[:, :, None], b[None]), 1)
        return once(product) if size > 64 else product
    parts = [times(a[:, k, None], b[k]) for k in range(terms)]
    return once(functools.reduce(plus, parts) if plus is jnp.add else _in_pairs(plus, parts))


def _search_in_groups(a: Array, b: Array, best: Any, times: Any) -> Array:
    """A maximum over too many terms to write out. A term may be in two groups, since that changes no maximum."""
    groups = -(-len(b) // SEARCH_GROUP)
    size = -(-len(b) // groups)
    members = np.minimum(np.arange(groups * size), len(b) - 1).reshape(groups, size)
    grouped = jax.vmap(functools.partial(matmul, plus=best, times=times), (1, 0))(a[:, members], b[members])
    return reduce_axis(best, grouped)


def _vector_dot(a: Array, b: Array) -> Array:
    """A CPU has no lower precision, but asking for the highest turns off XLA's vector code for this product."""
    return lax.platform_dependent(a, b, cpu=functools.partial(jnp.matmul, precision="default"), default=dot)


def _suits_dot(rows: int, terms: int, columns: int, lanes: int) -> bool:
    """XLA writes its own good code for a matrix times a vector. Other products are library calls."""
    if lanes > 1:
        return rows * terms >= BLAS_SHARED
    if columns == 1:
        return min(rows, terms) >= BLAS_VECTOR
    return rows * terms * columns >= (BLAS_PRODUCT if terms <= 24 else REDUCED_PRODUCT)


def inner(a: Array, b: Array) -> Array:
    """aᵀ @ b. For a lone vector b, summing a's rows where they lie beats a product, which would copy them first."""
    if b.size == len(b) > 1 and a.size < LIBRARY_SUM and math.prod(a.shape[2:]) == 1:
        return once((a * b).sum(0)[:, None])
    return matmul(transpose(a), b)


def vecmat(vector: Array, matrix: Array, plus: Any = jnp.add, times: Any = jnp.multiply) -> Array:
    """vector @ matrix. Without lanes this order is the quick one, since it runs along the matrix's rows."""
    if plus is jnp.add and matrix.ndim == 2:
        return _vector_dot(vector, matrix)
    if plus is jnp.add and math.prod(matrix.shape[2:]) == 1 and matrix.size >= BLAS_SHARED:
        return einsum("j...,jk->k...", vector, matrix.reshape(matrix.shape[:2]))
    if math.prod(vector.shape[1:]) == 1:
        return matmul(vector[None], matrix, plus, times)[0]
    return matmul(transpose(matrix), vector[:, None], plus, times)[:, 0]


def apply(matrices: Array, vectors: Array) -> Array:
    """matrices[t] @ vectors[t], in the usual layout. A single matrix holds for all steps."""
    return dot(vectors, matrices[0].T) if len(matrices) == 1 else reduce_axis(jnp.add, matrices * vectors[:, None], 2)


def sandwich(a: Array, b: Array) -> Array:
    """a @ b @ aᵀ for symmetric b. Rounding must not leave it asymmetric: an unstable a would amplify that."""
    return symmetrize(matmul(matmul(a, b), transpose(a)))


def outer_sum(a: Array, b: Array) -> Array:
    """Σ_t a[t] @ b[t]ᵀ for stacks of matrices."""
    if math.prod(a.shape[3:]) > 1 and a.shape[1] * b.shape[1] <= 64:
        if not on_cpu():
            return (a[:, :, None] * b[:, None]).sum((0, 3))
        zero = jnp.zeros((a.shape[1], b.shape[1], *jnp.broadcast_shapes(a.shape[3:], b.shape[3:])), a.dtype)
        return scan(lambda total, x: (total + matmul(x[0], transpose(x[1])), None), zero, (a, b))[0]
    return einsum("tic...,tjc...->ij...", a, b)


def reciprocal(x: Array, where: Array) -> Array:
    """1 / x where asked and 0 elsewhere, with finite derivatives."""
    return jnp.where(where, 1 / jnp.where(where, x, 1), 0)


def root(x: Array) -> Array:
    """√x, with value and derivative 0 where x is not positive."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def safe_log(x: Array) -> Array:
    """log x, with a derivative of 0 rather than NaN at x = 0."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1, x)))


def ldl(a: Array) -> tuple[Array, Array, Array]:
    """(L, d, L⁻¹) with a = L diag(d) Lᵀ and L unit lower triangular, for positive semi-definite a.

    A pivot that is rounding noise beside its own diagonal entry becomes 0, so the rank does not depend on units.
    """
    size = len(a)
    noise = 4 * size * jnp.finfo(a.dtype).eps * lax.stop_gradient(diagonal(a))
    index = jnp.arange(size).reshape(size, *(1,) * (a.ndim - 2))

    def eliminate(rest: Array, x: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        """L⁻¹ grows in the part below the diagonal that has been eliminated."""
        k, noise = x
        row = entry(rest, k)
        pivot = jnp.where(entry(row, k) <= noise, 0, entry(row, k))
        column = vectorized(jnp.where(index > k, row * reciprocal(pivot, pivot != 0), 0))
        row = vectorized(jnp.where(index == k, 1, row))
        return once_if_large(jnp.where(index == k, 0, rest) - column[:, None] * row), (column, pivot)

    stride = 1 if on_cpu() else UNROLL_LIMIT  # on a GPU an iteration costs as much as five kernels
    rest, (columns, pivots) = fold(eliminate, a, (jnp.arange(size), noise), stride=stride)
    return identity(size, a) + transpose(columns), pivots, jnp.where(index[:, None] > index, rest, identity(size, a))


def decorrelate(a: Array, *, singular: bool) -> tuple[Array, Array]:
    """(W, d) with W a Wᵀ = diag(d) and det W = 1. Without `singular`, a must be positive definite."""
    size = len(a)

    def by_elimination() -> tuple[Array, Array]:
        _, pivots, inverse = ldl(a)
        return inverse, pivots

    def by_lapack() -> tuple[Array, Array]:
        lower = lax.linalg.cholesky(from_lanes(a), symmetrize_input=False)
        eye = jnp.broadcast_to(jnp.eye(size, dtype=a.dtype), lower.shape)
        scale = diagonal(to_lanes(lower))
        return scale[:, None] * to_lanes(lax.linalg.triangular_solve(lower, eye, left_side=True, lower=True)), scale**2

    if size < (LAPACK_SIZE if math.prod(a.shape[2:]) == 1 and on_cpu() else UNROLL_LIMIT + 1):
        return by_elimination()
    if not singular:
        return by_lapack()
    pivots = diagonal(to_lanes(lax.linalg.cholesky(from_lanes(lax.stop_gradient(a))))) ** 2
    regular = jnp.all(pivots > jnp.finfo(a.dtype).eps ** 0.5 * diagonal(a))
    return lax.cond(anywhere(~regular), by_elimination, by_lapack)


def keep_observed(cov: Array, seen: Array) -> Array:
    """The covariance with each unobserved entry replaced by an independent one of unit variance."""
    return jnp.where(seen[:, None] & seen, cov, identity(len(cov), cov))


def stacked_ldl(a: Array) -> tuple[Array, Array, Array]:
    """`ldl` for the usual layout, (..., size, size)."""
    lower, pivots, inverse = ldl(to_lanes(a))
    return from_lanes(lower), jnp.moveaxis(pivots, 0, -1), from_lanes(inverse)


def psd_factor(a: Array) -> Array:
    """Lower triangular F with F Fᵀ = a, for a of shape (..., size, size) and any rank."""
    lower, pivots, _ = stacked_ldl(a)
    return lower * root(pivots)[..., None, :]


def psd_inverse(a: Array) -> tuple[Array, Array]:
    """A generalised inverse of a, of shape (..., size, size), and the log of the product of its non-zero pivots."""
    whitener, pivots = decorrelate(to_lanes(a), singular=True)
    inverse = einsum("ki...,kj...->...ij", whitener * reciprocal(pivots, pivots != 0)[:, None], whitener)
    return inverse, jnp.log(jnp.where(pivots == 0, 1, pivots)).sum(0)
