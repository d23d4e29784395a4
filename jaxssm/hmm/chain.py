"""The arrays that every HMM kernel takes."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import linalg, parallel
from jaxssm.core.lanes import lane_shape
from jaxssm.core.loops import before

BLOCK_ENTRIES = 2**17  # of one (steps, K, lanes) array, so that a block's arrays stay in cache


class Chain(NamedTuple):
    """A Markov chain with the evidence of one sequence. Inside a kernel each field also has a lane axis."""

    initial: Array  # (K,)
    transition: Array  # (1, K, K), or (T, K, K) where entry t carries t to t + 1 and the last is never used
    log_emission: Array  # (T, K)
    length: Array  # the steps from here on are padding

    @property
    def lanes(self) -> tuple[int, ...]:
        return lane_shape(self, self.length.ndim)

    @property
    def active(self) -> Array:
        """(T, 1): the steps that are not padding."""
        return before(self.length, len(self.log_emission))[:, None]

    @property
    def has_predecessor(self) -> Array:
        return self.active.at[0].set(False)

    @property
    def has_successor(self) -> Array:
        return before(self.length - 1, len(self.log_emission))[:, None]

    @property
    def incoming(self) -> Array:
        """Entry [t, k, j] is the probability of reaching state k at step t from state j."""
        return jnp.roll(self.transition, 1, 0).swapaxes(1, 2)

    def relative_evidence(self) -> tuple[Array, Array]:
        """The log emission less its largest entry at each step, and that entry. Both are 0 in the padding."""
        top = linalg.reduce_axis(jnp.maximum, lax.stop_gradient(self.log_emission), 1)[:, None]
        top = linalg.once(jnp.where(self.active & jnp.isfinite(top), top, 0))
        return jnp.where(self.active, self.log_emission - top, 0), top[:, 0]

    def in_parallel(self, requested: bool | None) -> bool:
        steps, states = self.log_emission.shape[:2]
        return parallel.is_worthwhile(requested, steps, self.log_emission[0].size * states)


def lane_width(batch: Chain) -> int:
    steps, states = batch.log_emission.shape[1:]
    return min(max(BLOCK_ENTRIES // (steps * states) // 8 * 8, 16), 32)
