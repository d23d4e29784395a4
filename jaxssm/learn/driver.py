"""Run a method's state machine over the data, a stretch at a time, with Python in control between stretches."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxssm.core.arrays import has_nan, to_numpy
from jaxssm.core.hints import in_one_kernel, on_cpu
from jaxssm.core.routes import assume, route
from jaxssm.core.sequences import Sequence
from jaxssm.learn.problem import Problem
from jaxssm.learn.search import Goal, Method, Search, Status, add, select
from jaxssm.learn.source import across_devices

MOST_PASSES = 256  # in one stretch
STRETCH_SECONDS = 0.25
VALUES_AT_FIRST = 2e6  # passes times values in the first stretch, before anything has been timed
SEQUENCES_FOR_LANES = 12  # so many fill the vector units without further starts


class Run:
    """One search, or with a leading axis on its state several that run as a batch, and their histories."""

    def __init__(self, problem: Problem, search: Search, minibatch: tuple[int, int] | None = None) -> None:
        """`minibatch` holds a batch size and a seed."""
        self.problem, self.minibatch = problem, minibatch
        self._route = problem.hopeful_route
        # One attribute, so that Ctrl-C cannot come between the two.
        self._point = search, np.full((1, *np.shape(search.status)), np.nan)

    @property
    def search(self) -> Search:
        return self._point[0]

    @property
    def histories(self) -> np.ndarray:
        """The objective at each iteration, down the first axis."""
        return self._point[1]

    def restore(self, search: Search, histories: np.ndarray) -> None:
        self._point = search, histories

    def begin(self, method: Method) -> None:
        search, batch = self.search._replace(inner=None), self.problem.source.first[0].batch
        status = np.where(search.status == Status.INVALID, Status.INVALID, Status.RUNNING).astype(np.int32)
        begin = functools.partial(_begin_each, method) if np.ndim(status) else method.begin
        inner = begin(self.problem.goal, search, jax.tree.map(lambda leaf: leaf[:1], batch))
        self.restore(search._replace(status=status, inner=inner), self.histories)

    def finish(self, method: Method, between: Callable[[], None] = lambda: None) -> None:
        values = self.problem.source.extent.values * np.size(self.search.status)
        passes = int(np.clip(VALUES_AT_FIRST / values, 1, MOST_PASSES))
        while np.any(self.search.status == Status.RUNNING):
            started = time.perf_counter()
            with assume(self._route):
                search, iterations, objectives, gave_up = self._advance(method, passes)
            if gave_up and self._route.careful is False:
                self._route = self.problem.route  # do the stretch again, now with the careful kernels compiled too
                continue
            self.restore(search, _recorded(self.histories, iterations, objectives))
            passes = int(
                np.clip(passes * STRETCH_SECONDS / (time.perf_counter() - started), max(passes // 2, 1), MOST_PASSES)
            )
            between()

    def _advance(self, method: Method, passes: int) -> tuple[Search, Any, Any, Any]:
        source, goal = self.problem.source, self.problem.goal
        if source.resident is not None and not source.is_distributed and self.minibatch is None:
            return to_numpy(_stretch(method, source.mesh, goal, self.search, source.resident, np.int32(passes)))
        totals = self._totals(method, jax.device_put(goal))
        search = to_numpy(_update(method, goal, self.search, totals))
        return search, search.iteration[None], search.latest[None], has_nan(totals[0])

    def _totals(self, method: Method, goal: Goal) -> Any:
        source = self.problem.source
        evaluate = functools.partial(_evaluate, method, source.mesh, goal, jax.device_put(self.search))
        if self.minibatch is None:
            return source.total(evaluate)
        size, seed = self.minibatch
        batch, weight = source.minibatch(size, np.random.default_rng([seed, method.batch_number(self.search)]))
        return jax.tree.map(lambda total: total * total.dtype.type(weight), to_numpy(evaluate(batch)))


def _recorded(histories: np.ndarray, iterations: np.ndarray, objectives: np.ndarray) -> np.ndarray:
    """Passes that did not run have the iteration −1. Of those within one iteration, the last counts."""
    grown = np.full((max(len(histories), iterations.max() + 1), *histories.shape[1:]), np.nan)
    grown[: len(histories)] = histories
    ran = np.nonzero(iterations >= 0)
    grown[iterations[ran], *ran[1:]] = objectives[ran]
    return grown


def _each_start(function: Callable[..., Any], search: Search, *args: Any) -> Any:
    return (jax.vmap(function) if jnp.ndim(search.status) else function)(search, *args)


def _take_turns(search: Search, batch: Sequence) -> bool:
    """Whether several starts do better one after another. Side by side, each sequence gets a copy of each model."""
    if not jnp.ndim(search.status) or len(batch.y) == 1:
        return False
    is_large = sum(leaf[0].size for leaf in jax.tree.leaves(search.model)) > batch.y[0].size
    return is_large or (on_cpu() and len(batch.y) >= SEQUENCES_FOR_LANES)


@functools.partial(jax.jit, static_argnums=0)
def _begin_each(method: Method, goal: Goal, search: Search, batch: Sequence) -> Any:
    return jax.vmap(lambda search: method.begin(goal, search, batch))(search)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _evaluate(method: Method, mesh: Any, goal: Goal, search: Search, batch: Sequence) -> Any:
    def totals(shared: tuple[Goal, Search], batch: Sequence) -> Any:
        evaluate = functools.partial(method.evaluate, shared[0], batch=batch)
        return (lax.map if _take_turns(search, batch) else _each_start)(evaluate, shared[1])

    return across_devices(mesh, totals)((goal, search), batch)


@functools.partial(jax.jit, static_argnums=0)
def _update(method: Method, goal: Goal, search: Search, totals: Any, batches: Any = None) -> Search:
    is_alone = not jnp.ndim(search.status)  # then it is running, and need not compile a choice

    def update(search: Search, totals: Any) -> Search:
        updated = method.update(goal, search, totals, batches)._replace(passes=search.passes + 1)
        return select(is_alone or search.status == Status.RUNNING, updated, search)

    return in_one_kernel(functools.partial(_each_start, update), search, totals)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _stretch(
    method: Method, mesh: Any, goal: Goal, search: Search, batches: tuple[Sequence, ...], passes: Any
) -> tuple[Search, Any, Any, Any]:
    """The search after some passes, each pass's iteration and objective, and whether a fast kernel gave up."""

    def one_pass(state: tuple[Any, ...]) -> tuple[Any, ...]:
        done, search, iterations, objectives, _ = state
        totals = functools.reduce(add, (_evaluate(method, mesh, goal, search, batch) for batch in batches))
        search = _update(method, goal, search, totals, batches)
        gave_up = jnp.isnan(totals[0]).any() & (route().careful is False)
        return (
            done + 1,
            search,
            iterations.at[done].set(search.iteration),
            objectives.at[done].set(search.latest),
            gave_up,
        )

    def unfinished(state: tuple[Any, ...]) -> Any:
        return (state[0] < passes) & jnp.any(state[1].status == Status.RUNNING) & ~state[-1]

    shape = (MOST_PASSES, *jnp.shape(search.status))
    start = jnp.int32(0), search, jnp.full(shape, -1, jnp.int32), jnp.zeros(shape, search.latest.dtype), False
    return lax.while_loop(unfinished, one_pass, start)[1:]
