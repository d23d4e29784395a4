"""The methods that all models share."""

import functools
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.arrays import as_floats, cast, is_traced, namespace
from jaxssm.core.boundary import Precision, check, run
from jaxssm.core.checks import TIME_RULE, poison
from jaxssm.core.data import Data, Interface, read, read_inputs
from jaxssm.core.hints import once
from jaxssm.core.module import Module, describe
from jaxssm.core.protocol import Fittable
from jaxssm.core.results import Result, Values
from jaxssm.core.sequences import Sequence, as_key, keys_for, make_buckets


class OnlineState(Module):
    """All that a filter remembers of the past."""

    # The number of steps, the log-likelihood, and the rounding error of its running sum. They share one array because
    # a compiled step pays for each that it returns.
    _ledger: Any
    _shown: ClassVar[tuple[str, ...]] = ()

    @property
    def steps(self) -> Any:
        return self._ledger[..., 0].astype(np.int32)

    @property
    def log_likelihood(self) -> Any:
        return self._ledger[..., 1]

    def __repr__(self) -> str:
        return describe(self, {name: getattr(self, name) for name in ("steps", "log_likelihood", *self._shown)})


def advanced(state: OnlineState | None, steps: Any, log_likelihood: Array) -> Array:
    """The ledger after some more steps. The sum is Kahan's, so that a million float32 steps lose nothing."""
    seen, before, error = (0, 0, 0) if state is None else state._ledger
    term = once(log_likelihood) - error
    total = before + term
    return jnp.stack(
        [jnp.asarray(seen + steps, total.dtype), total, jnp.where(jnp.isfinite(total), (total - before) - term, 0)]
    )


class Forecast(Result):
    log_likelihood: Any
    mean: Any

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """(lower, upper): for each step and channel, the central range that holds the observation with this
        probability.
        """
        if not 0 < level < 1:
            raise ValueError(f"level is {level}, but must be between 0 and 1, such as 0.95")
        lower, upper = self._quantiles(((1 - level) / 2, (1 + level) / 2))
        return lower, upper

    def _quantiles(self, probabilities: tuple[float, float]) -> Any:
        raise NotImplementedError

    def _steps_seen(self) -> int:
        raise NotImplementedError

    def _table(self, columns: Any, level: float = 0.95) -> dict[str, tuple[Any, Any]]:
        return {
            name: (values, columns)
            for name, values in zip(("mean", "lower", "upper"), (self.mean, *self.interval(level)), strict=True)
        }

    def _index(self, index: Any) -> Any:
        from jaxssm.core import frames

        return frames.continuation(index, self._steps_seen(), len(self.mean))


