"""Huge and diffuse priors: the least-squares problem that the augmented filter leaves behind.

Given δ, the standardized innovations are rows @ (1, δ). So δ's posterior is that of a linear regression, solved here by
Gentleman's square-root-free rotations. A flat prior has precision 1 / κ, and the limit κ → ∞ is taken exactly, by
flagging each weight that carries that factor.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxssm.core.hints import once
from jaxssm.core.linalg import dot, einsum, reciprocal
from jaxssm.core.loops import fold, scan
from jaxssm.kalman.conditioning import column_scale
from jaxssm.kalman.system import Moments, WidePart, rank_tolerance


class Resolved(NamedTuple):
    """δ's posterior after each batch of rows."""

    mixing: Array  # [[1, 0], [mean, B]], with δ = mean + B ε; ε_j is standard normal or flat
    flat: Array
    log_weight: Array  # what the batch adds to the log-likelihood


class _Factor(NamedTuple):
    """The precision Uᵀ diag(weight) U, with the data's column in front of U."""

    rows: Array
    weight: Array
    flat: Array


@jax.custom_jvp
def resolve(rows: Array, prior: WidePart) -> Resolved:
    """Absorb rows of shape (batches, rows in each, 1 + n)."""
    size = len(prior.flat)
    if len(rows) <= 2 and rows.shape[1] > 2 * size:
        rows = jnp.linalg.qr(rows, mode="r")
    noise = rank_tolerance(rows.dtype) ** 2 / column_scale(prior.basis, prior.scale)

    def absorb_batch(factor: _Factor, batch: Array) -> tuple[_Factor, Any]:
        factor, log_weights = fold(partial(_absorb, noise), factor, batch, unroll=1)
        return factor, (factor, log_weights.sum())

    start = _Factor(jnp.eye(size, size + 1, 1, rows.dtype), prior.precision, prior.flat)
    factor, log_weight = scan(absorb_batch, start, rows)[1]
    right_side = jnp.concatenate(
        [-factor.rows[..., :1], jnp.eye(size, dtype=rows.dtype) * lax.rsqrt(factor.weight)[:, None]], 2
    )
    solution = solve_triangular(factor.rows[..., 1:], right_side, unit_diagonal=True)
    first = jnp.broadcast_to(jnp.eye(1, size + 1, dtype=rows.dtype), (len(rows), 1, size + 1))
    return Resolved(jnp.concatenate([first, solution], 1), factor.flat, log_weight)


def _absorb(noise: Array, factor: _Factor, row: Array) -> tuple[_Factor, Array]:
    columns = jnp.arange(len(row))

    def rotate(carry: tuple[Array, Array, Array], x: Any) -> tuple[Any, _Factor]:
        (row, weight, faint), (j, noise, (own_row, own_weight, flat)) = carry, x
        entry = jnp.where(flat & ~faint & (weight * row[j] ** 2 <= noise), 0, row[j])
        determines = flat & ~faint & (entry != 0)
        kept, added = jnp.where(determines, 0, own_weight), jnp.where(determines | (faint == flat), weight, 0)
        total = kept + added * entry**2
        new_row = jnp.where(columns == j, 1, kept / total * own_row + added * entry / total * row)
        rest = jnp.where(columns == j, 0, row - entry * own_row)
        return (rest, weight * (own_weight / total), faint | determines), _Factor(new_row, total, flat & ~determines)

    start = row, jnp.ones((), row.dtype), jnp.zeros((), bool)
    (row, weight, faint), factor = fold(rotate, start, (columns[1:], noise, factor), unroll=1)
    return factor, 0.5 * (jnp.log(weight) - jnp.where(faint, 0, weight * row[0] ** 2))


@resolve.defjvp
def _(primals: tuple[Array, WidePart], tangents: tuple[Array, Any]) -> tuple[Resolved, Resolved]:
    """The posterior depends on the rows through their Gram matrix alone.

    Unlike the rotations, that is smooth at zeros.
    """
    rows, change = primals[0], tangents[0]
    resolved = resolve(*primals)
    mixing = resolved.mixing.at[:, :, 1:].multiply(~resolved.flat[:, None])
    unknown = resolved.mixing - mixing
    mixing -= einsum("sij,skj,skl->sil", unknown, unknown, mixing)  # the pseudo-inverse, where some δ stay flat
    if len(rows) == 1:
        direct, half = jnp.zeros(1, rows.dtype), einsum("sri,srj->sij", dot(rows, mixing), dot(change, mixing))
    else:
        gram = einsum("sri,srj->sij", rows, change)
        direct, gram = gram[:, 0, 0], gram.at[:, 0, 0].set(0)  # the one entry that would grow with the series
        half = einsum("sij,sik,skl->sjl", mixing, jnp.cumsum(gram, 0), mixing)
    log_weight = -direct - jnp.diff(jnp.trace(half, axis1=1, axis2=2), prepend=jnp.zeros(1, rows.dtype))
    pull = (half + half.mT)[:, 1:].at[:, :, 1:].multiply(0.5)
    no_change = np.zeros(resolved.flat.shape, jax.dtypes.float0)
    return resolved, Resolved(-dot(mixing[:, :, 1:], pull), no_change, log_weight)  # type: ignore[arg-type]


def as_observed(prior: WidePart, rows: Array) -> WidePart:
    """The prior with each diffuse state's scale widened to what these rows can see of it.

    A stable state may shrink a long way before it is first observed. Rounding errors shrink with it, and it stays flat.
    """
    largest = once(lax.stop_gradient(rows[..., 1:] ** 2)).max((0, 1))
    return prior._replace(
        scale=jnp.where(prior.flat, jnp.maximum(prior.scale, reciprocal(largest, largest > 0)), prior.scale)
    )


def integrate(columns: Array, cov: Any, flat: Array, prior: WidePart) -> tuple[Moments, Array]:
    """The moments of a state with mean columns @ (1, ε) and covariance `cov` given ε, and the finite columns.

    `flat` is that of `Resolved`, for every step or for one.
    """
    spread = columns[:, :, 1:]
    finite = jnp.where(flat[:, None], 0, spread)
    size = jax.vmap(column_scale, (0, None))(spread, prior.scale)
    matters = flat[:, None] & (spread**2 * size[:, None] > rank_tolerance(size.dtype) ** 2 * prior.scale[:, None])
    return Moments(columns[:, :, 0], cov + dot(finite, finite.mT), jnp.where(matters, spread, 0)), finite
