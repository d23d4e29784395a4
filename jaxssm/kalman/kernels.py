"""The Kalman kernels for one sequence, with their routes, lanes and derivatives attached."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import parallel
from jaxssm.core.derivatives import differentiate_as, with_score
from jaxssm.core.lanes import batch_size, common_value, vectorize
from jaxssm.core.loops import FRESH_ENTRIES, before
from jaxssm.core.routes import Route, choose, retry, route
from jaxssm.kalman import chunks, conditioning, evidence, filtering, inference, information, leaps
from jaxssm.kalman.segments import Plan
from jaxssm.kalman.system import Belief, System

LANE_STATES = 12  # above this, a sequence with covariances of its own fills the vector units alone
LIGHT_LANE_STATES = 16  # the same, for a plain log-likelihood that does not leap
NARROW_STATES = 5  # the same, for a careful kernel on long sequences
LANES = 56  # far fewer would run as scalar code, and a power of two would map the rows to few cache sets
SHARING_LANES = 128  # each block repeats the covariance pass that they share


def infer(system: System, *wanted: str) -> dict[str, Any]:
    """The log-likelihood and the named results; `inference.infer` lists them."""
    return _infer(route(), _mark_gaps(system), frozenset(wanted))


def log_likelihood(system: System) -> Array:
    assumed = route()

    def score(system: System, moving: frozenset[str]) -> tuple[Array, dict[str, Array]]:
        goes_apart = system.constants is not None and len(system.emission) > 1 and "emission" not in moving
        found = _infer(assumed, system.with_regressors_apart() if goes_apart else system, moving)
        return found["log_likelihood"], found

    return with_score(lambda system: score(system, frozenset())[0], score)(_mark_gaps(system))


def update(system: System) -> tuple[Belief, Array]:
    """Absorb a single observation. The belief keeps its form, so it can be the carry of a loop."""
    system = _mark_gaps(system)
    if system.wide is not None and system.wide.progress is not None:
        system = conditioning.rescale(system)
    found = inference.infer(Plan(careful=True, shortcuts=False), frozenset({"final"}), system)
    return found["final"]._replace(wide=None) if system.wide is None else found["final"], found["log_likelihood"]


def _mark_gaps(system: System) -> System:
    (steps, m), n, time = system.y.shape, len(system.initial_mean), {1, len(system.y)}
    noise = (m,) if system.has_diagonal_noise else (m, m)
    chex.assert_shape(list(system[1:7]), [(n, n), (time, n, n), (time, n, n), (time, n), (time, m, n), (time, *noise)])
    active = before(system.length, steps)[:, None]
    return system._replace(seen=jnp.ones((1, m), bool) if route().gaps is False else ~(jnp.isnan(system.y) & active))


def _infer(assumed: Route, system: System, wanted: frozenset[str]) -> dict[str, Any]:
    may_be_flat, collapse = system.may_be_flat, information.applies(system) and not wanted & filtering.OF_CHANNELS
    requested, assumed = assumed, assumed._replace(careful=True) if may_be_flat else assumed
    leap, resumes = leaps.length(assumed.parallel, wanted, system), system.has_regressors and wanted > {"final"}
    needs_care = partial(conditioning.needs_care, parallel.is_allowed(assumed.parallel))

    def kernel(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
        system = conditioning.split_prior(system) if plan.careful else system
        system = system._replace(wide=evidence.resumable(system.wide)) if resumes else system
        if not plan.shortcuts:
            return _differentiable(assumed, plan, wanted, system)
        plan = plan._replace(rare=plan.careful and not assumed.careful)
        often_equal = ("seen", "length", "emission", *["initial_cov"] * system.has_regressors)
        often_equal = often_equal if assumed.gaps is None and not plan.rare else ()
        # Leaps that give up hand over to the careful route. A flat start is on it already, so it retries by itself.
        leap_route = requested if may_be_flat else Route(careful=plan.careful)
        width = partial(_lane_width, plan, LANE_STATES if wanted or plan.careful or leap else LIGHT_LANE_STATES)
        return vectorize(partial(_through_time, leap, leap_route, plan, wanted), width, often_equal)(system)

    def routed(shortcuts: bool, system: System) -> dict[str, Any]:
        careful, fast = (
            partial(kernel, Plan(flag, shortcuts, assumed.parallel, may_be_flat)) for flag in (True, False)
        )
        if not (collapse and shortcuts):
            careful, fast = partial(careful, wanted), partial(fast, wanted)
            if shortcuts and leap:
                hopeful = partial(choose, Route(careful=False), needs_care, careful, fast)
                return retry(assumed, careful, hopeful, system)
            return choose(assumed, needs_care, careful, fast, system)
        blocked = partial(information.is_blocked, wanted)
        return choose(
            assumed,
            lambda system: needs_care(system) | blocked(system),
            partial(
                choose, Route(), blocked, partial(careful, wanted), partial(information.run_collapsed, careful, wanted)
            ),
            partial(information.run_collapsed, fast, wanted),
            system,
        )

    return differentiate_as(partial(routed, False), partial(routed, True))(system)


def _differentiable(assumed: Route, plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
    """The kernel without shortcuts, except that sequences with the same gaps still share their covariances."""
    kernel: Callable[[System], dict[str, Any]] = partial(inference.infer, plan, wanted)
    if assumed.careful is not None:
        return kernel(system)
    # Reverse mode would otherwise fill, with zeros, all that the branches not taken keep for their way back.
    kernel = jax.checkpoint(kernel, prevent_cse=False)
    if plan.careful or assumed.gaps is not None:
        return kernel(system)
    others = system._replace(seen=None).covariance_inputs
    seen, is_shared = common_value(system.seen, lax.stop_gradient(others))
    return lax.cond(is_shared, lambda: kernel(system._replace(seen=seen)), lambda: kernel(system))


def _through_time(
    leap: int | None, leap_route: Route, plan: Plan, wanted: frozenset[str], system: System
) -> dict[str, Any]:
    """In chunks, in leaps or step by step."""
    if chunk := chunks.length(plan, system):
        return chunks.infer(plan, wanted, chunk, system)
    if leap and not system.lanes:
        stepwise = partial(inference.infer, plan._replace(rare=plan.rare or leap_route.careful is None), wanted)
        return retry(leap_route, stepwise, partial(leaps.infer, plan, wanted, leap), system)
    return inference.infer(plan, wanted, system)


def _lane_width(plan: Plan, most_states: int, batch: System) -> int:
    states = batch.initial_cov.shape[-1]
    if all(len(field) == 1 for field in batch.covariance_inputs):
        return SHARING_LANES if batch.wide is None else max(256 // states**2, 8)
    # What a rare kernel reserves can make the usual one need fresh pages: the columns of its innovations, and a copy.
    reserved = 2 * LANES * math.prod(batch.y.shape[1:]) * (1 + states)
    if plan.rare and states > NARROW_STATES and reserved > FRESH_ENTRIES:
        return 1
    return 1 if states > min(most_states, max(batch_size(batch), 4)) else LANES
