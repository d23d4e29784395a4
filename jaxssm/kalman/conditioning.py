"""Which systems the plain covariance filter can be trusted with, and how the others' priors are split.

Every test is a ratio of variances of the same quantity, so none depends on units.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core.linalg import diagonal, dot, einsum, keep_observed, ldl, reciprocal, stacked_ldl, symmetrize
from jaxssm.core.routes import anywhere
from jaxssm.kalman.stationary import gramian
from jaxssm.kalman.system import System, WidePart


def needs_care(may_be_parallel: bool, system: System) -> Array:
    """Whether the prior is far wider than the posterior, or some noise far smaller than its signal.

    A channel may have no noise at all, as long as the state's noise keeps it from being known beforehand.
    """
    is_exact = _channel_variances(system) == 0
    is_noisy = _own_noise(system) > float(jnp.finfo(system.y.dtype).eps) ** 0.4 * _step_signal(system)

    def takes_exact_channels() -> Array:
        return _stays_uncertain(system) & (_forgets_a_known_state(system) if may_be_parallel else True)

    is_sound = lax.cond(anywhere(is_exact), takes_exact_channels, lambda: True)
    return has_wide_prior(system, len(system.y)) | ~jnp.all(is_noisy | (is_exact & is_sound))


def has_noise_above(system: System, share: float) -> Array:
    """Whether each channel's own noise exceeds this share of what a step adds to it."""
    return jnp.all(_own_noise(system) > share * _step_signal(system))


def _channel_variances(system: System) -> Array:
    noise = system.emission_cov
    return noise if system.has_diagonal_noise else jnp.diagonal(noise, axis1=1, axis2=2)


def _own_noise(system: System) -> Array:
    """Each channel's, given those before it."""
    variances = _channel_variances(system)
    if system.has_diagonal_noise or variances.shape[1] == 1:
        return variances
    lower = jnp.linalg.cholesky(jax.vmap(keep_observed)(system.emission_cov, variances != 0))
    return jnp.where(variances == 0, 0, jnp.diagonal(lower, axis1=1, axis2=2) ** 2)


def _step_signal(system: System) -> Array:
    return _signal(system.emission, system.transition_cov)


def _stays_uncertain(system: System) -> Array:
    """Whether the prior, and then each step's noise, leaves every channel uncertain given the others."""
    emission, noise = system.emission, system.emission_cov
    channels, states = emission.shape[1:]
    if channels == 1:
        return jnp.all(jnp.concatenate([_step_signal(system), _signal(emission[:1], system.initial_cov[None])]) > 0)
    if channels > 2 * states or max(map(len, (emission, noise, system.transition_cov))) > 1:
        return jnp.zeros((), bool)  # not worth a large factorisation, or one for each step
    total = _innovation_cov(system, jnp.stack([system.initial_cov, system.transition_cov[0]]))
    share = float(jnp.finfo(total.dtype).eps) ** 0.2
    return jnp.all(stacked_ldl(total)[1] > share * jnp.diagonal(total, axis1=1, axis2=2))


def _forgets_a_known_state(system: System) -> Array:
    """Whether a filter that starts from one is stable, as those of the chunks that run parallel in time must be.

    Exact channels can keep the state known for good. Then a moving average that is not invertible amplifies rounding.
    """
    fields = system.transition, system.transition_cov, system.emission, system.emission_cov
    if max(map(len, fields)) > 1:
        return jnp.zeros((), bool)
    transition, noise, emission, _ = (field[0] for field in fields)
    gain = jnp.linalg.solve(_innovation_cov(system, noise), dot(emission, noise)).T
    closed_loop = transition - dot(transition, dot(gain, emission))
    power = lax.fori_loop(0, len(system.y).bit_length(), lambda _, power: dot(power, power), closed_loop)
    return jnp.abs(jnp.trace(power)) <= 2 * len(power)


def _innovation_cov(system: System, cov: Array) -> Array:
    emission, noise = system.emission[0], system.emission_cov[0]
    return dot(dot(emission, cov), emission.T) + (jnp.diag(noise) if system.has_diagonal_noise else noise)


def has_wide_prior(system: System, steps: int) -> Array:
    return is_wide(system.initial_cov, posterior_variance(system, steps))


def is_wide(cov: Array, pinned: Array) -> Array:
    """The plain smoother's error grows with the square of the ratio of prior to posterior variance."""
    return jnp.any(diagonal(cov) > float(jnp.finfo(cov.dtype).eps) ** -0.2 * pinned)


