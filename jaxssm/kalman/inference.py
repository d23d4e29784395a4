"""Run the forward and backward passes over a system, and assemble what was asked for."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxssm.core import linalg
from jaxssm.core.loops import join
from jaxssm.kalman import integration, parallel, segments, tabulated
from jaxssm.kalman.backward import MOMENTS, backward_passes
from jaxssm.kalman.forward import forward_passes
from jaxssm.kalman.segments import Plan, Segments
from jaxssm.kalman.system import Belief, Moments, System, WidePart

KEPT_ENTRIES = 2**17  # of the covariances; beyond this the smoother finds them again
FILTER_RESULTS = frozenset({"log_normalizers", "predicted", "filtered", "final"})
STEP_FIELDS = ("transition", "transition_cov", "transition_offset", "emission", "emission_cov")


def infer(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    """`log_likelihood`, and the wanted results of either the filter or the smoother. They are 0 in the padding.

    The filter's are `log_normalizers`, the `predicted` and `filtered` moments, and the `final` belief. The smoother's
    are the `smoothed` moments, their `mean` or `unknown` part alone, `cross_cov` (T − 1 entries), `cov_sums` (over the
    first step, all steps and all but the last), and the score of any field of the system, under its name.
    """
    plan = plan._replace(by_table=tabulated.pays(system))
    found = _filter(plan, wanted, system) if wanted & FILTER_RESULTS else _smooth(plan, wanted, system)
    return {name: found[name] for name in wanted | {"log_likelihood"}}


def _forward(plan: Plan, system: System, cut: Segments, wanted: set[str]) -> dict[str, Any]:
    passes = forward_passes(
        plan.careful, frozenset(wanted | ({"log_scale", "standardized"} if system.wide is not None else set()))
    )
    size, lanes = len(system.initial_cov), system.lanes
    columns = [system.initial_mean[:, None], *([system.wide.basis] if system.wide is not None else [])]
    mean = jnp.concatenate([jnp.broadcast_to(part, part.shape[:2] + lanes) for part in columns], 1)
    cov = jnp.broadcast_to(system.initial_cov, (size, size, *system.covariance_lanes))
    cov, mean = (jnp.where(system.length > 0, start, 0) for start in (cov, mean))
    inputs = cut.structure, (cut.offset, cut.y)
    if segments.chunk_length(plan, system):
        return parallel.forward(passes, cov, mean, inputs)
    scale = linalg.diagonal(system.initial_cov) if system.wide is None else system.wide.scale
    noiseless = (jax.vmap(linalg.diagonal)(system.transition_cov) == 0).all(0)
    cancelled = 0 if system.coupling is None else linalg.diagonal(system.transition_cov[0])
    passes = passes._replace(scale=jnp.where(noiseless, scale, 0), cancelled=cancelled)
    return segments.run(plan, passes, cov, mean, inputs)[2]


def _filter(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    stages = [
        stage for stage in ("predicted", "filtered") if stage in wanted or (stage == "filtered" and "final" in wanted)
    ]
    kept = {f"{stage}_{moment}" for stage in stages for moment in ("mean", "cov")} | {"log_normalizers"}
    last_only = wanted == {"final"} and len(system.y) > 1
    kept |= {"last_only"} if last_only else set()
    trace, length = join(_forward(plan, system, segments.cut(plan, system), kept), len(system.y)), system.length
    if last_only:
        trace, length = _as_one_step(trace), jnp.ones_like(length)
    if system.wide is not None:
        integrate = partial(integration.over_filter, integration.resolver(system))
        found = _in_each_lane(system, integrate, trace, system.wide, length)
        found |= {} if plan.flat else {stage: found[stage]._replace(unknown=None) for stage in stages}
    else:
        found = {stage: Moments(trace[f"{stage}_mean"][:, :, 0], trace[f"{stage}_cov"]) for stage in stages}
        found["log_normalizers"] = trace["log_normalizers"]
    if "final" in wanted and system.wide is None:
        mean, cov = _in_each_lane(system, integration.last_step, found["filtered"][:2], length)
        zero = jnp.zeros_like(mean)
        found["final"] = Belief(mean, cov, WidePart(jnp.zeros_like(cov), zero + 1, zero > 0, zero + 1))
    return found | {"log_likelihood": found["log_normalizers"].sum(0)}


def _as_one_step(trace: dict[str, Any]) -> dict[str, Any]:
    """As if one step had made all the observations."""
    return {name: (rows if name == "standardized" else rows.sum(0))[None] for name, rows in trace.items()}


def _smooth(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    cut = segments.cut(plan, system)
    # Finding many updates again costs less than sending them through memory, and little in the steady state.
    entries = len(system.y) * len(system.initial_cov) ** 2 * math.prod(system.covariance_lanes)
    again = plan.shortcuts and entries > KEPT_ENTRIES and len(cut.y) > 2 and not segments.chunk_length(plan, system)
    kept = "start_cov" if again else "cov_updates", "start_mean" if again and plan.careful else "mean_updates"
    trace = _forward(plan, system, cut, {"log_likelihood", *(kept if wanted else ())})
    cov_record, mean_record = map(trace.get, kept)

    integrate = None
    if system.wide is None:
        log_likelihood = trace["log_likelihood"].sum(0)
    else:
        rows = trace["standardized"].reshape(1, -1, *trace["standardized"].shape[4:])
        resolved = _in_each_lane(system, integration.resolver(system), rows, system.wide)
        log_likelihood = trace["log_scale"].sum((0, 1)) + resolved.log_weight[0]
        mean_record = jax.tree.map(partial(integration.mix, resolved.mixing[0]), mean_record)
        integrate = partial(_in_each_lane, system, integration.over_smoother, resolved.flat, system.wide)
    if not wanted:
        return {"log_likelihood": log_likelihood}

    needed = wanted | ({"mean", "cov", "unknown"} if "smoothed" in wanted else set())
    needed -= set() if plan.flat else {"unknown"}
    inputs = (cut.structure, cov_record), ((cut.offset, cut.y), mean_record)
    found: dict[str, Any] = {"unknown": None} | _backward(plan, system, inputs, needed, integrate)
    if "smoothed" in wanted:
        found["smoothed"] = Moments(found["mean"], found["cov"], found["unknown"])
    return found | {"log_likelihood": log_likelihood}


def _backward(plan: Plan, system: System, inputs: Any, wanted: frozenset[str], integrate: Any) -> dict[str, Any]:
    fixed = frozenset(name for name in STEP_FIELDS if len(getattr(system, name)) == 1) | {"coupling"}
    passes = backward_passes(plan.careful, wanted, fixed, integrate)
    size, dtype = len(system.initial_cov), system.y.dtype
    information = jnp.zeros((size, size, *system.covariance_lanes), dtype)
    r = jnp.zeros((size, 1 if system.wide is None else 1 + size, *system.lanes), dtype)
    rows = {name: len(system.y) for name in (*MOMENTS, *STEP_FIELDS, "y") if name not in fixed}
    rows["cross_cov"] -= not plan.chunked  # a chunk's last step has a successor
    if segments.chunk_length(plan, system):
        information, r, found = parallel.backward(passes, information, r, inputs)
        found = segments.joined(found, rows)
    else:
        information, r, found = segments.run(plan, passes, information, r, inputs, backwards_into=rows)

    found |= {name: found[name].sum(0) for name in fixed & wanted}
    if "cov_sums" in wanted:
        first, total, earlier = found["cov_sums"]
        found["cov_sums"] = first[0], total.sum(0), earlier.sum(0)
    if "emission_cov" in wanted and system.has_diagonal_noise:
        score = found["emission_cov"]
        found["emission_cov"] = score[:, :, 0] if score.shape[2] == 1 else jax.vmap(linalg.diagonal)(score)
    initial_cov = 0.5 * (linalg.matmul(r, linalg.transpose(r)) - linalg.symmetrize(information))
    return found | {"initial_mean": r[:, 0], "initial_cov": initial_cov}


def _in_each_lane(system: System, function: Callable[..., Any], *args: Any) -> Any:
    """Apply a function that is written without lanes."""
    if not system.length.ndim:
        return function(*args)
    axes = jax.tree.map(lambda leaf: None if leaf.shape[-1] == 1 else -1, args)
    args = jax.tree.map(lambda leaf: leaf[..., 0] if leaf.shape[-1] == 1 else leaf, args)
    return jax.vmap(function, axes, -1, axis_size=None if jax.tree.leaves(axes) else 1)(*args)
