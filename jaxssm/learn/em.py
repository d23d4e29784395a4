"""Expectation maximisation."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.constraints import Positive, Simplex
from jaxssm.core.module import Parameter, parameters, with_values
from jaxssm.core.sequences import Sequence
from jaxssm.core.statistics import Freedom, Statistic
from jaxssm.learn import lbfgs
from jaxssm.learn.coordinates import Chart
from jaxssm.learn.priors import LogPrior
from jaxssm.learn.search import Goal, Method, Search, Status, expected_total, select

SLOW_RATE = 0.6  # the ratio of consecutive gains from which a quasi-Newton method is quicker
SMALL_GAIN = 1e-3  # nats for each observed value; larger gains mean that EM is still finding its way
MOST_WARM_UP = 100
AT_REST = 1e-4  # the relative growth in one iteration below which a parameter is not leaving the edge of its domain


def m_step(goal: Goal, model: Any, statistics: list[Statistic], effort: int = 100) -> Any:
    """Maximise Q plus the log prior: in closed form, or else by at most `effort` iterations of L-BFGS."""
    freedom = goal.freedom
    terms, extra = goal.prior.join(model, statistics)
    terms = [term for term in terms if freedom.within(*term.touched)]
    numerical = set(extra and freedom.within(*extra))
    numerical.update(*(freedom.within(*term.touched) for term in terms if not term.has_closed_form(model, freedom)))
    for _ in terms:  # terms that share a parameter are maximised together
        numerical.update(*(paths for term in terms if not numerical.isdisjoint(paths := freedom.within(*term.touched))))
    hard = [term for term in terms if not numerical.isdisjoint(freedom.within(*term.touched))]

    best = {path: value for term in terms if term not in hard for path, value in term.maximize(model, freedom).items()}
    values = {}
    for leaf in parameters(model):
        if leaf.path in best and leaf.path in freedom.masks:
            estimate = leaf.constraint.project(best[leaf.path], freedom.floors.get(leaf.path, 0))
            values[leaf.path] = jnp.where(freedom.masks[leaf.path], estimate, leaf.value)
    model = with_values(model, values)
    if not numerical:
        return model

    def q(model: Any) -> Array:
        return sum(term.expected_log_prob(model) for term in hard) + goal.prior.of_functions(model)  # type: ignore[return-value]

    masks, floors = (
        {path: value for path, value in part.items() if path in numerical} for part in (freedom.masks, freedom.floors)
    )
    inner = Goal(Freedom(masks, floors, freedom.entrywise & numerical), LogPrior(), goal.count, 1e-12, effort)
    return lbfgs.maximize(q, model, inner)


class Iterate(NamedTuple):
    proposal: Any
    gain: Any


@dataclass(frozen=True)
class EM(Method):
    """The textbook iteration. With `warm_up`, it stops as soon as it becomes slow, or its convergence is in doubt."""

    warm_up: bool = False
    effort: int = 100

    def begin(self, goal: Goal, search: Search, batch: Sequence) -> Iterate:
        return Iterate(search.model, np.full((), np.inf, search.objective.dtype))

    def evaluate(self, goal: Goal, search: Search, batch: Sequence) -> Any:
        return expected_total(search.inner.proposal, batch)

    def update(self, goal: Goal, search: Search, totals: Any, batches: Any) -> Search:
        (log_likelihood, statistics), (model, last_gain) = totals, search.inner
        objective, first = log_likelihood + goal.prior(model), search.objective == -jnp.inf
        gain, rounding = objective - search.objective, goal.rounding(objective)
        sound = jnp.isfinite(objective) & (gain > -1e3 * rounding)
        iteration = search.iteration + ~first
        # Aitken's estimate of the gain still to come, so that slow progress does not pass for convergence.
        rate = gain / last_gain
        converged = (gain <= rounding) | ((gain < goal.tol * (1 - rate)) & (rate > 0))
        status = goal.verdict(iteration, converged)
        proposal = m_step(_off_zero(goal, model) if self.warm_up else goal, model, statistics, self.effort)
        if self.warm_up:
            slow = (rate > SLOW_RATE) & (rate < 1) & (gain < SMALL_GAIN * goal.count)
            ends = converged | slow | (iteration >= jnp.minimum(goal.max_iter, MOST_WARM_UP))
            certain = (status == Status.CONVERGED) & _is_at_rest(goal.freedom, model, proposal)
            status = jnp.select([certain, ends], [Status.CONVERGED, Status.SLOW], Status.RUNNING)
        stepped = search.reach(model, log_likelihood, objective)._replace(
            iteration=iteration, status=status, inner=Iterate(proposal, gain)
        )
        return select(sound, stepped, search.failed(Status.SLOW if self.warm_up else Status.STALLED))


def _off_zero(goal: Goal, model: Any) -> Goal:
    """A probability that underflows could never show that it ought to grow again."""
    trace = float(jnp.finfo(goal.count.dtype).eps) ** 1.5  # far too small to change a sum of probabilities
    floors = {leaf.path: trace for leaf in parameters(model) if isinstance(leaf.constraint, Simplex)}
    return goal._replace(freedom=goal.freedom.replace(floors=goal.freedom.floors | floors))


def _is_at_rest(freedom: Freedom, model: Any, proposal: Any) -> Any:
    """Whether a small gain means a maximum.

    EM multiplies a probability or a rate, so one near 0 gains little however far it has to go. The noise of a
    continuous state gives no such sign.
    """

    def to_edge(leaf: Parameter) -> Array:
        return leaf.value if isinstance(leaf.constraint, Positive) else leaf.constraint.room(leaf.value) ** 2

    if model._regimes() is None:
        return False
    old, new = (Chart(each, freedom).flat(to_edge) for each in (model, proposal))
    free = Chart(model, freedom).flat(lambda leaf: freedom.masks[leaf.path])
    return jnp.all(~free | ((old > 0) & (new <= (1 + AT_REST) * old)))


@dataclass(frozen=True)
class StochasticEM(Method):
    """The M-step on a running average of mini-batches' statistics (Cappé and Moulines, 2009)."""

    def begin(self, goal: Goal, search: Search, batch: Sequence) -> Any:
        return jax.tree.map(jnp.ones_like, jax.eval_shape(self.evaluate, goal, search, batch)[1])

    def evaluate(self, goal: Goal, search: Search, batch: Sequence) -> Any:
        return expected_total(search.model, batch)

    def update(self, goal: Goal, search: Search, totals: Any, batches: Any) -> Search:
        log_likelihood, statistics = totals
        objective, first = log_likelihood + goal.prior(search.model), search.objective == -jnp.inf
        iteration = search.iteration + ~first
        share = jnp.maximum(1 / (iteration + 1), 0.5 * (iteration + 1.0) ** -0.6).astype(objective.dtype)
        average = select(
            first, statistics, [old.blend(new, share) for old, new in zip(search.inner, statistics, strict=True)]
        )
        model = m_step(goal, search.model, average)
        # A trace of the old values keeps a symbol that no batch has held yet from getting probability 0 for good.
        model = jax.tree.map(lambda old, new: new + 1e-3 * (old - new), search.model, model)
        stepped = search.reach(model, log_likelihood, objective)._replace(
            iteration=iteration, status=goal.verdict(iteration, False), inner=average
        )
        return select(jnp.isfinite(objective), stepped, search.failed())
