"""Carry beliefs forward without data."""

import jax.numpy as jnp
from jax import Array

from jaxssm.core.linalg import matmul, sandwich
from jaxssm.core.loops import scan
from jaxssm.kalman.system import Belief, System


def predict(belief: Belief, x: tuple[Array, Array, Array]) -> Belief:
    """N(A μ + b, A V Aᵀ + Γ)."""
    transition, transition_cov, offset = x
    wide = belief.wide and belief.wide.project(transition)
    return Belief(
        matmul(transition, belief.mean[:, None])[:, 0] + offset, sandwich(transition, belief.cov) + transition_cov, wide
    )


def predict_all(belief: Belief, system: System) -> Belief:
    """The belief at each of the system's steps, from one about its first state."""
    steps = (
        system.transition,
        system.transition_cov,
        jnp.broadcast_to(system.transition_offset, (len(system.y), len(belief.mean))),
    )
    return scan(lambda belief, x: (predict(belief, x), belief), belief, steps)[1]
