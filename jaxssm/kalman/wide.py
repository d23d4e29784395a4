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

from jaxssm.core.linalg import dot, einsum
from jaxssm.core.loops import fold, join, scan
from jaxssm.core.routes import anywhere
from jaxssm.kalman import triangles
from jaxssm.kalman.evidence import Factor, Progress, Record
from jaxssm.kalman.system import WidePart, rank_tolerance


class Resolved(NamedTuple):
    """δ's posterior after each batch of rows."""

    mixing: Array  # [[1, 0], [mean, B]], with δ = mean + B ε; ε_j is standard normal or flat
    flat: Array
    log_weight: Array  # what the batch adds to the log-likelihood
    progress: Progress  # after the last batch


@jax.custom_jvp
def resolve(rows: Array, prior: WidePart, start: Progress) -> Resolved:
    """Absorb rows of shape (batches, rows in each, 1 + n). After a record, the first batch must be of zeros."""
    size, noise, tolerance = len(prior.flat), start.noise, rank_tolerance(rows.dtype) ** 2
    if len(rows) == 1 or (len(rows) == 2 and not triangles.are_few(*rows.shape[1:])):
        rows = triangles.of(rows)
    factor, log_weight = scan(partial(_absorb_batch, noise), start.factor, rows)[1]

    if (record := start.record) is not None:
        # What was dropped can add up, or be as large as the entries that determine its δ later.
        is_lossy = factor.dropped > jnp.where(factor.flat, noise, tolerance * factor.weight)
        is_outgrown = prior.flat & ~factor.flat[-1] & (factor.weight[-1] <= noise)  # by inputs that came later
        afresh = partial(_afresh, noise, prior, record, rows)
        factor, log_weight = lax.cond(anywhere(is_lossy | is_outgrown), afresh, lambda: (factor, log_weight))
        record = record.extended(join(rows), log_weight.sum())

    right_side = jnp.concatenate(
        [-factor.rows[..., :1], jnp.eye(size, dtype=rows.dtype) * lax.rsqrt(factor.weight)[:, None]], 2
    )
    solution = solve_triangular(factor.rows[..., 1:], right_side, unit_diagonal=True)
    first = jnp.broadcast_to(jnp.eye(1, size + 1, dtype=rows.dtype), (len(rows), 1, size + 1))
    progress = start._replace(factor=jax.tree.map(lambda leaf: leaf[-1], factor), record=record)
    return Resolved(jnp.concatenate([first, solution], 1), factor.flat, log_weight, progress)


def _afresh(noise: Array, prior: WidePart, record: Record, rows: Array) -> tuple[Factor, Array]:
    """Each batch's factor and log weight, from the prior and the triangle of all rows up to it."""

    def add(triangle: Array, batch: Array) -> tuple[Array, Array]:
        triangle = triangles.extended(triangle, batch)
        return triangle, triangle

    factors, totals = jax.vmap(partial(_absorb_batch, noise, Factor.of(prior)))(scan(add, record.triangle, rows)[1])[1]
    # With less `noise` now, the earlier rows may determine more than was reported. The first new row takes that up.
    totals = jnp.where(jnp.cumsum((rows != 0).any((1, 2))) > 0, totals, record.log_weight)
    return factors, jnp.diff(totals, prepend=record.log_weight[None])


def _absorb_batch(noise: Array, factor: Factor, batch: Array) -> tuple[Factor, tuple[Factor, Array]]:
    factor, log_weights = fold(partial(_absorb, noise), factor, batch, unroll=1)
    return factor, (factor, log_weights.sum())


def _absorb(noise: Array, factor: Factor, row: Array) -> tuple[Factor, Array]:
    columns = jnp.arange(len(row))

    def rotate(carry: tuple[Array, Array, Array], x: Any) -> tuple[Any, Factor]:
        (row, weight, faint), (j, noise, (own_row, own_weight, flat, dropped)) = carry, x
        square = weight * row[j] ** 2
        drops = flat & ~faint & (square <= noise)
        entry = jnp.where(drops, 0, row[j])
        determines = flat & ~faint & (entry != 0)
        kept, added = jnp.where(determines, 0, own_weight), jnp.where(determines | (faint == flat), weight, 0)
        total = kept + added * entry**2
        new_row = jnp.where(columns == j, 1, kept / total * own_row + added * entry / total * row)
        rest = jnp.where(columns == j, 0, row - entry * own_row)
        own = Factor(new_row, total, flat & ~determines, dropped + jnp.where(drops, square, 0))
        return (rest, weight * (own_weight / total), faint | determines), own

    start = row, jnp.ones((), row.dtype), jnp.zeros((), bool)
    (row, weight, faint), factor = fold(rotate, start, (columns[1:], noise, factor), unroll=1)
    return factor, 0.5 * (jnp.log(weight) - jnp.where(faint, 0, weight * row[0] ** 2))


@resolve.defjvp
def _(primals: tuple[Array, WidePart, Progress], tangents: tuple[Any, ...]) -> tuple[Resolved, Resolved]:
    """The posterior depends on the rows through their Gram matrix alone.

    Unlike the rotations, that is smooth at zeros.
    """
    rows, change, earlier = primals[0], tangents[0], tangents[2].record
    resolved = resolve(*primals)
    no_change = jax.tree.map(lambda leaf: np.zeros(leaf.shape, jax.typeof(leaf).to_tangent_aval().dtype), resolved)
    mixing = resolved.mixing.at[:, :, 1:].multiply(~resolved.flat[:, None])
    unknown = resolved.mixing - mixing
    along_unknown = dot(unknown.mT, resolved.mixing)
    mixing -= einsum("sij,skj,skl->sil", unknown, unknown, mixing)  # the pseudo-inverse, where some δ stay flat
    if len(rows) == 1:
        direct = jnp.zeros(1, rows.dtype)
        half = einsum("sri,srj->sij", dot(rows, mixing), dot(change, mixing + unknown))
    else:
        gram = einsum("sri,srj->sij", rows, change)
        direct, gram = gram[:, 0, 0], gram.at[:, 0, 0].set(0)  # the one entry that would grow with the series
        gram = jnp.cumsum(gram, 0) + (0 if earlier is None else earlier.change)
        half = einsum("sij,sik,skl->sjl", mixing, gram, mixing + unknown)
        if earlier is not None:
            record = no_change.progress.record._replace(change=gram[-1])
            no_change = no_change._replace(progress=no_change.progress._replace(record=record))
    turn = dot(half, along_unknown)  # the flat directions turn so as to stay unobserved
    half = half.at[:, :, 1:].multiply(~resolved.flat[:, None])
    log_weight = -direct - jnp.diff(jnp.trace(half, axis1=1, axis2=2), prepend=jnp.zeros(1, rows.dtype))
    pull = (half + half.mT)[:, 1:].at[:, :, 1:].multiply(0.5) + turn[:, 1:]
    return resolved, no_change._replace(mixing=-dot(mixing[:, :, 1:], pull), log_weight=log_weight)
