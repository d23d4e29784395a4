"""Run the forward and backward passes over a system, and assemble what was asked for."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxssm.core import linalg
from jaxssm.kalman import filtering, integration, parallel, segments, tabulated, wide
from jaxssm.kalman.backward import MOMENTS, backward_passes
from jaxssm.kalman.segments import Plan
from jaxssm.kalman.system import Moments, System

KEPT_ENTRIES = 2**17  # of the covariances; beyond this the smoother finds them again
STEP_FIELDS = ("transition", "transition_cov", "transition_offset", "emission", "emission_cov")


def infer(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    """`log_likelihood`, and the wanted results of either the filter or the smoother. They are 0 in the padding.

    The filter's are `log_normalizers`, the `predicted` and `filtered` moments, the `final` belief, the predicted
    moments of the `signal` C z, the `gain` and the `standardized` innovations. Its moments come with
    `reported_cov` applied. The smoother's are the `smoothed`
    moments, their `mean` or `unknown` part alone, `cross_cov` (T − 1 entries), `cov_sums` (over the first step, all
    steps and all but the last), and the score of any field of the system, under its name.
    """
    plan = plan._replace(by_table=tabulated.pays(system))
    found = (filtering.infer if wanted & filtering.RESULTS else _smooth)(plan, wanted, system)
    return {name: found[name] for name in wanted | {"log_likelihood"}}


def _smooth(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    cut = segments.cut(plan, system)
    # Finding many updates again costs less than sending them through memory, and little in the steady state.
    entries = len(system.y) * len(system.initial_cov) ** 2 * math.prod(system.covariance_lanes)
    again = plan.shortcuts and entries > KEPT_ENTRIES and len(cut.y) > 2 and not segments.chunk_length(plan, system)
    kept = "start_cov" if again else "cov_updates", "start_mean" if again and plan.careful else "mean_updates"
    terms = ["log_likelihood"] if system.wide is None else ["log_scale", "standardized"]
    trace = filtering.forward(plan, system, cut, frozenset({*terms, *(kept if wanted else ())}))
    cov_record, mean_record = map(trace.get, kept)

    integrate = None
    if system.wide is None:
        log_likelihood = trace["log_likelihood"].sum(0)
    else:
        rows = trace["standardized"].reshape(1, -1, *trace["standardized"].shape[4:])
        factor = filtering.first_factor(plan, system, cut, trace["standardized"])
        resolved = system.in_each_lane(wide.resolve, rows, system.wide, factor)
        log_likelihood = trace["log_scale"].sum((0, 1)) + resolved.log_weight[0]
        mean_record = jax.tree.map(partial(integration.mix, resolved.mixing[0]), mean_record)
        integrate = partial(system.in_each_lane, integration.over_smoother, resolved.flat, system.wide)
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
    passes = backward_passes(plan.careful, wanted, fixed, integrate, system.parts)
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
