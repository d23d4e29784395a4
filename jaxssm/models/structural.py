"""Sums of components: structural time series models of one channel."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from jax.scipy.linalg import block_diag

from jaxssm.core.boundary import run
from jaxssm.core.checks import axis_sizes
from jaxssm.core.constraints import Positive
from jaxssm.core.data import Interface, read, shared_inputs
from jaxssm.core.linalg import root
from jaxssm.core.module import Spec, param
from jaxssm.core.sequences import Sequence, make_buckets
from jaxssm.core.sparse import Pattern
from jaxssm.kalman import kernels
from jaxssm.kalman.system import System
from jaxssm.models.linear import LinearModel
from jaxssm.models.linear_results import Decomposition


class Block(NamedTuple):
    """A component's share of the system."""

    transition: Any  # (n, n)
    transition_cov: Any  # (n, n), or the variances (n,)
    emission: Any  # (n,), or (T, n)
    diffuse: Any = None  # (n,); all states by default
    initial_cov: Any = None  # of the others
    noise: Any = 0.0
    offset: Any = 0.0
    nonzero: Any = True  # where the transition may be other than 0, if it is not a NumPy array
    is_constant: bool = False  # whether its states never move


class Summary(NamedTuple):
    """The data, as far as starting values depend on it."""

    series: list[np.ndarray]
    alone: bool  # whether the component has the data to itself
    needs_mean: bool

    @property
    def change(self) -> float:
        """The variance of the change between consecutive observed values."""
        return _spread(np.concatenate([np.diff(y[~np.isnan(y)]) for y in self.series]), self.series)

    def differenced(self, polynomial: np.ndarray) -> tuple[float, float]:
        """The mean and variance of the series after a differencing filter."""
        values = np.concatenate(
            [np.convolve(y, polynomial, "valid") for y in self.series if len(y) >= len(polynomial)] or [np.empty(0)]
        )
        values = values[~np.isnan(values)]
        return (values.mean(), _spread(values, self.series)) if len(values) > 1 else (0.0, self.change)

    def strongest_cycle(self) -> tuple[float, float]:
        """The period and variance of the oscillation that stands out most from a random walk plus noise."""
        y = max(self.series, key=len)
        time, seen = np.arange(len(y)), ~np.isnan(y)
        if seen.sum() < 8:
            return 8.0, self.change
        changes = np.diff(np.interp(time, time[seen], y[seen]))
        power = np.convolve(np.abs(np.fft.rfft(changes - changes.mean())) ** 2, np.ones(3), "same")
        peak = 2 + np.argmax((power / np.maximum(np.arange(len(power)), 1))[2:-1])
        gain = 4 * np.sin(np.pi * peak / len(changes)) ** 2  # of differencing, at that frequency
        return max(len(changes) / peak, 2.5), 2 * power[peak] / len(changes) ** 2 / gain or self.change


def _spread(values: np.ndarray, series: list[np.ndarray]) -> float:
    """The variance, or for constant values something else in the data's units."""
    return float((values.var() if len(values) else 0) or np.nanmax(np.abs(np.concatenate(series))) ** 2 or 1)


