"""Inference in any model that can be written as a linear Gaussian system."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxssm.core.arrays import is_traced
from jaxssm.core.boundary import run
from jaxssm.core.results import Values
from jaxssm.core.sequences import Sequence
from jaxssm.kalman import conditioning, kernels, prediction, sampling
from jaxssm.kalman.evidence import resumable
from jaxssm.kalman.system import Belief, Moments, System
from jaxssm.models.base import Model, advanced
from jaxssm.models.linear_results import Innovations, LDSFilter, LDSForecast, LDSSmoother, LDSState

ONLINE_HORIZON = 1024  # the steps over which an online filter's prior is judged wide or not


class LinearModel(Model):
    """Subclasses say what their system is."""

    def _system(self, sequence: Sequence, first: Any = 0) -> tuple[System, Array]:
        """The system for a sequence that begins at step `first`, and the (1 or T, m) offset taken from y."""
        raise NotImplementedError

    def smooth(self, y: Any, inputs: Any = None, *, lengths: Any = None, parallel: bool | None = None) -> LDSSmoother:
        """The state at each step given all the data."""
        # Inside a long gap the smoothed variance is a small difference of large ones.
        return run(type(self)._smooth, self, y, inputs, lengths, parallel=parallel, widen_for_gaps=True)

    def innovations(self, y: Any, inputs: Any = None, *, lengths: Any = None) -> Innovations:
        """The one-step prediction errors, with their covariances and the Kalman gains."""
        return run(type(self)._innovations, self, y, inputs, lengths)

    def _resumed(self, sequence: Sequence, state: LDSState | None) -> tuple[System, Array]:
        """The system whose first state is the prediction from an online state."""
        if state is None:
            return self._system(sequence)
        system, offset = self._system(sequence, state.steps)
        into, _ = self._system(Sequence(*jax.tree.map(lambda rows: rows[:1], sequence[:2])), state.steps - 1)
        belief = state.belief if state.belief.source is None else state.belief.source
        moved = prediction.predict(belief, (into.transition[0], into.transition_cov[0], into.transition_offset[0]))
        mean, cov, wide, _ = jax.tree.map(lambda old, new: jnp.where(state.steps == 0, old, new), belief, moved)
        mean += self._beyond_horizon(state, sequence)
        system = system._replace(initial_mean=mean, initial_cov=cov, wide=wide, diffuse=None)
        # With a source, the kernels rescale.
        may_change_units = wide is not None and wide.progress is None and sequence.inputs is not None
        return conditioning.rescale(system) if may_change_units else system, offset

    def _log_likelihood(self, sequence: Sequence) -> Array:
        return kernels.log_likelihood(self._system(sequence)[0])

    def _filter(self, sequence: Sequence, start: LDSState | None = None) -> LDSFilter:
        if start is None and len(sequence.y) == 1 and jax.eval_shape(_typical_system, self).has_regressors:
            start = self._start()  # one step does not show that the emission varies
        found = kernels.infer(self._resumed(sequence, start)[0], "log_normalizers", "predicted", "filtered", "final")
        filtered, predicted = found["filtered"], found["predicted"]
        state = LDSState(advanced(start, sequence.steps, found["log_likelihood"]), found["final"])
        return LDSFilter(
            found["log_likelihood"],
            found["log_normalizers"],
            filtered.mean,
            filtered.cov,
            predicted.mean,
            predicted.cov,
            state,
        )

    def _last_state(self, sequence: Sequence) -> LDSState:
        found = kernels.infer(self._system(sequence)[0], "final")
        return LDSState(advanced(None, sequence.steps, found["log_likelihood"]), found["final"])

    def _smooth(self, sequence: Sequence, start: LDSState | None = None) -> LDSSmoother:
        found = kernels.infer(self._resumed(sequence, start)[0], "smoothed", "cross_cov")
        return LDSSmoother(
            found["log_likelihood"], found["smoothed"].mean, found["smoothed"].reported_cov(), found["cross_cov"]
        )

    def _innovations(self, sequence: Sequence) -> Innovations:
        system, _ = self._system(sequence)
        found = kernels.infer(system, "signal", "standardized", "gain")
        expected = _with_noise(system, found["signal"])
        undetermined = jnp.isposinf(jnp.diagonal(expected.cov, axis1=1, axis2=2))
        value, cov = system.y - expected.mean, expected._replace(unknown=undetermined).reported_cov()
        missing = jnp.isnan(value)
        unknown = undetermined & ~missing
        standardized = jnp.where(missing | unknown, jnp.nan, found["standardized"])
        gain = jnp.where(unknown.any(1)[:, None, None], jnp.nan, found["gain"])
        fields = (
            jnp.where(sequence.active.reshape(-1, *[1] * (x.ndim - 1)), x, 0) for x in (value, cov, standardized, gain)
        )
        return Innovations(found["log_likelihood"], *fields)

    def _sample(self, key: Array, blank: Sequence) -> tuple[Array, Array]:
        system, offset = self._system(blank)
        states, y = sampling.sample(key, system)
        return states, y + offset

    def _sample_posterior(self, sequence: Sequence, key: Array) -> Values:
        return Values(*sampling.sample_posterior(key, self._system(sequence)[0]))

    def _forecast(self, state: LDSState, future: Sequence) -> LDSForecast:
        system, offset = self._resumed(future, state)
        beliefs = prediction.predict_all(Belief(system.initial_mean, system.initial_cov, system.wide), system)
        states, expected = beliefs.moments(), _with_noise(system, beliefs.project(system.emission).moments())
        return LDSForecast(
            state.log_likelihood,
            expected.mean + offset,
            expected.reported_cov(),
            states.mean,
            states.reported_cov(),
            state.steps,
        )

    def _start(self) -> LDSState:
        state, is_wide = _prior(self)
        if is_traced(is_wide) or is_wide:
            return state
        return LDSState(state._ledger, Belief(*state.belief.moments()[:2]))  # this makes each step cheaper

    def _step(self, sequence: Sequence, state: LDSState) -> LDSState:
        belief, log_likelihood = kernels.update(self._resumed(sequence, state)[0])
        return LDSState(advanced(state, 1, log_likelihood), belief)


@jax.jit
def _typical_system(model: LinearModel) -> System:
    """With inputs of 1, and enough steps to show which fields vary."""
    needs, dtype = model._interface(), jax.tree.leaves(model)[0].dtype
    steps = needs.steps or 2
    inputs = None if needs.inputs == 0 else jnp.ones((steps, needs.inputs or 1), dtype)
    return model._system(Sequence(jnp.zeros((steps, needs.channels or 1), dtype), inputs))[0]


@jax.jit
def _prior(model: LinearModel) -> tuple[LDSState, Array]:
    system = _typical_system(model)
    split = conditioning.split_prior(system)
    belief = Belief(split.initial_mean, split.initial_cov, split.wide)
    if system.has_regressors:
        belief = belief._replace(source=belief._replace(wide=resumable(split.wide)))
    state = LDSState(jnp.zeros(3, system.y.dtype), belief)
    return state, conditioning.has_wide_prior(system, ONLINE_HORIZON) | (system.diffuse is not None)


def _with_noise(system: System, signal: Moments) -> Moments:
    """The moments of y less its offset, from those of C z."""
    noise = system.emission_cov
    return signal._replace(
        cov=signal.cov
        + (noise[..., None] * jnp.eye(noise.shape[-1], dtype=noise.dtype) if system.has_diagonal_noise else noise)
    )
