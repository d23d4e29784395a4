"""The distribution of a linear model's first state: given, diffuse, stationary, or diffuse in part."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core import covariance
from jaxssm.core.covariance import Diffuse, Stationary
from jaxssm.core.module import parameters
from jaxssm.kalman.stationary import stationary_cov

RUNAWAY = 1e-4  # the first prediction's variance in some direction, as a share of a later one's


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
    fixed: dict[str, Any] = {} if mean is None else {"initial_mean": diffuse}
    for leaf in parameters(cov, "initial_cov"):
        fixed[leaf.path] = [diffuse.all(), diffuse, diffuse[:, None] | diffuse][np.ndim(leaf.value)]
    return fixed


def runaway(model: Any, free: frozenset[str]) -> tuple[frozenset[str], frozenset[str], str] | None:
    """Recognise a fit that has made the first observation all but certain.

    With few sequences, the first state's mean can match their first rows. If its covariance and the observation noise
    then both become singular, the likelihood grows without bound. Holding `initial_cov` prevents that, provided that
    the states cannot be rescaled, which holding `transition_cov` too rules out at no cost.
    """
    own, noise = (
        frozenset(path for path in free if path.startswith(name)) for name in ("initial_cov", "transition_cov")
    )
    rescalable = {"transition", "emission"} <= free and bool(noise) and not covariance.is_diagonal(model.transition_cov)
    if isinstance(model.initial_cov, Diffuse | Stationary) or not (own or rescalable):
        return None
    emission = np.asarray(model.emission, float).reshape(-1, *model.emission.shape[-2:])[0]
    channels, size = emission.shape

    def first(cov: Any, size: int) -> Any:
        return covariance.full(cov, size).reshape(-1, size, size)[0]

    usual, now = (
        emission @ first(cov, size) @ emission.T + first(model.emission_cov, channels)
        for cov in (model.transition_cov, model.initial_cov)
    )
    scale = np.sqrt(np.where(usual.diagonal() > 0, usual.diagonal(), 1))
    usual, now = (cov / scale[:, None] / scale + 1e-12 * np.eye(channels) for cov in (usual, now))
    if not np.isfinite(now).all() or np.linalg.eigvals(np.linalg.solve(usual, now)).real.min() > RUNAWAY:
        return None
    note = (
        "the likelihood has no maximum, "
        "because initial_cov and emission_cov can together make the first observation certain. "
        "So the first state's distribution was fitted after the other parameters"
    )
    return own | (noise if rescalable else frozenset()), own | (free & {"initial_mean"}), note
