"""What an E-step hands to an M-step: the terms of Q, the expected complete-data log-likelihood.

Each statistic knows which parameters its term depends on, its value, and its maximum if that has a closed form.
"""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jaxssm.core.constraints import share_out
from jaxssm.core.linalg import safe_log
from jaxssm.core.module import Module, is_within, part, static

# keep(field, estimate, count) stores the estimate where the field is free and has data, and returns the field's new
# value.
type Keep = Callable[[str, Array, Array], Array]


class Freedom(Module):
    """What a fit may change."""

    masks: dict[str, Any]  # the free entries of each leaf; a leaf that is frozen whole is absent
    floors: dict[str, Any]  # least variances
    entrywise: frozenset[str] = static()  # the leaves that were frozen in part

    def within(self, *ancestors: str) -> list[str]:
        return [path for path in self.masks if any(is_within(path, ancestor) for ancestor in ancestors)]


class Statistic(Module):
    """One term of Q. Its arrays add up over sequences."""

    paths: tuple[str, ...] = static()

    @property
    def touched(self) -> tuple[str, ...]:
        """The paths under which the term's parameters lie."""
        return self.paths

    def expected_log_prob(self, model: Any) -> Array:
        """The term at the model's parameters, up to a constant."""
        raise NotImplementedError

    def has_closed_form(self, model: Any, freedom: Freedom) -> bool:
        return False

    def maximize(self, model: Any, freedom: Freedom) -> dict[str, Array]:
        """The best values of the term's free leaves. The caller restores frozen entries and applies floors."""
        raise NotImplementedError

    def under(self, owner: str) -> Self:
        """The statistic as seen from the model that holds its parameters at the path `owner`."""
        return self.replace(paths=tuple(f"{owner}.{path}".rstrip(".") for path in self.paths))

    def summed(self) -> Self:
        """The total over a leading axis of sequences."""
        return jax.tree.map(lambda leaf: leaf.sum(0), self)

    def __add__(self, other: Self) -> Self:
        return jax.tree.map(jnp.add, self, other)

    def blend(self, newer: Self, share: Array) -> Self:
        """A weighted average, for stochastic EM."""
        return jax.tree.map(lambda old, new: old + share * (new - old), self, newer)


class Counts(Statistic):
    """Σ counts × log probabilities."""

    counts: Array

    def expected_log_prob(self, model: Any) -> Array:
        return weighted_sum(self.counts, safe_log(part(model, self.paths[0])))

    def has_closed_form(self, model: Any, freedom: Freedom) -> bool:
        return True

    def maximize(self, model: Any, freedom: Freedom) -> dict[str, Array]:
        (path,) = self.paths
        return {path: share_out(part(model, path), self.counts, freedom.masks[path], negligible(self.counts))}


class Sums(Statistic):
    """Any other term with sufficient statistics: `term(owner, sums)`, where the owner is at the first path.

    The term depends on the parameters under the further paths, or if there are none, on all of the owner's.
    """

    sums: Any
    term: Callable[[Any, Any], Array] = static()
    solve: Callable[[Any, Any, Keep], None] | None = static(default=None)

    @property
    def touched(self) -> tuple[str, ...]:
        return self.paths[1:] or self.paths

    def expected_log_prob(self, model: Any) -> Array:
        return self.term(part(model, self.paths[0]), self.sums)

    def has_closed_form(self, model: Any, freedom: Freedom) -> bool:
        return self.solve is not None

    def maximize(self, model: Any, freedom: Freedom) -> dict[str, Array]:
        assert self.solve is not None
        best = {}

        def keep(name: str, estimate: Array, count: Array) -> Array:
            path = f"{self.paths[0]}.{name}"
            best[path] = jnp.where(
                freedom.masks.get(path, False) & (count > negligible(count)), estimate, part(model, path)
            )
            return best[path]

        self.solve(part(model, self.paths[0]), self.sums, keep)
        return best


class Retained(Sums):
    """A term with no sufficient statistics. It keeps each sequence's arrays, and `term` sees one sequence's."""

    def expected_log_prob(self, model: Any) -> Array:
        owner = part(model, self.paths[0])
        return sum(jax.vmap(lambda one: self.term(owner, one))(batch).sum() for batch in self.sums)  # type: ignore[return-value]

    def summed(self) -> Self:
        return self.replace(sums=[self.sums])

    def __add__(self, other: Self) -> Self:
        return self.replace(sums=self.sums + other.sums)


def negligible(like: Array) -> float:
    """An expected count below which a state counts as empty and keeps its parameters."""
    return float(jnp.finfo(like.dtype).eps)


def weighted_sum(weights: Array, logs: Array) -> Array:
    """Σ weights × logs, with 0 × −∞ as 0."""
    return jnp.sum(weights * jnp.where(weights == 0, 0, logs))
