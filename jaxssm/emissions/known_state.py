"""Labels, for data whose states are known at some steps."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.module import static
from jaxssm.core.statistics import Statistic
from jaxssm.emissions.base import Emission, Given, is_count


class KnownState(Emission):
    """A column that holds the state itself where it is known, and NaN elsewhere. Put it in a `Product`."""

    states: int = static()
    discrete: ClassVar[bool] = True

    @property
    def support(self) -> str:  # type: ignore[override]
        return f"the states 0 to {self.states - 1}"

    @property
    def num_states(self) -> int:
        return self.states

    @property
    def channels(self) -> int:
        return 1

    def log_density(self, y: Array, given: Given) -> Array:
        return jnp.where(jnp.arange(self.states) == y, jnp.zeros_like(y), -jnp.inf)

    def statistics(self, y: Array, weights: Array, given: Given) -> list[Statistic]:
        return []

    def supports(self, y: Any) -> Any:
        return is_count(y) & (y < self.states)

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        return state[None]

    def expectation(self, given: Given) -> Array:
        return jnp.arange(self.states)[:, None]

    def cdf(self, y: Array, given: Given) -> Array:
        return (self.expectation(given) <= y).astype(y.dtype)

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int) -> Self:
        return cls(num_states)

    def _known_states(self, y: np.ndarray) -> np.ndarray:
        return y[:, 0]

    @property
    def _exchangeable(self) -> bool:
        return False
