"""Carry beliefs forward without data."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxssm.core.linalg import dot, matmul, root, sandwich
from jaxssm.core.loops import scan
from jaxssm.kalman.system import Belief, Moments, System


def predict(belief: Belief, x: tuple[Array, Array, Array]) -> Belief:
    """N(A μ + b, A V Aᵀ + Γ)."""
    transition, transition_cov, offset = x
    wide = belief.wide and belief.wide._replace(basis=matmul(transition, belief.wide.basis))
    return Belief(
        matmul(transition, belief.mean[:, None])[:, 0] + offset, sandwich(transition, belief.cov) + transition_cov, wide
    )


def predict_all(belief: Belief, system: System) -> Moments:
    """The moments at each of the system's steps, from a belief about its first state."""
    steps = (
        system.transition,
        system.transition_cov,
        jnp.broadcast_to(system.transition_offset, (len(system.y), len(belief.mean))),
    )
    return scan(lambda belief, x: (predict(belief, x), moments_of(belief)), belief, steps)[1]


@jax.jit
def moments_of(belief: Belief) -> Moments:
    if belief.wide is None:
        return Moments(belief.mean, belief.cov)
    basis, precision, flat, _ = belief.wide
    finite = jnp.where(flat[..., None, :], 0, basis / root(precision)[..., None, :])
    return Moments(belief.mean, belief.cov + dot(finite, finite.mT), jnp.where(flat[..., None, :], basis, 0))
