"""The filter and smoother, parallel in time (Särkkä and García-Fernández, 2021), with segments for steps.

A segment's summary comes from the ordinary passes, run with extra columns that follow the effect of its start. Those
do not depend on the data's values, so lanes that share a covariance share them too.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxssm.core.lanes import shared
from jaxssm.core.linalg import from_lanes, identity, matmul, outer_sum, sandwich, symmetrize, to_lanes, transpose
from jaxssm.core.parallel import chunk_starts, in_sequence, side_by_side
from jaxssm.kalman.backward import backward_passes
from jaxssm.kalman.forward import forward_passes
from jaxssm.kalman.segments import Passes


class Affine(NamedTuple):
    """Takes a Gaussian (μ, P) to (matrix μ + offset, matrix P matrixᵀ + cov)."""

    matrix: Array
    offset: Array
    cov: Array

    def then(self, later: Affine) -> Affine:
        matrix, offset = matmul(later.matrix, self.matrix), matmul(later.matrix, self.offset) + later.offset
        return Affine(matrix, offset, sandwich(later.matrix, self.cov) + later.cov)


class Filtering(NamedTuple):
    """Given a segment's start s: the next one's start, and the likelihood exp(pullᵀ s − ½ sᵀ information s)."""

    move: Affine
    pull: Array
    information: Array

    def then(self, later: Filtering) -> Filtering:
        matrix, offset, cov = self.move
        shrink = to_lanes(jnp.linalg.inv(from_lanes(identity(len(cov), cov) + matmul(cov, later.information))))
        matrix, cov = matmul(shrink, matrix), symmetrize(matmul(shrink, cov))
        surprise = later.pull - matmul(later.information, offset)
        return Filtering(
            Affine(matrix, offset + matmul(cov, surprise), cov).then(later.move),
            self.pull + matmul(transpose(matrix), surprise),
            self.information + symmetrize(matmul(transpose(matrix), matmul(later.information, self.move.matrix))),
        )


def forward(passes: Passes, cov: Array, mean: Array, inputs: Any) -> Any:
    """A segment starts from its first prediction less that step's noise, which keeps every innovation variance
    positive.
    """
    structure, data = side_by_side(inputs)
    cov, mean = cov[..., None], mean[..., None]
    leaving = jnp.where(structure.continues[-1], structure.transition_cov[-1], 0)
    entering = jnp.where(jnp.arange(leaving.shape[-1]) == 0, cov, jnp.roll(leaving, 1, -1))
    end, columns, found = forward_passes(False, frozenset({"standardized"}))(
        entering, _probe(mean, entering), structure, data
    )
    rows = found["standardized"].reshape(-1, len(cov) + 1, 1, *columns.shape[2:])
    gram, zero = outer_sum(rows, rows), jnp.zeros_like(cov)
    summaries = Filtering(
        Affine(shared(columns[:, 1:], end.shape), columns[:, :1], end - leaving),
        -gram[1:, :1],
        shared(gram[1:, 1:], end.shape),
    )
    first = Filtering(Affine(zero, mean, zero), 0 * mean, zero)
    starts = chunk_starts(first, summaries, Filtering.then, lambda a, b: _is_unchanged(a.move, b.move)).move
    return in_sequence(passes(starts.cov + entering, starts.offset, structure, data)[2])


def backward(passes: Passes, information: Array, r: Array, inputs: Any) -> tuple[Array, Array, Any]:
    (structure, _), _ = inputs = side_by_side(inputs)
    zero, r = information[..., None] + jnp.zeros_like(structure.continues[0], information.dtype), r[..., None]
    nothing = backward_passes(False, frozenset({"initial_cov"}), frozenset())
    end, columns, _ = nothing(zero, _probe(r, zero), *inputs)
    summaries = Affine(shared(columns[:, 1:], end.shape), columns[:, :1], symmetrize(end))
    starts = chunk_starts(Affine(zero, r, zero), summaries, Affine.then, _is_unchanged, reverse=True)
    information, r, results = passes(starts.cov, starts.offset, *inputs)
    return information[..., 0], r[..., 0], in_sequence(results)


def _probe(mean: Array, cov: Array) -> Array:
    """Columns (0, I) in every lane."""
    zero = jnp.zeros_like(mean + cov)
    return jnp.concatenate([zero[:, :1], zero + identity(len(cov), cov)], 1)


def _is_unchanged(before: Affine, after: Affine) -> Array:
    """Whether twice as much of the past leaves every start as it was, to the last bit."""
    return jnp.all(before.offset == after.offset) & jnp.all(before.cov == after.cov)
