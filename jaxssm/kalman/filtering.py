"""Run the forward passes over a system, and assemble the filter's results."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import linalg
from jaxssm.core.loops import join
from jaxssm.kalman import evidence, handover, integration, parallel, segments, triangles
from jaxssm.kalman.forward import forward_passes
from jaxssm.kalman.segments import Passes, Plan, Segments
from jaxssm.kalman.system import Belief, Moments, System, WidePart

STAGES = "predicted", "signal", "filtered"
OF_CHANNELS = frozenset({"signal", "gain", "standardized"})
RESULTS = frozenset({*STAGES, *OF_CHANNELS, "log_normalizers", "final"})


def forward(plan: Plan, system: System, cut: Segments, kept: frozenset[str]) -> dict[str, Any]:
    """What `forward_passes` keeps of each segment."""
    passes, inputs = _passes(plan, system, kept), (cut.structure, (cut.offset, cut.y))
    if segments.chunk_length(plan, system):
        return parallel.forward(passes, *_start(system), inputs)
    return segments.run(plan, passes, *_start(system), inputs)[2]


def forward_with_handover(
    plan: Plan, system: System, cut: Segments, kept: frozenset[str]
) -> tuple[dict[str, Any], handover.Head, Array]:
    passes = _passes(plan, system, integration.needed_for(kept)), _passes(plan, system, kept)
    return handover.forward(kept, passes, system, cut, *_start(system))


def infer(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    stages = [stage for stage in STAGES if stage in wanted or (stage == "filtered" and "final" in wanted)]
    kept = frozenset({f"{stage}_{moment}" for stage in stages for moment in ("mean", "cov")} | {"log_normalizers"})
    kept |= wanted & {"gain", "standardized"}
    cut, last_only = segments.cut(plan, system), wanted == {"final"} and len(system.y) > 1
    if handover.applies(plan, system, cut) and not last_only:
        rows, final = _with_handover(plan, system, cut, kept)
    else:
        rows, final = _all_at_once(plan, system, cut, kept, last_only)

    found: dict[str, Any] = {stage: Moments(rows[f"{stage}_mean"][:, :, 0], rows[f"{stage}_cov"]) for stage in stages}
    if "gain" in wanted:
        found["gain"] = segments.ungroup(rows["gain"]).swapaxes(1, 2)
    if "standardized" in wanted:
        found["standardized"] = segments.ungroup(rows["standardized"])[:, :, 0]
    log_normalizers = rows["log_normalizers"]
    return found | {"final": final, "log_normalizers": log_normalizers, "log_likelihood": log_normalizers.sum(0)}


def first_progress(plan: Plan, system: System, cut: Segments, standardized: Array, stepwise: bool) -> evidence.Progress:
    """From which to resolve these segments, all at once or `stepwise`."""

    def in_one_lane(prior: WidePart, rows: Array, transitions: Array) -> evidence.Progress:
        progress = evidence.Progress.of(prior, stepwise and system.has_regressors)
        has_sizes = prior.progress is not None or (plan.flat and len(rows) > 1)
        return evidence.noting_sizes(progress, rows, prior, transitions) if has_sizes else progress

    return system.in_each_lane(in_one_lane, system.wide, *join((standardized, cut.structure.transition.values)))


def _passes(plan: Plan, system: System, kept: frozenset[str]) -> Passes:
    noiseless = (jax.vmap(linalg.diagonal)(system.transition_cov) == 0).all(0)
    cancelled = 0 if system.coupling is None else linalg.diagonal(system.transition_cov[0])
    return forward_passes(plan.careful, kept)._replace(
        scale=jnp.where(noiseless, _scale(system), 0), cancelled=cancelled
    )


def _start(system: System) -> tuple[Array, Array]:
    size = len(system.initial_cov)
    mean = jnp.broadcast_to(system.initial_mean[:, None], (size, 1, *system.lanes))
    mean = mean if system.wide is None else linalg.concatenate([mean, system.wide.basis], 1)
    cov = jnp.broadcast_to(system.initial_cov, (size, size, *system.covariance_lanes))
    return jnp.where(system.length > 0, cov, 0), jnp.where(system.length > 0, mean, 0)


def _all_at_once(
    plan: Plan, system: System, cut: Segments, kept: frozenset[str], last_only: bool
) -> tuple[dict[str, Any], Belief | None]:
    needed = kept if system.wide is None else integration.needed_for(kept)
    trace = forward(plan, system, cut, needed | ({"last_only"} if last_only else set()))
    rows, steps = join((trace, cut), len(system.y))
    rows = integration.as_one_step(rows) if last_only else rows
    if system.wide is None:
        return rows, _last_belief(system, rows)
    stepwise = not last_only or triangles.are_few(len(system.y) * system.y.shape[1], 1 + len(system.initial_cov))
    progress = first_progress(plan, system, cut, trace["standardized"], stepwise)
    integrate = partial(integration.over_filter, kept)
    return system.in_each_lane(integrate, rows, system.wide, progress, steps, system.length)[:2]


def _with_handover(
    plan: Plan, system: System, cut: Segments, kept: frozenset[str]
) -> tuple[dict[str, Any], Belief | None]:
    results, head, done = forward_with_handover(plan, system, cut, kept)
    rows, ends_early = join(results, len(system.y)), system.length <= done * cut.y.shape[1]
    return rows, jax.tree.map(partial(jnp.where, ends_early), head.final, _last_belief(system, rows))


def _last_belief(system: System, rows: dict[str, Array]) -> Belief | None:
    """The plain filter's, with a wide part of zero, so that it has the same form on every route."""
    if "filtered_mean" not in rows:
        return None
    moments = rows["filtered_mean"][:, :, 0], rows["filtered_cov"]
    mean, cov = system.in_each_lane(integration.last_step, moments, system.length)
    zero, scale = jnp.zeros_like(mean), jnp.maximum(_scale(system), jnp.finfo(mean.dtype).tiny)
    spent = WidePart(jnp.zeros_like(cov), precision=zero + 1, flat=zero > 0, scale=zero + lax.stop_gradient(scale))
    if system.wide is None or system.wide.progress is None:
        return Belief(mean, cov, spent)
    return Belief(mean, cov, spent, Belief(mean, cov, system.in_each_lane(evidence.resumable, spent)))


def _scale(system: System) -> Array:
    return linalg.diagonal(system.initial_cov) if system.wide is None else system.wide.scale
