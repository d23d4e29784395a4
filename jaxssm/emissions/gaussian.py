"""Gaussian emissions: with a constant mean, regressed on inputs, or autoregressive."""

from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from jaxssm.core import covariance
from jaxssm.core.constraints import Covariance, Real
from jaxssm.core.covariance import Diagonal, Spherical, Tied
from jaxssm.core.linalg import dot, psd_factor
from jaxssm.core.module import param
from jaxssm.core.regression import Regression
from jaxssm.core.statistics import Statistic
from jaxssm.emissions import normal
from jaxssm.emissions.base import Emission, Given, column_moments, slope_features, tile, width_of


class _Gaussian(Emission):
    """N(W x, cov), where the named fields are the blocks of W and `_regressors` gives x."""

    if TYPE_CHECKING:

        @property
        def cov(self) -> Any: ...

    def _blocks(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _regressors(self, given: Given) -> Any:
        return None

    def _weights(self) -> Array:
        blocks = [jnp.asarray(getattr(self, name)) for name in self._blocks()]
        return jnp.concatenate([block.reshape(*block.shape[:2], -1) for block in blocks], 2)

    def _normal(self, y: Array, given: Given) -> normal.Normal:
        weights, x = self._weights(), self._regressors(given)
        if self.lags:  # a step whose past is missing has no density, and counts as missing too
            y, x = jnp.where(jnp.isnan(x).any(1, keepdims=True), jnp.nan, y), jnp.where(jnp.isnan(x), 0, x)
        cov = covariance.compact(self.cov, y.shape[1])
        return normal.Normal(weights, jnp.broadcast_to(cov, (len(weights), *cov.shape[1:])), y, x)

    def _full_cov(self) -> Array:
        states, channels, _ = self._weights().shape
        return jnp.broadcast_to(covariance.full(self.cov, channels), (states, channels, channels))

    def log_density(self, y: Array, given: Given) -> Array:
        return self.log_prob(*jax.tree.map(lambda leaf: leaf[None], (y, given)))[0]

    def log_prob(self, y: Array, given: Given) -> Array:
        return normal.log_prob(self._normal(y, given))

    def statistics(self, y: Array, weights: Array, given: Given) -> list[Statistic]:
        return [Regression.of(self, (*self._blocks(), "cov"), *normal.moments(self._normal(y, given), weights))]

    def expectation(self, given: Given) -> Array:
        x = self._regressors(given)
        return self._weights()[..., 0] if x is None else dot(self._weights(), x)

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        mean = self.expectation(given)[state]
        noise = jax.random.normal(key, mean.shape, mean.dtype)
        if covariance.is_diagonal(self.cov):
            return mean + self._deviations()[state] * noise
        return mean + (psd_factor(self._full_cov())[state] * noise).sum(1)

    def cdf(self, y: Array, given: Given) -> Array:
        return ndtr((y - self.expectation(given)) / self._deviations())

    def _deviations(self) -> Array:
        return jnp.sqrt(jnp.diagonal(self._full_cov(), axis1=1, axis2=2))

    def _floors(self, floor: Array) -> dict[str, Array]:
        return covariance.floors(self.cov, "cov", floor)


class Gaussian(_Gaussian):
    """N(mean, cov), with `mean` of shape (K, m).

    `cov` is (K, m, m), `Diagonal` of (K, m), `Spherical` of (K,), or `Tied` around one state's matrix or form.
    """

    mean: Any = param(Real(), "K m")
    cov: Any = param(Covariance(definite=True), "K m m")

    def _blocks(self) -> tuple[str, ...]:
        return ("mean",)

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int, cov: str = "full") -> Self:
        """`cov` is "full", "diagonal", "spherical", "tied", "tied diagonal" or "tied spherical"."""
        mean, variance = column_moments(y)
        return cls(tile(mean, num_states), pooled_cov(cov, variance, num_states))


class LinearRegression(_Gaussian):
    """N(weights @ inputs + bias, cov), with the shapes (K, m, u) and (K, m), and `cov` as in `Gaussian`."""

    weights: Any = param(Real(), "K m u")
    bias: Any = param(Real(), "K m")
    cov: Any = param(Covariance(definite=True), "K m m")

    def _blocks(self) -> tuple[str, ...]:
        return "bias", "weights"

    def _regressors(self, given: Given) -> Array:
        return _after_constant(given.inputs)

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int, cov: str = "full") -> Self:
        plain = Gaussian.pooled(y, inputs, num_states, cov)
        return cls(np.zeros((*plain.mean.shape, width_of(inputs, cls))), plain.mean, plain.cov)

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        return slope_features(y, inputs)


class Autoregressive(_Gaussian):
    """N(weights @ (y_{t−1}, …, y_{t−lags}) + input_weights @ inputs + bias, cov).

    `weights` is (K, m, lags × m), `bias` (K, m), the optional `input_weights` (K, m, u), and `cov` as in `Gaussian`.
    The likelihood is conditional on the first `lags` rows, and on the `lags` rows after a gap.
    """

    weights: Any = param(Real(), "K m lags×m")
    bias: Any = param(Real(), "K m")
    cov: Any = param(Covariance(definite=True), "K m m")
    input_weights: Any = param(Real(), "K m u", default=None)

    @property
    def lags(self) -> int:
        _, channels, columns = self.weights.shape
        if columns % channels or not columns:
            raise ValueError(f"emission.weights has {columns} columns, but needs {channels} for each lag")
        return columns // channels

    def _blocks(self) -> tuple[str, ...]:
        return ("bias", "weights") if self.input_weights is None else ("bias", "weights", "input_weights")

    def _regressors(self, given: Given) -> Array:
        past = given.history[..., : self.lags, :].reshape(*given.history.shape[:-2], -1)
        return _after_constant(past) if self.input_weights is None else _after_constant(past, given.inputs)

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int, lags: int = 1, cov: str = "full") -> Self:
        plain = Gaussian.pooled(y, inputs, num_states, cov)
        input_weights = None if inputs is None else np.zeros((*plain.mean.shape, inputs.shape[1]))
        return cls(np.zeros((*plain.mean.shape, lags * y.shape[1])), plain.mean, plain.cov, input_weights)

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        return slope_features(y, np.roll(y, 1, 0))


def pooled_cov(form: str, variance: np.ndarray, *leading: int) -> Any:
    """The named form of covariance, with the same variances for each state."""
    if form not in ("full", "diagonal", "spherical", "tied", "tied diagonal", "tied spherical"):
        raise ValueError(
            f'cov is {form!r}, but must be "full", "diagonal", "spherical", "tied", "tied diagonal" or "tied spherical"'
        )
    if form.startswith("tied"):
        return Tied(pooled_cov(form[5:] or "full", variance, *leading[1:]))
    ones = np.ones(leading)
    if form == "full":
        return ones[..., None, None] * np.diag(variance)
    return Diagonal(ones[..., None] * variance) if form == "diagonal" else Spherical(ones * variance.mean())


def _after_constant(*blocks: Array) -> Array:
    return jnp.concatenate([jnp.ones_like(blocks[0][..., :1]), *blocks], -1)
