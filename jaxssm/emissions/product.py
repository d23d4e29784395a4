"""Different families for different columns."""

import functools
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.data import Fault, shared_inputs
from jaxssm.core.statistics import Statistic
from jaxssm.emissions.base import Emission, Given


class Product(Emission):
    """Families that are independent given the state.

    Each takes the next columns of the data, as many as it has channels.
    """

    families: Any

    def __post_init__(self) -> None:
        self.__dict__["families"] = tuple(self.families)
        if not self.families or not all(isinstance(family, Emission) for family in self.families):
            raise ValueError(
                f"Product takes a list of emission families with their parameters, but got {self.families}"
            )

    def _columns(self) -> Iterator[tuple[Emission, slice]]:
        start = 0
        for family in self.families:
            yield family, slice(start, start := start + (family.channels or 1))

    def _parts(self, y: Any, given: Given) -> Iterator[tuple[Emission, Any, Given]]:
        for family, columns in self._columns():
            own = jax.tree.map(lambda rows, columns=columns: rows[..., columns], (y, given.history))
            yield family, own[0], Given(given.inputs, own[1])

    def log_density(self, y: Array, given: Given) -> Array:
        return self.log_prob(*jax.tree.map(lambda leaf: leaf[None], (y, given)))[0]

    def log_prob(self, y: Array, given: Given) -> Array:
        return functools.reduce(jnp.add, (family.log_prob(y, given) for family, y, given in self._parts(y, given)))

    def statistics(self, y: Array, weights: Array, given: Given) -> list[Statistic]:
        parts = enumerate(self._parts(y, given))
        return [
            term.under(f"families.{i}")
            for i, (family, y, given) in parts
            for term in family.statistics(y, weights, given)
        ]

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        parts = enumerate(self._parts(None, given))
        return jnp.concatenate(
            [family.draw(jax.random.fold_in(key, i), state, given) for i, (family, _, given) in parts]
        )

    def expectation(self, given: Given) -> Array:
        return jnp.concatenate([family.expectation(given) for family, _, given in self._parts(None, given)], 1)

    def cdf(self, y: Array, given: Given) -> Array:
        return jnp.concatenate([family.cdf(y, given) for family, y, given in self._parts(y, given)], 1)

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int, families: Any = ()) -> Self:
        """Each of `families` is a class for one column, (class, columns), (class, columns, options) or an instance."""
        built, start = [], 0
        for entry in families:
            given: Any = (*entry, {})[:3] if isinstance(entry, tuple) else (entry, 1, {})
            family, width, options = given
            if not isinstance(family, Emission):
                if start + width > y.shape[1]:
                    raise ValueError(f"the families take more than the {y.shape[1]} columns that y has")
                family = family.pooled(y[:, start : start + width], inputs, num_states, **options)
            built.append(family)
            start += family.channels or 1
        return cls(built)

    @property
    def num_states(self) -> int:
        if len(counts := {family.num_states for family in self.families}) > 1:
            raise ValueError(
                f"the families of a Product must have the same number of states, but have {sorted(counts)}"
            )
        return counts.pop()

    @property
    def channels(self) -> int:
        return sum(family.channels or 1 for family in self.families)

    @property
    def num_inputs(self) -> int | None:
        return shared_inputs([family.num_inputs for family in self.families])

    @property
    def lags(self) -> int:
        return max(family.lags for family in self.families)

    @property
    def has_cdf(self) -> bool:
        return all(family.has_cdf for family in self.families)

    @property
    def _exchangeable(self) -> bool:
        return all(family._exchangeable for family in self.families)

    @property
    def _is_mixture(self) -> bool:
        return any(family._is_mixture for family in self.families)

    @property
    def _has_statistics(self) -> bool:
        return all(family._has_statistics for family in self.families)

    def _discrete_channels(self, channels: int) -> np.ndarray:
        return np.concatenate([family._discrete_channels(family.channels or 1) for family in self.families])

    def _mid_quantile(self, y: Array, given: Given) -> Array:
        return jnp.concatenate([family._mid_quantile(y, given) for family, y, given in self._parts(y, given)], 1)

    def _mixed(self, probs: Array, means: Array) -> Array:
        return jnp.concatenate([family._mixed(probs, means[:, columns]) for family, columns in self._columns()])

    def _known_states(self, y: np.ndarray) -> np.ndarray:
        return np.fmax.reduce([family._known_states(y[:, columns]) for family, columns in self._columns()])

    def _faults(self, y: np.ndarray) -> list[Fault]:
        return [
            (name, np.pad(wrong, [(0, 0), (0, 0), (columns.start, 0)]), reason)
            for family, columns in self._columns()
            for name, wrong, reason in family._faults(y[..., columns])
        ]

    def _floors(self, floor: Array) -> dict[str, Array]:
        parts = enumerate(self._columns())
        return {
            f"families.{i}.{path}": value
            for i, (family, columns) in parts
            for path, value in family._floors(floor[columns]).items()
        }

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        return np.hstack([family._features(y[:, columns], inputs) for family, columns in self._columns()])
