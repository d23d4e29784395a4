"""Binary outcomes."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.constraints import Interval
from jaxssm.core.linalg import safe_log
from jaxssm.core.module import param
from jaxssm.core.statistics import Keep
from jaxssm.emissions.base import Given, column_moments, tile
from jaxssm.emissions.exponential import ExponentialFamily


class Bernoulli(ExponentialFamily):
    """Independent outcomes that are 1 with the probabilities `probs`, of shape (K, m), and otherwise 0."""

    probs: Any = param(Interval(), "K m")
    support: ClassVar[str] = "0 or 1"
    discrete: ClassVar[bool] = True

    def sufficient(self, y: Array) -> list[Array]:
        return [1 - y, y]

    def natural(self) -> list[Array]:
        return [safe_log(1 - self.probs), safe_log(self.probs)]

    def solve(self, sums: list[Array], keep: Keep) -> None:
        zeros, ones = sums
        keep("probs", ones / (zeros + ones), zeros + ones)

    def supports(self, y: Any) -> Any:
        return (y == 0) | (y == 1)

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        return jax.random.bernoulli(key, self.probs[state]).astype(jnp.int32)

    def expectation(self, given: Given) -> Array:
        return self.probs

    def cdf(self, y: Array, given: Given) -> Array:
        return jnp.where(y < 0, 0, jnp.where(y < 1, 1 - self.probs, 1))

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int) -> Self:
        return cls(tile(np.clip(column_moments(y)[0], 0.01, 0.99), num_states))
