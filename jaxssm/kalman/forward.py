"""The Kalman filter (Bishop 13.88 to 13.92)."""

from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxssm.core.hints import once
from jaxssm.core.linalg import LOG_2PI, diagonal, identity, matmul, reduce_axis, root, sandwich, tidy
from jaxssm.core.loops import fold, join, scan_matrices
from jaxssm.kalman import coupled
from jaxssm.kalman.segments import Passes, Structure
from jaxssm.kalman.steps import (
    CovarianceUpdate,
    Gain,
    MeanUpdate,
    condition_cov,
    condition_mean,
    retrace_shrinkage,
    widen,
)
from jaxssm.kalman.tabulated import scan_means

INNOVATIONS = frozenset({"signal_mean", "signal_cov", "gain", "standardized"})


def covariance_step(careful: bool, predicted: Array, x: Structure) -> tuple[Array, CovarianceUpdate]:
    if x.coupling is not None:
        return coupled.covariance_step(predicted, x)
    condition = partial(condition_cov, careful_about=diagonal(predicted) if careful else None)
    filtered, gain = fold(condition, predicted, x.groups)
    moved, spread = x.transition.sandwich(filtered)
    following = once(jnp.where(x.continues, spread + x.transition_cov, 0))
    return following, CovarianceUpdate(gain, filtered, moved, following)


def mean_step(predicted: Array, x: tuple[tuple[Structure, Gain], Any]) -> tuple[Array, MeanUpdate]:
    ((transition, _, groups, continues, coupling), gain), (offset, y) = x
    if coupling is not None:
        return coupled.mean_step(predicted, x)
    filtered, innovation = fold(condition_mean, predicted, (groups.design, gain, y))
    following = jnp.where(continues, transition.times(filtered) + widen(offset, filtered.shape[1]), 0)
    return following, MeanUpdate(innovation, filtered)


def forward_passes(careful: bool, wanted: frozenset[str]) -> Passes:
    """The passes over one segment. They keep the wanted among these results:

    - for the smoother, `cov_updates` and `mean_updates`, or the `start_cov` and `start_mean` to find them again
    - `predicted_mean`, `predicted_cov`, `filtered_mean` and `filtered_cov`
    - with `last_only`, the last two have one row: that of the sequence's last step, or 0 if it is in another segment
    - `signal_mean` and `signal_cov`, the predicted moments of C z, and the `gain` Kᵀ
    - `log_likelihood`, which is the sum of the `log_normalizers`
    - these, or else their two parts: `log_scale`, less half the squares of `standardized`
    """

    def keep(**results: Any) -> dict[str, Any]:
        return {name: value for name, value in results.items() if name in wanted}

    def wanted_rows(structure: Structure, kept: dict[str, Any]) -> dict[str, Any]:
        if "last_only" not in wanted:
            return kept
        return {name: jnp.where(structure.continues[:, None, None], 0, a).sum(0)[None] for name, a in kept.items()}

    def keep_covariances(predicted: Array, x: Structure) -> tuple[Array, Any]:
        following, update = covariance_step(careful, predicted, x)
        kept = keep(cov_updates=update, predicted_cov=predicted, filtered_cov=tidy(update.cov))
        if "signal_cov" in wanted:
            kept["signal_cov"] = tidy(sandwich(join(x.groups.design), predicted))
        if "gain" in wanted:
            unit = jnp.broadcast_to(identity(len(predicted), predicted), predicted.shape)
            kept["gain"] = fold(retrace_shrinkage, unit, (x.groups.design, update.gain), reverse=True)[1]
        return following, (update.gain, kept)

    def keep_means(predicted: Array, x: Any) -> tuple[Array, Any]:
        following, update = mean_step(predicted, x)
        kept = keep(mean_updates=update, predicted_mean=predicted, filtered_mean=update.mean)
        if "signal_mean" in wanted:
            kept["signal_mean"] = matmul(join(x[0][0].groups.design), predicted)
        return following, (update.innovation, kept)

    def covariances(start: Array, structure: Structure) -> tuple[Array, Any]:
        end, (gain, kept) = scan_matrices(keep_covariances, start, structure)
        informative = gain.precision != 0
        log_scale = 0.5 * jnp.where(informative, jnp.log(jnp.where(informative, gain.precision, 1)) - LOG_2PI, 0)
        kept = wanted_rows(structure, kept) | keep(start_cov=start)
        return end, ((structure, gain), _over_channels(log_scale), kept)

    def means(start: Array, data: tuple[Array, Array], found: Any, constant: Array | None) -> tuple[Array, Any]:
        (structure, gain), log_scale, kept_covs = found
        data = structure.without_gaps(data)
        end, (innovation, kept_means) = scan_means(keep_means, start, (structure, gain), data, constant)
        if careful:
            known = structure.groups.seen & (gain.precision == 0)
            log_scale += _contradictions(known, innovation[:, :, :, 0], data[1][:, :, :, 0])
        log_normalizers = log_scale - 0.5 * _over_channels(gain.precision * innovation[:, :, :, 0] ** 2)
        results = keep(
            start_mean=start,
            log_likelihood=reduce_axis(jnp.add, log_normalizers),
            log_normalizers=log_normalizers,
            log_scale=log_scale,
            standardized=root(gain.precision)[:, :, :, None] * innovation,
        )
        return end, results | kept_covs | wanted_rows(structure, kept_means)

    return Passes(covariances, means)


def _over_channels(terms: Array) -> Array:
    return reduce_axis(jnp.add, terms.reshape(len(terms), -1, *terms.shape[3:]), 1)


def _contradictions(known: Array, innovation: Array, y: Array) -> Array:
    """−∞ at steps where a channel that was known exactly takes another value."""
    tolerance = jnp.finfo(y.dtype).eps ** 0.5 * jnp.abs(y).max((0, 1, 2))
    return jnp.where((known & (jnp.abs(innovation) > tolerance)).any((1, 2)), -jnp.inf, 0)
