"""The one backward pass that serves the smoother, the E-step and the gradient.

This is the r, N recursion of de Jong and of Durbin and Koopman. It needs no inverse, so covariances may be singular.
With r and N for the prediction of step n + 1, the smoothed mean is μ + V Aᵀ r and its covariance V − V Aᵀ N A V.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxssm.core.linalg import einsum, identity, matmul, outer_sum, symmetrize, tidy, transpose
from jaxssm.core.loops import fold, scan
from jaxssm.kalman.segments import Passes, Structure
from jaxssm.kalman.steps import retrace_cov, retrace_mean, retrace_shrinkage

NEED_FILTERED = frozenset({"mean", "cov", "cross_cov", "transition", "emission"})


def backward_passes(wanted: frozenset[str], fixed: frozenset[str]) -> Passes:
    """The passes over one segment. They keep the wanted among these results:

    - `mean`, `cov` and `cross_cov`, step by step
    - the score of a field of `System`, under its name; summed over the segment if the field is `fixed`
    """

    def total(name: str, terms: Array) -> Array:
        return terms.sum(0, keepdims=True) if name in fixed else terms

    def outer(name: str, a: Array, b: Array) -> Array:
        return outer_sum(a, b)[None] if name in fixed else einsum("tic...,tjc...->tij...", a, b)

    def covariance_step(following: Array, x: tuple[Structure, Any, Any]) -> tuple[Array, Any]:
        (transition, transition_cov, groups, continues), gain, filtered = x
        pulled = matmul(following, transition)
        information = symmetrize(matmul(transpose(transition), pulled))
        previous, spread = fold(retrace_cov, information, (groups.design, gain), reverse=True)
        found = {"transition_cov": following, "emission_cov": spread}
        if filtered is not None:
            found["transition"] = matmul(pulled, filtered)
            moved = matmul(filtered, transpose(transition))
            found["cov"] = tidy(filtered - matmul(moved, found["transition"]))
            cross = matmul(transition, found["cov"]) - matmul(transition_cov, found["transition"])
            found["cross_cov"] = jnp.where(continues, cross, 0)
        if "emission" in wanted:
            shrinkage = identity(len(filtered), filtered) - matmul(information, filtered)
            found["emission"] = fold(retrace_shrinkage, shrinkage, (groups.design, gain), reverse=True)[1]
        return previous, {name: found[name] for name in wanted & found.keys()}

    def mean_step(following: Array, x: Any) -> tuple[Array, Any]:
        transition, groups, filtered_mean, filtered_cov = x
        r = matmul(transpose(transition), following)
        previous, u = fold(retrace_mean, r, groups, reverse=True)
        return previous, (following, u, None if filtered_mean is None else filtered_mean + matmul(filtered_cov, r))

    def covariances(information: Array, inputs: Any) -> tuple[Array, Any]:
        information, found = scan(covariance_step, information, inputs, reverse=True)
        return information, {name: total(name, terms) for name, terms in found.items()}

    def means(r: Array, cov_inputs: Any, mean_inputs: Any, found: dict[str, Array]) -> tuple[Array, Any]:
        (structure, gain, filtered_cov), (innovation, filtered_mean) = cov_inputs, mean_inputs
        steps = structure.transition, (structure.groups.design, gain, innovation), filtered_mean, filtered_cov
        first, (r, grouped_u, mean) = scan(mean_step, r, steps, reverse=True)
        u = _ungroup(grouped_u)

        def noise_score() -> Array:
            if u.shape[1] == grouped_u.shape[2]:
                return 0.5 * (outer("emission_cov", u, u) - _ungroup(found["emission_cov"]))
            return 0.5 * (total("emission_cov", (u**2).sum(2, keepdims=True)) - _ungroup(found["emission_cov"]))

        results = {
            "mean": lambda: mean,
            "cov": lambda: found["cov"],
            "cross_cov": lambda: found["cross_cov"],
            "transition": lambda: outer("transition", r, mean) - found["transition"],
            "transition_cov": lambda: 0.5 * (outer("transition_cov", r, r) - found["transition_cov"]),
            "transition_offset": lambda: total("transition_offset", r[:, :, 0]),
            "emission": lambda: outer("emission", u, mean) - _ungroup(found["emission"]),
            "emission_cov": noise_score,
            "y": lambda: -u[:, :, 0],
        }
        return first, {name: results[name]() for name in wanted & results.keys()}

    return Passes(covariances, means)


def _ungroup(a: Array) -> Array:
    return jnp.reshape(a, (len(a), -1, *a.shape[3:]))
