"""Fitting with any optax optimiser."""

__lazy_modules__ = ["optax"]

import functools
import types
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxssm.core.constraints import Covariance, Positive
from jaxssm.core.sequences import Sequence
from jaxssm.learn.coordinates import Chart
from jaxssm.learn.lbfgs import gradient_at, with_prior
from jaxssm.learn.scaling import Probing
from jaxssm.learn.search import Goal, Method, Search, Status, batch_total, select

BEND = 3.0  # a variance's coordinate is logarithmic until it has shrunk about e^(2 BEND) times, and then runs to 0


class Descent(NamedTuple):
    start: Any
    probing: Probing
    position: Any
    state: Any
    steps: Any


@dataclass(frozen=True)
class FirstOrder(Method):
    """The optimiser minimises minus the objective for each observed value.

    It sees one flat vector, 0 at the start, in which a step of 1 is large: a factor of e in a standard deviation, or
    about the spread of one observation in a mean. Arrays that no model declared keep their own units.
    """

    optimizer: Any = field(compare=False)
    identity: Hashable
    stochastic: bool

    @classmethod
    def of(cls, optimizer: Any, stochastic: bool) -> FirstOrder:
        return cls(optax.with_extra_args_support(optimizer), _fingerprint(optimizer), stochastic)

    def begin(self, goal: Goal, search: Search, batch: Sequence) -> Descent:
        position = jnp.zeros(Chart(search.model, goal.freedom).size, search.objective.dtype)
        state = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), self.optimizer.init(position))
        return Descent(search.model, Probing.blank(len(position), position.dtype), position, state, np.int32(0))

    def evaluate(self, goal: Goal, search: Search, batch: Sequence) -> tuple[Array, Array]:
        chart = Chart(search.inner.start, goal.freedom)
        return gradient_at(chart, _point(goal, search.inner), lambda model: batch_total(model._log_likelihood, batch))

    def update(self, goal: Goal, search: Search, totals: tuple[Array, Array], batches: Any) -> Search:
        descent: Descent = search.inner
        chart, point, first = Chart(descent.start, goal.freedom), _point(goal, descent), search.objective == -jnp.inf
        objective, gradient = with_prior(goal, chart, point, totals)
        reached = search.reach(select(jnp.any(point != 0), chart.model(point), descent.start), totals[0], objective)

        probing = select(
            first,
            descent.probing.restart(chart, gradient, goal.count),
            descent.probing.absorb(objective - search.objective, gradient, goal.rounding(search.objective)),
        )
        status = jnp.where(first & ~jnp.isfinite(objective), Status.INVALID, goal.verdict(search.iteration, False))
        measuring = select(first, reached, search)._replace(inner=descent._replace(probing=probing), status=status)

        def loss(position: Array) -> Array:  # for optimisers that search along a line
            if batches is None:
                raise ValueError("an optimiser with a line search needs the data in memory. Use method='lbfgs'")
            model = chart.model(_coordinates(goal, descent, position))
            return (
                -(sum(batch_total(model._log_likelihood, batch) for batch in batches) + goal.prior(model)) / goal.count
            )

        gradient = jnp.where(descent.probing.scale > 0, gradient, 0)
        (slope,) = jax.vjp(functools.partial(_coordinates, goal, descent), descent.position)[1](-gradient / goal.count)
        updates, state = self.optimizer.update(
            slope, descent.state, descent.position, value=-objective / goal.count, grad=slope, value_fn=loss
        )
        iteration = descent.steps
        promise = jnp.sum((gradient * descent.probing.scale) ** 2) / 2
        best = objective >= search.objective - goal.rounding(objective)
        converged = best & (promise < jnp.maximum(100 * goal.tol, goal.rounding(objective))) & (not self.stochastic)
        sound = jnp.isfinite(objective) & jnp.isfinite(slope).all()
        stepped = select(sound & (best | self.stochastic), reached, search)._replace(
            latest=jnp.where(sound, objective, search.latest),
            iteration=iteration,
            status=goal.verdict(iteration, converged, stalled=~sound),
            inner=descent._replace(
                position=optax.apply_updates(descent.position, updates), state=state, steps=iteration + 1
            ),
        )
        return select(descent.probing.done, stepped, select(True, measuring, search))

    def batch_number(self, search: Search) -> int:
        return (
            super().batch_number(search) if np.all(search.inner.probing.done) else 0
        )  # probes compare gradients on one batch


def _point(goal: Goal, descent: Descent) -> Array:
    return jnp.where(descent.probing.done, _coordinates(goal, descent, descent.position), descent.probing.point)


def _coordinates(goal: Goal, descent: Descent, position: Array) -> Array:
    chart, scale = Chart(descent.start, goal.freedom), descent.probing.scale
    measured = chart.flat(lambda leaf: leaf.spec is not None and leaf.constraint.has_units)
    relative = chart.flat(lambda leaf: isinstance(leaf.constraint, Positive | Covariance)) & (chart.room == 1)
    stretched = jnp.sinh(jnp.where(relative, position, 0) + BEND) / jnp.sinh(jnp.asarray(BEND, position.dtype)) - 1
    return jnp.where(
        scale > 0, jnp.where(relative, stretched, position * jnp.where(measured, scale * jnp.sqrt(goal.count), 1)), 0
    )


def _fingerprint(value: Any) -> Hashable:
    """Equal for optimisers built alike.

    optax makes new closures on each call, and each would otherwise compile anew.
    """
    if (
        isinstance(value, types.FunctionType)
        and value.__closure__
        and value.__code__.co_filename.startswith(optax.__path__[0])
    ):
        return value.__code__, _fingerprint(
            [value.__defaults__, *(cell.cell_contents for cell in value.__closure__ if cell.cell_contents is not value)]
        )
    if isinstance(value, types.FunctionType) and value.__code__.co_filename.startswith(optax.__path__[0]):
        return value.__code__
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint, value))
    return (type(value), value) if isinstance(value, Hashable) and not isinstance(value, jax.Array) else object()
