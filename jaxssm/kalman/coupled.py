"""The steps for a system whose two noises are correlated, in Durbin and Koopman's form, from prediction to prediction.

With S the covariance of the observation's noise with the state's, K = (A P Cᵀ + Sᵀ) F⁻¹ and L = A − K C. All the
channels are one group, and there are no lanes.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxssm.core.hints import once
from jaxssm.core.linalg import decorrelate, diagonal, inner, keep_observed, matmul, reciprocal, symmetrize
from jaxssm.core.loops import entry
from jaxssm.kalman.segments import Structure
from jaxssm.kalman.steps import CovarianceUpdate, Gain, MeanUpdate, widen


def covariance_step(predicted: Array, x: Structure) -> tuple[Array, CovarianceUpdate]:
    """A P Aᵀ + Γ − K F Kᵀ. The gain is NaN where an innovation's variance is a small difference of large ones."""
    design, noise, seen = entry(x.groups, 0)
    signal = matmul(design, predicted)
    total = matmul(signal, design.T) + noise
    whitener, variance = decorrelate(keep_observed(total, seen), singular=False)
    largest = diagonal(total) + (design**2 * diagonal(predicted)).sum(1)
    accurate = variance > float(jnp.finfo(total.dtype).eps) ** 0.25 * largest
    precision = once(reciprocal(jnp.where(accurate, variance, jnp.nan), seen))
    cross = matmul(whitener, matmul(signal, x.transition.values.T) + x.coupling)
    weights = cross * precision[:, None]
    spread = x.transition.sandwich(predicted)[1] + x.transition_cov - symmetrize(inner(weights, cross))
    following = once(jnp.where(x.continues, spread, 0))
    return following, CovarianceUpdate(Gain(whitener[None], precision[None], weights[None]), predicted)


def mean_step(predicted: Array, x: tuple[tuple[Structure, Gain], Any]) -> tuple[Array, MeanUpdate]:
    """A μ + K (x − C μ)."""
    (structure, gain), (offset, y) = x
    (design, gain, y), columns = entry((structure.groups.design, gain, y), 0), predicted.shape[1]
    innovation = once(gain.whiten(widen(y, columns) - matmul(design, predicted)))
    following = structure.transition.times(predicted) + inner(gain.weights, innovation) + widen(offset, columns)
    return jnp.where(structure.continues, following, 0), MeanUpdate(innovation[None], predicted)


def retrace_cov(following: Array, x: tuple[Structure, CovarianceUpdate]) -> tuple[Array, dict[str, Array]]:
    """Cᵀ F⁻¹ C + Lᵀ N L, and what each field's score takes from the covariances."""
    structure, update = x
    design, gain = entry((structure.groups.design, update.gain), 0)
    design = gain.whiten(design)
    one_sided = matmul(following, structure.transition.values - inner(gain.weights, design))
    pull = once(gain.precision[:, None] * design - matmul(gain.weights, one_sided))
    information = once(symmetrize(inner(structure.transition.values, one_sided) + inner(design, pull)))
    weighted = matmul(gain.weights, following)
    spread = matmul(weighted, gain.weights.T) + jnp.diag(gain.precision)
    return information, {
        "transition": matmul(one_sided, update.cov),
        "transition_cov": following,
        "emission": gain.unwhiten(matmul(pull, update.cov))[None],
        "emission_cov": gain.unwhiten(gain.unwhiten(spread).T)[None],
        "coupling": gain.unwhiten(weighted),
    }


def retrace_mean(following: Array, x: Any) -> tuple[Array, Any]:
    """Cᵀ u + Aᵀ r with u = F⁻¹ (x − C μ) − Kᵀ r, and the smoothed mean."""
    (structure, gain, predicted_cov), (innovation, predicted) = x
    (design, gain, innovation), columns = entry((structure.groups.design, gain, innovation), 0), following.shape[1]
    u = gain.unwhiten(once(gain.precision[:, None] * widen(innovation, columns) - matmul(gain.weights, following)))
    r = once(inner(design, u) + structure.transition.transposed_times(following))
    return r, (following, u[None], widen(predicted, columns) + inner(predicted_cov, r))
