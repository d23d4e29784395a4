"""Poisson counts."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import gammaincc

from jaxssm.core.constraints import Positive
from jaxssm.core.linalg import safe_log
from jaxssm.core.module import param
from jaxssm.core.statistics import Keep
from jaxssm.emissions.base import Given, column_moments, is_count, log_factorial, tile
from jaxssm.emissions.exponential import ExponentialFamily


class Poisson(ExponentialFamily):
    """Independent counts, with `rate` of shape (K, m)."""

    rate: Any = param(Positive(zero=True), "K m")
    support: ClassVar[str] = "counts, which are whole and not negative"
    discrete: ClassVar[bool] = True

    def sufficient(self, y: Array) -> list[Array]:
        return [jnp.ones_like(y), y]

    def natural(self) -> list[Array]:
        return [-jnp.asarray(self.rate), safe_log(self.rate)]

    def log_base(self, y: Array) -> Array:
        return -log_factorial(y)

    def solve(self, sums: list[Array], keep: Keep) -> None:
        count, total = sums
        keep("rate", total / count, count)

    def supports(self, y: Any) -> Any:
        return is_count(y)

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        return jax.random.poisson(key, self.rate[state])

    def expectation(self, given: Given) -> Array:
        return self.rate

    def cdf(self, y: Array, given: Given) -> Array:
        return jnp.where(y < 0, 0, gammaincc(jnp.floor(jnp.maximum(y, 0)) + 1, self.rate))

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int) -> Self:
        return cls(tile(column_moments(y)[0] + 1 / len(y), num_states))

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        return np.sqrt(y)
