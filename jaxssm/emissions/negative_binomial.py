"""Overdispersed counts."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, gammaln

from jaxssm.core.constraints import Positive, TailWeight
from jaxssm.core.module import param
from jaxssm.emissions.base import Emission, Given, column_moments, is_count, log_factorial, tile


class NegativeBinomial(Emission):
    """Independent counts with the variance mean + mean² / dispersion. Both fields have the shape (K, m)."""

    mean: Any = param(Positive(), "K m")
    dispersion: Any = param(TailWeight(), "K m")
    support: ClassVar[str] = "counts, which are whole and not negative"
    discrete: ClassVar[bool] = True

    def log_density(self, y: Array, given: Given) -> Array:
        r = self.dispersion
        # log Γ(y + r) − log Γ(r) − y log r, by Stirling's series where the difference would cancel
        large = jnp.maximum(r, 20)
        series = (y + large - 0.5) * jnp.log1p(y / large) - y + _stirling_error(y + large) - _stirling_error(large)
        rising = jnp.where(r > 20, series, gammaln(y + r) - gammaln(r) - y * jnp.log(r))
        return rising + y * jnp.log(self.mean) - log_factorial(y) - (y + r) * jnp.log1p(self.mean / r)

    def supports(self, y: Any) -> Any:
        return is_count(y)

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        rate_key, count_key = jax.random.split(key)
        r = self.dispersion[state]
        return jax.random.poisson(count_key, jax.random.gamma(rate_key, r, dtype=r.dtype) * self.mean[state] / r)

    def expectation(self, given: Given) -> Array:
        return self.mean

    def cdf(self, y: Array, given: Given) -> Array:
        success = self.dispersion / (self.dispersion + self.mean)
        return jnp.where(y < 0, 0, betainc(self.dispersion, jnp.floor(jnp.maximum(y, 0)) + 1, success))

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int) -> Self:
        mean, variance = column_moments(y)
        mean = mean + 1 / len(y)
        return cls(tile(mean, num_states), tile(mean**2 / np.maximum(variance - mean, 0.1 * mean), num_states))

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        return np.sqrt(y)


def _stirling_error(x: Array) -> Array:
    inverse = 1 / x
    return inverse / 12 - inverse**3 / 360 + inverse**5 / 1260 - inverse**7 / 1680