class Model(Fittable):
    """Inference in a state space model.

    Wherever data is taken, `y` is one sequence, (T,) or (T, m); a batch (B, T, m), padded if `lengths` is given; or a
    list of arrays. NaN is missing. Row t of `inputs` drives the transition into t and the emission at t. `parallel`
    overrides the choice, by platform and shape, of whether to run parallel in time.
    """

    def log_likelihood(self, y: Any, inputs: Any = None, *, lengths: Any = None, parallel: bool | None = None) -> Any:
        """log p(y): a scalar, or one for each sequence. Its gradient comes from the backward pass."""
        return run(type(self)._log_likelihood, self, y, inputs, lengths, parallel=parallel)

    def filter(
        self, y: Any, inputs: Any = None, *, lengths: Any = None, start: Any = None, parallel: bool | None = None
    ) -> Any:
        """The state at each step given the data so far. `start` resumes from an earlier result or an online state."""
        if start is None:
            return run(type(self)._filter, self, y, inputs, lengths, parallel=parallel)
        return run(
            type(self)._filter, self, y, inputs, lengths, parallel=parallel, extra=resuming(start), any_length=True
        )

    def sample(self, key: Any, steps: int, inputs: Any = None) -> tuple[Any, Any]:
        """(states, observations) for one sequence. `key` is a JAX random key or a seed."""
        checked, precision = check(self), Precision.of_tree(self)
        with precision.scope():
            blank = np.zeros((_positive(steps), checked.needs.channels or 1), precision.dtype)
            (bucket,) = make_buckets(
                read(blank, inputs, None, checked.needs), checked.needs._replace(check=None), pad=False
            )
            args = checked.in_precision(precision), as_key(key), cast(bucket.batch, precision.dtype)
            return precision.deliver(_sample(checked.unchecked, *args))

    def sample_posterior(
        self, key: Any, y: Any, inputs: Any = None, *, lengths: Any = None, parallel: bool | None = None
    ) -> Any:
        """One sequence of states from the posterior, for each sequence of data."""
        return run(
            type(self)._sample_posterior, self, y, inputs, lengths, parallel=parallel, extra=keys_for(key)
        ).values

    def forecast(
        self, y: Any, steps: int, inputs: Any = None, future_inputs: Any = None, *, lengths: Any = None
    ) -> Any:
        """The next `steps` observations and states. A model with inputs needs `future_inputs`, with `steps` rows."""

        def future(data: Data, needs: Interface) -> tuple[Any]:
            if needs.steps is not None and data.longest + steps > needs.steps:
                raise ValueError(
                    f"the time-varying fields fit {needs.steps} steps, "
                    f"but y and its forecast have {data.longest + steps}. {TIME_RULE}"
                )
            if (future_inputs is None) != (inputs is None):
                raise ValueError("a forecast takes future_inputs if and only if it takes inputs")
            ahead = data._replace(y=np.empty((len(data.y), steps, 0)))
            rows = read_inputs(
                future_inputs,
                ahead,
                needs._replace(inputs=None if inputs is None else data.inputs[0].shape[-1]),
                "future_inputs",
            )
            if rows is not None and not is_traced(rows) and not np.isfinite(rows).all():
                raise ValueError("future_inputs must be finite: they cannot be NaN or missing")
            return (rows,)

        return run(_forecast, self, y, inputs, lengths, extra=future, any_length=True, steps=_positive(steps))

    def start(self) -> Any:
        """The online state before any data."""
        checked, precision = check(self), Precision.of_tree(self)
        with precision.scope():
            return precision.deliver(poison(checked.in_precision(precision), checked.unchecked)._start())

    def step(self, state: Any, y: Any, inputs: Any = None) -> Any:
        """The online state after one more observation, (m,). This pure function gives what `filter` gives."""
        return step_with(type(self)._step, self, state, y, inputs)

    def _filter(self, sequence: Sequence, start: Any = None) -> Any:
        raise NotImplementedError

    def _smooth(self, sequence: Sequence, start: Any = None) -> Any:
        raise NotImplementedError

    def _last_state(self, sequence: Sequence) -> Any:
        return self._filter(sequence).state

    def _log_normalizers(self, sequence: Sequence) -> Array:
        return self._filter(sequence).log_normalizers

    def _sample(self, key: Array, blank: Sequence) -> tuple[Array, Array]:
        raise NotImplementedError

    def _sample_posterior(self, sequence: Sequence, key: Array) -> Values:
        raise NotImplementedError

    def _forecast(self, state: Any, future: Sequence) -> Any:
        raise NotImplementedError

    def _start(self) -> Any:
        raise NotImplementedError

    def _step(self, sequence: Sequence, state: Any) -> Any:
        raise NotImplementedError

    def _beyond_horizon(self, state: OnlineState, sequence: Sequence) -> Any:
        """NaN if the sequence runs past the end of the time-varying fields, and 0 otherwise."""
        horizon = self._interface().steps
        return 0 if horizon is None else jnp.where(state.steps + sequence.steps > horizon, jnp.nan, 0)


def step_with(method: Callable[..., Any], model: Fittable, state: Any, y: Any, inputs: Any) -> Any:
    """Run a method on one row for each online state, in the precision of the state."""
    extra, state = resuming(state), getattr(state, "state", state)
    batch = state._ledger.shape[:-1]
    y, inputs = (as_floats(y, "y"), None if inputs is None else as_floats(inputs, "inputs"))
    y, inputs = jax.tree.map(lambda row: row.reshape(*batch, 1, -1), (y, inputs))
    y = namespace((y, state)).asarray(y, Precision.of_tree(state).dtype)
    return run(method, model, y, inputs, extra=extra, any_length=True, pad=False)


def resuming(start: Any) -> Callable[[Data, Interface], tuple[Any]]:
    """Hand each sequence its online state."""
    state = getattr(start, "state", start)
    if not isinstance(state, OnlineState):
        raise ValueError(
            f"a filter resumes from a result of filter or from an online state, but got a {type(start).__name__}"
        )

    def states(data: Data, needs: Interface) -> tuple[Any]:
        batch, count = state._ledger.shape[:-1], len(data.y)
        if batch not in ((), (count,)):
            raise ValueError(f"the state to resume from is for {batch[0]} sequences, but y has {count}")
        if needs.steps is not None and not is_traced((state, data.lengths)):
            end = np.max(state.steps + np.array([len(y) for y, _ in data.sequences()]))
            if end > needs.steps:
                raise ValueError(f"the filter would reach step {end}, but the time-varying fields fit {needs.steps}")
        if batch:
            return (state,)
        return (
            jax.tree.map(
                lambda leaf: leaf[None] if count == 1 else namespace(leaf).repeat(leaf[None], count, 0), state
            ),
        )

    return states


def _forecast(model: Model, sequence: Sequence, future_inputs: Any, steps: int) -> Any:
    blank = jnp.full((steps, sequence.y.shape[1]), jnp.nan, sequence.y.dtype)
    return model._forecast(model._last_state(sequence), Sequence(blank, future_inputs))


@functools.partial(jax.jit, static_argnums=0)
def _sample(unchecked: frozenset[str], model: Model, key: Array, blank: Sequence) -> tuple[Array, Array]:
    return poison(model, unchecked)._sample(key, jax.tree.map(lambda leaf: leaf[0], blank))


def _positive(steps: Any) -> int:
    if not isinstance(steps, int | np.integer) or steps < 1:
        raise ValueError(f"steps is {steps!r}, but must be a whole number of at least 1, and known before tracing")
    return operator.index(steps)
