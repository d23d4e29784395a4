"""L-BFGS in rounds. Each round centres the coordinates on the current model and measures their scales afresh.

A search has converged only when a round ends close to where it began, so that its scales were the right ones.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxssm.core.sequences import Sequence
from jaxssm.learn.coordinates import Chart
from jaxssm.learn.scaling import Probing
from jaxssm.learn.search import Goal, Method, Search, Status, batch_total, select

MEMORY = 24
CLOSE = 1.0  # nats; within this gain a round's scales still hold
STALE = 10.0  # nats; after this gain and MEMORY iterations they no longer do
CENTRE, PROBE, DESCEND = range(3)


class Round(NamedTuple):
    """Positions and gradients are in units of the scales."""

    phase: Any
    centre: Any
    probing: Probing
    position: Any
    gradient: Any
    direction: Any
    step: Any
    moves: Any  # the latest changes of position, newest first
    responses: Any  # and minus the changes of the gradient
    first_objective: Any
    iterations: Any
    calm: Any  # consecutive iterations that promised almost nothing

    @property
    def point(self) -> Array:
        descent = self.probing.scale * (self.position + self.step * self.direction)
        return jnp.where(self.phase == DESCEND, descent, jnp.where(self.phase == PROBE, self.probing.point, 0))


@dataclass(frozen=True)
class LBFGS(Method):
    def begin(self, goal: Goal, search: Search, batch: Any = None) -> Round:
        size, dtype = Chart(search.model, goal.freedom).size, search.objective.dtype
        vector, memory, number, count = (
            np.zeros(size, dtype),
            np.zeros((MEMORY, size), dtype),
            np.zeros((), dtype),
            np.int32(0),
        )
        return Round(
            count,
            search.model,
            Probing.blank(size, dtype),
            vector,
            vector,
            vector,
            number,
            memory,
            memory,
            number,
            count,
            count,
        )

    def evaluate(self, goal: Goal, search: Search, batch: Sequence) -> tuple[Array, Array]:
        return gradient_at(
            Chart(search.inner.centre, goal.freedom),
            search.inner.point,
            lambda model: batch_total(model._log_likelihood, batch),
        )

    def update(self, goal: Goal, search: Search, totals: tuple[Array, Array], batches: Any = None) -> Search:
        state: Round = search.inner
        chart = Chart(state.centre, goal.freedom)
        objective, gradient = with_prior(goal, chart, state.point, totals)
        reached = search.reach(
            select(state.phase == CENTRE, state.centre, chart.model(state.point)), totals[0], objective
        )
        phases = [
            lambda: _at_centre(goal, search, reached, chart, gradient),
            lambda: _after_probe(goal, search, chart, objective, gradient),
            lambda: _after_trial(
                goal, search, reached, jnp.where(state.probing.scale > 0, gradient * state.probing.scale, 0)
            ),
        ]
        return lax.switch(state.phase, [lambda phase=phase: select(True, phase(), search) for phase in phases])


def gradient_at(chart: Chart, point: Array, function: Callable[[Any], Array]) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda x: function(chart.model(x)))(point)


def with_prior(goal: Goal, chart: Chart, point: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
    if not goal.prior:
        return totals
    value, gradient = gradient_at(chart, point, goal.prior)
    return totals[0] + value, totals[1] + gradient


def maximize(function: Callable[[Any], Array], model: Any, goal: Goal) -> Any:
    """The same search in one loop, for any function of a model. It never returns a worse model."""
    method, search = LBFGS(), Search.at(model, goal.count.dtype)

    def tick(search: Search) -> Search:
        return method.update(
            goal, search, gradient_at(Chart(search.inner.centre, goal.freedom), search.inner.point, function)
        )

    return lax.while_loop(
        lambda search: search.status == Status.RUNNING, tick, search._replace(inner=method.begin(goal, search))
    ).model


def _at_centre(goal: Goal, search: Search, centre: Search, chart: Chart, gradient: Array) -> Search:
    probing = search.inner.probing.restart(chart, gradient, goal.count)
    state = search.inner._replace(phase=PROBE, probing=probing, first_objective=centre.objective)
    status = goal.verdict(search.iteration, False, stalled=~jnp.isfinite(probing.gradient).all())
    # At a numerically singular covariance, new coordinates may fail to give back the model that they are centred on.
    sound = jnp.isfinite(centre.objective) & (
        centre.objective > search.objective - 0.01 - 100 * goal.rounding(centre.objective)
    )
    return select(sound, centre._replace(inner=state, status=status), search.failed())


def _after_probe(goal: Goal, search: Search, chart: Chart, objective: Array, gradient: Array) -> Search:
    state = search.inner._replace(
        probing=search.inner.probing.absorb(objective - search.objective, gradient, goal.rounding(search.objective))
    )
    probing, zero = state.probing, jnp.zeros_like(gradient)
    gradient = probing.gradient * probing.scale
    # At the edge of its domain a coordinate has no gradient even if the optimum is inside. Its curvature gives it away.
    trapped = (chart.room < 0.1 * probing.scale) & (probing.curvature < 0)
    direction = gradient + jnp.where(trapped, jnp.where(gradient < 0, -1, 1), 0)
    descending = Round(
        DESCEND,
        state.centre,
        probing,
        zero,
        gradient,
        direction,
        1.0,
        0 * state.moves,
        0 * state.moves,
        search.objective,
        0,
        0,
    )
    status = goal.verdict(search.iteration, probing.done & (jnp.sum(direction**2) < 1e-4 * goal.tol))
    return search._replace(inner=select(probing.done, descending, state), status=status)


def _after_trial(goal: Goal, search: Search, trial: Search, gradient: Array) -> Search:
    state: Round = search.inner
    gain, rounding = trial.objective - search.objective, goal.rounding(search.objective)
    slope, final_slope = (jnp.sum(g * state.direction) * state.step for g in (state.gradient, gradient))
    # Where the gain is lost in rounding, the slopes still tell whether the step overshot.
    enough = jnp.where(jnp.abs(gain) > rounding, gain > 1e-4 * slope, final_slope > -0.8 * slope)
    accepted = enough & jnp.isfinite(gain) & jnp.isfinite(gradient).all()
    tol = jnp.maximum(goal.tol, 1e-2 * rounding)

    advanced = _advance(state, gradient)
    promise = jnp.sum(advanced.gradient * advanced.direction) / 2
    calm = ((promise < tol) & (gain < 100 * tol + rounding)) | ((gain <= rounding) & (promise < 10 * rounding))
    advanced = advanced._replace(calm=jnp.where(calm, state.calm + 1, 0))
    shrink = jnp.where(jnp.isfinite(gain), jnp.clip(slope / (2 * (slope - gain) + rounding), 0.1, 0.5), 0.1)
    search = select(
        accepted,
        trial._replace(inner=advanced, iteration=search.iteration + 1),
        search._replace(inner=state._replace(step=state.step * shrink)),
    )

    state, total_gain = search.inner, search.objective - state.first_objective
    stuck = ~accepted & (state.step * jnp.abs(state.direction).max() < 1e-7) | ~accepted & (state.step < 1e-12)
    stuck |= ~accepted & (jnp.abs(gain) <= rounding) & (slope < 1e-2 * rounding)
    flat = jnp.sum(state.gradient**2) < jnp.maximum(1e3 * tol, 100 * rounding)
    settled = (state.calm >= 3) | (stuck & flat)
    converged = settled & (total_gain < CLOSE)
    stalled = stuck & (total_gain <= tol + rounding)
    renew = settled | stuck | ((total_gain > STALE) & (state.iterations >= MEMORY))
    state = select(renew, state._replace(phase=CENTRE, centre=search.model), state)
    return search._replace(inner=state, status=goal.verdict(search.iteration, converged, stalled))


def _advance(state: Round, gradient: Array) -> Round:
    """Move to the trial point, and find the next direction by the two-loop recursion."""
    move, response = state.step * state.direction, state.gradient - gradient
    concave = jnp.sum(move * response) > 1e-10 * jnp.linalg.norm(move) * jnp.linalg.norm(response)
    moves, responses = (
        jnp.where(concave, jnp.concatenate([new[None], old[:-1]]), old)
        for new, old in ((move, state.moves), (response, state.responses))
    )
    products = jnp.sum(moves * responses, 1)
    weights = jnp.where(products > 0, 1 / products, 0)

    def peel(vector: Array, pair: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        share = pair[2] * jnp.sum(pair[0] * vector)
        return vector - share * pair[1], share

    def restore(vector: Array, pair: tuple[Array, Array, Array, Array]) -> tuple[Array, None]:
        return vector + (pair[3] - pair[2] * jnp.sum(pair[1] * vector)) * pair[0], None

    direction, shares = lax.scan(peel, gradient, (moves, responses, weights))
    direction *= jnp.where(products[0] > 0, products[0] / jnp.sum(responses[0] ** 2), 1)
    direction, _ = lax.scan(restore, direction, (moves, responses, weights, shares), reverse=True)
    step = jnp.where(concave, 1, jnp.maximum(4 * state.step, 1))  # on a convex stretch, lengthen the stride
    return state._replace(
        position=state.position + move,
        gradient=gradient,
        direction=direction,
        step=step,
        moves=moves,
        responses=responses,
        iterations=state.iterations + 1,
    )
