"""Parts of a structural time series model. They add up with `+`, and each is a model by itself too."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
import scipy

from jaxssm.core.constraints import Interval, Period, Positive
from jaxssm.core.module import param, static
from jaxssm.models.structural import Block, Component, Summary

MOST_STATES = 1000
DEFAULT_HARMONICS = 4
VARIANCE = Positive(zero=True)


class Level(Component):
    """A random walk, with a diffuse start."""

    variance: Any = param(VARIANCE, "", default=None)
    _sets_level: ClassVar[bool] = True

    def _block(self, inputs: Any) -> Block:
        return Block(np.eye(1), self.variance[None], np.ones(1))

    def _guesses(self, data: Summary) -> dict[str, float]:
        return {"variance": data.change / 3}


class Trend(Component):
    """A level that moves by a slope, each with a random walk of its own. The states are the level and the slope."""

    level_variance: Any = param(VARIANCE, "", default=None)
    slope_variance: Any = param(VARIANCE, "", default=None)
    _sets_level: ClassVar[bool] = True

    def _block(self, inputs: Any) -> Block:
        return Block(np.triu(np.ones((2, 2))), jnp.stack([self.level_variance, self.slope_variance]), np.eye(2)[0])

    def _guesses(self, data: Summary) -> dict[str, float]:
        return {"level_variance": data.change / 4, "slope_variance": data.change / 1000}


class Seasonal(Component):
    """A pattern that repeats and may drift.

    Args:
        period: In steps. A whole number without `harmonics` gives dummy effects that sum to zero.
        variance: Of the drift at each step.
        harmonics: The number of sine and cosine pairs. A fractional period has 4 by default, or as many as fit.
    """

    period: float = static()
    variance: Any = param(VARIANCE, "", default=None)
    harmonics: int | None = static(default=None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= self.period < math.inf:
            raise ValueError(f"period is {self.period}, but must be at least 2")
        if self.harmonics is None and self.period % 1:
            self.__dict__["harmonics"] = min(DEFAULT_HARMONICS, int(self.period / 2))
        if self.harmonics is not None and self.harmonics not in range(1, int(self.period / 2) + 1):
            raise ValueError(
                f"harmonics is {self.harmonics}, but must be a whole number from 1 to {int(self.period / 2)}"
            )
        if (self.period if self.harmonics is None else 2 * self.harmonics) > MOST_STATES:
            raise ValueError(f"this seasonal would have more than {MOST_STATES} states. Give it a few harmonics")

    def _block(self, inputs: Any) -> Block:
        if self.harmonics is None:
            first = np.eye(int(self.period) - 1)[0]
            return Block(
                np.eye(len(first), k=-1) - first[:, None], self.variance * first.astype(self.variance.dtype), first
            )
        size = 2 * self.harmonics - (2 * self.harmonics == self.period)  # at the highest frequency the sine is always 0
        angles = (2 * np.pi * k / self.period for k in range(1, self.harmonics + 1))
        rotations = scipy.linalg.block_diag(*(_rotation(np, angle) for angle in angles))
        return Block(rotations[:size, :size], jnp.full(size, self.variance), np.arange(1, size + 1) % 2)

    def _guesses(self, data: Summary) -> dict[str, float]:
        return {"variance": data.change / 100 / (self.harmonics or 1)}


class Cycle(Component):
    """A stationary oscillation, whose `period` (above 2 steps) and `damping` (below 1) are parameters too."""

    period: Any = param(Period(), "", default=None)
    damping: Any = param(Interval(0, 1 - 1e-6), "", default=None)
    variance: Any = param(VARIANCE, "", default=None)

    def _block(self, inputs: Any) -> Block:
        transition, spread = (
            self.damping * _rotation(jnp, 2 * np.pi / self.period),
            self.variance / (1 - self.damping**2),
        )
        return Block(
            transition, jnp.full(2, self.variance), np.eye(2)[0], np.zeros(2, bool), jnp.diag(jnp.full(2, spread))
        )

    def _guesses(self, data: Summary) -> dict[str, float]:
        period, spread = data.strongest_cycle()
        damping = 0.7 ** (1 / float(period if self.period is None else self.period))  # most of it outlasts one turn
        return {"period": period, "damping": damping, "variance": spread * (1 - damping**2)}


class Regression(Component):
    """The effect of the inputs. Its states are the coefficients, which drift if given a `variance` for each."""

    num_inputs: int = static(default=1)
    variance: Any = param(VARIANCE, "u", default=None)

    @property
    def _inputs(self) -> int:
        if self.variance is not None and np.shape(self.variance) != (self.num_inputs,):
            raise ValueError(
                f"variance has shape {np.shape(self.variance)}, "
                f"but needs one entry for each of {self.num_inputs} inputs"
            )
        return self.num_inputs

    def _block(self, inputs: Any) -> Block:
        variance = np.zeros(self.num_inputs) if self.variance is None else self.variance
        return Block(np.eye(self.num_inputs), variance, inputs, is_constant=self.variance is None)

    def _unset(self) -> list[str]:
        return []


def _rotation(xp: Any, angle: Any) -> Any:
    return xp.array([[xp.cos(angle), xp.sin(angle)], [-xp.sin(angle), xp.cos(angle)]])
