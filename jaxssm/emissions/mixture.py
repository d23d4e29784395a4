"""Gaussian mixtures."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core import covariance
from jaxssm.core.constraints import Covariance, Real, Simplex
from jaxssm.core.covariance import Diagonal
from jaxssm.core.linalg import reduce_axis, safe_log
from jaxssm.core.module import param
from jaxssm.core.regression import Regression
from jaxssm.core.statistics import Counts, Statistic
from jaxssm.emissions import normal
from jaxssm.emissions.base import Emission, Given, column_moments, tile
from jaxssm.emissions.gaussian import Gaussian, pooled_cov


class GaussianMixture(Emission):
    """In each state a mixture of C Gaussians, with `weights` of shape (K, C) and `mean` of shape (K, C, m).

    `cov` is (K, C, m, m), or any form that `Gaussian` takes with the component axis after the state's.
    """

    weights: Any = param(Simplex(), "K C")
    mean: Any = param(Real(), "K C m")
    cov: Any = param(Covariance(definite=True), "K C m m")

    @property
    def _is_mixture(self) -> bool:
        return True

    def _components(self) -> Gaussian:
        """All K × C of them, as the states of one family."""
        cov = covariance.compact(self.cov, self.mean.shape[2])
        cov = jnp.broadcast_to(cov, (*self.weights.shape, *cov.shape[2:])).reshape(-1, *cov.shape[2:])
        return Gaussian(self.mean.reshape(len(cov), -1), Diagonal(cov) if covariance.is_diagonal(self.cov) else cov)

    def _by_state(self, flat: Array, axis: int = 0) -> Array:
        return flat.reshape(*flat.shape[:axis], *self.weights.shape, *flat.shape[axis + 1 :])

    def _log_joint(self, y: Array, given: Given) -> Array:
        return self._by_state(self._components().log_prob(y, given), 1) + safe_log(self.weights)

    def log_density(self, y: Array, given: Given) -> Array:
        return self.log_prob(y[None], given)[0]

    def log_prob(self, y: Array, given: Given) -> Array:
        return _log_sum(self._log_joint(y, given))

    def statistics(self, y: Array, weights: Array, given: Given) -> list[Statistic]:
        joint = self._log_joint(y, given)
        shares = (weights * ~jnp.isnan(y).all(1, keepdims=True))[..., None] * jnp.exp(
            joint - _log_sum(joint)[..., None]
        )
        moments = normal.moments(self._components()._normal(y, given), shares.reshape(len(y), -1))
        return [
            Counts(("weights",), shares.sum(0)),
            Regression.of(self, ("mean", "cov"), *map(self._by_state, moments)),
        ]

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        component_key, value_key = jax.random.split(key)
        component = jax.random.categorical(component_key, jnp.log(self.weights[state]))
        return self._components().draw(value_key, state * self.weights.shape[1] + component, given)

    def expectation(self, given: Given) -> Array:
        return (self.weights[..., None] * self.mean).sum(1)

    def cdf(self, y: Array, given: Given) -> Array:
        return (self.weights[..., None] * self._by_state(self._components().cdf(y, given))).sum(1)

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int, components: int = 2, cov: str = "full") -> Self:
        mean, variance = column_moments(y)
        offsets = np.linspace(-0.5, 0.5, components)[:, None] * np.sqrt(variance)  # equal components would never part
        weights = np.full((num_states, components), 1 / components)
        return cls(weights, tile(mean + offsets, num_states), pooled_cov(cov, variance, num_states, components))

    def _floors(self, floor: Array) -> dict[str, Array]:
        return covariance.floors(self.cov, "cov", floor)


def _log_sum(terms: Array) -> Array:
    top = reduce_axis(jnp.maximum, jax.lax.stop_gradient(terms), 2)
    return top + jnp.log(reduce_axis(jnp.add, jnp.exp(terms - top[..., None]), 2))
