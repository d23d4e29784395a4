"""Inference in any model that can be written as an HMM."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from jaxssm.core.arrays import namespace
from jaxssm.core.boundary import run
from jaxssm.core.covariance import Stationary
from jaxssm.core.lanes import blockwise, blockwise_scalar
from jaxssm.core.results import Residuals, Values
from jaxssm.core.routes import assume, route
from jaxssm.core.sequences import Sequence, window
from jaxssm.emissions import Emission, Given
from jaxssm.hmm import kernels, results
from jaxssm.hmm.chain import Chain, block_width
from jaxssm.hmm.numbers import Logarithmic
from jaxssm.hmm.results import HMMFilter, HMMSmoother, ViterbiPath
from jaxssm.models import markov_forecast
from jaxssm.models.base import Model, OnlineState, advanced
from jaxssm.models.markov_forecast import HMMForecast
from jaxssm.models.transitions import Logistic, stationary_distribution


class HMMState(OnlineState):
    """An HMM's online state: `probs` of the current state, `log_likelihood` so far, and the number of `steps`."""

    log_probs: Any  # (K, hidden sub-states of each)
    history: Any = None
    _shown: ClassVar[tuple[str, ...]] = ("probs",)

    @property
    def probs(self) -> Any:
        return namespace(self.log_probs).exp(self.log_probs).sum(-1)


def in_blocks(method: Callable[..., Any], *, light: bool = False, scalar: bool = False) -> Any:
    """Under `vmap`, take a method from the observations to its result one block of sequences at a time."""

    @functools.wraps(method)
    def wrapped(model: Any, sequence: Sequence, *args: Any, **options: Any) -> Any:
        assumed, (steps, channels) = route(), sequence.y.shape
        width = functools.partial(block_width, steps, model.emission.num_states, channels=channels)

        def call(problem: tuple[Any, ...]) -> Any:
            with assume(assumed):  # rules for derivatives and batches are traced later, outside the caller's context
                return method(*problem, **options)

        own = functools.partial(width, light=light)
        return (blockwise_scalar(call, own, width) if scalar else blockwise(call, own))((model, sequence, *args))

    return wrapped


