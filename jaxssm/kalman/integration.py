"""From the augmented filter's columns to moments: integrate over the posterior of a wide prior's δ."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxssm.core.linalg import dot, einsum
from jaxssm.kalman import wide
from jaxssm.kalman.system import Belief, System, WidePart


def resolver(system: System) -> Callable[[Array, WidePart], wide.Resolved]:
    """Only at a diffuse start is each column of the wide part one state's own."""
    return (
        wide.resolve
        if system.diffuse is None
        else lambda rows, prior: wide.resolve(rows, wide.as_observed(prior, rows))
    )


def over_filter(resolve: Callable[..., Any], trace: dict[str, Array], prior: WidePart, length: Array) -> dict[str, Any]:
    """At each step, integrate over the posterior that the steps so far give the wide part."""
    rows = trace["standardized"].reshape(len(trace["log_scale"]), -1, len(prior.flat) + 1)
    mixing, flat, log_weight = resolve(jnp.concatenate([jnp.zeros_like(rows[:1]), rows]), prior)
    found: dict[str, Any] = {"log_normalizers": trace["log_scale"] + log_weight[1:]}
    for stage, known in (("predicted", slice(None, -1)), ("filtered", slice(1, None))):
        if f"{stage}_mean" in trace:
            columns = dot(trace[f"{stage}_mean"], mixing[known])
            found[stage], finite = wide.integrate(columns, trace[f"{stage}_cov"], flat[known], prior)
    if "filtered" in found:
        (mean, _, unknown), finite, cov, flat = last_step(
            (found["filtered"], finite, trace["filtered_cov"], flat[1:]), length
        )
        found["final"] = Belief(
            mean, cov, WidePart(finite + unknown, jnp.ones_like(prior.precision), flat, prior.scale)
        )
    return found


def mix(mixing: Array, columns: Array) -> Array:
    """Columns for (1, δ) as columns for (1, ε)."""
    return einsum("rc...,cd...->rd...", columns.reshape(-1, *mixing.shape[1:]), mixing).reshape(columns.shape)


def over_smoother(
    flat: Array, prior: WidePart, columns: Array, beyond: Array, given: dict[str, Array]
) -> dict[str, Any]:
    """A segment's moments from those given ε. `beyond` has the columns of the step after its last."""
    (mean, cov, unknown), spread = wide.integrate(columns, given.get("cov", 0), flat, prior)
    following = jnp.concatenate([spread[1:], jnp.where(flat[:, None], 0, beyond[:, 1:])])
    cross_cov = given.get("cross_cov", 0) + dot(following, spread.mT)
    return {"mean": mean, "cov": cov, "unknown": unknown, "cross_cov": cross_cov}


def last_step(per_step: Any, length: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf[jnp.maximum(length - 1, 0)], per_step)
