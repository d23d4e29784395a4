"""Angles."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import i0e, i1e

from jaxssm.core.constraints import Positive, Real
from jaxssm.core.linalg import LOG_2PI, dot
from jaxssm.core.module import param
from jaxssm.core.statistics import Keep
from jaxssm.emissions.base import Given, tile
from jaxssm.emissions.exponential import ExponentialFamily

LARGEST_CONCENTRATION = 1e12


class VonMises(ExponentialFamily):
    """Independent angles in radians. Both fields have the shape (K, m). Forecasts and draws lie in [−π, π]."""

    mean: Any = param(Real(), "K m")
    concentration: Any = param(Positive(zero=True), "K m")

    def sufficient(self, y: Array) -> list[Array]:
        return [jnp.ones_like(y), jnp.cos(y), jnp.sin(y)]

    def natural(self) -> list[Array]:
        kappa = self.concentration
        return [-kappa - jnp.log(i0e(kappa)) - LOG_2PI, kappa * jnp.cos(self.mean), kappa * jnp.sin(self.mean)]

    def solve(self, sums: list[Array], keep: Keep) -> None:
        count, cosines, sines = sums
        mean = keep("mean", jnp.arctan2(sines, cosines), count)
        resultant = (cosines * jnp.cos(mean) + sines * jnp.sin(mean)) / count
        spread = jnp.clip(1 - resultant, 0.5 / LARGEST_CONCENTRATION, 1 - jnp.finfo(count.dtype).eps)

        def newton(_: Array, kappa: Array) -> Array:  # for I₁(κ) / I₀(κ) = 1 − spread
            ratio = i1e(kappa) / i0e(kappa)
            return jnp.where(
                kappa > 1e3, 0.5 / spread + 0.25, kappa - (ratio - 1 + spread) / (1 - ratio / kappa - ratio**2)
            )

        start = (1 - spread) * (1 + 1 / (spread * (2 - spread)))
        keep("concentration", jax.lax.fori_loop(0, 5, newton, start), count)

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        target = jax.random.uniform(key, self.mean.shape[1:], self.mean.dtype, -0.5, 0.5)

        def newton(_: Array, angle: Array) -> Array:  # the mass is concave away from the mean, so this never overshoots
            kappa = self.concentration[state]
            return angle + (target - _mass_from_mean(angle, kappa)) / _density(angle, kappa)

        return _wrap(self.mean[state] + jax.lax.fori_loop(0, 16, newton, jnp.zeros_like(target)))

    def expectation(self, given: Given) -> Array:
        return _wrap(self.mean)

    def cdf(self, y: Array, given: Given) -> Array:
        def unwound(angle: Array) -> Array:
            return _mass_from_mean(_wrap(angle), self.concentration) + jnp.round((angle - _wrap(angle)) / (2 * np.pi))

        return unwound(jnp.clip(y, -np.pi, np.pi) - self.mean) - unwound(-np.pi - self.mean)

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int) -> Self:
        mean = np.arctan2(np.nansum(np.sin(y), 0), np.nansum(np.cos(y), 0))
        return cls(tile(mean, num_states), tile(np.ones_like(mean), num_states))

    def _mid_quantile(self, y: Array, given: Given) -> Array:
        return self.cdf(_wrap(y), given)

    def _mixed(self, probs: Array, means: Array) -> Array:
        return jnp.angle(dot(probs, i1e(self.concentration) / i0e(self.concentration) * jnp.exp(1j * means)))

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        return np.hstack([np.cos(y), np.sin(y)])


def _wrap(angle: Array) -> Array:
    return (angle + np.pi) % (2 * np.pi) - np.pi


def _density(angle: Array, kappa: Array) -> Array:
    return jnp.exp(-2 * kappa * jnp.sin(angle / 2) ** 2) / (2 * np.pi * i0e(kappa))


def _mass_from_mean(angle: Array, kappa: Array) -> Array:
    """By Gauss-Legendre quadrature, over the range where the density is above rounding."""
    nodes, weights = (rule.astype(angle.dtype) for rule in np.polynomial.legendre.leggauss(32))
    half = jnp.clip(angle, -12 / jnp.sqrt(kappa), 12 / jnp.sqrt(kappa)) / 2
    return half * (weights * _density(half[..., None] * (1 + nodes), kappa[..., None])).sum(-1)