class MarkovModel(Model):
    """Subclasses have an `initial`, an `emission` and `_moves`, for a chain in which each state may have sub-states."""

    if TYPE_CHECKING:

        @property
        def initial(self) -> Any: ...

        @property
        def emission(self) -> Emission: ...

    @property
    def _moves(self) -> Any:
        raise NotImplementedError

    @property
    def _substates(self) -> int:
        return 1

    def smooth(
        self, y: Any, inputs: Any = None, *, lengths: Any = None, pairs: bool = False, parallel: bool | None = None
    ) -> HMMSmoother:
        """The state at each step given all the data.

        With `pairs`, also the joint probabilities of consecutive states.
        """
        return run(type(self)._smooth, self, y, inputs, lengths, parallel=parallel, pairs=pairs)

    def viterbi(self, y: Any, inputs: Any = None, *, lengths: Any = None, parallel: bool | None = None) -> ViterbiPath:
        """The most probable sequence of states."""
        return run(type(self)._viterbi, self, y, inputs, lengths, parallel=parallel)

    def pseudo_residuals(self, y: Any, inputs: Any = None, *, lengths: Any = None) -> Residuals:
        """Each value's quantile under its one-step forecast, on the standard normal scale; for counts, the mid-
        quantile.
        """
        return run(type(self)._pseudo_residuals, self, y, inputs, lengths)

    def forecast(
        self, y: Any, steps: int, inputs: Any = None, future_inputs: Any = None, *, lengths: Any = None
    ) -> HMMForecast:
        forecast = super().forecast(y, steps, inputs, future_inputs, lengths=lengths)
        return forecast._with({"_model": self, "_mapped": np.zeros(())}, forecast._labels)

    forecast.__doc__ = Model.forecast.__doc__

    def _transitions(self, sequence: Sequence, first: Any = 0) -> Array:
        """Entry t carries step t of the sequence to the next, if the sequence begins at the model's step `first`."""
        if isinstance(self._moves, Logistic):
            return self._moves.matrices(jnp.roll(sequence.inputs, -1, 0))
        return window(self._moves, 2, first, len(sequence.y))

    def _transition_into(self, sequence: Sequence, first: Any) -> Array:
        return self._transitions(Sequence(*jax.tree.map(lambda rows: rows[:1], sequence[:2])), first - 1)[0]

    def _first_probs(self, sequence: Sequence) -> Array:
        if isinstance(self.initial, Stationary):
            return stationary_distribution(self._transition_into(sequence, 1))
        return jnp.asarray(self.initial)

    def _log_prediction(self, state: HMMState, sequence: Sequence) -> Array:
        moved = Logarithmic.exp(state.log_probs.ravel()) @ Logarithmic.of(self._transition_into(sequence, state.steps))
        predicted = Logarithmic.of(self._first_probs(sequence)).where(state.steps == 0, moved)
        return predicted.log() + self._beyond_horizon(state, sequence)

    def _given(self, sequence: Sequence, start: HMMState | None = None) -> Given:
        """Each step's inputs and the rows before it."""
        if not (lags := self.emission.lags):
            return Given(sequence.inputs)
        rows = self._with_history(sequence, start)
        return Given(sequence.inputs, jnp.stack([rows[lags - back : -back] for back in range(1, lags + 1)], 1))

    def _with_history(self, sequence: Sequence, start: HMMState | None) -> Array:
        unknown = jnp.full((self.emission.lags, sequence.y.shape[1]), jnp.nan, sequence.y.dtype)
        return jnp.concatenate([unknown if start is None else start.history[::-1], sequence.y])

    def _chain(self, sequence: Sequence, start: HMMState | None = None) -> Chain:
        log_emission = self.emission.log_prob(sequence.y, self._given(sequence, start)).astype(sequence.y.dtype)
        chex.assert_shape(
            log_emission,
            (len(sequence.y), self.emission.num_states),
            exception_type=ValueError,
            custom_message="The emission's log_density must have the state axis first",
        )
        if start is None:
            return Chain(
                self._first_probs(sequence), self._transitions(sequence), log_emission, jnp.asarray(sequence.steps)
            )
        # The prediction joins the first evidence as a logarithm, because it may be too small for a probability.
        log_emission = log_emission.at[0].add(self._log_prediction(start, sequence))
        return Chain(
            jnp.ones_like(log_emission[0]),
            self._transitions(sequence, start.steps),
            log_emission,
            jnp.asarray(sequence.steps),
        )

    def _by_state(self, probs: Array | None, axes: int = 1) -> Any:
        """Sum over the sub-states in each of the last axes."""
        if probs is None or self._substates == 1:
            return probs
        split = (probs.shape[-1] // self._substates, self._substates) * axes
        return probs.reshape(*probs.shape[:-axes], *split).sum(tuple(range(-1, -2 * axes, -2)))

    def _log_likelihood(self, sequence: Sequence) -> Array:
        # A gradient for each sequence is worth holding only while it is smaller than the sequence's evidence.
        small = sum(map(jnp.size, jax.tree.leaves(self))) <= len(sequence.y) * self.emission.num_states
        method = in_blocks(
            lambda model, sequence: kernels.log_likelihood(model._chain(sequence)), light=True, scalar=small
        )
        return method(self, sequence)

    @in_blocks
    def _filter(self, sequence: Sequence, start: HMMState | None = None) -> HMMFilter:
        found = kernels.infer(self._chain(sequence, start), "log_normalizers", "filtered", "predicted", "log_filtered")
        predicted = (
            found.predicted
            if start is None
            else found.predicted.at[0].set(jnp.exp(self._log_prediction(start, sequence)))
        )
        state = self._advanced(start, sequence, found.log_filtered[sequence.steps - 1], found.log_likelihood)
        return HMMFilter(
            found.log_likelihood,
            found.log_normalizers,
            self._by_state(found.filtered),
            self._by_state(predicted),
            state,
        )

    @in_blocks
    def _smooth(self, sequence: Sequence, start: HMMState | None = None, pairs: bool = False) -> HMMSmoother:
        found = results.smooth(self._chain(sequence, start), pairs)
        counts, pair_probs = self._by_state(found.transition_counts, 2), self._by_state(found.pair_probs, 2)
        return HMMSmoother(found.log_likelihood, self._by_state(found.probs), counts, pair_probs)

    @functools.partial(in_blocks, light=True)
    def _viterbi(self, sequence: Sequence) -> ViterbiPath:
        log_prob, states = kernels.viterbi(self._chain(sequence))
        return ViterbiPath(log_prob, states // self._substates)

    def _pseudo_residuals(self, sequence: Sequence) -> Residuals:
        found, given = kernels.infer(self._chain(sequence), "predicted"), self._given(sequence)
        quantile = (found.predicted[:, :, None] * jax.vmap(self.emission._mid_quantile)(sequence.y, given)).sum(1)
        eps = jnp.finfo(quantile.dtype).eps
        residuals = jnp.where(jnp.isnan(sequence.y), jnp.nan, ndtri(jnp.clip(quantile, eps**2, 1 - eps)))
        return Residuals(found.log_likelihood, jnp.where(sequence.active[:, None], residuals, 0))

    def _sample(self, key: Array, blank: Sequence, start: HMMState | None = None) -> tuple[Array, Array]:
        state_key, value_key = jax.random.split(key)
        initial = self._first_probs(blank) if start is None else jnp.exp(self._log_prediction(start, blank))
        states = kernels.sample(
            state_key, initial, self._transitions(blank, 0 if start is None else start.steps), len(blank.y)
        )
        keys, emission = jax.random.split(value_key, len(states)), self.emission
        if not emission.lags:
            return states // self._substates, jax.vmap(emission.draw)(keys, states, Given(blank.inputs))

        def step(history: Array, x: Any) -> tuple[Array, Array]:
            y = emission.draw(x[0], x[1], Given(x[2], history))
            return jnp.concatenate([y[None], history[:-1]]), y

        history = jnp.zeros((emission.lags, blank.y.shape[1]), blank.y.dtype) if start is None else start.history
        return states // self._substates, jax.lax.scan(step, history, (keys, states, blank.inputs))[1]

    @in_blocks
    def _sample_posterior(self, sequence: Sequence, key: Array) -> Values:
        log_likelihood, states = kernels.sample_posterior(key, self._chain(sequence))
        return Values(log_likelihood, states // self._substates)

    def _forecast(self, state: HMMState, future: Sequence) -> HMMForecast:
        probs, mean = markov_forecast.expectations(self, state, future)
        return HMMForecast(state.log_likelihood, mean, self._by_state(probs), state, future)

    def _start(self) -> HMMState:
        dtype = jax.tree.leaves(self)[0].dtype
        count, lags = self.emission.num_states, self.emission.lags
        probs = np.full(count, 1 / count) if isinstance(self.initial, Stationary) else self.initial
        if isinstance(self.initial, Stationary) and not isinstance(self._moves, Logistic):
            probs = self._first_probs(Sequence(np.zeros((1, 1))))
        history = jnp.full((lags, self.emission.channels or 1), jnp.nan, dtype) if lags else None
        return HMMState(jnp.zeros(3, dtype), jnp.log(jnp.asarray(probs, dtype)).reshape(-1, self._substates), history)

    def _step(self, sequence: Sequence, state: HMMState) -> HMMState:
        joint = Logarithmic.exp(self._chain(sequence, state).log_emission[0])
        normalizer = joint.sum(0)
        return self._advanced(state, sequence, (joint / normalizer).log(), normalizer.log()[0])

    def _advanced(
        self, start: HMMState | None, sequence: Sequence, log_probs: Array, log_likelihood: Array
    ) -> HMMState:
        history = None
        if lags := self.emission.lags:
            history = jax.lax.dynamic_slice_in_dim(self._with_history(sequence, start), sequence.steps, lags)[::-1]
        return HMMState(
            advanced(start, sequence.steps, log_likelihood), log_probs.reshape(-1, self._substates), history
        )

    def _state_probs(self, sequence: Sequence) -> Array:
        return self._by_state(kernels.infer(self._chain(sequence), "smoothed").smoothed)
