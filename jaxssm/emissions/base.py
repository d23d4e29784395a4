"""What an emission family is, and what it gets for free."""

import functools
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.scipy.special import gammaln

from jaxssm.core.checks import axis_sizes
from jaxssm.core.data import Fault
from jaxssm.core.derivatives import differentiate_as
from jaxssm.core.hints import count_true
from jaxssm.core.linalg import dot, reduce_axis
from jaxssm.core.module import Module, parameters
from jaxssm.core.routes import anywhere, route
from jaxssm.core.statistics import Retained, Statistic, weighted_sum

DRAWS_FOR_A_MEAN = 4096
TABULATED_COUNTS = 1024


class Given(NamedTuple):
    """What an observation may depend on besides its state. Methods for a whole sequence get a leading time axis."""

    inputs: Any = None  # (u,)
    history: Any = None  # (lags, m), the latest first; NaN where missing


class Emission(Module):
    """p(y | state). A family declares its parameters, with the state axis first, and defines `log_density`.

    That is enough for inference with gaps and for every method of `fit`. `draw` adds sampling and forecasts, `cdf`
    pseudo-residuals and exact forecast intervals, and `statistics` a closed-form M-step.
    """

    support: ClassVar[str] = "real numbers"
    discrete: ClassVar[bool] = False

    def log_density(self, y: Array, given: Given) -> Array:
        """For one observation (m,): (K, m) if the channels are independent given the state, or else (K,)."""
        raise NotImplementedError(f"{type(self).__name__} must define log_density")

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        """One observation (m,) from the state."""
        raise NotImplementedError(f"sampling and forecasts need {type(self).__name__} to define draw")

    def expectation(self, given: Given) -> Array:
        """The mean observation in each state, (K, m). By default it is simulated."""
        keys = jax.random.split(jax.random.key(0), DRAWS_FOR_A_MEAN)
        draws = jax.vmap(jax.vmap(self.draw, (None, 0, None)), (0, None, None))(
            keys, jnp.arange(self.num_states), given
        )
        return draws.mean(0)

    def cdf(self, y: Array, given: Given) -> Array:
        """Each channel's P(Y ≤ y) in each state, (K, m), for any real y."""
        raise NotImplementedError(f"pseudo-residuals need {type(self).__name__} to define cdf")

    def supports(self, y: Any) -> Any:
        """Which values can occur at all, for NumPy and JAX arrays alike. `support` says it in words."""
        return True

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int) -> Self:
        """The family with every state near the fit to all the rows of y, from which `HMM.from_data` sets out.

        A family may take further keyword options.
        """
        raise ValueError(
            f"{cls.__name__} does not define pooled, so pass an instance with rough values instead of the class"
        )

    def log_prob(self, y: Array, given: Given) -> Array:
        """log p(y_t | state) for a sequence (T, m) with gaps, as (T, K)."""
        seen, filled = self._fill_gaps(y)
        terms = jax.vmap(self.log_density)(filled, given)
        if terms.ndim == 3:
            total = reduce_axis(jnp.add, jnp.where(seen[:, None], terms, 0), 2)
        else:
            total = jnp.where(seen.all(1, keepdims=True), terms, jnp.where(seen.any(1, keepdims=True), jnp.nan, 0))
        return total + self._outside_support(y)

    def statistics(self, y: Array, weights: Array, given: Given) -> list[Statistic]:
        """The terms of Q for a sequence whose steps are in each state with the given (T, K) weights."""
        return [Retained(("",), (y, weights, given), _weighted_log_prob)]

    @functools.cached_property
    def _axis_sizes(self) -> dict[str, int]:
        return axis_sizes(self, "emission")

    @property
    def num_states(self) -> int:
        return self._axis_sizes.get("K") or len(jax.tree.leaves(self)[0])

    @property
    def channels(self) -> int | None:
        return self._axis_sizes.get("m")

    @property
    def num_inputs(self) -> int | None:
        """None lets a family whose shapes are not declared take any inputs."""
        declared = all(leaf.spec and leaf.spec.dims for leaf in parameters(self))
        return self._axis_sizes.get("u", 0 if declared else None)

    @property
    def lags(self) -> int:
        return 0

    @property
    def has_cdf(self) -> bool:
        return type(self).cdf is not Emission.cdf

    @property
    def _has_statistics(self) -> bool:
        return type(self).statistics is not Emission.statistics

    def _discrete_channels(self, channels: int) -> np.ndarray:
        return np.full(channels, self.discrete)

    def _mid_quantile(self, y: Array, given: Given) -> Array:
        """(K, m): where an observed value lies in each state's distribution."""
        return (self.cdf(y, given) + self.cdf(y - 1, given)) / 2 if self.discrete else self.cdf(y, given)

    def _mixed(self, probs: Array, means: Array) -> Array:
        """The mean of a mixture of the states."""
        return dot(probs, means)

    def _known_states(self, y: np.ndarray) -> np.ndarray:
        return np.full(len(y), np.nan)

    def _faults(self, y: np.ndarray) -> list[Fault]:
        if (supported := self.supports(y)) is True:
            return []
        return [
            (
                "y",
                ~(supported | np.isnan(y)),
                f"{type(self).__name__} takes {self.support}, and NaN for a missing value",
            )
        ]

    def _floors(self, floor: Array) -> dict[str, Array]:
        """The least value of each field that could collapse onto a point, given a least variance for each channel."""
        return {}

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        """Rows whose clusters suggest states."""
        return y

    @property
    def _exchangeable(self) -> bool:
        """Whether the states can be renumbered."""
        return True

    @property
    def _is_mixture(self) -> bool:
        return False

    def _fill_gaps(self, y: Array) -> tuple[Array, Array]:
        """A gap takes a value seen elsewhere in its channel, so that the density and its derivatives stay finite."""
        if route().gaps is False:
            return jnp.ones(y.shape, bool), y
        seen = ~jnp.isnan(y)
        largest = jnp.where(seen, jax.lax.stop_gradient(y), -jnp.inf).max(0)
        return seen, jnp.where(seen, y, jnp.where(largest > -jnp.inf, largest, 1))

    def _outside_support(self, y: Array) -> Any:
        """NaN at the steps with a value that cannot occur, and 0 elsewhere."""
        if (supported := self.supports(y)) is True:
            return 0
        return jnp.where(reduce_axis(jnp.logical_and, supported | jnp.isnan(y), 1), 0, jnp.nan)[:, None]


