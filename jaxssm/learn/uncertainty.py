"""Standard errors from the exact Hessian, carried to the natural parameters by the delta method."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxssm.core.arrays import to_numpy
from jaxssm.core.sequences import Sequence
from jaxssm.learn.coordinates import Chart
from jaxssm.learn.problem import Problem
from jaxssm.learn.search import Goal, batch_total
from jaxssm.learn.source import across_devices

MOST_PARAMETERS = 5000
NEAR_EDGE = 0.03  # standard errors from the edge of the domain
POLISHING_STEPS = 3
BOUNDARY, UNIDENTIFIED, NO_MAXIMUM = "at a boundary", "not identified", "not at a maximum"


class Uncertainty(NamedTuple):
    """For each free leaf: the standard errors, and for each entry that has none, the reason."""

    errors: dict[str, np.ndarray]
    reasons: dict[str, np.ndarray]


def estimate(problem: Problem, model: Any) -> Uncertainty:
    goal = problem.goal
    if not goal.freedom.masks:
        return Uncertainty({}, {})
    chart = Chart(model, goal.freedom)
    active, room, free = to_numpy(_geometry(chart))
    if active.sum() > MOST_PARAMETERS:
        raise ValueError(
            f"the fit has {active.sum()} free parameters, but standard errors are limited to {MOST_PARAMETERS}"
        )
    which, point = np.flatnonzero(active).astype(np.int32), np.zeros(chart.size, room.dtype)
    flat = float(np.finfo(room.dtype).eps) ** 0.55  # the least eigenvalue, on a unit diagonal, that is not rounding

    for remaining in reversed(range(POLISHING_STEPS)):
        gradient, information = _derivatives(problem, chart, point, which)
        stiffness = np.sqrt(np.abs(information.diagonal()))
        on_edge = (stiffness > 0) & (np.nan_to_num(room[which], posinf=1e30) * stiffness < NEAR_EDGE)
        scale = np.where(on_edge, 0, 1 / np.where(stiffness > 0, stiffness, 1))
        sizes, directions = np.linalg.eigh(information * scale[:, None] * scale + np.diag(on_edge.astype(float)))
        directions *= scale[:, None]
        # Along a ridge the curvature is as large as the gradient that remains. Newton steps tell a ridge from a weak
        # peak.
        firm = sizes > 1e-3
        pull = directions[:, firm].T @ gradient / np.sqrt(sizes[firm])
        if firm.all() or not remaining or not 1e-3 * flat < np.linalg.norm(pull) < 1:
            break
        point[which] += directions[:, firm] @ (pull / np.sqrt(sizes[firm]))

    spread = np.asarray(_jacobian(chart, point, which), float).T @ directions
    firm, total = sizes > flat, (spread**2).sum(1)
    errors = np.sqrt((spread[:, firm] ** 2 / sizes[firm]).sum(1))
    reasons = np.full(chart.size, "", object)
    reasons[(spread[:, ~firm] ** 2).sum(1) > 1e-6 * total] = UNIDENTIFIED
    reasons[(spread[:, sizes < -1e-3] ** 2).sum(1) > 1e-6 * total] = NO_MAXIMUM
    reasons[which[on_edge]] = reasons[free & (total == 0)] = BOUNDARY
    reasons[~free] = ""
    errors = np.where(reasons != "", np.nan, np.where(free, errors, 0)).astype(room.dtype)
    return Uncertainty(chart.unflat(errors), chart.unflat(reasons))


def _derivatives(problem: Problem, chart: Chart, point: np.ndarray, which: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The gradient and minus the Hessian."""
    gradient, hessian = problem.total(_of_likelihood, chart, point, which)
    if problem.goal.prior:
        slope, curvature = to_numpy(_of_prior(problem.goal, chart, point, which))
        gradient, hessian = gradient + slope, hessian + curvature
    if not np.isfinite(hessian).all():
        raise ValueError("the Hessian at the fitted model is not finite, so it has no standard errors")
    return gradient.astype(float), -(hessian + hessian.T).astype(float) / 2


def _first_and_second(function: Any, chart: Chart, point: Array, which: Array) -> tuple[Array, Array]:
    def column(index: Array) -> tuple[Array, Array]:
        gradient, change = jax.jvp(
            jax.grad(lambda x: function(chart.model(x))), (point,), (jnp.zeros_like(point).at[index].set(1),)
        )
        return gradient[index], change[which]

    return lax.map(column, which)


@functools.partial(jax.jit, static_argnums=0)
def _of_likelihood(mesh: Any, chart: Chart, point: Array, which: Array, batch: Sequence) -> tuple[Array, Array]:
    def derivatives(shared: Any, batch: Sequence) -> tuple[Array, Array]:
        return _first_and_second(lambda model: batch_total(model._log_likelihood, batch), *shared)

    return across_devices(mesh, derivatives)((chart, point, which), batch)


@jax.jit
def _of_prior(goal: Goal, chart: Chart, point: Array, which: Array) -> tuple[Array, Array]:
    return _first_and_second(goal.prior, chart, point, which)


@jax.jit
def _geometry(chart: Chart) -> tuple[Array, Array, Array]:
    return chart.active, chart.room, chart.flat(lambda leaf: chart.freedom.masks[leaf.path])


@jax.jit
def _jacobian(chart: Chart, point: Array, which: Array) -> Array:
    def values(x: Array) -> Array:
        return Chart(chart.model(x), chart.freedom).flat(lambda leaf: leaf.value)

    return lax.map(lambda index: jax.jvp(values, (point,), (jnp.zeros_like(point).at[index].set(1),))[1], which)
