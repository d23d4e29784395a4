"""The one backward pass that serves the smoother, the E-step and the gradient.

This is the r, N recursion of de Jong and of Durbin and Koopman. It needs no inverse, so covariances may be singular.
With r and N for the prediction of step n + 1, the smoothed mean is μ + V Aᵀ r and its covariance V − V Aᵀ N A V.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxssm.core.hints import once
from jaxssm.core.linalg import einsum, identity, inner, matmul, outer_sum, sandwich, tidy, transpose
from jaxssm.core.loops import each_row, fold, scan_matrices
from jaxssm.kalman import coupled, forward
from jaxssm.kalman.segments import Passes, Structure, ungroup
from jaxssm.kalman.steps import CovarianceUpdate, MeanUpdate, retrace_cov, retrace_mean, retrace_shrinkage, widen
from jaxssm.kalman.tabulated import scan_means

MOMENTS = frozenset({"mean", "unknown", "cov", "cross_cov"})
NEED_NO_INFORMATION = frozenset({"mean", "unknown", "initial_mean", "transition_offset", "y"})


def backward_passes(
    careful: bool,
    wanted: frozenset[str],
    fixed: frozenset[str],
    integrate: Callable[..., Any] | None = None,
    parts: Array | None = None,
) -> Passes:
    """The passes over one segment, given what the forward pass kept of it. They keep the wanted among these results:

    - the `MOMENTS`, step by step, after `integrate` has dealt with a wide prior; or those of the `System.parts`
    - `cov_sums`: the first covariance, the sum of all, and the sum of those with a next step
    - the score of a field of `System`, under its name; summed over the segment if the field is `fixed`
    """
    kept = wanted | ({"cov"} if "cov_sums" in wanted else set())

    def total(name: str, terms: Array) -> Array:
        return terms.sum(0, keepdims=True) if name in fixed else terms

    def outer(name: str, a: Array, b: Array) -> Array:
        return outer_sum(a, b)[None] if name in fixed else einsum("tic...,tjc...->tij...", a, b)

    def covariance_step(following: Array, x: tuple[Structure, CovarianceUpdate]) -> tuple[Array, dict[str, Array]]:
        (transition, _, groups, continues, coupling), (gain, filtered, moved, predicted) = x
        if coupling is not None:
            previous, found = coupled.retrace_cov(following, x)
            return previous, {name: found[name] for name in kept & found.keys()}
        information = once(transition.transposed().sandwich(following)[1])
        previous, spread = fold(retrace_cov, information, (groups.design, gain), reverse=True)
        if parts is not None:
            readout = parts * groups.design[0]
            moved = matmul(moved, transpose(readout))
            return previous, {"cov": tidy(sandwich(readout, filtered) - inner(moved, matmul(following, moved)))}
        pulled = matmul(following, moved)
        found = {
            "transition": pulled,
            "transition_cov": following,
            "emission_cov": spread,
            "cov": tidy(filtered - inner(moved, pulled)),
            "cross_cov": jnp.where(continues, moved, 0) - matmul(predicted, pulled),
        }
        if "emission" in wanted:
            shrinkage = identity(len(filtered), filtered) - matmul(information, filtered)
            found["emission"] = fold(retrace_shrinkage, shrinkage, (groups.design, gain), reverse=True)[1]
        return previous, {name: found[name] for name in kept & found.keys()}

    def mean_step(following: Array, x: Any) -> tuple[Array, Any]:
        ((transition, _, groups, _, coupling), gain, filtered_cov), (innovation, filtered_mean) = x
        if coupling is not None:
            return coupled.retrace_mean(following, x)
        r = transition.transposed_times(following)
        previous, u = fold(retrace_mean, r, (groups.design, gain, innovation), reverse=True)
        return previous, (following, u, widen(filtered_mean, r.shape[1]) + inner(filtered_cov, r))

    def covariances(information: Array, inputs: tuple[Structure, Any]) -> tuple[Array, Any]:
        structure, updates = inputs
        if not isinstance(updates, CovarianceUpdate):
            updates = scan_matrices(partial(forward.covariance_step, careful), updates, structure)[1]
        found: dict[str, Array] = {}
        if not wanted <= NEED_NO_INFORMATION:
            information, found = scan_matrices(covariance_step, information, (structure, updates), reverse=True)
        totals = {name: total(name, terms) for name, terms in found.items()}
        return information, ((structure, updates.gain, updates.cov), totals)

    def means(r: Array, inputs: Any, from_covariances: Any, constant: Array | None) -> tuple[Array, Any]:
        (data, updates), (coefficients, found) = inputs, from_covariances
        structure, gain, _ = coefficients
        if not isinstance(updates, MeanUpdate):
            updates = scan_matrices(forward.mean_step, updates, ((structure, gain), structure.without_gaps(data)))[1]
        first, (r, grouped_u, mean) = scan_means(mean_step, r, coefficients, updates, constant, reverse=True)
        u = ungroup(grouped_u)

        @cache
        def moments() -> dict[str, Any]:
            given = {name: found[name] for name in MOMENTS & found.keys()}
            readout = None if parts is None else parts * structure.groups.design[:, 0]
            if integrate is None:
                return given | {"mean": (mean if readout is None else each_row(matmul, readout, mean))[:, :, 0]}
            beyond = matmul(structure.transition.values[-1], mean[-1]) + matmul(structure.transition_cov[-1], r[-1])
            return integrate(mean, jnp.where(structure.continues[-1], beyond, 0), given, readout)

        def cov_sums() -> tuple[Array, ...]:
            cov = moments()["cov"]
            return cov[0], cov.sum(0), jnp.where(structure.continues[:, None, None], cov, 0).sum(0)

        def noise_score() -> Array:
            if u.shape[1] == grouped_u.shape[2]:
                return 0.5 * (outer("emission_cov", u, u) - ungroup(found["emission_cov"]))
            return 0.5 * (total("emission_cov", (u**2).sum(2, keepdims=True)) - ungroup(found["emission_cov"]))

        results: dict[str, Callable[[], Any]] = {
            "cov_sums": cov_sums,
            "transition": lambda: outer("transition", r, mean) - found["transition"],
            "transition_cov": lambda: 0.5 * (outer("transition_cov", r, r) - found["transition_cov"]),
            "transition_offset": lambda: total("transition_offset", r[:, :, 0]),
            "emission": lambda: outer("emission", u, mean) - ungroup(found["emission"]),
            "emission_cov": noise_score,
            "coupling": lambda: outer("coupling", u, r) + found["coupling"],
            "y": lambda: -u[:, :, 0],
        }
        chosen = {name: results[name]() for name in wanted & results.keys()}
        return first, chosen | {name: moments()[name] for name in wanted & MOMENTS}

    return Passes(covariances, means, summed=fixed)
