"""Families whose log-density is linear in a few functions of the data, and so is one matrix product."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxssm.core.linalg import dot, reduce_axis
from jaxssm.core.loops import in_pieces
from jaxssm.core.statistics import Keep, Statistic, Sums, weighted_sum
from jaxssm.emissions.base import Emission, Given


class ExponentialFamily(Emission):
    """Independent channels with log p(y) = Σ_i natural_i × sufficient_i(y) + log_base(y)."""

    def sufficient(self, y: Array) -> list[Array]:
        raise NotImplementedError

    def natural(self) -> list[Array]:
        """One (K, m) array for each sufficient statistic."""
        raise NotImplementedError

    def log_base(self, y: Array) -> Array:
        return jnp.zeros_like(y)

    def solve(self, sums: list[Array], keep: Keep) -> None:
        """The M-step, from each state's weighted sums of the sufficient statistics."""
        raise NotImplementedError

    def log_density(self, y: Array, given: Given) -> Array:
        terms = (t * jnp.where(t == 0, 0, weight) for t, weight in zip(self.sufficient(y), self.natural(), strict=True))
        return sum(terms, self.log_base(y))

    def log_prob(self, y: Array, given: Given) -> Array:
        impossible = jnp.finfo(y.dtype).min / 4  # stands in for −∞, which a zero in the product would turn to NaN
        natural = jnp.maximum(jnp.concatenate(self.natural(), 1), impossible)

        def piece(y: Array) -> Array:
            total = dot(_observed(self.sufficient, y), natural.T)
            base = reduce_axis(jnp.add, _observed(lambda y: [self.log_base(y)], y), 1)[:, None]
            return jnp.where(total < impossible / 2, -jnp.inf, total) + base + self._outside_support(y)

        return in_pieces(piece, y, natural.shape[1])

    def statistics(self, y: Array, weights: Array, given: Given) -> list[Statistic]:
        def piece(rows: tuple[Array, Array, Array]) -> Array:
            y, weights, is_real = rows
            return dot(jnp.where(is_real, weights, 0).T, _observed(self.sufficient, y))[None]

        sums = in_pieces(piece, (y, weights, jnp.ones((len(y), 1), bool)), 2 * y.shape[1]).sum(0)
        return [Sums(("",), jnp.split(sums, sums.shape[1] // y.shape[1], 1), _expected_log_prob, type(self).solve)]


def _observed(functions: Callable[[Array], list[Array]], y: Array) -> Array:
    """The functions of the data side by side, with 0 in the gaps."""
    seen = ~jnp.isnan(y)
    return jnp.concatenate([jnp.where(seen, value, 0) for value in functions(jnp.where(seen, y, 1))], 1)


def _expected_log_prob(family: ExponentialFamily, sums: list[Array]) -> Array:
    return weighted_sum(jnp.stack(sums), jnp.stack(family.natural()))