def split_prior(system: System) -> System:
    """Move all but a sliver of the prior, and the flat part, to `wide` (de Jong's augmented filter).

    The sliver keeps innovation variances positive without observation noise, and the filter stable without process
    noise. Adding it along a flat direction changes nothing. Derivatives with respect to the prior go through it.
    """
    if system.wide is not None:
        return system if system.wide.progress is None else rescale(system)
    fixed, size = lax.stop_gradient(system), len(system.initial_cov)
    fixed = fixed if fixed.regressors is None else fixed._replace(emission=fixed.emission + fixed.regressors)
    flat = jnp.zeros(size, bool) if system.diffuse is None else system.diffuse
    scale = posterior_variance(_as_observed(fixed) if system.has_regressors else fixed, size, typical=True)
    own = diagonal(fixed.initial_cov)
    scale = jnp.where(jnp.isfinite(scale) & (scale > 0), scale, jnp.where(own > 0, own, 1))

    basis, variance, _ = ldl(fixed.initial_cov)
    sliver = float(jnp.finfo(scale.dtype).eps) ** 0.4 / column_size(basis, scale)
    moved = variance > 2 * sliver
    narrow = symmetrize(dot(basis * jnp.where(moved | flat, sliver, variance), basis.T))
    precision = jnp.where(moved, reciprocal(variance - sliver, moved), 1)
    wide = WidePart(jnp.where(moved | flat, basis, 0), precision, flat, scale)
    if system.has_regressors:
        narrow = _without_needless_slivers(fixed._replace(initial_cov=narrow), flat)
    return system._replace(initial_cov=narrow + (system.initial_cov - fixed.initial_cov), wide=wide)


def _without_needless_slivers(system: System, flat: Array) -> Array:
    """A constant's sliver costs digits if its inputs are nearly collinear, or grow after an online filter began."""
    stays = (system.transition == jnp.eye(len(flat), dtype=system.y.dtype)) & (system.transition_cov == 0)
    is_constant = flat & stays.all((0, 2))
    others = system._replace(emission=jnp.where(is_constant, 0, system.emission))
    goes = is_constant & (has_noise_above(others, 0) | _stays_uncertain(others))
    return jnp.where(goes[:, None] | goes, 0, system.initial_cov)


def _as_observed(system: System) -> System:
    """The inputs of a missing value may be placeholders of any size."""
    if system.seen is None:
        return system
    return system._replace(emission=jnp.where(system.observed[0][:, :, None], system.emission, 0))


def rescale(system: System) -> System:
    """Adapt a resumed system's wide part to the units of these steps' inputs, which it learns only as they come.

    A state's scale and sliver shrink while it is flat on its own and unseen, because its covariances then have no
    effect. If the evidence is kept, the scale goes on to follow the largest input.
    """
    wide, entries, progress = system.wide, system.wide.basis != 0, system.wide.progress
    is_unseen = wide.flat if progress is None else wide.flat & (progress.largest == 0)
    is_alone = (entries & is_unseen & (entries.sum(0) == 1)).any(1)
    scale = posterior_variance(_as_observed(lax.stop_gradient(system)), len(wide.flat), typical=True)
    shrinks = is_alone & (scale > 0) & (scale < wide.scale) & ~jnp.isnan(system.y).all()
    factor = jnp.sqrt(jnp.where(shrinks, scale / wide.scale, 1))
    moves = shrinks if progress is None else (scale > 0) & (scale < jnp.where(is_unseen, jnp.inf, wide.scale))
    scale = jnp.where(moves, scale, wide.scale)
    wide = wide._replace(scale=scale, progress=progress and progress._replace(expected=1 / scale))
    return system._replace(initial_cov=system.initial_cov * jnp.outer(factor, factor), wide=wide)


def column_size(basis: Array, scale: Array) -> Array:
    """The squared length of each column, with each state measured against its scale."""
    return (basis**2 / scale[:, None]).sum(-2)


def _signal(emission: Array, cov: Array) -> Array:
    return (einsum("tij,tjk->tik", emission, cov) * emission).sum(-1)


def posterior_variance(system: System, steps: int, typical: bool = False) -> Array:
    """Roughly how well `steps` steps with no gaps determine each state, and never better than one step of its noise.

    `typical` steps have the geometric mean of the observation noise, which no single step dominates.
    """
    transition, noise = system.transition.mean(0), system.transition_cov.mean(0)
    spread = _channel_variances(system) + _signal(system.emission, gramian(transition, noise, len(noise))[None]).mean(0)
    weight = reciprocal(spread, spread > 0)
    if typical and len(weight) > 1:
        weight = jnp.exp(jnp.log(weight).mean(0, where=weight > 0))
    elif len(system.emission) == 1:  # the same sum, without a product for each step
        weight = weight.mean(0)
    weighted = system.emission * weight[..., None]
    per_step = einsum("tci,tcj->ij", weighted, system.emission) / len(weighted)
    information = diagonal(gramian(transition.T, per_step, steps))
    return jnp.maximum(jnp.where(jnp.isnan(information), 0, 1 / jnp.abs(information)), diagonal(noise))
