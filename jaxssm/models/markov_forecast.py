"""Forecasts from an HMM. Each future observation is a mixture over the states."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxssm.core.arrays import cast
from jaxssm.core.boundary import Precision
from jaxssm.core.linalg import dot, einsum, reciprocal
from jaxssm.core.loops import fold
from jaxssm.core.sequences import Sequence
from jaxssm.emissions import Given
from jaxssm.models.base import Forecast

PATHS = 20_000  # simulated for an interval that has no closed form
BISECTIONS = 64


class HMMForecast(Forecast):
    """The steps after the data.

    Attributes:
        log_likelihood: That of the data.
        mean: (steps, m) the expected observations.
        probs: (steps, K) the probabilities of the states.
    """

    probs: Any
    _state: Any
    _future: Any
    _model: Any = None
    _mapped: Any = None  # a scalar, which gains an axis if the caller's `vmap` gives the model one

    @property
    def _common(self) -> tuple[str, ...]:
        return () if np.ndim(self._mapped) else ("_model", "_mapped")

    def _quantiles(self, probabilities: tuple[float, float]) -> Any:
        precision = Precision.of_tree(self.mean)
        with precision.scope():
            model, probabilities = cast((self._model, np.array(probabilities)), precision.dtype)
            function = (
                _quantiles
                if self._batch_size is None
                else jax.vmap(_quantiles, (None if self._common else 0, None, 0, 0), 1)
            )
            return precision.deliver(function(model, probabilities, self._state, self._future))

    def _steps_seen(self) -> int:
        return int(self._state.steps)


def expectations(model: Any, state: Any, future: Sequence) -> tuple[Array, Array]:
    """The states' probabilities and the mean observation at each future step.

    An autoregression's mean is linear in its past, so it is enough to carry the expected past given each state.
    """
    emission = model.emission
    into = jnp.concatenate(
        [
            model._transition_into(future, state.steps)[None],
            jnp.broadcast_to(
                model._transitions(future, state.steps), (len(future.y), emission.num_states, emission.num_states)
            )[:-1],
        ]
    )

    def step(carry: tuple[Array, Any], x: tuple[Array, Any]) -> tuple[Any, tuple[Array, Array]]:
        (earlier, history), (transition, inputs) = carry, x
        probs = dot(earlier, transition)
        if history is None:
            means = emission.expectation(Given(inputs)).astype(probs.dtype)
        else:
            history = einsum("jk,jlm->klm", earlier[:, None] * transition * reciprocal(probs, probs > 0), history)
            means = jax.vmap(lambda k, past: emission.expectation(Given(inputs, past))[k])(
                jnp.arange(len(probs)), history
            )
            history = jnp.concatenate([means[:, None], history[:, :-1]], 1)
        return (probs, history), (probs, emission._mixed(probs, means))

    probs = jnp.exp(state.log_probs.ravel())
    history = None if state.history is None else jnp.broadcast_to(state.history, (len(probs), *state.history.shape))
    return fold(step, (probs, history), (into, future.inputs), unroll=1)[1]


@jax.jit
def _quantiles(model: Any, probabilities: Array, state: Any, future: Sequence) -> Array:
    emission = model.emission
    if emission.lags or not emission.has_cdf:
        paths = jax.vmap(lambda key: model._sample(key, future, state)[1])(jax.random.split(jax.random.key(0), PATHS))
        return jnp.quantile(paths.astype(future.y.dtype), probabilities, 0, method="nearest")

    probs, _ = expectations(model, state, future)
    reach = 0.5 * math.log(jnp.finfo(probs.dtype).max)

    def value(u: Array) -> Array:  # spreads the search evenly over orders of magnitude, so it needs no scale
        return jnp.sign(u) * jnp.exp(2 * jnp.abs(u) - reach)

    def quantile(probability: Array) -> Array:
        def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bounds[0] + bounds[1]) / 2
            enough = (
                einsum("tk,tkm->tm", probs, jax.vmap(emission.cdf)(value(middle), Given(future.inputs))) >= probability
            )
            return jnp.where(enough, bounds[0], middle), jnp.where(enough, middle, bounds[1])

        top = jnp.full_like(future.y, reach)
        found = value(lax.fori_loop(0, BISECTIONS, halve, (-top, top))[1])
        return jnp.where(emission._discrete_channels(found.shape[1]), jnp.round(found), found)

    return jax.vmap(quantile)(probabilities)
