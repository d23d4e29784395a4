"""What inference in a linear dynamical system returns.

A state that the data has not yet determined has infinite variance.
"""

from typing import Any, ClassVar

import numpy as np
import scipy

from jaxssm.core.arrays import namespace
from jaxssm.core.boundary import Precision
from jaxssm.core.results import Result, per_step
from jaxssm.models.base import Forecast, OnlineState


class LDSState(OnlineState):
    """A Kalman filter's online state: its `mean` and `cov`, the `log_likelihood` so far, and the `steps` seen."""

    belief: Any
    _shown: ClassVar[tuple[str, ...]] = ("mean",)

    @property
    def mean(self) -> Any:
        return self.belief.mean

    @property
    def cov(self) -> Any:
        precision = Precision.of_tree(self.belief)
        with precision.scope():
            return precision.deliver(self.belief.moments().reported_cov())


class LDSFilter(Result):
    """The states given the data so far.

    Attributes:
        log_likelihood: log p(y).
        log_normalizers: (T,) log p(y_t | y_0..y_{t−1}), which sum to the log-likelihood.
        mean: (T, n) given y_0..y_t.
        cov: (T, n, n) given y_0..y_t.
        predicted_mean: (T, n) given y_0..y_{t−1}.
        predicted_cov: (T, n, n) given y_0..y_{t−1}.
        state: The online state after the last step, for `step` and `filter(start=...)`.
    """

    log_likelihood: Any
    log_normalizers: Any = per_step()
    mean: Any = per_step()
    cov: Any = per_step()
    predicted_mean: Any = per_step()
    predicted_cov: Any = per_step()
    state: Any = None

    def _table(self, columns: Any) -> dict[str, tuple[Any, Any]]:
        return {"mean": (self.mean, None), "sd": (deviations(self.cov), None)}


class LDSSmoother(Result):
    """The states given all the data.

    Attributes:
        log_likelihood: log p(y).
        mean: (T, n).
        cov: (T, n, n).
        cross_cov: (T − 1, n, n); entry t is cov[z_{t+1}, z_t].
    """

    log_likelihood: Any
    mean: Any = per_step()
    cov: Any = per_step()
    cross_cov: Any = per_step(1)

    _table = LDSFilter._table  # type: ignore[assignment]


class Innovations(Result):
    """The one-step prediction errors.

    Attributes:
        log_likelihood: log p(y).
        value: (T, m) y_t less its prediction; NaN where y is missing.
        cov: (T, m, m) C P Cᵀ + Σ.
        standardized: (T, m) the values whitened by the Cholesky factor of the observed channels' covariance.
        gain: (T, n, m) K_n, with a column of zeros for each missing channel. It and `standardized` are NaN while the
            prediction is diffuse.
    """

    log_likelihood: Any
    value: Any = per_step()
    cov: Any = per_step()
    standardized: Any = per_step()
    gain: Any = per_step()

    def _table(self, columns: Any) -> dict[str, tuple[Any, Any]]:
        return {
            "value": (self.value, columns),
            "sd": (deviations(self.cov), columns),
            "standardized": (self.standardized, columns),
        }


class LDSForecast(Forecast):
    """The steps after the data.

    Attributes:
        log_likelihood: That of the data.
        mean: (steps, m) of the observations.
        cov: (steps, m, m) of the observations.
        state_mean: (steps, n).
        state_cov: (steps, n, n).
    """

    cov: Any
    state_mean: Any
    state_cov: Any
    _seen: Any

    def _quantiles(self, probabilities: tuple[float, float]) -> Any:
        return [self.mean + float(z) * deviations(self.cov) for z in scipy.special.ndtri(probabilities)]

    def _steps_seen(self) -> int:
        return int(self._seen)


class Decomposition(Result):
    """Each component's share of the observations, given all the data.

    Attributes:
        log_likelihood: log p(y).
        mean: A (T,) array for each component, by name. Where y is observed they sum to it.
        sd: The same for their standard deviations.
    """

    log_likelihood: Any
    mean: Any = per_step()
    sd: Any = per_step()

    def _table(self, columns: Any) -> dict[str, tuple[Any, Any]]:
        return {
            name: (np.stack(list(parts.values()), 1), list(parts))
            for name, parts in (("mean", self.mean), ("sd", self.sd))
        }


def deviations(cov: Any) -> Any:
    return namespace(cov).diagonal(cov, axis1=-2, axis2=-1) ** 0.5
