"""Starting models: from clusterings of the data, or scattered about a given model."""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.arrays import cast, to_numpy
from jaxssm.core.boundary import over_batch
from jaxssm.core.constraints import Interval, Positive, Simplex
from jaxssm.core.data import Data, Interface
from jaxssm.core.module import parameters, with_values
from jaxssm.core.sequences import Sequence, make_buckets
from jaxssm.learn import clustering, diagnosis
from jaxssm.learn.coordinates import Chart
from jaxssm.learn.driver import Run
from jaxssm.learn.em import EM, m_step
from jaxssm.learn.problem import Problem
from jaxssm.learn.search import Goal, Search, add, batch_total
from jaxssm.learn.source import first_data

SAMPLE_STEPS = 8192
STEPS_PER_STATE = 512
WINDOW = 256  # steps in each piece of a sample of long data
CANDIDATES = 8
SIFTING_ITERATIONS = 12
SIFTING_EFFORT = 8
SAME_PLACE = 0.3  # nats
PATIENCE = 2  # generations without a gain
MOST_GENERATIONS = 8
DOUBT = 1e-3  # the share of each guess that goes to the alternatives, so that none is ruled out for good


class Sample(NamedTuple):
    """Enough of the data to choose a start from: all of it, or pieces spread evenly over it."""

    data: Data
    sequences: list[tuple[np.ndarray, Any]]

    @classmethod
    def of(cls, y: Any, inputs: Any, lengths: Any) -> Sample:
        data = first_data(y, inputs, lengths, Interface())
        make_buckets(data, Interface())
        return cls.within(data, SAMPLE_STEPS, WINDOW)

    @classmethod
    def for_states(cls, data: Data, model: Any) -> Sample:
        steps = STEPS_PER_STATE * max(model._regimes(), 4)
        if model._needs_whole_sequences():
            return cls.within(data, steps, data.longest)
        return cls.within(data, steps, WINDOW, cut=True)

    @classmethod
    def within(cls, data: Data, steps: int, window: int, cut: bool = False) -> Sample:
        """With `cut`, even data that fits is cut into windows, which run side by side."""
        sequences = data._replace(y=to_numpy(data.y), inputs=to_numpy(data.inputs)).sequences()
        if (total := sum(len(y) for y, _ in sequences)) > steps or (cut and data.longest > 2 * window):
            pieces = [
                (number, slice(start, start + window))
                for number, (y, _) in enumerate(sequences)
                for start in range(0, len(y), window)
            ]
            count = min(-(-len(pieces) * steps // total), len(pieces))
            chosen = [pieces[i] for i in np.linspace(0, len(pieces) - 1, count).astype(int)]
            sample = [jax.tree.map(operator.itemgetter(rows), sequences[number]) for number, rows in chosen]
            if not all(np.isnan(y).all() for y, _ in sample):
                sequences = sample
        if all(np.isnan(y).all() for y, _ in sequences):
            raise ValueError("there is no data: every value of y is missing")
        return cls(data, sequences)

    def rows(self, everything: bool = False) -> tuple[np.ndarray, Any]:
        """y and the inputs, with the sequences end to end."""
        return jax.tree.map(
            lambda *parts: np.concatenate(parts, dtype=float),
            *(self.data.sequences() if everything else self.sequences),
        )

    def problem(self, model: Any, **options: Any) -> Problem:
        y, inputs = map(list, zip(*self.sequences, strict=True))
        y = y if self.data.on_host else jax.device_put(y)
        return Problem.of(model, y, None if self.data.inputs is None else inputs, **options)


def generator(key: Any) -> np.random.Generator:
    if isinstance(key, int | np.integer):
        return np.random.default_rng(key)
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def from_clusters(template: Any, data: Data, key: Any) -> Any:
    """The best start for a model with discrete states. The template gives the structure.

    Unless most guesses lead to the same place, further generations rearrange the best one's states while that helps.
    """
    make_buckets(data, template._interface())
    problem = Sample.for_states(data, template).problem(template, max_iter=SIFTING_ITERATIONS, tol=SAME_PLACE / 10)
    with problem.scope():
        guesser = _guesser(problem, generator(key))
        best, objectives = _best_after_em(
            problem, _from_guesses(problem, problem.goal, [guesser.afresh() for _ in range(CANDIDATES)])
        )
        patience = 0 if np.mean(objectives > objectives.max() - SAME_PLACE) >= 0.5 else PATIENCE
        for _ in range(MOST_GENERATIONS):
            if not patience:
                break
            probs = _rows(problem, problem.on_cheapest_route(_state_probs, best, problem.source.resident))
            if not np.isfinite(probs).all():
                break
            rivals = _from_guesses(problem, problem.goal, [guesser.rearranged(probs) for _ in range(CANDIDATES)])
            best, objectives = _best_after_em(
                problem, jax.tree.map(lambda own, others: np.concatenate([own[None], others[1:]]), best, rivals)
            )
            patience = PATIENCE if objectives.max() > objectives[0] + SAME_PLACE else patience - 1
    best = _doubted(best, problem.model)
    return problem.deliver(best._ordered() if is_symmetric(problem) else best)


def sift(candidates: list[Any], sample: Sample) -> Any:
    """The best of several models after a few iterations of EM, which leave the first state's covariance alone."""
    problem = sample.problem(candidates[0], frozen=["initial_cov"], max_iter=SIFTING_ITERATIONS, tol=SAME_PLACE / 10)
    with problem.scope():
        models = cast(jax.tree.map(lambda *leaves: np.stack(leaves), *candidates), problem.source.precision.dtype)
        return problem.deliver(_best_after_em(problem, models)[0])


def with_restarts(problem: Problem, count: int, rng: np.random.Generator) -> Any:
    """The problem's own start and `count` others, stacked. They differ in the free entries only."""
    model = problem.model
    if model._regimes() is not None and model._obstacle_to_em(frozenset()) is None and model._interface().steps is None:
        small = Sample.for_states(problem.data, model).problem(model)
        with small.scope():
            guesser = _guesser(small, rng)
            others = _from_guesses(small, problem.goal, [guesser.afresh() for _ in range(count)])
    else:
        size = Chart(model, problem.goal.freedom).size
        others = _scattered(model, problem.goal, rng.normal(size=(count, size)).astype(problem.source.precision.dtype))
    return problem.source.agree_on(
        jax.tree.map(lambda own, more: np.concatenate([own[None], more]), model, to_numpy(others))
    )


def is_symmetric(problem: Problem) -> bool:
    """Whether renumbering the states would lose nothing that the user set up."""
    masks, leaves = problem.goal.freedom.masks, parameters(problem.model)
    own = problem.model._fixed()
    return not problem.goal.prior and all(
        leaf.path in masks
        and np.array_equal(masks[leaf.path], np.broadcast_to(~np.asarray(own.get(leaf.path, False)), leaf.value.shape))
        for leaf in leaves
    )


def _best_after_em(problem: Problem, models: Any) -> tuple[Any, np.ndarray]:
    method = EM(effort=SIFTING_EFFORT)
    run = Run(problem, Search.at(models, problem.source.precision.dtype, len(jax.tree.leaves(models)[0])))
    run.begin(method)
    run.finish(method)
    best = diagnosis.best_start(run.search, problem.goal.freedom)
    objectives = np.minimum(run.search.objective, run.search.objective[best])  # any higher one is degenerate
    return jax.tree.map(lambda leaf: leaf[best], run.search.model), objectives


def _masks(problem: Problem) -> list[np.ndarray]:
    batches = [bucket.batch for bucket in problem.source.first]
    return [np.arange(batch.y.shape[1]) < np.broadcast_to(batch.steps, len(batch.y))[:, None] for batch in batches]


def _rows(problem: Problem, per_batch: list[Any]) -> np.ndarray:
    """The real steps of arrays that are padded like the batches, end to end."""
    return np.concatenate([np.asarray(padded)[mask] for padded, mask in zip(per_batch, _masks(problem), strict=True)])


def _guesser(problem: Problem, rng: np.random.Generator) -> clustering.Guesser:
    model, batches = problem.model, [bucket.batch[:2] for bucket in problem.source.first]
    y, inputs = jax.tree.map(lambda *parts: _rows(problem, list(parts)), *batches)
    position = _rows(
        problem, [np.arange(mask.shape[1]) / np.maximum(mask.sum(1, keepdims=True), 1) for mask in _masks(problem)]
    )
    return clustering.Guesser(
        model._features(y, inputs), model._regimes(), rng, lambda labels: model._arranged(labels, y, position, rng)
    )


def _from_guesses(problem: Problem, goal: Goal, guesses: list[np.ndarray]) -> Any:
    """One M-step from each guess at the states."""
    labels, start = [], 0
    for mask in _masks(problem):
        labels.append(np.zeros((len(guesses), *mask.shape), np.int32))
        labels[-1][:, mask] = np.stack(guesses)[:, start : (start := start + mask.sum())]
    return _doubted(to_numpy(_from_labels(problem.model, goal, problem.source.resident, labels)), problem.model)


@jax.jit
def _state_probs(model: Any, batches: tuple[Sequence, ...]) -> list[Array]:
    return [over_batch(model._state_probs, batch) for batch in batches]


@jax.jit
def _from_labels(model: Any, goal: Goal, batches: tuple[Sequence, ...], labels: list[Array]) -> Any:
    def statistics(sequence: Sequence, labels: Array) -> Any:
        weights = jax.nn.one_hot(labels, model._regimes(), dtype=sequence.y.dtype)
        return model._expectations_given(
            sequence, ((1 - DOUBT) * weights + DOUBT / model._regimes()) * sequence.active[:, None]
        )

    def one_guess(labels: list[Array]) -> Any:
        totals = (batch_total(statistics, batch, own) for batch, own in zip(batches, labels, strict=True))
        return m_step(goal, model, functools.reduce(add, totals), 4 * SIFTING_EFFORT)

    return jax.vmap(one_guess)(labels)


def _doubted(model: Any, template: Any) -> Any:
    """Mix in a little of the template, because a fit would take an exact 0 or 1 as structural."""
    values = {}
    for leaf, plain in zip(parameters(model), parameters(template), strict=True):
        if isinstance(leaf.constraint, Simplex | Interval) or leaf.constraint == Positive(zero=True):
            share = 0.5 if leaf.path == "initial" else DOUBT  # one first step says little
            values[leaf.path] = leaf.value + share * (plain.value - leaf.value)
    return with_values(model, values)


@jax.jit
def _scattered(model: Any, goal: Goal, noise: Array) -> Any:
    chart = Chart(model, goal.freedom)

    def size(leaf: Any) -> Any:
        if not leaf.constraint.has_units:
            return 0.4
        return 0.5 * jnp.where(leaf.value == 0, 0.5, jnp.abs(leaf.value)) if leaf.spec else 1.0

    relative = chart.room == 1
    steps = jnp.where(relative, jnp.expm1(noise), noise * chart.flat(size).astype(noise.dtype))
    return jax.vmap(chart.model)(jnp.where(chart.active, steps, 0))
