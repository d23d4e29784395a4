"""The Kalman filter (Bishop 13.88 to 13.92)."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxssm.core.linalg import LOG_2PI, diagonal, matmul, reduce_axis, root, sandwich, tidy
from jaxssm.core.loops import fold, scan
from jaxssm.kalman.segments import Passes, Structure
from jaxssm.kalman.steps import condition_cov, condition_mean, widen


def forward_passes(careful: bool, wanted: frozenset[str]) -> Passes:
    """The passes over one segment. They keep the wanted among these per-step results:

    - `gain` and `innovation`, for the smoother
    - `predicted_mean`, `predicted_cov`, `filtered_mean` and `filtered_cov`
    - `log_normalizers`, or else their two parts: `log_scale`, less half the squares of `standardized`
    """

    def keep(**results: Any) -> dict[str, Any]:
        return {name: value for name, value in results.items() if name in wanted}

    def covariance_step(predicted: Array, x: Structure) -> tuple[Array, Any]:
        update = partial(condition_cov, careful_about=diagonal(predicted) if careful else None)
        filtered, gain = fold(update, predicted, x.groups)
        following = jnp.where(x.continues, sandwich(x.transition, filtered) + x.transition_cov, 0)
        return following, (gain, keep(predicted_cov=predicted, filtered_cov=tidy(filtered)))

    def mean_step(predicted: Array, x: Any) -> tuple[Array, Any]:
        transition, offset, continues, groups = x
        filtered, innovation = fold(condition_mean, predicted, groups)
        following = jnp.where(continues, matmul(transition, filtered) + widen(offset[:, None], filtered.shape[1]), 0)
        return following, (innovation, keep(predicted_mean=predicted, filtered_mean=filtered))

    def covariances(cov: Array, structure: Structure) -> tuple[Array, Any]:
        cov, (gain, kept) = scan(covariance_step, cov, structure)
        informative = gain.precision != 0
        log_scale = 0.5 * jnp.where(informative, jnp.log(jnp.where(informative, gain.precision, 1)) - LOG_2PI, 0)
        return cov, (gain, _over_channels(log_scale), kept)

    def means(mean: Array, structure: Structure, data: tuple[Array, Array], found: Any) -> tuple[Array, Any]:
        (offset, y), (gain, log_scale, kept_covs) = data, found
        steps = structure.transition, offset, structure.continues, (structure.groups.design, gain, y)
        mean, (innovation, kept_means) = scan(mean_step, mean, steps)
        if careful:
            log_scale += _contradictions(structure.groups.seen & (gain.precision == 0), innovation[:, :, :, 0], y)
        log_normalizers = log_scale - 0.5 * _over_channels(gain.precision * innovation[:, :, :, 0] ** 2)
        standardized = root(gain.precision)[:, :, :, None] * innovation
        results = keep(
            gain=gain,
            innovation=innovation,
            log_normalizers=log_normalizers,
            log_scale=log_scale,
            standardized=standardized,
        )
        return mean, results | kept_covs | kept_means

    return Passes(covariances, means)


def _over_channels(terms: Array) -> Array:
    return reduce_axis(jnp.add, terms.reshape(len(terms), -1, *terms.shape[3:]), 1)


def _contradictions(known: Array, innovation: Array, y: Array) -> Array:
    """−∞ at steps where a channel that was known exactly takes another value."""
    tolerance = jnp.finfo(y.dtype).eps ** 0.5 * jnp.abs(y).max((0, 1, 2))
    return jnp.where((known & (jnp.abs(innovation) > tolerance)).any((1, 2)), -jnp.inf, 0)
