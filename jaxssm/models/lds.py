"""The linear dynamical system."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core import covariance
from jaxssm.core.arrays import is_traced
from jaxssm.core.checks import axis_sizes
from jaxssm.core.constraints import Covariance, Real
from jaxssm.core.data import Interface
from jaxssm.core.linalg import apply
from jaxssm.core.module import param
from jaxssm.core.routes import route
from jaxssm.core.sequences import Sequence, window
from jaxssm.core.sparse import Pattern
from jaxssm.core.statistics import Freedom, Statistic
from jaxssm.kalman.system import System
from jaxssm.models import first_state, lds_em, subspace
from jaxssm.models.linear import LinearModel


class LDS(LinearModel):
    """A linear dynamical system with n states, m channels and u inputs.

        z_0 ~ N(initial_mean, initial_cov)
        z_t ~ N(transition z_{t−1} + transition_offset + transition_input u_t, transition_cov)
        y_t ~ N(emission z_t + emission_offset + emission_input u_t, emission_cov)

    A covariance is a full matrix, a `Diagonal` or a `Spherical`. `initial_cov` may also be `Diffuse()` or
    `Stationary()`, and then `initial_mean` may be None, for zero or the stationary mean. Any other field that is None
    is absent, and stays absent in a fit. A field that varies in time has one more leading axis: T − 1 entries on the
    transition side, where entry t carries t to t + 1, and T on the emission side. A fit takes such fields as given.
    """

    initial_mean: Any = param(Real(), "n")
    initial_cov: Any = param(Covariance(), "n n")
    transition: Any = param(Real(), "n n", shorter=1)
    transition_cov: Any = param(Covariance(), "n n", shorter=1)
    emission: Any = param(Real(), "m n", shorter=0)
    emission_cov: Any = param(Covariance(), "m m", shorter=0)
    transition_offset: Any = param(Real(), "n", shorter=1, default=None)
    emission_offset: Any = param(Real(), "m", shorter=0, default=None)
    transition_input: Any = param(Real(), "n u", shorter=1, default=None)
    emission_input: Any = param(Real(), "m u", shorter=0, default=None)

    @classmethod
    def from_data(
        cls, y: Any, state_dim: int, *, inputs: Any = None, lengths: Any = None, diagonal: bool = False
    ) -> Self:
        """A start for `fit`, by subspace identification. With `diagonal`, the observation noise is a `Diagonal`."""
        return subspace.best_start(cls, y, state_dim, inputs, lengths, diagonal)

    def _interface(self) -> Interface:
        for name in ("initial_cov", "transition", "transition_cov", "emission", "emission_cov"):
            if getattr(self, name) is None:
                raise ValueError(f"{name} is None, but an LDS needs it")
            if name != "initial_cov" and isinstance(getattr(self, name), covariance.Diffuse | covariance.Stationary):
                raise ValueError(f"{name} is {getattr(self, name)}, which only initial_cov can be")
        sizes = axis_sizes(self)
        first_state.check_form(self.initial_mean, self.initial_cov, sizes["n"])
        is_known = not is_traced(self.transition) and self.transition.ndim == 2
        pattern = Pattern.of(self.transition) if is_known else None
        return Interface(sizes["m"], sizes.get("u", 0), sizes.get("T"), pattern=pattern)

    def _check_concrete(self) -> None:
        size = self.transition.shape[-1]
        first_state.check_stable(self.initial_cov, np.asarray(self.transition).reshape(-1, size, size)[:1])

    def _system(self, sequence: Sequence, first: Any = 0) -> tuple[System, Array]:
        (steps, channels), size, dtype = sequence.y.shape, self.transition.shape[-1], sequence.y.dtype

        def offset(constant: Any, weights: Any, inputs: Any, width: int) -> Array:
            total = jnp.zeros((1, width), dtype) if constant is None else window(constant, 1, first, steps)
            return total if weights is None else total + apply(window(weights, 2, first, steps), inputs)

        transition = window(self.transition, 2, first, steps)
        transition_cov = window(covariance.full(self.transition_cov, size), 2, first, steps)
        next_inputs = None if sequence.inputs is None else jnp.roll(sequence.inputs, -1, 0)
        push = offset(self.transition_offset, self.transition_input, next_inputs, size)
        shift = offset(self.emission_offset, self.emission_input, sequence.inputs, channels)
        noise = window(
            covariance.compact(self.emission_cov, channels), 2 - covariance.is_diagonal(self.emission_cov), first, steps
        )
        mean, cov, diffuse = self._first_state()
        emission = window(self.emission, 2, first, steps)
        return System(
            mean,
            cov,
            transition,
            transition_cov,
            push,
            emission,
            noise,
            sequence.y - shift,
            jnp.asarray(sequence.steps),
            diffuse,
            pattern=route().pattern,
        ), shift

    def _first_state(self) -> tuple[Array, Array, Any]:
        size = self.transition.shape[-1]
        transition, noise = (
            window(field, 2, 0, 1)[0] for field in (self.transition, covariance.full(self.transition_cov, size))
        )
        offset = None if self.transition_offset is None else window(self.transition_offset, 1, 0, 1)[0]
        return first_state.resolve(self.initial_mean, self.initial_cov, transition, noise, offset)

    def _fixed(self) -> dict[str, Any]:
        return first_state.fixed_entries(self.initial_mean, self.initial_cov, self.transition.shape[-1])

    def _lasting_pattern(self, freedom: Freedom) -> Pattern | None:
        may_be_nonzero = (np.asarray(self.transition) != 0) | freedom.masks.get("transition", False)
        return Pattern.of(may_be_nonzero) if self.transition.ndim == 2 else None

    def _floors(self, floor: Array) -> dict[str, Array]:
        return covariance.floors(self.emission_cov, "emission_cov", floor)

    def _runaway(self, free: frozenset[str]) -> tuple[frozenset[str], frozenset[str], str] | None:
        return first_state.runaway(self, free)

    def _no_maximum(self, freedom: Freedom) -> str | None:
        scalable = "emission" in freedom.masks.keys() - freedom.entrywise and freedom.within("transition_cov")
        if scalable and isinstance(self.initial_cov, covariance.Diffuse):
            return (
                "a diffuse likelihood grows without bound as the states are scaled up. "
                "Freeze emission to fix their scale"
            )
        return None

    def _obstacle_to_em(self, free: frozenset[str]) -> str | None:
        return lds_em.obstacle(self, free)

    def _expectations(self, sequence: Sequence) -> tuple[Array, list[Statistic]]:
        return lds_em.expectations(self, sequence)
