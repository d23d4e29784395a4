"""The fixed-lag smoother, for any model."""

import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.boundary import Precision, check, run
from jaxssm.core.data import Interface
from jaxssm.core.module import static
from jaxssm.core.protocol import Fittable
from jaxssm.core.routes import assume, route
from jaxssm.core.sequences import Sequence
from jaxssm.models.base import Model, OnlineState, advanced, step_with


class LagState(OnlineState):
    """`smoothed` is the smoother's result for the last lag + 1 steps. Its first row is the fixed-lag estimate.

    Until that many steps have been seen, its last rows are padding.
    """

    smoothed: Any
    _earlier: Any  # the filter's state before the window
    _window: Any
    _shown: ClassVar[tuple[str, ...]] = ("smoothed",)


class FixedLag(Fittable):
    """Estimate each state once `lag` more observations have arrived.

    A step costs as much as smoothing lag + 1 steps.
    """

    model: Model
    lag: int = static()

    def start(self, num_inputs: int | None = None) -> LagState:
        """The state before any data. A model that takes a varying number of inputs needs to be told `num_inputs`."""
        needs, earlier = check(self).needs, self.model.start()
        precision = Precision.of_tree(earlier)
        with precision.scope():
            return precision.deliver(self._blank(earlier, needs.channels or 1, num_inputs or needs.inputs))

    def step(self, state: LagState, y: Any, inputs: Any = None) -> LagState:
        """The state after one more observation."""
        return step_with(FixedLag._step, self, state, y, inputs)

    def smooth(self, y: Any, inputs: Any = None, *, lengths: Any = None) -> Any:
        """A smoother's result whose row t is given y_0..y_{t+lag}. It has the marginals only."""
        return run(FixedLag._smooth, self, y, inputs, lengths)

    def _interface(self) -> Interface:
        if not isinstance(self.lag, int | np.integer) or self.lag < 0:
            raise ValueError(f"lag is {self.lag!r}, but must be a whole number of at least 0")
        return self.model._interface()

    def _blank(self, earlier: Any, channels: int, inputs: int | None) -> LagState:
        rows = functools.partial(jnp.ones, dtype=earlier._ledger.dtype)
        window = Sequence(rows((self.lag + 1, channels)) * jnp.nan, rows((self.lag + 1, inputs)) if inputs else None)
        shapes = jax.eval_shape(lambda: self.model._smooth(window, earlier))
        return LagState(earlier._ledger, jax.tree.map(jnp.zeros_like, shapes), earlier, window)

    def _step(self, sequence: Sequence, state: LagState) -> LagState:
        full = state.steps > self.lag
        with assume(route()._replace(gaps=None, careful=True)):  # the window holds rows that this call has not seen
            oldest = jax.tree.map(lambda rows: rows[:1], state._window)
            earlier = jax.tree.map(
                functools.partial(jnp.where, full), self.model._step(oldest, state._earlier), state._earlier
            )
            place = jnp.minimum(state.steps, self.lag)
            window = jax.tree.map(
                lambda rows, new: jnp.where(full, jnp.roll(rows, -1, 0), rows).at[place].set(new[0]),
                state._window,
                sequence._replace(length=None),
            )
            smoothed = self.model._smooth(window._replace(length=place + 1), earlier)
        return LagState(advanced(earlier, place + 1, smoothed.log_likelihood), smoothed, earlier, window)

    def _smooth(self, sequence: Sequence) -> Any:
        def step(state: LagState, x: tuple[Sequence, Array]) -> tuple[LagState, Any]:
            row, active = x
            state = jax.tree.map(
                functools.partial(jnp.where, active), self._step(jax.tree.map(lambda a: a[None], row), state), state
            )
            return state, {name: getattr(state.smoothed, name)[0] for name in marginals}

        blank = self._blank(
            self.model._start(), sequence.y.shape[1], None if sequence.inputs is None else sequence.inputs.shape[1]
        )
        marginals = [name for name, shorter in blank.smoothed._step_fields().items() if not shorter]
        last, firsts = jax.lax.scan(step, blank, (sequence._replace(length=None), sequence.active))

        def rows(name: str) -> Array:  # the final window holds the last rows, which have fewer than `lag` after them
            time, tail = jnp.arange(len(sequence.y)), jnp.maximum(sequence.steps - self.lag - 1, 0)
            both = jnp.concatenate([firsts[name], getattr(last.smoothed, name), jnp.zeros_like(firsts[name][:1])])
            return both[
                jnp.where(time < tail, time + self.lag, jnp.where(sequence.active, len(time) + time - tail, -1))
            ]

        fields = dict.fromkeys(blank.smoothed._children) | {name: rows(name) for name in marginals}
        return blank.smoothed._with(fields | {"log_likelihood": last.log_likelihood})
