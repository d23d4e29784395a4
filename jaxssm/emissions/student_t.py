"""Measurements with outliers."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import betainc, gammaln

from jaxssm.core.constraints import Positive, Real, TailWeight
from jaxssm.core.linalg import LOG_2PI
from jaxssm.core.module import param
from jaxssm.emissions.base import Emission, Given, column_moments, tile


class StudentT(Emission):
    """Independent Student-t variables with `dof` degrees of freedom. All fields have the shape (K, m)."""

    location: Any = param(Real(), "K m")
    scale: Any = param(Positive(), "K m")
    dof: Any = param(TailWeight(), "K m")

    def log_density(self, y: Array, given: Given) -> Array:
        half = self.dof / 2
        # log Γ(h + ½) − log Γ(h) − ½ log h, by its expansion where the difference would cancel
        excess = jnp.where(
            half > 200, -1 / (8 * half) + 1 / (192 * half**3), gammaln(half + 0.5) - gammaln(half) - 0.5 * jnp.log(half)
        )
        return (
            excess
            - 0.5 * LOG_2PI
            - jnp.log(self.scale)
            - (half + 0.5) * jnp.log1p(((y - self.location) / self.scale) ** 2 / self.dof)
        )

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        return self.location[state] + self.scale[state] * jax.random.t(
            key, self.dof[state], self.dof.shape[1:], self.dof.dtype
        )

    def expectation(self, given: Given) -> Array:
        return self.location

    def cdf(self, y: Array, given: Given) -> Array:
        z = (y - self.location) / self.scale
        tail = 0.5 * betainc(self.dof / 2, 0.5, self.dof / (self.dof + z**2))
        return jnp.where(z < 0, tail, 1 - tail)

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int) -> Self:
        mean, variance = column_moments(y)
        return cls(
            tile(mean, num_states), tile(np.sqrt(variance), num_states), tile(np.full_like(mean, 10), num_states)
        )

    def _floors(self, floor: Array) -> dict[str, Array]:
        return {"scale": floor**0.5}
