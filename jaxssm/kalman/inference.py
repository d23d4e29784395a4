"""Run the forward and backward passes over a system, and assemble what was asked for."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxssm.core import linalg
from jaxssm.core.lanes import shared
from jaxssm.kalman import filtering, handover, integration, parallel, segments, tabulated, wide
from jaxssm.kalman.backward import MOMENTS, backward_passes
from jaxssm.kalman.segments import Passes, Plan, Segments
from jaxssm.kalman.system import Moments, System

KEPT_ENTRIES = 2**20  # of the covariances of leaps, which cost more to find again than those of steps
HANDOVER_ENTRIES = 2**17  # of the columns that go with one covariance pass
LIKELIHOOD_HANDOVER_STEPS = 2000
GRADIENT_HANDOVER_STEPS = 16_000  # a fit of fewer would compile for longer than it then saves
STEP_FIELDS = ("transition", "transition_cov", "transition_offset", "emission", "emission_cov")


def infer(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    """`log_likelihood`, and the wanted results of either the filter or the smoother. They are 0 in the padding.

    The filter's are `log_normalizers`, the `predicted` and `filtered` moments, the `final` belief, the predicted
    moments of the `signal` C z, the `gain` and the `standardized` innovations. Its moments have `reported_cov` applied.

    The smoother's are the `smoothed` moments (of the system's `parts`, if it has any), their `mean` or `unknown` part
    alone, `cross_cov` (T − 1 entries), `cov_sums` (over the first step, all steps and all but the last), and the score
    of any field of the system, under its name.
    """
    plan = plan._replace(by_table=tabulated.pays(system))
    found = (filtering.infer if wanted & filtering.RESULTS else _smooth)(plan, wanted, system)
    return {name: found[name] for name in wanted | {"log_likelihood"}}


def _smooth(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    cut = segments.cut(plan, system)
    needed = wanted | ({"mean", "cov", "unknown"} if "smoothed" in wanted else set())
    needed -= set() if plan.flat else {"unknown"}
    if _repays_handover(wanted, system) and handover.applies(plan, system, cut):
        log_likelihood, passed = _with_handover(plan, needed, system, cut)
    else:
        log_likelihood, passed = _all_at_once(plan, needed, system, cut)
    found: dict[str, Any] = {"unknown": None} | (_assemble(wanted, system, *passed) if wanted else {})
    if "smoothed" in wanted:
        found["smoothed"] = Moments(found["mean"], found["cov"], found["unknown"])
    return found | {"log_likelihood": log_likelihood}


def _repays_handover(wanted: frozenset[str], system: System) -> bool:
    """Whether it saves enough for its compilation."""
    sharing = math.prod(system.lanes) // math.prod(system.covariance_lanes)
    steps = len(system.y) * (1 if system.coupling is None else system.y.shape[1])
    fewest = GRADIENT_HANDOVER_STEPS if wanted - MOMENTS - {"smoothed"} else 0 if wanted else LIKELIHOOD_HANDOVER_STEPS
    return steps >= fewest and steps * len(system.initial_cov) ** 2 * sharing >= HANDOVER_ENTRIES


def _all_at_once(plan: Plan, wanted: frozenset[str], system: System, cut: Segments) -> tuple[Array, Any]:
    """The log-likelihood, and the N, r and results that the backward passes end with."""
    # Finding many updates again costs less than sending them through memory, and little in the steady state.
    few_leaps = system.coupling is not None and len(system.y) * system.initial_cov.size <= KEPT_ENTRIES
    again = plan.shortcuts and len(cut.y) > 2 and not few_leaps and not segments.chunk_length(plan, system)
    kept = "start_cov" if again else "cov_updates", "start_mean" if again and plan.careful else "mean_updates"
    terms = ["log_likelihood"] if system.wide is None else ["log_scale", "standardized"]
    trace = filtering.forward(plan, system, cut, frozenset({*terms, *(kept if wanted else ())}))
    cov_record, mean_record = map(trace.get, kept)

    if system.wide is None:
        log_likelihood, posterior = trace["log_likelihood"].sum(0), None
    else:
        rows = trace["standardized"].reshape(1, -1, *trace["standardized"].shape[4:])
        if system.wide.progress is not None:
            rows = jnp.concatenate([jnp.zeros_like(rows), rows])
        progress = filtering.first_progress(plan, system, cut, trace["standardized"], stepwise=False)
        resolved = system.in_each_lane(wide.resolve, rows, system.wide, progress)
        log_likelihood = trace["log_scale"].sum((0, 1)) + resolved.log_weight[-1]
        posterior = resolved.mixing[-1], resolved.flat[-1]
        mix = partial(integration.mix, resolved.mixing[-1])
        mean_record = jax.tree.map(mix, mean_record)
        cut = cut if system.regressors is None else cut._replace(y=mix(cut.y))
    if not wanted:
        return log_likelihood, None

    passes, start = _passes(plan, wanted, system, posterior), _end(system, widened=system.wide is not None)
    inputs = (cut.structure, cov_record), ((cut.offset, cut.y), mean_record)
    if not segments.chunk_length(plan, system):
        return log_likelihood, segments.run(plan, passes, *start, inputs, backwards_into=_rows(plan, system))
    information, r, found = parallel.backward(passes, *start, inputs)
    return log_likelihood, (information, r, segments.joined(found, _rows(plan, system)))


def _with_handover(plan: Plan, wanted: frozenset[str], system: System, cut: Segments) -> tuple[Array, Any]:
    """The same, back through the tail on the plain passes and then through the head on the augmented ones."""
    kept = frozenset({"log_likelihood", *(("start_cov", "start_columns", "mean_updates") if wanted else ())})
    trace, head, count = filtering.forward_with_handover(plan, system, cut, kept)
    log_likelihood = trace["log_likelihood"].sum(0)
    if not wanted:
        return log_likelihood, None

    covariances, data, rows = (cut.structure, trace["start_cov"]), (cut.offset, cut.y), _rows(plan, system)

    plain, inputs = _passes(plan, wanted - {"unknown"}, system, None), (covariances, (data, trace["mean_updates"]))
    start, plain = _end(system, widened=False), plain.traced_once()
    state = jnp.int32(0), *start, segments.blank_results(plain, *start, inputs, rows)
    information, r, found = segments.with_steady_state(plain, inputs, state, rows, spare=count)

    widened, r, mixing = system.in_each_lane(handover.take_back, head, information, r)
    augmented = _passes(plan, wanted, system, (head.mixing, head.progress.factor.flat)).traced_once()
    inputs = covariances, (data, integration.mix(mixing, trace["start_columns"]))
    found |= {name: jnp.zeros(found["mean"].shape, bool) for name in wanted & {"unknown"}}
    state = len(cut.y) - count, shared(widened, information.shape), r, found
    return log_likelihood, segments.with_steady_state(augmented, inputs, state, rows)


def _fixed(system: System) -> frozenset[str]:
    return frozenset(name for name in STEP_FIELDS if len(getattr(system, name)) == 1) | {"coupling"}


def _rows(plan: Plan, system: System) -> dict[str, int]:
    rows = {name: len(system.y) for name in (*MOMENTS, *STEP_FIELDS, "y") if name not in _fixed(system)}
    return rows | {"cross_cov": len(system.y) - (not plan.chunked)}  # a chunk's last step has a successor


def _passes(plan: Plan, wanted: frozenset[str], system: System, posterior: tuple[Array, Array] | None) -> Passes:
    """The augmented passes take δ's `posterior`: its mixing, and which of it is flat."""
    integrate = posterior and partial(system.in_each_lane, integration.over_smoother, posterior, system.wide)
    return backward_passes(plan.careful, wanted, _fixed(system), integrate, system.parts)


def _end(system: System, widened: bool) -> tuple[Array, Array]:
    """N and r beyond the last step."""
    size, zeros = len(system.initial_cov), partial(jnp.zeros, dtype=system.y.dtype)
    return zeros((size, size, *system.covariance_lanes)), zeros((size, 1 + widened * size, *system.lanes))


def _assemble(
    wanted: frozenset[str], system: System, information: Array, r: Array, found: dict[str, Any]
) -> dict[str, Any]:
    found |= {name: found[name].sum(0) for name in _fixed(system) & wanted}
    if "cov_sums" in wanted:
        first, total, earlier = found["cov_sums"]
        found["cov_sums"] = first[0], total.sum(0), earlier.sum(0)
    if "emission_cov" in wanted and system.has_diagonal_noise:
        score = found["emission_cov"]
        found["emission_cov"] = score[:, :, 0] if score.shape[2] == 1 else jax.vmap(linalg.diagonal)(score)
    initial_cov = 0.5 * (linalg.matmul(r, linalg.transpose(r)) - linalg.symmetrize(information))
    return found | {"initial_mean": r[:, 0], "initial_cov": initial_cov}
