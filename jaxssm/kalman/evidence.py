"""What the steps so far say about a wide prior's δ, and how much of it could be rounding noise."""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core.hints import once
from jaxssm.core.linalg import matmul
from jaxssm.core.loops import scan
from jaxssm.core.routes import anywhere
from jaxssm.kalman import triangles
from jaxssm.kalman.conditioning import column_size
from jaxssm.kalman.system import WidePart, rank_tolerance

SAMPLES = 256  # steps from which to tell how long the columns last
DIED_OUT = 1 / 8  # the share of a rounding error below which an entry no longer adds one
WIDEST_TOLERANCE = 0.1  # so that a single ordinary row always counts


class Factor(NamedTuple):
    """δ's precision Uᵀ diag(weight) U, with the data's column in front of U."""

    rows: Array
    weight: Array
    flat: Array
    dropped: Array  # each column's sum of the squared entries that were too small to determine its flat δ

    @classmethod
    def of(cls, prior: WidePart) -> Factor:
        size, dtype = len(prior.flat), prior.basis.dtype
        return cls(jnp.eye(size, size + 1, 1, dtype), prior.precision, prior.flat, jnp.zeros(size, dtype))


class Record(NamedTuple):
    """The rows so far with nothing dropped, and the log weight that has been reported for them."""

    triangle: Array
    log_weight: Array
    change: Array  # zeros, with the derivatives of the rows' Gram matrix. Nothing else in a `Progress` has any.

    def extended(self, rows: Array, log_weight: Array) -> Record:
        """The last row of the triangle is a residual that no δ explains. Left in, it would swamp new terms."""
        triangle = triangles.extended(self.triangle, rows)
        return Record(triangle.at[-1].set(0), self.log_weight + log_weight + 0.5 * triangle[-1, 0] ** 2, self.change)


class Progress(NamedTuple):
    """What `resolve` goes on from."""

    factor: Factor
    expected: Array  # each column's squared size in a typical step
    largest: Array  # its largest squared entry so far. The smaller of the two sets the size of its rounding errors.
    steps: Array  # those before the columns died out. Their rounding errors add up.
    record: Record | None

    @classmethod
    def of(cls, prior: WidePart, with_record: bool) -> Progress:
        if prior.progress is not None:
            return prior.progress
        size, zeros = len(prior.flat), partial(jnp.zeros, dtype=prior.basis.dtype)
        record = Record(zeros((size + 1, size + 1)), zeros(()), zeros((size + 1, size + 1))) if with_record else None
        return cls(Factor.of(prior), column_size(prior.basis, prior.scale), zeros(size), zeros(()), record)

    @property
    def noise(self) -> Array:
        """The squared entry up to which each column is rounding noise."""
        dtype = self.largest.dtype
        tolerance = jnp.clip(0.5 * jnp.finfo(dtype).eps * self.steps, rank_tolerance(dtype), WIDEST_TOLERANCE)
        return tolerance**2 * jnp.where(self.largest > 0, jnp.minimum(self.expected, self.largest), self.expected)


def resumable(prior: WidePart) -> WidePart:
    """A prior from which the filter's final belief gets a `source`."""
    return prior._replace(progress=Progress.of(prior, with_record=True))


def noting_sizes(progress: Progress, rows: Array, start: WidePart, transitions: Array) -> Progress:
    """The progress, ready for these rows of shape (steps, ..., 1 + n). `start` has the first step's columns.

    A stable state may shrink a long way before it is first observed. Rounding errors shrink with it, and it stays flat.
    So an entry that is tiny beside its column's first size counts unless it is also tiny beside the size at its step.
    """
    rows, start, transitions = lax.stop_gradient((rows, start, transitions))
    squares, tolerance = rows.reshape(len(rows), -1, rows.shape[-1])[..., 1:] ** 2, rank_tolerance(rows.dtype) ** 2

    def move(basis: Array, x: tuple[Array, Array]) -> tuple[Array, Array]:
        transition, squares = x
        counts = squares > tolerance * column_size(basis, start.scale)
        return matmul(transition, basis), jnp.where(counts, squares, 0).max(0)

    largest = once(squares).max((0, 1))
    grows = progress.factor.flat & (largest > progress.largest)
    tiny = grows & (largest <= tolerance * column_size(start.basis, start.scale))
    largest = lax.cond(
        anywhere(tiny), lambda: scan(move, start.basis, (transitions, squares))[1].max(0), lambda: largest
    )
    largest, stride = jnp.maximum(progress.largest, largest), max(len(rows) // SAMPLES, 1)
    alive = (squares[stride // 2 :: stride] > (DIED_OUT * jnp.finfo(rows.dtype).eps) ** 2 * largest).any((1, 2))
    return progress._replace(largest=largest, steps=progress.steps + stride * alive.sum(dtype=rows.dtype))
