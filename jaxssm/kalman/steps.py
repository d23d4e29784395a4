"""One step of the Kalman filter and of the smoother, each in two halves.

The covariance half never sees the data's values, so it can be shared between sequences and skipped once it has
converged. The mean half is linear and works on columns: the first is the mean, and any others are its derivatives with
respect to the wide part of the prior. Channels are absorbed a group at a time, and the groups have independent noise.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core.hints import once, once_if_large, vectorized
from jaxssm.core.linalg import (
    decorrelate,
    diagonal,
    identity,
    inner,
    keep_observed,
    matmul,
    reciprocal,
    symmetrize,
    transpose,
)


class Group(NamedTuple):
    design: Array  # C, (g, n)
    noise: Array  # Σ, (g, g)
    seen: Array  # (g,)


class Gain(NamedTuple):
    """With F = C P Cᵀ + Σ, F⁻¹ = Wᵀ diag(precision) W and K = weightsᵀ W. Unobserved channels have zeros."""

    whitener: Any  # W, or None for a single channel
    precision: Array
    weights: Array

    def whiten(self, a: Array) -> Array:
        return a if self.whitener is None else matmul(self.whitener, a)

    def unwhiten(self, a: Array) -> Array:
        return a if self.whitener is None else inner(self.whitener, a)


class CovarianceUpdate(NamedTuple):
    gain: Gain
    cov: Array  # V; with coupled noises, P
    moved: Any = None  # A V
    following: Any = None  # A V Aᵀ + Γ


class MeanUpdate(NamedTuple):
    innovation: Array
    mean: Array  # filtered; with coupled noises, predicted


def condition_cov(cov: Array, group: Group, careful_about: Array | None = None) -> tuple[Array, Gain]:
    """V = (I − K C) P.

    `careful_about` holds the state's variances before this step's first group. With it, the update copes with noise
    that is zero or far below the signal.
    """
    design, noise, seen = group
    careful = careful_about is not None
    cross = matmul(design, cov)
    total = matmul(cross, transpose(design)) + noise
    whitener, variance = (
        decorrelate(keep_observed(total, seen), singular=careful) if len(seen) > 1 else (None, total[0])
    )
    if careful_about is not None:
        rounding = 16 * jnp.finfo(cov.dtype).eps * matmul(design**2, lax.stop_gradient(careful_about)[:, None])[:, 0]
        seen &= ~(variance <= jnp.where(diagonal(noise) == 0, rounding, 0))  # a channel known beforehand says nothing
    precision = once(reciprocal(variance, seen))
    cross = Gain(whitener, precision, cross).whiten(cross)
    gain = Gain(whitener, precision, cross * precision[:, None])
    cov = (vectorized if careful else once_if_large)(cov - inner(gain.weights, cross))
    if careful:
        # Joseph's form, as a correction: C V equals Σ Kᵀ but for the digits that the subtraction lost.
        error = once(matmul(design, cov) - matmul(noise, gain.unwhiten(gain.weights)))
        cov = once(symmetrize(cov - inner(gain.weights, gain.whiten(error))))
    return cov, gain


def condition_mean(mean: Array, x: tuple[Array, Gain, Array]) -> tuple[Array, Array]:
    """μ + K (x − C μ), and the decorrelated innovation."""
    design, gain, y = x
    innovation = once(gain.whiten(widen(y, mean.shape[1]) - matmul(design, mean)))
    return once_if_large(mean + inner(gain.weights, innovation)), innovation


def retrace_mean(r: Array, x: tuple[Array, Gain, Array]) -> tuple[Array, Array]:
    """Take r = ∂ log-likelihood / ∂ mean back through `condition_mean`. Also gives u = −∂ log-likelihood / ∂ x."""
    design, gain, innovation = x
    u = gain.unwhiten(once_if_large(gain.precision[:, None] * widen(innovation, r.shape[1]) - matmul(gain.weights, r)))
    return once_if_large(r + inner(design, u)), u


def retrace_cov(information: Array, x: tuple[Array, Gain]) -> tuple[Array, Array]:
    """Take N, the covariance of r, back through the update: Cᵀ F⁻¹ C + Lᵀ N L with L = I − K C.

    Also gives the covariance of u. L is applied to one side at a time. Multiplied out, the terms would cancel where an
    observation is precise.
    """
    design, gain = x
    design = gain.whiten(design)
    weighted = matmul(gain.weights, information)
    one_sided = once_if_large(information - inner(weighted, design))
    pull = once_if_large(gain.precision[:, None] * design - matmul(gain.weights, one_sided))
    information = once_if_large(one_sided + inner(design, pull))
    spread = matmul(weighted, transpose(gain.weights)) + gain.precision[:, None] * identity(len(design), design)
    return information, gain.unwhiten(transpose(gain.unwhiten(spread)))


def retrace_shrinkage(shrinkage: Array, x: tuple[Array, Gain]) -> tuple[Array, Array]:
    """Take H = I − N V back through the update. Also gives Kᵀ H, which is Σ⁻¹ C times the smoothed covariance."""
    design, gain = x
    term = gain.unwhiten(matmul(gain.weights, shrinkage))
    return shrinkage - inner(design, term), term


def widen(a: Array, columns: int) -> Array:
    """Append columns of zeros."""
    return jnp.pad(a, [(0, columns - a.shape[1] if axis == 1 else 0) for axis in range(a.ndim)])
