"""The distribution of a linear model's first state: given, diffuse, stationary, or diffuse in part."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core import covariance
from jaxssm.core.covariance import Diffuse, Stationary
from jaxssm.core.module import parameters
from jaxssm.kalman.stationary import stationary_cov


def diffuse_mask(cov: Any, size: int) -> np.ndarray:
    if not isinstance(cov, Diffuse) or cov.states is None:
        return np.full(size, isinstance(cov, Diffuse))
    states = np.atleast_1d(cov.states)
    if states.dtype == bool and states.shape == (size,):
        return states
    if states.dtype == bool or not np.isin(states, np.arange(size)).all():
        raise ValueError(f"Diffuse has the states {cov.states}, but needs {size} booleans, or indices below {size}")
    return np.isin(np.arange(size), states)


def proper_part(cov: Any) -> Any:
    return cov.rest if isinstance(cov, Diffuse) else cov


def check_form(mean: Any, cov: Any, size: int) -> None:
    if proper_part(cov) is None and not diffuse_mask(cov, size).all():
        raise ValueError(
            "only some states are Diffuse, so the others need a covariance: pass it as Diffuse(states, rest)"
        )
    if mean is None and not isinstance(cov, Diffuse | Stationary):
        raise ValueError("initial_mean is None, which it can be only if initial_cov is Diffuse() or Stationary()")


def check_stable(cov: Any, transitions: np.ndarray) -> None:
    proper = ~diffuse_mask(cov, transitions.shape[-1])
    if isinstance(proper_part(cov), Stationary):
        radius = np.abs(np.linalg.eigvals(transitions[:, proper][:, :, proper])).max(initial=0)
        if radius >= 1 - 8 * np.finfo(transitions.dtype).eps:
            raise ValueError(
                f"initial_cov is Stationary(), but transition has an eigenvalue of size {radius:.6g}. Use Diffuse()"
            )


def resolve(mean: Any, cov: Any, transition: Array, noise: Array, offset: Any = None) -> tuple[Array, Array, Any]:
    """The mean, the covariance with zeros for the diffuse states, and the mask of those or None."""
    size, form = len(transition), proper_part(cov)
    diffuse = diffuse_mask(cov, size)
    proper = ~diffuse[:, None] & ~diffuse
    if isinstance(form, Stationary):
        transition = jnp.where(proper, transition, 0)
        matrix = stationary_cov(transition, jnp.where(proper, noise, 0))
        if mean is None and offset is not None:
            mean = jnp.linalg.solve(jnp.eye(size, dtype=noise.dtype) - transition, jnp.where(diffuse, 0, offset))
    else:
        matrix = jnp.zeros_like(noise) if form is None else jnp.where(proper, covariance.full(form, size), 0)
    return jnp.zeros_like(noise[0]) if mean is None else mean, matrix, jnp.asarray(diffuse) if diffuse.any() else None


def fixed_entries(mean: Any, cov: Any, size: int) -> dict[str, np.ndarray]:
    """The entries that a diffuse start makes irrelevant."""
    diffuse = diffuse_mask(cov, size)
    fixed = {} if mean is None else {"initial_mean": diffuse}
    for leaf in parameters(cov, "initial_cov"):
        fixed[leaf.path] = [diffuse.all(), diffuse, diffuse[:, None] | diffuse][np.ndim(leaf.value)]
    return fixed
