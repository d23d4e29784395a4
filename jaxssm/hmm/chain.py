"""The arrays that every HMM kernel takes."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import linalg, parallel
from jaxssm.core.lanes import lane_shape
from jaxssm.core.loops import before, piece_length

SEGMENT_ENTRIES = 2**13


class Segment(NamedTuple):
    """Consecutive steps as one direction of the recursion sees them."""

    transition: Array  # entry [t, j, k] takes the message's entry j, from the step run before t, to its entry k at t
    linked: Array  # whether there is such a step
    log_emission: Array
    active: Array

    def relative_evidence(self) -> tuple[Array, Array]:
        """The log emission less its largest entry at each step, and that entry. Both are 0 in the padding."""
        top = linalg.reduce_axis(linalg.larger, lax.stop_gradient(self.log_emission), 1)[:, None]
        top = linalg.once(jnp.where(self.active & jnp.isfinite(top), top, 0))
        return jnp.where(self.active, self.log_emission - top, 0), top[:, 0]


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

    def forwards(self) -> Segment:
        return Segment(jnp.roll(self.transition, 1, 0), self.active.at[0].set(False), self.log_emission, self.active)

    def backwards(self) -> Segment:
        has_successor = before(self.length - 1, len(self.log_emission))[:, None]
        return Segment(self.transition.swapaxes(1, 2), has_successor, self.log_emission, self.active)

    def segment_length(self) -> int:
        """Short enough to stay in cache, and long enough to outweigh the K × K sums kept for each segment."""
        steps, states = self.log_emission.shape[:2]
        return piece_length(
            steps, max(SEGMENT_ENTRIES // (states * math.prod(self.lanes)), (4 if states <= 12 else 32) * states)
        )

    def in_parallel(self, requested: bool | None) -> bool:
        steps, states = self.log_emission.shape[:2]
        return parallel.is_worthwhile(requested, steps, self.log_emission[0].size * states)


def lane_width(batch: Chain) -> int:
    return block_width(batch.initial.shape[1])


def block_width(states: int) -> int:
    """Sequences to run side by side."""
    return 64 if states <= 6 else 32 if states <= 12 else 16
