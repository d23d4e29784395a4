"""Binary outcomes and counts that depend on inputs."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.constraints import Real
from jaxssm.core.linalg import dot
from jaxssm.core.module import param
from jaxssm.emissions.base import Emission, Given, log_factorial, slope_features, width_of
from jaxssm.emissions.bernoulli import Bernoulli
from jaxssm.emissions.poisson import Poisson


class _GeneralizedLinear(Emission):
    """A plain family whose parameter is a function of weights @ inputs + bias."""

    weights: Any = param(Real(), "K m u")
    bias: Any = param(Real(), "K m")
    discrete: ClassVar[bool] = True

    def _at(self, given: Given) -> Emission:
        raise NotImplementedError

    def _linear(self, given: Given) -> Array:
        return dot(self.weights, given.inputs) + self.bias

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        return self._at(given).draw(key, state, given)

    def expectation(self, given: Given) -> Array:
        return self._at(given).expectation(given)

    def cdf(self, y: Array, given: Given) -> Array:
        return self._at(given).cdf(y, given)

    @classmethod
    def _with_bias(cls, bias: np.ndarray, inputs: Any) -> Self:
        return cls(np.zeros((*bias.shape, width_of(inputs, cls))), bias)


class LogisticRegression(_GeneralizedLinear):
    """Bernoulli outcomes with log-odds weights @ inputs + bias. The shapes are (K, m, u) and (K, m)."""

    support: ClassVar[str] = Bernoulli.support
    supports = Bernoulli.supports  # type: ignore[assignment]

    def log_density(self, y: Array, given: Given) -> Array:
        return jax.nn.log_sigmoid((2 * y - 1) * self._linear(given))

    def _at(self, given: Given) -> Emission:
        return Bernoulli(jax.nn.sigmoid(self._linear(given)))

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int) -> Self:
        probs = Bernoulli.pooled(y, inputs, num_states).probs
        return cls._with_bias(np.log(probs / (1 - probs)), inputs)

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        return slope_features(y, inputs)


class PoissonRegression(_GeneralizedLinear):
    """Poisson counts with log rate weights @ inputs + bias. The shapes are (K, m, u) and (K, m)."""

    support: ClassVar[str] = Poisson.support
    supports = Poisson.supports  # type: ignore[assignment]

    def log_density(self, y: Array, given: Given) -> Array:
        return y * self._linear(given) - jnp.exp(self._linear(given)) - log_factorial(y)

    def _at(self, given: Given) -> Emission:
        return Poisson(jnp.exp(self._linear(given)))

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int) -> Self:
        return cls._with_bias(np.log(Poisson.pooled(y, inputs, num_states).rate), inputs)

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        return slope_features(np.sqrt(y), inputs)
