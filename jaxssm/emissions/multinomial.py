"""Counts that share out a total."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc

from jaxssm.core.constraints import Simplex
from jaxssm.core.linalg import dot, reciprocal, reduce_axis
from jaxssm.core.module import param, static
from jaxssm.core.routes import anywhere
from jaxssm.core.statistics import Counts, Statistic
from jaxssm.emissions.base import Emission, Given, column_moments, is_count, log_factorial, tile


class Multinomial(Emission):
    """Counts of m categories given their total, with `probs` of shape (K, m).

    If some counts are missing, the others are taken given their own total. Only sampling and forecasts use `trials`.
    """

    probs: Any = param(Simplex(), "K m")
    trials: int = static(default=1)
    support: ClassVar[str] = "counts, which are whole and not negative"
    discrete: ClassVar[bool] = True

    def log_density(self, y: Array, given: Given) -> Array:
        return self.log_prob(y[None], given)[0]

    def log_prob(self, y: Array, given: Given) -> Array:
        counts, total, missed = self._split(y)
        arrangements = log_factorial(total) - reduce_axis(jnp.add, log_factorial(counts), 1)[:, None]
        possible = dot(counts, (self.probs == 0).T.astype(y.dtype)) == 0
        log_probs = jnp.log(jnp.where(self.probs == 0, 1, self.probs))
        log_share = jax.lax.cond(
            anywhere(jnp.isnan(y.sum())),
            lambda: jnp.log1p(-jnp.where(possible & (total > 0), missed, 0)),
            lambda: jnp.zeros_like(missed),
        )
        conditional = dot(counts, log_probs.T) - total * log_share
        return jnp.where(possible, conditional, -jnp.inf) + arrangements + self._outside_support(y)

    def statistics(self, y: Array, weights: Array, given: Given) -> list[Statistic]:
        counts, total, missed = self._split(y)
        trials = weights * total * reciprocal(1 - missed, missed < 1)  # expected, in all categories
        return [Counts(("probs",), dot(weights.T, counts) + self.probs * dot(trials.T, jnp.isnan(y).astype(y.dtype)))]

    def supports(self, y: Any) -> Any:
        return is_count(y)

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        return jax.random.multinomial(key, self.trials, self.probs[state]).astype(jnp.int32)

    def expectation(self, given: Given) -> Array:
        return self.trials * self.probs

    def cdf(self, y: Array, given: Given) -> Array:
        return _binomial_cdf(y, self.trials, self.probs)

    def _mid_quantile(self, y: Array, given: Given) -> Array:
        probs = self.probs / jnp.where(jnp.isnan(y), 0, self.probs).sum(1, keepdims=True)
        return (_binomial_cdf(y, jnp.nansum(y), probs) + _binomial_cdf(y - 1, jnp.nansum(y), probs)) / 2

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int) -> Self:
        mean = np.abs(column_moments(y)[0]) + 1 / len(y)
        return cls(tile(mean / mean.sum(), num_states), max(round(mean.sum()), 1))

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        return np.sqrt(y / np.maximum(np.nansum(y, 1, keepdims=True), 1))

    def _split(self, y: Array) -> tuple[Array, Array, Array]:
        """The observed counts, their total, and each state's probability of the missing categories."""
        counts = jnp.where(jnp.isnan(y), 0, y)
        return counts, reduce_axis(jnp.add, counts, 1)[:, None], dot(jnp.isnan(y).astype(y.dtype), self.probs.T)


def _binomial_cdf(y: Array, trials: Any, probs: Array) -> Array:
    count = jnp.floor(jnp.clip(y, 0, trials - 1))
    return jnp.where(y < 0, 0, jnp.where(y < trials, betainc(trials - count, count + 1, 1 - probs), 1))
