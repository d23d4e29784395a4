"""The two arithmetics of the HMM recursions: rescaled probabilities, which are fast, and logarithms, which are safe.

Both have the same operations, so each recursion is written once.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import linalg
from jaxssm.core.derivatives import tangent_of
from jaxssm.core.hints import once
from jaxssm.core.loops import fold, piece_length, split


class _Number:
    def __getitem__(self, index: Any) -> Self:
        return jax.tree.map(lambda leaf: leaf[index], self)

    def zero(self) -> Self:
        return jax.tree.map(jnp.zeros_like, self)

    def one(self) -> Self:
        return self.of(jnp.ones((), jax.tree.leaves(self)[0].dtype))  # type: ignore[attr-defined]

    def where(self, mask: Array, other: Self) -> Self:
        return jax.tree.map(lambda a, b: jnp.where(mask, a, b), self, other)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Scaled(_Number):
    """Probabilities as they are. Where underflow could lose a state, `guarded` gives NaN."""

    value: Array

    @classmethod
    def of(cls, value: Array) -> Scaled:
        return cls(value)

    @classmethod
    def exp(cls, log: Array) -> Scaled:
        return cls(jnp.exp(once(log)))  # XLA vectorises it only when it stands alone

    def log(self) -> Array:
        return once(jnp.log(once(self.value.ravel()))).reshape(self.value.shape)  # short rows would be scalar code

    def __mul__(self, other: Scaled) -> Scaled:
        return Scaled(self.value * other.value)

    def __truediv__(self, other: Scaled) -> Scaled:
        return Scaled(self.value * (1 / other.value))

    def __matmul__(self, matrix: Scaled) -> Scaled:
        return Scaled(linalg.vecmat(self.value, matrix.value))

    def sum(self, axis: int) -> Scaled:
        return Scaled(jnp.expand_dims(linalg.reduce_axis(jnp.add, self.value, axis), axis))

    def outer_sum(self, other: Scaled) -> Array:
        return linalg.outer_sum(self.value[:, :, None], other.value[:, :, None])

    def guarded(self) -> Scaled:
        """NaN where the value is too small. Above that, underflow is harmless and 1 / value² is finite."""
        return Scaled(jnp.where(self.value > self._safe, self.value, jnp.nan))

    def alarm(self) -> Array:
        """For each lane of a (steps, 1) array: NaN if `guarded` gave any, and 0 otherwise."""
        return 0 * self.value.sum((0, 1))

    def padded(self) -> Scaled:
        """An upper bound, whatever underflowed on the way here."""
        return Scaled(self.value + self._padding)

    def unpadded(self) -> Scaled:
        """A posterior probability, with 0 where it may be nothing but padding."""
        return Scaled(jnp.where(self.value < self._padding / self._safe, tangent_of(self.value), self.value))

    @property
    def _safe(self) -> float:
        return 2 * math.sqrt(jnp.finfo(self.value.dtype).tiny)

    @property
    def _padding(self) -> float:
        return float(jnp.finfo(self.value.dtype).tiny / jnp.finfo(self.value.dtype).eps)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Logarithmic(_Number):
    """unit × exp(magnitude), where the unit is 1 or 0 and carries all the derivative.

    A plain logarithm has no derivative at probability 0. This form does: a zero keeps, as its magnitude, the size that
    it would have if the zeros behind it were perturbed.
    """

    magnitude: Array
    unit: Array

    @classmethod
    def of(cls, value: Array) -> Logarithmic:
        scale = lax.stop_gradient(jnp.where(value < jnp.finfo(value.dtype).tiny, 1, value))
        return cls(jnp.log(scale), value / scale)

    @classmethod
    def exp(cls, log: Array) -> Logarithmic:
        zero = log == -jnp.inf
        finite = jnp.where(zero, 0, log)
        return cls(lax.stop_gradient(finite), jnp.where(zero, 0, jnp.exp(tangent_of(finite))))

    @property
    def value(self) -> Array:
        largest = math.log(jnp.finfo(self.unit.dtype).max)
        return self.unit * jnp.exp(jnp.minimum(self.magnitude, jnp.where(self.unit == 0, largest / 2, largest - 1)))

    def log(self) -> Array:
        return self.magnitude + linalg.safe_log(self.unit)

    def __mul__(self, other: Logarithmic) -> Logarithmic:
        return Logarithmic(self.magnitude + other.magnitude, self.unit * other.unit)

    def __truediv__(self, other: Logarithmic) -> Logarithmic:
        return Logarithmic(self.magnitude - other.magnitude, self.unit / jnp.where(other.unit == 0, 1, other.unit))

    @functools.partial(jax.checkpoint, prevent_cse=False)  # or a derivative would keep K² terms for each step
    def __matmul__(self, matrix: Logarithmic) -> Logarithmic:
        return (self[:, None] * matrix).sum(0)[0]

    def sum(self, axis: int) -> Logarithmic:
        def reduce(combine: Any, x: Array) -> Array:
            return jnp.expand_dims(linalg.reduce_axis(combine, x, axis), axis)

        counted = (self.unit != 0) | (reduce(jnp.add, lax.stop_gradient(self.unit)) == 0)
        top = reduce(jnp.maximum, jnp.where(counted, self.magnitude, -jnp.inf))
        # The cap binds for zeros alone, and keeps their derivatives finite.
        weight = once(jnp.exp(jnp.minimum(self.magnitude - top, math.log(jnp.finfo(top.dtype).max) / 2)))
        total = reduce(jnp.add, jnp.where(counted, weight, 0))
        return Logarithmic(top + jnp.log(total), reduce(jnp.add, self.unit * weight) / total)

    def outer_sum(self, other: Logarithmic) -> Array:
        steps = len(self.unit)
        counted = jnp.ones((steps, *(1,) * self.unit.ndim), bool)

        def add_up(_: None, piece: tuple[Logarithmic, Logarithmic, Array]) -> tuple[None, Array]:
            a, b, counted = piece
            return None, jnp.where(counted, (a[:, :, None] * b[:, None]).value, 0).sum(0)

        return fold(add_up, None, split((self, other, counted), piece_length(steps, 32)), unroll=1)[1].sum(0)

    def alarm(self) -> Array:
        return jnp.zeros_like(self.unit[0, 0])

    def guarded(self) -> Logarithmic:
        return self

    padded = unpadded = guarded
