"""The log-density and E-step of y_t ~ N(W_k x_t, Σ_k) with gaps, which all the Gaussian families share.

In general the residuals are formed state by state. When the mean is constant, expanding the square turns all the work
into matrix products. That is used where it is faster, and while its cancellation is harmless.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core.derivatives import differentiate_as
from jaxssm.core.hints import fills_one_vector, on_cpu, once, sum_by_loop
from jaxssm.core.lanes import rowwise
from jaxssm.core.linalg import (
    LOG_2PI,
    decorrelate,
    dot,
    einsum,
    from_lanes,
    inner,
    keep_observed,
    matmul,
    reduce_axis,
    to_lanes,
)
from jaxssm.core.loops import PIECE_ENTRIES, fold, in_pieces, join, piece_length, split
from jaxssm.core.routes import anywhere, or_zeros, route

DIRECT_CHANNELS = 8  # with any number of states
DIRECT_STATES = 6  # with any number of channels
DIRECT_TERMS = 160  # states times channels, from which matrix products are quicker
EXPANDED_CHANNELS = 8  # a full covariance has the square of this many products


class Normal(NamedTuple):
    weights: Array  # (K, m, p)
    cov: Array  # (K, m, m), or the variances (K, m)
    y: Array  # (T, m); NaN is missing
    x: Any = None  # (T, p), or None for the constant 1

    @property
    def diagonal(self) -> bool:
        return self.cov.ndim == 2


def log_prob(normal: Normal) -> Array:
    """(T, K)."""
    general = partial(_dispatch, route().gaps, _expanded_log_prob, _residual_log_prob)
    states, channels = normal.weights.shape[:2]
    if _is_direct(normal):
        return differentiate_as(general, _direct_log_prob, tuned_value=True)(normal)
    # Forming the products of all pairs of channels pays only for few channels and many states.
    if _can_expand(normal) and (normal.diagonal or states > 2 * channels):
        return general(normal)
    by_residuals = partial(_around_gaps, route().gaps, _residual_log_prob)
    on_rows = rowwise(lambda parameters, rows: by_residuals(Normal(*parameters, *rows)))
    return differentiate_as(general, lambda normal: on_rows(normal[:2], normal[2:]))(normal)


def _is_direct(normal: Normal) -> bool:
    states, channels = normal.weights.shape[:2]
    suits = states <= DIRECT_STATES or _has_few_terms(states, channels) if normal.diagonal else channels == 1
    return normal.x is None and suits


def _has_few_terms(states: int, channels: int) -> bool:
    return channels <= max(DIRECT_CHANNELS, DIRECT_TERMS // max(states, 4))


def _direct_log_prob(normal: Normal) -> Array:
    """For few states or few independent channels the plain formula is one pass, and quickest. Its derivative is not."""
    variances = normal.cov.reshape(normal.weights.shape[:2])
    parameters = once((normal.weights[..., 0].T, -0.5 / variances.T, -0.5 * (jnp.log(variances.T) + LOG_2PI)))

    def term(y: Array, mean: Array, weight: Array, constant: Array) -> Array:
        return jnp.where(jnp.isnan(y), 0, (y - mean) ** 2 * weight + constant)

    def along_channels(parameters: list[Array], y: Array) -> Array:
        return in_pieces(lambda y: term(y[:, None], *parameters).sum(2), y, y.shape[1], PIECE_ENTRIES)

    if not _has_few_terms(*variances.shape):
        return rowwise(along_channels)([values.T for values in parameters], normal.y)
    if fills_one_vector(len(variances)) and normal.y.shape[1] <= DIRECT_CHANNELS:
        return sum_by_loop(term(normal.y[:, :, None], *parameters), 1)
    return sum(map(term, jnp.split(normal.y, normal.y.shape[1], 1), *parameters, strict=True))  # type: ignore[return-value]


def moments(normal: Normal, weights: Array) -> tuple[Array, Array, Array, Array]:
    """The `count`, `xx`, `ex` and `ee` of a `Regression` for each state, given the steps' (T, K) weights."""
    return _dispatch(route().gaps, _expanded_moments, _residual_moments, normal, weights)


def _dispatch(gaps: bool | None, expanded: Any, by_residuals: Any, normal: Normal, *args: Array) -> Any:
    general = partial(_around_gaps, gaps, by_residuals)
    if not _can_expand(normal):
        return general(normal, *args)
    risky = anywhere(_cancellation(lax.stop_gradient(normal)) > jnp.finfo(normal.y.dtype).eps ** -0.36)
    if (is_ragged := _ragged_steps(gaps, normal)) is not None:
        risky |= anywhere(is_ragged)
    return lax.cond(risky, general, partial(expanded, gaps), normal, *args)


def _can_expand(normal: Normal) -> bool:
    return normal.x is None and (normal.diagonal or normal.y.shape[1] <= EXPANDED_CHANNELS)


