"""The Kalman kernels for one sequence, with their routes, lanes and derivatives attached."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxssm.core.derivatives import differentiate_as, with_score
from jaxssm.core.lanes import vectorize
from jaxssm.core.loops import before
from jaxssm.core.routes import Route, choose, route
from jaxssm.kalman import conditioning, inference, information
from jaxssm.kalman.segments import Plan
from jaxssm.kalman.system import Belief, Moments, System

LANE_STATES = 16  # above this, a sequence with covariances of its own fills the vector units alone


def infer(system: System, *wanted: str) -> dict[str, Any]:
    """The log-likelihood and the named results; `inference.infer` lists them."""
    return _infer(route(), _mark_gaps(system), frozenset(wanted))


def log_likelihood(system: System) -> Array:
    assumed = route()

    def score(system: System, moving: frozenset[str]) -> tuple[Array, dict[str, Array]]:
        found = _infer(assumed, system, moving)
        return found["log_likelihood"], found

    return with_score(lambda system: score(system, frozenset())[0], score)(_mark_gaps(system))


def update(system: System) -> tuple[Belief, Array]:
    """Absorb a single observation. The belief keeps its form, so it can be the carry of a loop."""
    found = inference.infer(Plan(careful=True, shortcuts=False), frozenset({"final"}), _mark_gaps(system))
    return found["final"]._replace(wide=None) if system.wide is None else found["final"], found["log_likelihood"]


def _mark_gaps(system: System) -> System:
    active = before(system.length, len(system.y))[:, None]
    seen = jnp.ones((1, system.y.shape[1]), bool) if route().gaps is False else ~(jnp.isnan(system.y) & active)
    return system._replace(y=jnp.where(seen & active, system.y, 0), seen=seen)


def _infer(assumed: Route, system: System, wanted: frozenset[str]) -> dict[str, Any]:
    may_be_flat = system.may_be_flat
    collapse = information.applies(system)

    def run(plan: Plan, wanted: frozenset[str], system: System) -> dict[str, Any]:
        kernel = partial(inference.infer, plan, wanted)
        if not plan.shortcuts:
            return kernel(system)
        look_for_sharing = not plan.careful or may_be_flat or assumed.careful
        shared = ("seen", "length", "emission") if look_for_sharing and assumed.gaps is None else ()
        return vectorize(kernel, _lane_width, shared)(system)

    def careful(shortcuts: bool, system: System) -> dict[str, Any]:
        found = run(Plan(True, shortcuts), wanted, conditioning.split_prior(system))
        return found if may_be_flat else _without_unknown(found)

    def fast(shortcuts: bool, system: System) -> dict[str, Any]:
        kernel = partial(run, Plan(False, shortcuts, assumed.parallel))
        return information.run_collapsed(kernel, wanted, system) if collapse and shortcuts else kernel(wanted, system)

    def is_hard(system: System) -> Array:
        return conditioning.needs_care(system) | (collapse and information.is_blocked(system))

    def routed(shortcuts: bool) -> Callable[[System], dict[str, Any]]:
        certain = assumed._replace(careful=True) if may_be_flat else assumed
        return partial(choose, certain, is_hard, partial(careful, shortcuts), partial(fast, shortcuts))

    return differentiate_as(routed(False), routed(True))(system)


def _without_unknown(found: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value._replace(unknown=None) if isinstance(value, Moments) else value for name, value in found.items()
    }


def _lane_width(batch: System) -> int:
    states = batch.initial_cov.shape[-1]
    if all(len(field) == 1 for field in batch.covariance_inputs):
        return 128 if batch.wide is None else max(256 // states**2, 8)
    return 1 if states > LANE_STATES else min(max(2048 // states**2 // 8 * 8, 8), 64)
