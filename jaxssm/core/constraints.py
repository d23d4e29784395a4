"""The domains of parameters: what a valid value is, and which coordinates a fitter may move it by.

Coordinates are local: they have the value's shape and are 0 at the value. Where a domain has an edge, such as a
variance of 0, they square their way to it. An optimum on the edge is then an ordinary smooth maximum, where a logarithm
would have it at infinity.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.arrays import first_true, namespace
from jaxssm.core.hints import count_true, once
from jaxssm.core.linalg import dot, psd_factor, root, stacked_ldl

BELOW_FLOOR = 0.999  # coordinates stop just under the floor, so that a value which EM left on it can still move
SUM_TOLERANCE = 5e-5  # allows for float32 rounding


@dataclass(frozen=True)
class Real:
    """Any finite number. The base of the other constraints."""

    has_units: ClassVar[bool] = True  # whether the coordinates do
    needs: ClassVar[str] = "finite"

    def allows(self, value: Any) -> Any:
        """Which entries are in the domain."""
        return abs(value) < np.inf

    def holds(self, value: Array) -> Array:
        """The test for traced values."""
        value = once(jnp.ravel(value)).reshape(jnp.shape(value))  # short rows would be scalar code
        return count_true(~self.allows(value).ravel()) == 0

    def check(self, name: str, value: np.ndarray) -> None:
        """The test for concrete values."""
        if not (allowed := self.allows(value)).all():
            where = first_true(~allowed)
            raise ValueError(
                f"{entry_name(name, where)} is {value[where]:g}, but must be {self.needs}{self.hint(value)}"
            )

    def hint(self, value: np.ndarray) -> str:
        return ""

    def free(self, value: Any, wanted: Any) -> Any:
        """The entries that a fit changes, of those the user left free."""
        return wanted

    def coordinates(self, value: Array, free: Array) -> Array:
        """Which coordinates count: one for each degree of freedom."""
        return free

    def move(self, value: Array, step: Array, free: Array, floor: Any, entrywise: bool) -> Array:
        """The value at the given coordinates. `entrywise` says that the user froze some entries."""
        return value + step

    def room(self, value: Array) -> Array:
        """The distance along each coordinate to the edge of the domain."""
        return jnp.full_like(value, jnp.inf)

    def project(self, value: Array, floor: Any) -> Array:
        """Bring an M-step's estimate back inside the domain."""
        return value


@dataclass(frozen=True)
class Positive(Real):
    """Above 0, or with `zero`, at least 0. An entry that starts at 0 stays there."""

    zero: bool = False
    has_units: ClassVar[bool] = False

    @property
    def needs(self) -> str:  # type: ignore[override]
        return "finite and " + ("at least 0" if self.zero else "above 0")

    def allows(self, value: Any) -> Any:
        return (value < np.inf) & (value >= 0 if self.zero else value > 0)

    def free(self, value: Any, wanted: Any) -> Any:
        return wanted & (value != 0)

    def move(self, value: Array, step: Array, free: Array, floor: Any, entrywise: bool) -> Array:
        return BELOW_FLOOR * floor + jnp.maximum(value - BELOW_FLOOR * floor, 1e-9 * floor) * (1 + step) ** 2

    def room(self, value: Array) -> Array:
        return jnp.ones_like(value)

    def project(self, value: Array, floor: Any) -> Array:
        return jnp.maximum(value, floor)


@dataclass(frozen=True)
class TailWeight(Positive):
    """A positive number, such as degrees of freedom, whose optimum may be at infinity. Fits stop at `largest`."""

    largest: float = 1e6

    def move(self, value: Array, step: Array, free: Array, floor: Any, entrywise: bool) -> Array:
        return 1 / super().move(1 / value, step, free, 1 / self.largest, entrywise)


@dataclass(frozen=True)
class Interval(Real):
    """Between two bounds, both included."""

    low: float = 0.0
    high: float = 1.0
    has_units: ClassVar[bool] = False

    @property
    def needs(self) -> str:  # type: ignore[override]
        return f"between {self.low:g} and {self.high:g}"

    def allows(self, value: Any) -> Any:
        return (value >= self.low) & (value <= self.high)

    def free(self, value: Any, wanted: Any) -> Any:
        return wanted & (value != self.low) & (value != self.high)

    def move(self, value: Array, step: Array, free: Array, floor: Any, entrywise: bool) -> Array:
        return self.low + (self.high - self.low) * jnp.sin(self._angle(value) + step) ** 2

    def room(self, value: Array) -> Array:
        return jnp.minimum(self._angle(value), np.pi / 2 - self._angle(value))

    def _angle(self, value: Array) -> Array:
        return jnp.arctan2(root(value - self.low), root(self.high - value))


