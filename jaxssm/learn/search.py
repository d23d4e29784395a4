"""What all the methods of fitting have in common.

A method is a state machine. It asks for some totals over the data, gets them, and asks again. So the same method runs
inside one compiled loop, under `vmap` for restarts, or from Python over a stream; and its state can be saved.
"""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxssm.core.boundary import over_batch
from jaxssm.core.loops import piece_length, split
from jaxssm.core.protocol import Fittable
from jaxssm.core.sequences import Sequence
from jaxssm.core.statistics import Freedom, Statistic
from jaxssm.learn.priors import LogPrior

STATISTICS_ENTRIES = 2**20  # held at a time
SMALLEST_GROUP = 256  # sequences; the groups' totals are all held


class Status(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    MAX_ITER = 2
    STALLED = 3
    INVALID = 4  # the start's objective is not finite
    SLOW = 5  # EM hands over to a faster method
    INTERRUPTED = 6


class Goal(NamedTuple):
    """Maximise the log-likelihood plus the log prior, to within `tol` nats."""

    freedom: Freedom
    prior: LogPrior
    count: Any  # observed values, which set the size of the objective's rounding errors
    tol: Any
    max_iter: Any

    def rounding(self, objective: Array) -> Array:
        return 4 * jnp.finfo(objective.dtype).eps * jnp.maximum(jnp.abs(objective), self.count)

    def verdict(self, iteration: Array, converged: Any, stalled: Any = False) -> Array:
        unfinished = jnp.where(iteration >= self.max_iter, Status.MAX_ITER, Status.RUNNING)
        return jnp.where(
            converged & (self.tol > 0), Status.CONVERGED, jnp.where(stalled, Status.STALLED, unfinished)
        ).astype(jnp.int32)


class Search(NamedTuple):
    """The best model so far, and how the search for a better one stands."""

    model: Any
    log_likelihood: Any
    objective: Any
    latest: Any  # the objective at the current iterate, for the history
    iteration: Any
    passes: Any
    status: Any
    inner: Any = None  # the method's own state

    @classmethod
    def at(cls, model: Any, dtype: Any, count: int = 0) -> Search:
        """A search from one model, or from `count` stacked ones."""
        shape = (count,) if count else ()
        unknown, zero = np.full(shape, -np.inf, dtype), np.zeros(shape, np.int32)
        return cls(model, unknown, unknown, unknown, zero, zero, zero)

    def failed(self, status: Status = Status.STALLED) -> Search:
        return self._replace(status=jnp.where(self.objective == -jnp.inf, Status.INVALID, status).astype(jnp.int32))

    def reach(self, model: Any, log_likelihood: Array, objective: Array) -> Search:
        return self._replace(model=model, log_likelihood=log_likelihood, objective=objective, latest=objective)


@dataclass(frozen=True)
class Method:
    def begin(self, goal: Goal, search: Search, batch: Sequence) -> Any:
        """The method's own first state. The batch is there for its shapes."""
        raise NotImplementedError

    def evaluate(self, goal: Goal, search: Search, batch: Sequence) -> Any:
        """Totals over one batch, which `add` combines."""
        raise NotImplementedError

    def update(self, goal: Goal, search: Search, totals: Any, batches: Any) -> Search:
        """`batches` is all the data if it is in memory, and otherwise None."""
        raise NotImplementedError

    def batch_number(self, search: Search) -> int:
        """Which mini-batch the next pass sees. It depends on the state alone, so a resumed fit sees the same."""
        return int(np.max(search.passes))


def select[Tree](condition: Array | bool, chosen: Tree, other: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b).astype(jnp.result_type(b)), chosen, other)


def add[Tree](first: Tree, second: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a + b, first, second, is_leaf=_is_statistic)


def batch_total(function: Any, batch: Sequence, *extras: Any) -> Any:
    """The sum of function(sequence, *extras) over a batch."""
    each = over_batch(function, batch, *extras)
    return jax.tree.map(
        lambda value: value.summed() if _is_statistic(value) else value.sum(0), each, is_leaf=_is_statistic
    )


def expected_total(model: Fittable, batch: Sequence) -> tuple[Array, list[Statistic]]:
    """The E-step for a batch. Each sequence's statistics are about as large as the model, so many go in groups."""
    count, most = len(batch.y), max(STATISTICS_ENTRIES // sum(map(jnp.size, jax.tree.leaves(model))), SMALLEST_GROUP)
    if count <= most or model._retains_data():
        return batch_total(model._expectations, batch)

    def unless_padding(sequence: Sequence, is_real: Array) -> Any:
        return jax.tree.map(lambda leaf: jnp.where(is_real, leaf, 0), model._expectations(sequence))

    groups = split((batch, jnp.ones(count, bool)), piece_length(count, most))
    return jax.tree.map(lambda leaf: leaf.sum(0), lax.map(lambda group: batch_total(unless_padding, *group), groups))


def _is_statistic(node: Any) -> bool:
    return isinstance(node, Statistic)
