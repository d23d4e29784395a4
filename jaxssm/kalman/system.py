"""The arrays that every Kalman kernel takes and returns."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxssm.core.lanes import lane_shape
from jaxssm.core.linalg import einsum, from_lanes, tidy, to_lanes
from jaxssm.core.loops import before


class WidePart(NamedTuple):
    """The term basis @ δ of a belief, for independent δ_j that would swamp a covariance matrix."""

    basis: Array  # (n, n)
    precision: Array  # (n,); for a flat δ_j, the factor on 1 / κ as κ → ∞
    flat: Array  # (n,), boolean
    scale: Array  # (n,); the variance to which a few steps of data pin each state down


class Belief(NamedTuple):
    """A Gaussian over one state, which may have a wide part besides its covariance."""

    mean: Array
    cov: Array
    wide: WidePart | None = None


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
    coupling: Any = None  # (1, m, n): the covariance of the observation's noise with the state's; set by `leaps`
    seen: Any = None  # (S, m), boolean; set by the kernels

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


class Moments(NamedTuple):
    """A Gaussian at each step. The columns of `unknown` span the directions in which it is still flat."""

    mean: Array  # (..., n)
    cov: Array  # (..., n, n)
    unknown: Array | None = None  # (..., n, n)

    def project(self, matrix: Array) -> "Moments":
        """The moments of matrix @ z."""
        mean = einsum("...ij,...j->...i", matrix, self.mean)
        cov = einsum("...ij,...jk,...lk->...il", matrix, self.cov, matrix)
        cov = from_lanes(tidy(to_lanes(cov)))
        if self.unknown is None:
            return Moments(mean, cov)
        unknown, bound = (einsum("...ij,...jk->...ik", f(matrix), f(self.unknown)) for f in (jnp.asarray, jnp.abs))
        return Moments(mean, cov, jnp.where(jnp.abs(unknown) > rank_tolerance(cov.dtype) * bound, unknown, 0))

    def reported_cov(self) -> Array:
        """The covariance as users see it: a variance that is not yet determined is infinite."""
        if self.unknown is None:
            return self.cov
        cov, on_diagonal = self.cov, jnp.eye(self.cov.shape[-1], dtype=bool)
        flat = (self.unknown != 0).any(-1)
        return jnp.where(flat[..., None] | flat[..., None, :], jnp.where(on_diagonal, jnp.inf, 0), cov)


def rank_tolerance(dtype: Any) -> float:
    """Relative size below which a component along a flat direction counts as rounding noise."""
    return float(jnp.finfo(dtype).eps) ** 0.625
