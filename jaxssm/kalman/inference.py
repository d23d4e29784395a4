"""Run the forward and backward passes over a system, and assemble what was asked for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxssm.core import linalg
from jaxssm.core.linalg import einsum
from jaxssm.core.loops import join
from jaxssm.kalman import parallel, segments, wide
from jaxssm.kalman.backward import NEED_FILTERED, backward_passes
from jaxssm.kalman.forward import forward_passes
from jaxssm.kalman.segments import Plan, Segments
from jaxssm.kalman.system import Belief, Moments, System, WidePart

FILTER_RESULTS = frozenset({"log_normalizers", "predicted", "filtered", "final"})
STEP_FIELDS = ("transition", "transition_cov", "transition_offset", "emission", "emission_cov")


def infer(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    """`log_likelihood`, and the wanted results of either the filter or the smoother. They are 0 in the padding.

    The filter's are `log_normalizers`, the `predicted` and `filtered` moments, and the `final` belief. The smoother's
    are the `smoothed` moments, their `mean` alone, `cross_cov` (T − 1 entries), `cov_sums` (over the first step, all
    steps and all but the last), and the score of any field of the system, under its name.
    """
    found = _filter(plan, wanted, system) if wanted & FILTER_RESULTS else _smooth(plan, wanted, system)
    return {name: found[name] for name in wanted | {"log_likelihood"}}


def _forward(plan: Plan, system: System, cut: Segments, wanted: set[str]) -> tuple[dict[str, Any], Array | None]:
    passes = forward_passes(
        plan.careful,
        frozenset(wanted | ({"log_scale", "standardized"} if system.wide is not None else {"log_normalizers"})),
    )
    size, lanes = len(system.initial_cov), system.lanes
    columns = [system.initial_mean[:, None], *([system.wide.basis] if system.wide is not None else [])]
    mean = jnp.concatenate([jnp.broadcast_to(part, part.shape[:2] + lanes) for part in columns], 1)
    cov = jnp.broadcast_to(system.initial_cov, (size, size, *system.covariance_lanes))
    cov, mean = (jnp.where(system.length > 0, start, 0) for start in (cov, mean))
    inputs = cut.structure, (cut.offset, cut.y)
    if segments.in_parallel(plan, system):
        return parallel.forward(passes, cov, mean, inputs), None
    repeats = segments.repeats_previous(cut.structure) if segments.can_settle(plan, cov, inputs) else None
    return segments.run(passes, cov, mean, inputs, repeats)[2:]


def _filter(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    stages = [
        stage for stage in ("predicted", "filtered") if stage in wanted or (stage == "filtered" and "final" in wanted)
    ]
    kept = {f"{stage}_{moment}" for stage in stages for moment in ("mean", "cov")}
    trace = join(_forward(plan, system, segments.cut(plan, system), kept)[0], len(system.y))
    if system.wide is not None:
        found = _in_each_lane(system, partial(_integrate_filter, _resolver(system)), trace, system.wide, system.length)
    else:
        found = {stage: Moments(trace[f"{stage}_mean"][:, :, 0], trace[f"{stage}_cov"]) for stage in stages}
        found["log_normalizers"] = trace["log_normalizers"]
    if "final" in wanted and system.wide is None:
        mean, cov = _in_each_lane(system, _last, found["filtered"][:2], system.length)
        zero = jnp.zeros_like(mean)
        found["final"] = Belief(mean, cov, WidePart(jnp.zeros_like(cov), zero + 1, zero > 0, zero + 1))
    return found | {"log_likelihood": found["log_normalizers"].sum(0)}


def _integrate_filter(
    resolve: Callable[..., Any], trace: dict[str, Array], prior: WidePart, length: Array
) -> dict[str, Any]:
    """At each step, integrate over the posterior that the steps so far give the wide part."""
    rows = trace["standardized"].reshape(len(trace["log_scale"]), -1, len(prior.flat) + 1)
    mixing, flat, log_weight = resolve(jnp.concatenate([jnp.zeros_like(rows[:1]), rows]), prior)
    found: dict[str, Any] = {"log_normalizers": trace["log_scale"] + log_weight[1:]}
    for stage, known in (("predicted", slice(None, -1)), ("filtered", slice(1, None))):
        if f"{stage}_mean" in trace:
            columns = linalg.dot(trace[f"{stage}_mean"], mixing[known])
            found[stage], finite = wide.integrate(columns, trace[f"{stage}_cov"], flat[known], prior)
    if "filtered" in found:
        (mean, _, unknown), finite, cov, flat = _last(
            (found["filtered"], finite, trace["filtered_cov"], flat[1:]), length
        )
        found["final"] = Belief(
            mean, cov, WidePart(finite + unknown, jnp.ones_like(prior.precision), flat, prior.scale)
        )
    return found


def _smooth(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    cut = segments.cut(plan, system)
    needed = wanted | ({"mean", "cov"} if wanted & {"smoothed", "mean", "cross_cov", "cov_sums"} else set())
    kept = {"gain", "innovation"} if wanted else set()
    trace, steady = _forward(
        plan, system, cut, kept | ({"filtered_mean", "filtered_cov"} if needed & NEED_FILTERED else set())
    )

    if system.wide is not None:
        rows = trace["standardized"].reshape(1, -1, *trace["standardized"].shape[4:])
        resolved = _in_each_lane(system, _resolver(system), rows, system.wide)
        log_likelihood = trace["log_scale"].sum((0, 1)) + resolved.log_weight[0]
        for name in trace.keys() & {"innovation", "filtered_mean"}:
            columns = trace[name].reshape(-1, *resolved.mixing.shape[2:])
            trace[name] = einsum("rc...,cd...->rd...", columns, resolved.mixing[0]).reshape(trace[name].shape)
    else:
        log_likelihood = trace["log_normalizers"].sum(1).sum(0)
    if not wanted:
        return {"log_likelihood": log_likelihood}

    found = _backward(plan, system, cut, trace, steady, needed)
    if "mean" in needed and system.wide is not None:
        found |= _in_each_lane(
            system,
            _integrate_smoother,
            {name: found.get(name) for name in ("mean", "cov", "cross_cov")},
            resolved,
            system.wide,
        )
    elif "mean" in needed:
        found["smoothed"] = Moments(found["mean"][:, :, 0], found["cov"])
    if "mean" in wanted:
        found["mean"] = found["smoothed"].mean
    if "cross_cov" in wanted:
        found["cross_cov"] = found["cross_cov"][:-1]
    if "cov_sums" in wanted:
        cov = found["smoothed"].cov
        total, last = cov.sum(0), _in_each_lane(system, _last, cov, system.length)
        found["cov_sums"] = cov[0], total, total - last
    return found | {"log_likelihood": log_likelihood}


def _backward(
    plan: Plan, system: System, cut: Segments, trace: dict[str, Any], steady: Array | None, wanted: frozenset[str]
) -> dict[str, Any]:
    fixed = frozenset(name for name in STEP_FIELDS if len(getattr(system, name)) == 1)
    passes = backward_passes(wanted, fixed)
    size, innovation = len(system.initial_cov), trace["innovation"]
    information = jnp.zeros((size, size, *system.covariance_lanes), innovation.dtype)
    r = jnp.zeros((size, *innovation.shape[4:]), innovation.dtype)
    inputs = (cut.structure, trace["gain"], trace.get("filtered_cov")), (innovation, trace.get("filtered_mean"))
    if segments.in_parallel(plan, system):
        information, r, found = parallel.backward(passes, information, r, inputs)
    else:
        repeats = None if steady is None else jnp.roll(steady, -1)
        information, r, found, _ = segments.run(passes, information, r, inputs, repeats, reverse=True)

    found = {name: value.sum(0) if name in fixed else join(value, len(system.y)) for name, value in found.items()}
    if "emission_cov" in wanted and system.has_diagonal_noise:
        score = found["emission_cov"]
        found["emission_cov"] = score[:, :, 0] if score.shape[2] == 1 else jax.vmap(linalg.diagonal)(score)
    initial_cov = 0.5 * (linalg.matmul(r, linalg.transpose(r)) - linalg.symmetrize(information))
    return found | {"initial_mean": r[:, 0], "initial_cov": initial_cov}


def _integrate_smoother(given: dict[str, Any], resolved: wide.Resolved, prior: WidePart) -> dict[str, Any]:
    smoothed, spread = wide.integrate(given["mean"], given["cov"], resolved.flat, prior)
    if given["cross_cov"] is None:
        return {"smoothed": smoothed}
    return {"smoothed": smoothed, "cross_cov": given["cross_cov"] + linalg.dot(jnp.roll(spread, -1, 0), spread.mT)}


def _resolver(system: System) -> Callable[[Array, WidePart], wide.Resolved]:
    """Only at a diffuse start is each column of the wide part one state's own."""
    return (
        wide.resolve
        if system.diffuse is None
        else lambda rows, prior: wide.resolve(rows, wide.as_observed(prior, rows))
    )


def _last(per_step: Any, length: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf[jnp.maximum(length - 1, 0)], per_step)


def _in_each_lane(system: System, function: Callable[..., Any], *args: Any) -> Any:
    """Apply a function that is written without lanes."""
    if not system.length.ndim:
        return function(*args)
    axes = jax.tree.map(lambda leaf: None if leaf.shape[-1] == 1 else -1, args)
    args = jax.tree.map(lambda leaf: leaf[..., 0] if leaf.shape[-1] == 1 else leaf, args)
    return jax.vmap(function, axes, -1, axis_size=None if jax.tree.leaves(axes) else 1)(*args)