class Component(LinearModel):
    """A part of a structural model. Parameters left as None get their starting values from the data in `fit`.

    A model has observation noise, under the name `noise`, unless it has an `ARIMA` part. To give that noise a value,
    or to add it beside an ARIMA, add `Noise(variance)`.
    """

    _has_own_noise: ClassVar[bool] = False

    def _block(self, inputs: Any) -> Block:
        raise NotImplementedError

    def _guesses(self, data: Summary) -> dict[str, Any]:
        return {}

    def _unset(self) -> list[str]:
        return [name for name, value, _ in self._members() if value is None]

    @property
    def _inputs(self) -> int:
        return 0

    @property
    def _sets_level(self) -> bool:
        return False

    def _parts(self) -> dict[str, Component]:
        return _named([self])

    def __add__(self, other: Component) -> Structural:
        if not isinstance(other, Component):
            return NotImplemented
        return Structural(_named([*_explicit(self), *_explicit(other)]))

    def from_data(self, y: Any, *, inputs: Any = None, lengths: Any = None) -> Component:
        """The model with a starting value for each parameter that is None. `fit` calls this by itself."""
        data = read(y, inputs, lengths, Interface(channels=1))
        make_buckets(data, Interface())
        series, parts = [np.asarray(y, float)[:, 0] for y, _ in data.sequences()], self._parts()
        if all(np.isnan(y).all() for y in series):
            raise ValueError("there is no data: every value of y is missing")
        for name, part in parts.items():
            if part._unset() or name == self._lacks_mean():
                guesses = part._guesses(Summary(series, alone=len(parts) == 1, needs_mean=name == self._lacks_mean()))
                part = Noise() if isinstance(part, _DefaultNoise) else part
                parts[name] = part.replace(
                    **{field: guesses[field] for field in guesses if getattr(part, field) is None}
                )
        return Structural(parts) if len(parts) > 1 else parts.popitem()[1]

    def decompose(self, y: Any, inputs: Any = None, *, lengths: Any = None) -> Decomposition:
        """The smoother's result, split by component."""
        return run(Component._decompose, self, y, inputs, lengths, widen_for_gaps=True)

    def _started(self, y: Any, inputs: Any, lengths: Any) -> Any:
        unset = any(part._unset() for part in self._parts().values())
        return self.from_data(y, inputs=inputs, lengths=lengths) if unset or self._lacks_mean() else self

    def _lacks_mean(self) -> str | None:
        """If no part sets the series' level, the name of the one that should get a mean."""
        parts = self._parts()
        if any(part._sets_level for part in parts.values()):
            return None
        return next((name for name, part in parts.items() if "mean" in part._children), None)

    def _interface(self) -> Interface:
        for name, part in self._parts().items():
            if unset := part._unset():
                advice = "Fit the model first, or give it a value" + " by adding Noise(variance)" * (name == "noise")
                raise ValueError(f"{name}.{unset[0]} is not set. {advice}")
            axis_sizes(part, name)
        return Interface(channels=1, inputs=shared_inputs([part._inputs for part in self._parts().values()]))

    def _floors(self, floor: Array) -> dict[str, Array]:
        names = [name for name, part in self._parts().items() if part._has_own_noise]
        return {f"{name}.variance" if isinstance(self, Structural) else "variance": floor[0] for name in names}

    def _blocks(self, sequence: Sequence) -> dict[str, Block]:
        """Each part's block with all its fields as full arrays, and a time axis on the emission."""

        def complete(block: Block) -> Block:
            size = len(block.transition)
            transition, noise, emission = (jnp.asarray(field, sequence.y.dtype) for field in block[:3])
            initial_cov = jnp.zeros_like(transition) if block.initial_cov is None else block.initial_cov
            diffuse = np.ones(size, bool) if block.diffuse is None else block.diffuse
            nonzero = block.transition != 0 if isinstance(block.transition, np.ndarray) else block.nonzero
            return block._replace(
                transition=transition,
                transition_cov=jnp.diag(noise) if noise.ndim == 1 else noise,
                emission=jnp.atleast_2d(emission),
                diffuse=diffuse,
                initial_cov=initial_cov,
                nonzero=np.broadcast_to(nonzero, (size, size)),
            )

        return {name: complete(part._block(sequence.inputs)) for name, part in self._parts().items()}

    def _system(self, sequence: Sequence, first: Any = 0) -> tuple[System, Array]:
        blocks, dtype = list(self._blocks(sequence).values()), sequence.y.dtype
        noise, offset = (jnp.asarray(sum(block[field] for block in blocks), dtype).reshape(1, 1) for field in (5, 6))
        if not (blocks := [block for block in blocks if len(block.transition)]):
            raise ValueError("the model has no component with a state")
        rows = max(len(block.emission) for block in blocks)
        emission = jnp.hstack([jnp.broadcast_to(block.emission, (rows, len(block.transition))) for block in blocks])
        transition, transition_cov, initial_cov = (
            block_diag(*(block[field] for block in blocks)) for field in (0, 1, 4)
        )
        diffuse, zero = np.concatenate([block.diffuse for block in blocks]), jnp.zeros(len(transition), dtype)
        constants = np.concatenate([np.full(len(block.transition), block.is_constant) for block in blocks])
        only_they_vary = all(block.is_constant or len(block.emission) == 1 for block in blocks)
        return System(
            initial_mean=zero,
            initial_cov=initial_cov,
            transition=transition[None],
            transition_cov=transition_cov[None],
            transition_offset=zero[None],
            emission=emission[:, None],
            emission_cov=noise,
            y=sequence.y - offset,
            length=jnp.asarray(sequence.steps),
            diffuse=jnp.asarray(diffuse) if diffuse.any() else None,
            pattern=Pattern.of(scipy.linalg.block_diag(*(block.nonzero for block in blocks))),
            constants=jnp.asarray(constants) if constants.any() and only_they_vary else None,
        ), offset

    def _decompose(self, sequence: Sequence) -> Decomposition:
        system, _ = self._system(sequence)
        blocks = self._blocks(sequence)
        sizes = np.array([len(block.transition) for block in blocks.values()])
        parts = np.repeat(np.eye(len(sizes), dtype=bool), sizes, 1) | (sizes == 0)[:, None]
        found = kernels.infer(system._replace(parts=parts), "smoothed")
        shares, mean, variance = found["smoothed"], OrderedDict(), OrderedDict()
        for index, (name, block) in enumerate(blocks.items()):
            mean[name], variance[name] = shares.mean[:, index] + block.offset, shares.reported_cov()[:, index, index]
            if not len(block.transition):  # the noise is what the others leave, and in a gap it has its prior
                seen = ~jnp.isnan(system.y[:, 0])
                mean[name], variance[name] = (
                    jnp.where(seen, system.y[:, 0] - mean[name], 0),
                    jnp.where(seen, variance[name], block.noise),
                )
        mean, variance = jax.tree.map(lambda values: jnp.where(sequence.active, values, 0), (mean, variance))
        return Decomposition(found["log_likelihood"], mean, jax.tree.map(root, variance))