def _weighted_log_prob(emission: Emission, sequence: tuple[Array, Array, Given]) -> Array:
    y, weights, given = sequence
    return weighted_sum(weights, emission.log_prob(y, given))


def is_count(y: Any) -> Any:
    return (y >= 0) & (y == y.round())


def log_factorial(counts: Array) -> Array:
    """For whole counts. Looking it up is several times quicker than computing it."""
    counts = jnp.asarray(counts, jnp.result_type(counts, float))
    table = scipy.special.gammaln(np.arange(TABULATED_COUNTS) + 1).astype(counts.dtype)

    def computed(counts: Array) -> Array:
        return gammaln(counts + 1)

    def looked_up(counts: Array) -> Array:
        large = anywhere(count_true(counts >= TABULATED_COUNTS) > 0)
        return jax.lax.cond(large, computed, lambda counts: jnp.take(table, counts.astype(int), mode="clip"), counts)

    return differentiate_as(computed, looked_up, tuned_value=True)(counts)


def tile(value: Any, num_states: int) -> np.ndarray:
    return np.repeat(np.asarray(value, float)[None], num_states, 0)


def column_moments(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and variance of each column's observed values. A column with no spread gets a positive variance."""
    observed = np.ma.masked_invalid(np.asfortranarray(y, float))  # NumPy is slow to reduce across short rows
    mean, variance = observed.mean(0).filled(0), observed.var(0).filled(0)
    return mean, np.where(variance > 0, variance, np.where(mean != 0, mean**2, 1))


def width_of(inputs: Any, user: type) -> int:
    if inputs is None:
        raise ValueError(f"{user.__name__} needs inputs, but none were given")
    return inputs.shape[1]


def slope_features(y: np.ndarray, regressors: np.ndarray) -> np.ndarray:
    """y, and its products with the regressors, whose local averages tell different slopes apart."""
    y, regressors = (values - column_moments(values)[0] for values in (y, regressors))
    return np.hstack([y, (y[:, :8, None] * regressors[:, None, :8]).reshape(len(y), -1)])
