"""Kinematic models of a moving target."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.checks import axis_sizes
from jaxssm.core.constraints import Covariance, Positive, Real
from jaxssm.core.covariance import Diffuse, Stationary
from jaxssm.core.data import Fault, Interface, read
from jaxssm.core.module import param, parameters, static
from jaxssm.core.sequences import Sequence, make_buckets
from jaxssm.kalman.system import System
from jaxssm.models import first_state
from jaxssm.models.linear import LinearModel


class _Tracker(LinearModel):
    process_noise: Any = param(Positive(zero=True), "", default=None)
    measurement_noise: Any = param(Positive(zero=True), "", default=None)
    dim: int = static(default=2)
    initial_mean: Any = param(Real(), "n", default=None)
    initial_cov: Any = param(Covariance(), "n n", default=Diffuse())
    _derivatives: ClassVar[int]

    def from_data(self, y: Any, *, inputs: Any = None, lengths: Any = None) -> Self:
        """The model with a starting value for each noise that is None. `fit` calls this by itself."""
        needs = self._needs()
        data = read(y, inputs, lengths, needs)
        make_buckets(data, needs)
        tracks = data.sequences()
        rough = np.concatenate([np.diff(np.asarray(y, float), self._derivatives, 0).ravel() for y, _ in tracks])
        gaps = np.concatenate([np.ones(1) if inputs is None else np.asarray(inputs)[1:, 0] for _, inputs in tracks])
        variance = (np.nanmean(rough**2) if np.isfinite(rough).any() else 0) or 1.0
        interval = np.median(gaps[gaps > 0]) if (gaps > 0).any() else 1.0
        guesses = {
            "process_noise": variance / interval ** (2 * self._derivatives - 1) / 4,
            "measurement_noise": variance / 4**self._derivatives,
        }
        return self.replace(**{name: value for name, value in guesses.items() if getattr(self, name) is None})

    def _started(self, y: Any, inputs: Any, lengths: Any) -> Self:
        unset = self.process_noise is None or self.measurement_noise is None
        return self.from_data(y, inputs=inputs, lengths=lengths) if unset else self

    def _needs(self) -> Interface:
        return Interface(self.dim, None, evenly_spaced=False, check=self._faults)

    def _faults(self, y: np.ndarray, inputs: Any) -> Iterator[Fault]:
        if inputs is not None:
            yield "inputs", inputs < 0, "time steps and variances cannot be negative"

    def _interface(self) -> Interface:
        if self.process_noise is None or self.measurement_noise is None:
            raise ValueError("process_noise or measurement_noise is not set. Fit the model first, or give them values")
        size = self._derivatives * self.dim
        if axis_sizes(self).get("n", size) != size:
            raise ValueError(
                f"initial_mean and initial_cov are for {axis_sizes(self)['n']} states, but the model has {size}"
            )
        if isinstance(first_state.proper_part(self.initial_cov), Stationary):
            raise ValueError("a moving target has no Stationary() distribution. Use Diffuse() or a covariance")
        first_state.check_form(0, self.initial_cov, size)
        return self._needs()

    def _fixed(self) -> dict[str, Any]:
        return {leaf.path: True for leaf in parameters(self) if leaf.path.startswith("initial")}

    def _floors(self, floor: Array) -> dict[str, Array]:
        return {"measurement_noise": floor.min()}

    def _system(self, sequence: Sequence, first: Any = 0) -> tuple[System, Array]:
        dtype, order = sequence.y.dtype, self._derivatives
        inputs = jnp.ones((1, 1), dtype) if sequence.inputs is None else sequence.inputs
        if inputs.shape[1] not in (1, 2, 1 + self.dim):
            raise ValueError(
                f"inputs has {inputs.shape[1]} columns, but takes the time step and then no, 1 or {self.dim} variances"
            )
        dt = jnp.roll(inputs[:, 0], -1)
        dt = jnp.where(dt < 0, jnp.nan, dt)

        def on_each_axis(entry: Any) -> Array:
            block = jnp.stack([jnp.stack([entry(i, j) for j in range(order)], 1) for i in range(order)], 1)
            return jnp.kron(block, jnp.eye(self.dim, dtype=dtype)[None])

        def integrated_noise(i: int, j: int) -> Array:
            a, b = order - 1 - i, order - 1 - j
            return self.process_noise * dt ** (a + b + 1) / ((a + b + 1) * math.factorial(a) * math.factorial(b))

        transition = on_each_axis(lambda i, j: dt ** (j - i) / math.factorial(j - i) if j >= i else 0 * dt)
        transition_cov = on_each_axis(integrated_noise)
        noise = jnp.full((1, self.dim), self.measurement_noise) + (inputs[:, 1:] if inputs.shape[1] > 1 else 0)
        mean, cov, diffuse = first_state.resolve(self.initial_mean, self.initial_cov, transition[0], transition_cov[0])
        emission, zero = jnp.eye(self.dim, len(mean), dtype=dtype)[None], jnp.zeros_like(mean)[None]
        system = System(
            mean,
            cov,
            transition,
            transition_cov,
            zero,
            emission,
            noise,
            sequence.y,
            jnp.asarray(sequence.steps),
            diffuse,
        )
        return system, zero[:, : self.dim]


class ConstantVelocity(_Tracker):
    """A target whose acceleration is white noise. The state is its `dim` positions and then its velocities.

    The first column of `inputs` is the time since the previous row; without inputs each step takes one unit of time.
    Any further columns are known measurement variances, one for all axes or one for each, which add to
    `measurement_noise`.

    Args:
        process_noise: The spectral density of the acceleration. If None, `fit` starts it from the data.
        measurement_noise: The variance of each measured coordinate. If None, `fit` starts it from the data.
        dim: The number of spatial axes.
        initial_mean: Of the state, zero by default. A fit takes it and `initial_cov` as given.
        initial_cov: Of the state, diffuse by default.
    """

    _derivatives: ClassVar[int] = 2


class ConstantAcceleration(_Tracker):
    """As `ConstantVelocity`, with white noise in the jerk. The state ends with the accelerations."""

    _derivatives: ClassVar[int] = 3