class Noise(Component):
    """Observation noise."""

    variance: Any = param(Positive(zero=True), "", default=None)
    _has_own_noise: ClassVar[bool] = True

    def _block(self, inputs: Any) -> Block:
        return Block(np.zeros((0, 0)), np.zeros(0), np.zeros(0), noise=self.variance)

    def _guesses(self, data: Summary) -> dict[str, float]:
        return {"variance": data.change / 3}


class _DefaultNoise(Noise):
    """The noise that a sum has until a part with noise of its own joins it."""


class Structural(Component):
    """A sum of components, which are its attributes: `model.trend`, `model.seasonal`, `model.seasonal_2` and so on.

    The state is theirs, one after another.
    """

    parts: Any

    def _parts(self) -> dict[str, Component]:
        return OrderedDict(self.parts)

    def _members(self) -> Iterator[tuple[str, Any, Spec | None]]:
        return ((name, part, None) for name, part in self.parts.items())

    def __getattr__(self, name: str) -> Component:
        if name not in (parts := self.__dict__.get("parts", {})):
            raise AttributeError(f"the model has no attribute {name!r}. Its components are: {', '.join(parts)}")
        return parts[name]


def _explicit(model: Component) -> list[Component]:
    """The parts, less observation noise that has no value and so comes back by itself if it is needed."""
    if not isinstance(model, Structural):
        return [model]
    return [part for part in model.parts.values() if not isinstance(part, _DefaultNoise)]


def _named(parts: list[Component]) -> dict[str, Component]:
    if sum(isinstance(part, Noise) for part in parts) > 1:
        raise ValueError("a model can have only one Noise, because the data cannot tell two apart")
    if not any(part._has_own_noise for part in parts):
        parts = [*parts, _DefaultNoise()]
    named: dict[str, Component] = OrderedDict()
    for part in parts:
        name = "noise" if isinstance(part, Noise) else type(part).__name__.lower()
        number = 1 + sum(key.split("_")[0] == name for key in named)
        named[name if number == 1 else f"{name}_{number}"] = part
    return named
