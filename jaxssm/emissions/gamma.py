"""Positive amounts, such as step lengths."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import digamma, gammainc, gammaln, polygamma

from jaxssm.core.constraints import Interval, Positive, TailWeight
from jaxssm.core.linalg import safe_log
from jaxssm.core.module import param
from jaxssm.core.statistics import Keep
from jaxssm.emissions.base import Given, column_moments, tile
from jaxssm.emissions.exponential import ExponentialFamily

LARGEST_SHAPE = 1e12


class Gamma(ExponentialFamily):
    """Independent gamma variables with the variance mean² / shape. All fields have the shape (K, m).

    With `zero_mass`, a value is exactly 0 with that probability, and `mean` is the mean of the others.
    """

    mean: Any = param(Positive(), "K m")
    shape: Any = param(TailWeight(largest=LARGEST_SHAPE), "K m")
    zero_mass: Any = param(Interval(), "K m", default=None)

    @property
    def support(self) -> str:  # type: ignore[override]
        return "values above 0 (or at 0 with a zero_mass)" if self.zero_mass is None else "values of at least 0"

    @property
    def _mass(self) -> Array:
        return jnp.zeros_like(self.mean) if self.zero_mass is None else self.zero_mass

    def sufficient(self, y: Array) -> list[Array]:
        return [(y == 0).astype(y.dtype), (y != 0).astype(y.dtype), y, jnp.log(jnp.where(y == 0, 1, y))]

    def natural(self) -> list[Array]:
        rate = self.shape / self.mean
        return [
            safe_log(self._mass),
            safe_log(1 - self._mass) + self.shape * jnp.log(rate) - gammaln(self.shape),
            -rate,
            self.shape - 1,
        ]

    def solve(self, sums: list[Array], keep: Keep) -> None:
        zeros, count, total, log_total = sums
        if self.zero_mass is not None:
            keep("zero_mass", zeros / (zeros + count), zeros + count)
        mean = keep("mean", total / count, count)
        # Solve log(shape) − ψ(shape) = gap by Newton's method on 1 / shape, in which it is nearly linear.
        gap = jnp.maximum(jnp.log(mean) + (total / mean - log_total) / count - 1, 0.5 / LARGEST_SHAPE)

        def newton(_: Array, a: Array) -> Array:
            return jnp.where(a > 1e3, a, 1 / (1 / a + (jnp.log(a) - digamma(a) - gap) / (a - a**2 * polygamma(1, a))))

        keep(
            "shape",
            jax.lax.fori_loop(0, 5, newton, (3 - gap + jnp.sqrt((gap - 3) ** 2 + 24 * gap)) / (12 * gap)),
            count,
        )

    def supports(self, y: Any) -> Any:
        return y > 0 if self.zero_mass is None else y >= 0

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        zero_key, amount_key = jax.random.split(key)
        amount = (
            jax.random.gamma(amount_key, self.shape[state], dtype=self.mean.dtype) * (self.mean / self.shape)[state]
        )
        return jnp.where(jax.random.bernoulli(zero_key, self._mass[state]), 0, amount)

    def expectation(self, given: Given) -> Array:
        return (1 - self._mass) * self.mean

    def cdf(self, y: Array, given: Given) -> Array:
        return jnp.where(
            y < 0, 0, self._mass + (1 - self._mass) * gammainc(self.shape, jnp.maximum(y, 0) * self.shape / self.mean)
        )

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int) -> Self:
        """It has a mass at zero if the data has zeros."""
        mean, variance = column_moments(np.where(y > 0, y, np.nan))
        mean, zeros = np.where(mean > 0, mean, 1), np.minimum((y == 0).mean(0), 0.99)
        return cls(
            tile(mean, num_states),
            tile(mean**2 / variance, num_states),
            tile(zeros, num_states) if zeros.any() else None,
        )

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        return np.cbrt(y)
