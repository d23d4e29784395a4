"""A transition with few moves into or out of any state, such as a banded or left-to-right one."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.arrays import is_traced

# On a CPU, a term that is looked up costs about as much as this many of a dense product, in each arithmetic.
LOOK_UP_COST = {"logarithmic": 2, "best path": 8, "scaled": 12}


def bandwidth(transition: Any) -> int | None:
    """The most moves into or out of any state. None unless the transition is a concrete matrix with few of them."""
    if getattr(transition, "ndim", None) != 2 or is_traced(transition):
        return None
    allowed = np.asarray(transition) != 0
    width = int(max(allowed.sum(0).max(), allowed.sum(1).max(), 1))
    return width if LOOK_UP_COST["logarithmic"] * width < len(allowed) else None


class Band(NamedTuple):
    """The entries of each column of a matrix that are not zero. Only their number is fixed at compile time."""

    sources: Array  # (width, K): the row of each entry, or K where a column has no more
    entries: Any  # (width, K, *lanes)

    @classmethod
    def of(cls, matrices: Array, width: int) -> Self:
        """For a matrix that holds for all steps, with its time axis. The lanes share the sources.

        The width must cover the fullest column, counting the entries of all lanes together.
        """
        matrix, size = matrices[0], matrices.shape[1]
        so_far = (matrix != 0).reshape(size, size, -1).any(2).cumsum(0, dtype=jnp.int32)
        sources = (so_far <= jnp.arange(width, dtype=jnp.int32)[:, None, None]).sum(1, dtype=jnp.int32)
        return cls(sources[None], matrix.at[sources, jnp.arange(size)].get(mode="fill", fill_value=0)[None])


def look_up(vectors: Any, sources: Array, axis: int = 0) -> Any:
    """The entry of a vector that meets each entry of a band."""
    return jax.tree.map(lambda leaf: jnp.take(leaf, sources, axis, mode="clip"), vectors)


def spread(entries: Array, sources: Array) -> Array:
    """The transpose of the matrix with these entries in the band, and zeros elsewhere."""
    size = sources.shape[1]
    matrix = jnp.zeros((size, *entries.shape[1:]), entries.dtype)
    return matrix.at[jnp.arange(size), sources].set(entries, mode="drop")