def _ragged_steps(gaps: bool | None, normal: Normal) -> Array | None:
    """Those with gaps among correlated channels, which need a factor each. Whole steps can be missing on every path."""
    if normal.diagonal or normal.y.shape[1] == 1 or gaps is False:
        return None
    seen = ~jnp.isnan(normal.y)
    return reduce_axis(jnp.logical_or, seen != seen[:, :1], 1)


@partial(jax.checkpoint, static_argnums=(0, 1))
def _around_gaps(gaps: bool | None, by_residuals: Any, normal: Normal, *args: Array) -> Any:
    if (is_ragged := _ragged_steps(gaps, normal)) is None:
        return by_residuals(False, normal, *args)
    rest = by_residuals(False, normal._replace(y=jnp.where(is_ragged[:, None], jnp.nan, normal.y)), *args)
    own = partial(_on_ragged_steps, by_residuals, is_ragged, normal, *args)
    return lax.cond(anywhere(is_ragged), lambda: jax.tree.map(jnp.add, rest, own()), lambda: rest)


def _on_ragged_steps(by_residuals: Any, is_ragged: Array, normal: Normal, *weights: Array) -> Any:
    """With those steps moved to the front and the others left out, so that only a few pieces of time have any work."""
    order, y = jnp.argsort(~is_ragged), jnp.where(is_ragged[:, None], normal.y, jnp.nan)
    y, x, *weights = jax.tree.map(lambda rows: rows[order], (y, normal.x, *weights))
    found = by_residuals(True, normal._replace(y=y, x=x), *weights)
    # Moments are sums, but densities must go back to their steps.
    return found if weights else jnp.zeros_like(found).at[order].set(found, unique_indices=True)


def _centre(normal: Normal) -> tuple[Array, Array]:
    """The centre of the means, and the means about it."""
    centre = lax.stop_gradient(normal.weights[..., 0]).mean(0)
    return centre, normal.weights[..., 0] - centre


def _precision(normal: Normal) -> tuple[Array, Array]:
    """Σ⁻¹ in the form of Σ, and each channel's share of log det 2πΣ."""
    if normal.diagonal:
        return 1 / normal.cov, jnp.log(normal.cov) + LOG_2PI
    whitener, variances = decorrelate(to_lanes(normal.cov), singular=False)
    return from_lanes(matmul(whitener.swapaxes(0, 1), whitener / variances[:, None])), jnp.log(variances.T) + LOG_2PI


def _cancellation(normal: Normal) -> Array:
    """For each state and channel, the size of the terms that cancel, relative to a residual of one deviation."""
    mean, precision = _centre(normal)[1], _precision(normal)[0]
    if normal.diagonal:
        return mean**2 * precision
    return (mean**2 + jnp.diagonal(normal.cov, axis1=1, axis2=2)) * jnp.diagonal(precision, axis1=1, axis2=2)


def _on_features(function: Callable[..., Any], gaps: bool | None, normal: Normal, weights: Any = None) -> Any:
    """function(features, weights) for each piece of time, so that the features stay in cache.

    The log-density is linear in them: the mask of observed values, the centred data with 0 in gaps, and its squares.
    """

    @jax.checkpoint
    def piece(_: None, rows: tuple[Array, Any, Array]) -> tuple[None, Any]:
        y, weights, real = rows
        seen = jnp.ones_like(y[:, :1], bool) if gaps is False else ~jnp.isnan(y)
        y = jnp.where(seen, y - _centre(normal)[0], 0)
        mask = (seen if normal.diagonal else seen[:, :1]).astype(y.dtype)
        squares = y**2 if normal.diagonal else (y[:, :, None] * y[:, None]).reshape(len(y), -1)
        return None, function([mask, y, squares], None if weights is None else jnp.where(real, weights, 0))

    steps = len(normal.y)
    pieces = split((normal.y, weights, jnp.ones((steps, 1), bool)), _piece_length(steps, normal.cov[0].size))
    return fold(piece, None, pieces, unroll=1)[1]


