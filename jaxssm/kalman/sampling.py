"""Draws from a linear Gaussian system and from its posterior."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxssm.core.linalg import apply, matmul, psd_factor, root
from jaxssm.core.loops import scan
from jaxssm.kalman import kernels
from jaxssm.kalman.system import System


def sample(key: Array, system: System) -> tuple[Array, Array]:
    """States, and observations less their offset. A diffuse state starts at its initial mean."""
    noisy = _perturbed(key, system._replace(y=jnp.zeros_like(system.y)))

    def step(state: Array, x: tuple[Array, Array]) -> tuple[Array, Array]:
        transition, push = x
        return matmul(transition, state[:, None])[:, 0] + push, state

    _, states = scan(step, noisy.initial_mean, (noisy.transition, noisy.transition_offset))
    return states, apply(system.emission, states) + noisy.y


def sample_posterior(key: Array, system: System) -> tuple[Array, Array]:
    """The log-likelihood of the perturbed system, and the states.

    Perturb every term of the model by a draw of its own noise. The smoothed mean of that system is an exact draw from
    the posterior of this one. No path is simulated on its own, so an explosive transition loses no precision.
    """
    found = kernels.infer(_perturbed(key, system), "mean", "unknown")
    mean, unknown = found["mean"], found["unknown"]
    return found["log_likelihood"], mean if unknown is None else jnp.where(unknown, jnp.nan, mean)


def _perturbed(key: Array, system: System) -> System:
    (steps, channels), states, dtype = system.y.shape, len(system.initial_mean), system.y.dtype
    first, moves, errors = (
        jax.random.normal(key, shape, dtype)
        for key, shape in zip(jax.random.split(key, 3), [(1, states), (steps, states), (steps, channels)], strict=True)
    )
    errors = (
        root(system.emission_cov) * errors
        if system.has_diagonal_noise
        else apply(psd_factor(system.emission_cov), errors)
    )
    return system._replace(
        initial_mean=system.initial_mean + apply(psd_factor(system.initial_cov[None]), first)[0],
        transition_offset=system.transition_offset + apply(psd_factor(system.transition_cov), moves),
        y=system.y + errors,
    )
