"""The arrays that every Kalman kernel takes and returns."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core.lanes import lane_shape
from jaxssm.core.linalg import absolute_dot, dot, einsum, from_lanes, tidy, to_lanes, zeroed
from jaxssm.core.loops import before


class Moments(NamedTuple):
    """A Gaussian at each step. Where a state is `unknown` it is still flat, and `cov` holds only the finite part."""

    mean: Array  # (..., n)
    cov: Array  # (..., n, n)
    unknown: Array | None = None  # (..., n), boolean

    def reported_cov(self) -> Array:
        """The covariance as users see it: a variance that is not yet determined is infinite."""
        if self.unknown is None:
            return self.cov
        on_diagonal = jnp.eye(self.cov.shape[-1], dtype=bool)
        return jnp.where(
            self.unknown[..., None] | self.unknown[..., None, :], jnp.where(on_diagonal, jnp.inf, 0), self.cov
        )


class WidePart(NamedTuple):
    """The term basis @ δ of a belief, for independent δ_j that would swamp a covariance matrix."""

    basis: Array  # (n, n)
    precision: Array  # (n,); for a flat δ_j, the factor on 1 / κ as κ → ∞
    flat: Array  # (n,), boolean
    scale: Array  # (n,); the variance to which a few steps of data pin each state down
    progress: Any = None  # an `evidence.Progress`, if earlier steps have evidence about δ that is not yet integrated

    @property
    def finite(self) -> Array:
        """A factor of the covariance that is not flat."""
        return jnp.where(self.flat[..., None, :], 0, self.basis * lax.rsqrt(self.precision)[..., None, :])

    def project(self, matrix: Array) -> WidePart:
        """The part of matrix @ z. A flat direction that cancels but for rounding cancels exactly."""
        basis, bound = dot(matrix, self.basis), absolute_dot(matrix, self.basis)
        flat = self.flat if self.progress is None else jnp.zeros_like(self.flat)
        cancels = flat[..., None, :] & (jnp.abs(basis) <= rank_tolerance(basis.dtype) * bound)
        return self._replace(basis=zeroed(basis, cancels))


class Belief(NamedTuple):
    """A Gaussian over one state, or a stack of them, which may have a wide part besides its covariance."""

    mean: Array
    cov: Array
    wide: Any = None  # a WidePart
    source: Any = None  # the same before δ was integrated out. Going on from there, a filter can revise what is flat.

    def project(self, matrix: Array) -> Belief:
        """The belief about matrix @ z."""
        mean = einsum("...ij,...j->...i", matrix, self.mean)
        cov = einsum("...ij,...jk,...lk->...il", matrix, self.cov, matrix)
        return Belief(mean, from_lanes(tidy(to_lanes(cov))), self.wide and self.wide.project(matrix))

    @jax.jit
    def moments(self) -> Moments:
        if self.wide is None:
            return Moments(self.mean, self.cov)
        finite, unknown = self.wide.finite, (self.wide.flat[..., None, :] & (self.wide.basis != 0)).any(-1)
        return Moments(self.mean, self.cov + dot(finite, finite.mT), unknown)


class System(NamedTuple):
    """A linear Gaussian system with one sequence. S is 1 for a fixed field and T for one that varies.

    Inside a kernel each field also has a lane axis.
    """

    initial_mean: Array  # (n,)
    initial_cov: Array  # (n, n)
    transition: Array  # (S, n, n); entry t carries t to t + 1, and the last is never used
    transition_cov: Array  # (S, n, n)
    transition_offset: Array  # (S, n)
    emission: Array  # (S, m, n)
    emission_cov: Array  # (S, m, m), or the variances (S, m)
    y: Array  # (T, m), less any offset; NaN is missing
    length: Array  # the steps from here on are padding
    diffuse: Any = None  # (n,), boolean: the states with a flat prior
    wide: Any = None  # a WidePart to add to the first state
    pattern: Any = None  # the Pattern of the transition, if its zeros are known
    parts: Any = None  # (k, n), boolean: the smoother then gives each part's share of the only channel, not the states
    coupling: Any = None  # (1, m, n): the covariance of the observation's noise with the state's; set by `leaps`
    seen: Any = None  # (S, m), boolean; set by the kernels
    constants: Any = None  # (n,), boolean: diffuse states that never move, if only their columns of `emission` vary
    regressors: Any = None  # (T, m, n): those columns, once they are `with_regressors_apart`

    @property
    def has_diagonal_noise(self) -> bool:
        return self.emission_cov.ndim < self.emission.ndim

    @property
    def observed(self) -> tuple[Array, Array]:
        """The (T, m) mask of the values that are neither missing nor padding, and y with 0 for the others."""
        seen = self.seen & before(self.length, len(self.y))[:, None]
        return seen, jnp.where(seen, self.y, 0)

    @property
    def covariance_inputs(self) -> tuple[Array, ...]:
        """The fields on which the covariances depend. Sequences that share these share one covariance pass."""
        return (
            self.initial_cov,
            self.transition,
            self.transition_cov,
            self.emission,
            self.emission_cov,
            self.seen,
            self.length,
        )

    @property
    def covariance_lanes(self) -> tuple[int, ...]:
        return lane_shape(self.covariance_inputs, self.length.ndim)

    @property
    def lanes(self) -> tuple[int, ...]:
        return lane_shape(self, self.length.ndim)

    @property
    def may_be_flat(self) -> bool:
        return self.diffuse is not None or self.wide is not None

    @property
    def has_regressors(self) -> bool:
        """Whether steps may see a flat state on very different scales."""
        return self.may_be_flat and (len(self.emission) > 1 or self.regressors is not None)

    def with_regressors_apart(self) -> System:
        """A constant is its own δ, so its regressors can be further columns of the data. That fixes the emission.

        The log-likelihood is the same, and so are the scores of whatever does not belong to the constants.
        """
        fixed, varying = jnp.where(self.constants, 0, self.emission[:1]), jnp.where(self.constants, self.emission, 0)
        return self._replace(emission=fixed, regressors=varying)

    def in_each_lane(self, function: Callable[..., Any], *args: Any) -> Any:
        """Apply a function that is written without lanes."""
        if not self.length.ndim:
            return function(*args)
        axes = jax.tree.map(lambda leaf: None if leaf.shape[-1] == 1 else -1, args)
        args = jax.tree.map(lambda leaf: leaf[..., 0] if leaf.shape[-1] == 1 else leaf, args)
        return jax.vmap(function, axes, -1, axis_size=None if jax.tree.leaves(axes) else 1)(*args)


def rank_tolerance(dtype: Any) -> float:
    """Relative size below which a component along a flat direction counts as rounding noise."""
    return float(jnp.finfo(dtype).eps) ** 0.625
