"""The dynamic factor model."""

from typing import Any, Self

import numpy as np

from jaxssm.core.covariance import Diagonal, Stationary
from jaxssm.core.module import static
from jaxssm.emissions.base import column_moments
from jaxssm.learn import starts
from jaxssm.models.lds import LDS
from jaxssm.models.subspace import regress

IMPUTATIONS = 5


class DynamicFactor(LDS):
    """A wide panel driven by a few factors: y_t = mean + loadings f_t + independent noise, where f is a stationary VAR.

    It is an `LDS` whose state is (f_t, …, f_{t−lags+1}), and whose structure a fit keeps. The factors' shocks have unit
    variance and the loadings are zero above the diagonal, which identifies the model up to signs. Build one with `of`
    or `from_data`.
    """

    num_factors: int = static(default=1)

    @classmethod
    def of(cls, loadings: Any, ar: Any, noise: Any, mean: Any = None) -> Self:
        """From `loadings` (m, r), the VAR's coefficients `ar` (r, lags × r), the `noise` variances (m,) and `mean`
        (m,).
        """
        loadings, ar = np.asarray(loadings, float), np.asarray(ar, float)
        if loadings.ndim != 2 or ar.ndim != 2 or len(ar) != loadings.shape[1] or ar.shape[1] % len(ar):
            raise ValueError(
                f"loadings must be (m, r) and ar (r, lags × r), but they are {loadings.shape} and {ar.shape}"
            )
        factors, size = ar.shape
        return cls(
            initial_mean=None,
            initial_cov=Stationary(),
            transition=np.vstack([ar, np.eye(size - factors, size)]),
            transition_cov=Diagonal(np.arange(size) < factors),
            emission=np.pad(loadings, ((0, 0), (0, size - factors))),
            emission_cov=Diagonal(noise),
            emission_offset=mean,
            num_factors=factors,
        )

    @classmethod
    def from_data(cls, y: Any, num_factors: int = 1, lags: int = 1, *, lengths: Any = None) -> Self:  # type: ignore[override]
        """A start for `fit`, from principal components with the gaps imputed."""
        sample = starts.Sample.of(y, None, lengths)
        rows, _ = sample.rows()
        if not 1 <= num_factors <= min(rows.shape) or lags < 1:
            raise ValueError(
                f"num_factors is {num_factors} and lags {lags}, but they must be from 1 to {min(rows.shape)}, "
                "and at least 1"
            )
        mean, variance = column_moments(rows)
        standard, gaps = np.nan_to_num((rows - mean) / np.sqrt(variance)), np.isnan(rows)
        for _ in range(IMPUTATIONS if gaps.any() else 1):
            loadings = np.linalg.eigh(standard.T @ standard)[1][:, -num_factors:]
            factors = standard @ loadings
            standard = np.where(gaps, factors @ loadings.T, standard)
        noise = np.maximum(column_moments(np.where(gaps, np.nan, standard - factors @ loadings.T))[1], 0.05) * variance

        past = np.hstack([np.pad(factors, ((lag, 0), (0, 0)))[: len(rows)] for lag in range(1, lags + 1)])
        ar = regress(past, factors).T
        shocks = np.atleast_2d(np.cov((factors - past @ ar.T).T, bias=True)) + 1e-6 * np.eye(num_factors)
        # Change basis so that the shocks are white and the loadings lower triangular.
        root = np.linalg.cholesky(shocks)
        rotation, triangle = np.linalg.qr((loadings @ root).T)
        basis = root @ rotation * np.where(triangle.diagonal() < 0, -1, 1)
        ar = np.linalg.solve(basis, ar @ np.kron(np.eye(lags), basis))
        radius = np.abs(np.linalg.eigvals(np.vstack([ar, np.eye(num_factors * (lags - 1), ar.shape[1])]))).max()
        ar *= min(1, 0.99 / max(radius, 0.99)) ** np.repeat(np.arange(1, lags + 1), num_factors)
        return cls.of(np.tril(np.sqrt(variance)[:, None] * (loadings @ basis)), ar, noise, mean)

    @property
    def loadings(self) -> Any:
        return self.emission[:, : self.num_factors]

    @property
    def ar(self) -> Any:
        return self.transition[: self.num_factors]

    def _fixed(self) -> dict[str, Any]:
        (channels, size), factors = self.emission.shape, self.num_factors
        return {
            "transition": np.arange(size)[:, None] >= np.full(size, factors),
            "transition_cov.values": True,
            "emission": ~np.tri(channels, size, dtype=bool) | (np.arange(size) >= factors),
        }
