"""Products with a matrix whose zeros are known before tracing: a seasonal, companion or banded transition."""

import dataclasses
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.hints import on_cpu, once
from jaxssm.core.linalg import inner, matmul, symmetrize, transpose

MOST_DENSE_ROWS = 8  # each compiles on its own
DENSE_TERMS = 4  # a term that is looked up costs about as much as this many of a dense product


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Pattern:
    """Where a square matrix may be other than zero."""

    size: int
    entries: bytes

    @classmethod
    def of(cls, matrix: Any) -> Self | None:
        """None if there are too few zeros to be of use."""
        pattern = cls(len(matrix), (np.asarray(matrix) != 0).tobytes())
        return pattern if on_cpu() and _pays(pattern) else None

    @property
    def mask(self) -> np.ndarray:
        return np.frombuffer(self.entries, bool).reshape(self.size, self.size)

    def transposed(self) -> Self:
        return type(self)(self.size, self.mask.T.tobytes())

    def times(self, a: Array, b: Array) -> Array:
        """a @ b in every lane. Most rows are a few of b's rows, scaled. The others are ordinary products."""
        mask, lanes = self.mask, (1,) * (a.ndim - 2)
        terms = _cheapest(mask)[1]
        rows, columns = np.arange(self.size)[:, None], np.argsort(~mask, 1, stable=True)[:, :terms]
        b, factors = once(b), jnp.where(mask[rows, columns].reshape(*columns.shape, *lanes), a[rows, columns], 0)
        product: Any = sum(factors[:, k, None] * b[columns[:, k]] for k in range(terms))
        for row in np.flatnonzero(mask.sum(1) > terms):
            product = jnp.where((rows == row).reshape(-1, 1, *lanes), once(matmul(a[row, None], b)), product)
        return once(product)


class Square(NamedTuple):
    """A matrix A in every lane, with its pattern if it has one."""

    values: Array
    pattern: Pattern | None

    def times(self, b: Array) -> Array:
        return matmul(self.values, b) if self.pattern is None else self.pattern.times(self.values, b)

    def transposed_times(self, b: Array) -> Array:
        if self.pattern is None:
            return inner(self.values, b)
        return self.transposed().times(b)

    def sandwich(self, b: Array) -> tuple[Array, Array]:
        """A b and A b Aᵀ, for symmetric b. An unstable A would amplify any asymmetry that rounding left."""
        half = self.times(b)
        whole = matmul(half, transpose(self.values)) if self.pattern is None else self.times(transpose(half))
        return half, symmetrize(whole)

    def transposed(self) -> Square:
        return Square(transpose(self.values), self.pattern and self.pattern.transposed())


@functools.lru_cache(maxsize=16)
def _pays(pattern: Pattern) -> bool:
    return max(_cheapest(pattern.mask), _cheapest(pattern.mask.T))[0] < pattern.size


def _cheapest(mask: np.ndarray) -> tuple[int, int]:
    """The least cost of a product, in terms of a dense one, and the terms to look up in each row for that."""
    dense_rows = {terms: int((mask.sum(1) > terms).sum()) for terms in range(1, 8)}
    costs = [(DENSE_TERMS * terms + 2 * rows, terms) for terms, rows in dense_rows.items() if rows <= MOST_DENSE_ROWS]
    return min(costs, default=(len(mask), 0))