@dataclass(frozen=True)
class Period(Real):
    """The length of a cycle, which is above 2 steps. The coordinate moves its frequency."""

    has_units: ClassVar[bool] = False
    needs: ClassVar[str] = "finite and above 2"

    def allows(self, value: Any) -> Any:
        return (value > 2) & (value < np.inf)

    def move(self, value: Array, step: Array, free: Array, floor: Any, entrywise: bool) -> Array:
        return 1 / Interval(1e-7, 0.4999).move(1 / value, step, free, floor, entrywise)


@dataclass(frozen=True)
class Simplex(Real):
    """Probabilities that sum to 1 along the last axis. Zeros are structural: a fit leaves them."""

    normalized: bool = True
    has_units: ClassVar[bool] = False
    needs: ClassVar[str] = "a probability"

    def allows(self, value: Any) -> Any:
        return (value >= 0) & (value < np.inf)

    def hint(self, value: np.ndarray) -> str:
        return ". These look like log-probabilities: pass their exponentials" if (value <= 0).all() else ""

    def check(self, name: str, value: np.ndarray) -> None:
        super().check(name, value)
        sums = value.sum(-1, dtype=float)
        if self.normalized and (wrong := np.abs(sums - 1) > SUM_TOLERANCE).any():
            transposed = value.ndim > 1 and np.allclose(value.sum(-2), 1, atol=SUM_TOLERANCE)
            hint = ". Its columns do sum to 1: pass its transpose" if transposed else ""
            raise ValueError(
                f"{entry_name(name, first_true(wrong))} sums to {sums[wrong][0]:.6g}, but must sum to 1{hint}"
            )

    def free(self, value: Any, wanted: Any) -> Any:
        wanted = wanted & (value != 0)
        return wanted & (wanted.sum(-1, keepdims=True) > 1)

    def coordinates(self, value: Array, free: Array) -> Array:
        xp = namespace((value, free))
        return free & (xp.arange(value.shape[-1]) != xp.argmax(xp.where(free, value, -1), -1, keepdims=True))

    def move(self, value: Array, step: Array, free: Array, floor: Any, entrywise: bool) -> Array:
        return share_out(value, (root(value) + step) ** 2, free)

    def room(self, value: Array) -> Array:
        return root(value)

    def project(self, value: Array, floor: Any) -> Array:
        return jnp.maximum(value, floor)


@dataclass(frozen=True)
class Covariance(Real):
    """Symmetric and positive semi-definite in the last two axes, or with `definite`, positive definite."""

    definite: bool = False
    has_units: ClassVar[bool] = False

    def holds(self, value: Array) -> Array:
        variances = jnp.diagonal(value, axis1=-2, axis2=-1)
        if value.shape[-1] == 1:
            return self.diagonal.holds(variances)
        slack = 0 if self.definite else jnp.finfo(value.dtype).eps ** 0.5
        loaded = (
            value
            + jnp.eye(value.shape[-1], dtype=value.dtype) * jnp.where(variances == 0, 1, slack * variances)[..., None]
        )
        return self.diagonal.holds(variances) & jnp.isfinite(jnp.linalg.cholesky(loaded)).all()

    def check(self, name: str, value: np.ndarray) -> None:
        super().check(name, value)
        variances = np.diagonal(value, axis1=-2, axis2=-1).astype(float)
        if not (allowed := self.diagonal.allows(variances)).all():
            where = first_true(~allowed)
            entry = entry_name(name, (*where, where[-1]))
            raise ValueError(f"{name} must be {self._kind}, but the variance {entry} is {variances[where]:g}")
        scale = np.sqrt(np.where(variances > 0, variances, 1e-300))
        correlation = np.clip(value / scale[..., None] / scale[..., None, :], -1e6, 1e6)
        if (lopsided := np.abs(correlation - correlation.mT) > SUM_TOLERANCE).any():
            *lead, i, j = first_true(lopsided)
            entries = (f"{entry_name(name, where)} is {value[where]:g}" for where in ((*lead, i, j), (*lead, j, i)))
            raise ValueError(f"{name} must be symmetric, but {' and '.join(entries)}")
        lowest = np.linalg.eigvalsh(correlation)[..., 0]
        rounding = value.shape[-1] * np.finfo(value.dtype).eps
        if (wrong := lowest < (rounding if self.definite else -np.sqrt(rounding))).any():
            fault = "singular" if abs(lowest[wrong][0]) < np.sqrt(rounding) else "indefinite"
            raise ValueError(
                f"{entry_name(name, first_true(wrong))} must be {self._kind}, but is {fault}: "
                f"its correlation matrix has the eigenvalue {lowest[wrong][0]:.3g}"
            )

    @property
    def diagonal(self) -> Positive:
        return Positive(zero=not self.definite)

    @property
    def _kind(self) -> str:
        return "positive definite" if self.definite else "positive semi-definite"

    def free(self, value: Any, wanted: Any) -> Any:
        varies = namespace(value).diagonal(value, axis1=-2, axis2=-1) != 0
        return wanted & wanted.mT & varies[..., None] & varies[..., None, :]

    def coordinates(self, value: Array, free: Array) -> Array:
        return namespace(free).tril(free)

    def move(self, value: Array, step: Array, free: Array, floor: Any, entrywise: bool) -> Array:
        eye = jnp.eye(value.shape[-1], dtype=value.dtype)
        variances = jnp.diagonal(value, axis1=-2, axis2=-1)
        stretch = 1 + jnp.diagonal(step, axis1=-2, axis2=-1)
        shear = jnp.tril(step, -1) * root(variances)[..., None]
        floor = eye * floor * (variances != 0)[..., None]
        if entrywise:
            shear *= root(variances)[..., None, :]
            moved = jnp.where(
                free, floor + (value - floor + shear + shear.mT) * stretch[..., None] * stretch[..., None, :], value
            )
            return moved * jnp.where(self.holds(moved), 1, jnp.nan)
        factor = psd_factor(value - BELOW_FLOOR * floor) * jnp.where(eye > 0, stretch[..., None], 1) + shear
        return BELOW_FLOOR * floor + dot(factor, factor.mT)

    def room(self, value: Array) -> Array:
        return jnp.where(jnp.eye(value.shape[-1], dtype=bool), jnp.ones_like(value), jnp.inf)

    def project(self, value: Array, floor: Any) -> Array:
        """Raise each conditional variance to the floor, and to what the precision can tell from zero."""
        value = 0.5 * (value + value.mT)
        lower, pivots, _ = stacked_ldl(value)
        resolution = 64 * value.shape[-1] * jnp.finfo(value.dtype).eps * jnp.diagonal(value, axis1=-2, axis2=-1)
        least = jnp.maximum(floor, resolution if self.definite else 0)
        mended = dot(lower * jnp.maximum(pivots, least)[..., None, :], lower.mT)
        return jnp.where((pivots > least).all(-1)[..., None, None], value, 0.5 * (mended + mended.mT))