def _piece_length(steps: int, entries_per_step: int) -> int:
    return piece_length(steps, max(PIECE_ENTRIES * (1 if on_cpu() else 1024) // entries_per_step, 64))


def _expanded_log_prob(gaps: bool | None, normal: Normal) -> Array:
    mean, (precision, log_determinant) = _centre(normal)[1], _precision(normal)
    pull = precision * mean if normal.diagonal else (precision * mean[:, None]).sum(2)
    constant = -0.5 * (pull * mean + log_determinant)

    def combine(features: list[Array], _: None) -> Array:
        mask, y, squares = features
        level = mask * constant.sum(1) if mask.shape[1] == 1 else dot(mask, constant.T)
        return level + dot(y, pull.T) + dot(squares, -0.5 * precision.reshape(len(mean), -1).T)

    return join(_on_features(combine, gaps, normal), len(normal.y))


def _expanded_moments(gaps: bool | None, normal: Normal, weights: Array) -> tuple[Array, Array, Array, Array]:
    sums = _on_features(lambda features, weights: [dot(weights.T, block) for block in features], gaps, normal, weights)
    mean, (count, total, squares) = _centre(normal)[1], (pieces.sum(0) for pieces in sums)
    residual = total - count * mean
    if normal.diagonal:
        count = jnp.broadcast_to(count, mean.shape)
        return count, count[..., None, None], residual[..., None], squares - (total + residual) * mean
    ee = squares.reshape(normal.cov.shape) - total[:, :, None] * mean[:, None] - mean[:, :, None] * residual[:, None]
    return count[:, 0], count[..., None], residual[..., None], ee


def _each_piece_and_state(function: Any, ragged: bool, normal: Normal, covs: Any, weights: Array | None = None) -> Any:
    """function(cov, residual, seen, x, weight) with time as the lanes, as arrays (pieces, K, ...) of bounded size."""
    (steps, channels), seen = normal.y.shape, ~jnp.isnan(normal.y)
    x = jnp.ones((steps, 1), normal.y.dtype) if normal.x is None else normal.x
    length = _piece_length(steps, channels ** (1 + ragged))

    def piece(rows: Any) -> Any:
        y, x, seen, weights = jax.tree.map(jnp.transpose, rows)

        @jax.checkpoint
        def state(_: None, own: Any) -> tuple[None, Any]:
            mean_weights, cov, weight = own
            residual = jnp.where(seen, y - matmul(mean_weights[..., None], x[:, None])[:, 0], 0)
            return None, function(cov, residual, seen, x, weight)

        return fold(state, None, (normal.weights, covs, weights), unroll=1)[1]

    def unless_empty(_: None, rows: Any) -> tuple[None, Any]:
        return None, (or_zeros(anywhere(rows[2]), piece, rows) if ragged else piece(rows))

    return fold(unless_empty, None, split((jnp.where(seen, normal.y, 0), x, seen, weights), length), unroll=1)[1]


def _whiten_observed(cov: Array, residual: Array, seen: Array) -> tuple[Array, Array, Array]:
    """(W, d, W e) for each step, with W Σ Wᵀ = diag(d) on its observed channels."""
    whitener, variances = decorrelate(keep_observed(cov[..., None], seen), singular=False)
    return whitener, variances, matmul(whitener, residual[:, None])[:, 0]


def _residual_log_prob(ragged: bool, normal: Normal) -> Array:
    def with_gaps(cov: Array, residual: Array, seen: Array, *_: Any) -> Array:
        variances, whitened = (cov[:, None], residual) if normal.diagonal else _whiten_observed(cov, residual, seen)[1:]
        return -0.5 * reduce_axis(jnp.add, whitened**2 * (1 / variances) + seen * (jnp.log(variances) + LOG_2PI))

    def whole_steps(factors: tuple[Array, Array], residual: Array, seen: Array, *_: Any) -> Array:
        standardizer, log_determinant = factors
        standardized = once(matmul(standardizer, once(residual)))[:, None]
        return -0.5 * (inner(standardized, standardized)[0, 0] + seen[0] * log_determinant)

    if ragged or normal.diagonal:
        return join(_each_piece_and_state(with_gaps, ragged, normal, normal.cov).mT, len(normal.y))
    whitener, variances = decorrelate(to_lanes(normal.cov), singular=False)
    factors = from_lanes(whitener * lax.rsqrt(variances)[:, None]), (jnp.log(variances) + LOG_2PI).sum(0)
    return join(_each_piece_and_state(whole_steps, False, normal, factors).mT, len(normal.y))


def _residual_moments(ragged: bool, normal: Normal, weights: Array) -> tuple[Array, Array, Array, Array]:
    def sums(cov: Array, residual: Array, seen: Array, x: Array, weight: Array) -> tuple[Array, Array, Array, Array]:
        if normal.diagonal:
            weight = weight * seen
            xx = einsum("ct,ijt->cij", weight, x[:, None] * x)
            return weight.sum(1), xx, dot(weight * residual, x.T), (weight * residual**2).sum(1)
        weight, unexplained = weight * seen.any(0), jnp.zeros_like(cov)
        if ragged:  # a missing channel takes its conditional mean, and adds its conditional variance
            whitener, variances, whitened = _whiten_observed(cov, residual, seen)
            residual = dot(cov, matmul(whitener.swapaxes(0, 1), (whitened / variances)[:, None])[:, 0])
            precision = einsum("kit,kjt->ij", whitener * (weight * seen / variances)[:, None], whitener)
            unexplained = weight.sum() * cov - dot(dot(cov, precision), cov)
        both, size = once(jnp.concatenate([x, residual])), len(x)
        gram = dot(weight * both, both.T)
        return weight.sum(), gram[:size, :size], gram[size:, :size], gram[size:, size:] + unexplained

    return jax.tree.map(lambda terms: terms.sum(0), _each_piece_and_state(sums, ragged, normal, normal.cov, weights))
