"""Symbols from an alphabet."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.constraints import Simplex
from jaxssm.core.hints import once
from jaxssm.core.linalg import safe_log
from jaxssm.core.module import param, static
from jaxssm.core.statistics import Counts, Statistic
from jaxssm.emissions.base import Emission, Given, is_count, tile

LARGEST_ALPHABET = 2**20


class _WeightedSymbols(Statistic):
    """Counts that `summed` must make before they can be added. A short sequence's own would be mostly zeros."""

    symbols: Array
    weights: Array
    alphabet: int = static()

    def summed(self) -> Counts:  # type: ignore[override]
        weights = self.weights.reshape(self.symbols.size, -1)
        return Counts(self.paths, jax.ops.segment_sum(weights, self.symbols.ravel(), self.alphabet).T)


class Categorical(Emission):
    """One symbol, from 0 to S − 1, with `probs` of shape (K, S)."""

    probs: Any = param(Simplex(), "K S")
    discrete: ClassVar[bool] = True

    @property
    def support(self) -> str:  # type: ignore[override]
        return f"the symbols 0 to {self.probs.shape[1] - 1} of its alphabet"

    @property
    def channels(self) -> int:
        return 1

    def log_density(self, y: Array, given: Given) -> Array:
        return self._look_up(y[0])

    def log_prob(self, y: Array, given: Given) -> Array:
        if type(self).log_density is not Categorical.log_density:
            return super().log_prob(y, given)
        return self._look_up(y[:, 0])

    def _look_up(self, symbols: Array) -> Array:
        """The table has further rows for a missing value and for one that cannot occur, which saves two passes."""
        states, alphabet = self.probs.shape
        table = jnp.vstack([safe_log(self.probs).T, np.full((2, states), [[0], [np.nan]], self.probs.dtype)])
        rows = jnp.where(self.supports(symbols), symbols, jnp.where(jnp.isnan(symbols), alphabet, alphabet + 1))
        return once(table).at[rows.astype(jnp.int32)].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def statistics(self, y: Array, weights: Array, given: Given) -> list[Statistic]:
        symbols = jnp.where(jnp.isnan(y[:, 0]), -1, y[:, 0]).astype(jnp.int32)
        steps = _WeightedSymbols(("probs",), symbols, weights, self.probs.shape[1])
        return [steps if steps.alphabet > len(y) else steps.summed()]

    def supports(self, y: Any) -> Any:
        return is_count(y) & (y < self.probs.shape[1])

    def draw(self, key: Array, state: Array, given: Given) -> Array:
        """By bisection in the table of all states, so that no step needs a copy of its state's row."""
        cumulative, alphabet = jnp.cumsum(self.probs, 1), self.probs.shape[1]
        level = cumulative[state, -1] * (1 - jax.random.uniform(key, (1,), cumulative.dtype))
        symbol = jnp.zeros(1, int)
        for bit in reversed(range((alphabet - 1).bit_length())):
            further = jnp.minimum(symbol + 2**bit, alphabet)
            symbol = jnp.where(cumulative[state, further - 1] < level, further, symbol)
        return symbol

    def expectation(self, given: Given) -> Array:
        return (self.probs * jnp.arange(self.probs.shape[1])).sum(1, keepdims=True)

    def cdf(self, y: Array, given: Given) -> Array:
        symbol = jnp.clip(y, 0, self.probs.shape[1] - 1).astype(jnp.int32)
        return jnp.where(y >= 0, jnp.cumsum(self.probs, 1)[:, symbol], 0)

    @classmethod
    def pooled(cls, y: np.ndarray, inputs: Any, num_states: int, symbols: int | None = None) -> Self:
        """`symbols` is the size of the alphabet, which by default ends at the largest symbol in the data."""
        seen = y[is_count(y)]
        symbols = symbols or int(seen.max(initial=0)) + 1
        if symbols > LARGEST_ALPHABET:
            raise ValueError(
                f"y has the symbol {symbols - 1}, but from_data takes at most {LARGEST_ALPHABET} symbols. "
                "Number them from 0"
            )
        counts = np.bincount(seen[seen < symbols].astype(int), minlength=symbols) + 1
        return cls(tile(counts / counts.sum(), num_states))

    def _features(self, y: np.ndarray, inputs: Any) -> np.ndarray:
        commonest = np.argsort(-np.asarray(self.probs).mean(0), kind="stable")[:32]
        return np.where(np.isnan(y), np.nan, y == commonest)