@dataclass(frozen=True)
class Stable(Real):
    """Coefficients c for which 1 − sign · Σ c_k xᵏ has no root inside the unit circle.

    The sign is 1 for a stationary autoregression and −1 for an invertible moving average. The coordinates move the
    partial autocorrelations, which range freely between −1 and 1.
    """

    sign: int = 1
    has_units: ClassVar[bool] = False

    def allows(self, value: Any) -> Any:
        partial = abs(self._partial_autocorrelations(value))
        return (partial < 1) if self.sign > 0 else (partial <= 1)

    def check(self, name: str, value: np.ndarray) -> None:
        if not self.allows(value).all():
            raise ValueError(f"{name} is {value}, which is not {'stationary' if self.sign > 0 else 'invertible'}")

    def move(self, value: Array, step: Array, free: Array, floor: Any, entrywise: bool) -> Array:
        if entrywise:
            return (value + step) * jnp.where(self.holds(value + step), 1, jnp.nan)
        limit = 1 - jnp.finfo(value.dtype).eps ** 0.75
        partials = limit * jnp.sin(jnp.arcsin(jnp.clip(self._partial_autocorrelations(value) / limit, -1, 1)) + step)
        coefficients = partials[:0]
        for partial in partials:  # Durbin-Levinson
            coefficients = jnp.append(coefficients - partial * coefficients[::-1], partial)
        return self.sign * coefficients

    def room(self, value: Array) -> Array:
        return jnp.arccos(jnp.minimum(jnp.abs(self._partial_autocorrelations(value)), 1))

    def _partial_autocorrelations(self, value: Any) -> Any:
        xp, coefficients, partials = namespace(value), self.sign * value, value[:0]
        while len(coefficients):
            last, rest = coefficients[-1], coefficients[:-1]
            partials = xp.concatenate([last[None], partials])
            coefficients = (rest + last * rest[::-1]) / xp.where(abs(last) == 1, 1, 1 - last**2)
        return partials


def share_out(value: Array, shares: Array, free: Array, least_total: float = 0) -> Array:
    """Divide the probability that frozen entries leave among the free ones. A row with no shares stays as it is."""
    shares = jnp.where(free, shares, 0)
    total = shares.sum(-1, keepdims=True)
    mass = jnp.maximum(1 - jnp.where(free, 0, value).sum(-1, keepdims=True), 0)
    empty = total <= least_total
    return jnp.where(free & ~empty, mass * (shares / jnp.where(empty, 1, total)), value)


def entry_name(name: str, index: tuple[Any, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name
