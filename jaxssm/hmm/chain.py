"""The arrays that every HMM kernel takes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxssm.core.lanes import batch_size, lane_shape
from jaxssm.core.loops import before, piece_length
from jaxssm.core.parallel import chunk_length
from jaxssm.hmm.band import Band

SEGMENT_ENTRIES = 2**13
FEWEST_LANES = 12
BEST_PATH_LANE_STATES = 36
BLOCK_VALUES = 2**19  # of the data in a block of sequences
WIDE_BLOCK_ENTRIES = 2**13  # in each sequence; a larger block would need fresh pages of memory for every call


class Plan(NamedTuple):
    """How a kernel runs."""

    parallel: bool | None = None
    bandwidth: int | None = None  # the most moves into or out of any state, if few enough for a `Band`
    chunked: bool = False  # whether the lanes are consecutive chunks of one series


class Link(NamedTuple):
    """Steps as one direction of a recursion sees them, in any arithmetic.

    Up to its scale, a step takes a message to evidence × (message @ matrix if the link exists, else otherwise).
    """

    matrix: Any
    evidence: Any
    exists: Array  # whether a step runs before this one
    otherwise: Any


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
    def has_successor(self) -> Array:
        return before(self.length - 1, len(self.log_emission))[:, None]

    def forwards(self, plan: Plan, convert: Callable[[Array], Any]) -> Link:
        """The steps with their probabilities converted to an arithmetic, and the log emissions as their evidence."""
        exists = self.active.at[(0, 0, 0) if plan.chunked else 0].set(False)
        entering = self._matrices(plan, convert, lambda matrices: jnp.roll(matrices, 1, 0))
        return Link(entering, self.log_emission, exists, convert(self.initial)[None])

    def backwards(self, plan: Plan, convert: Callable[[Array], Any], last: Any) -> Link:
        transposed = self._matrices(plan, convert, lambda matrices: matrices.swapaxes(1, 2))
        return Link(transposed, self.log_emission, self.has_successor, last[None])

    def _matrices(self, plan: Plan, convert: Callable[[Array], Any], turn: Callable[[Array], Array]) -> Any:
        if plan.bandwidth is None:
            return jax.tree.map(turn, convert(self.transition))
        sources, entries = Band.of(turn(self.transition), plan.bandwidth)
        return Band(sources, convert(entries))

    def segment_length(self, by_products: bool) -> int:
        """Short enough to stay in cache. If ξ is summed `by_products` of matrices, long enough to make those pay."""
        steps, states = self.log_emission.shape[:2]
        shortest = 32 * states if by_products and states > 12 else 16
        return piece_length(steps, max(SEGMENT_ENTRIES // (states * math.prod(self.lanes)), shortest))

    def chunk_length(self, parallel: bool | None, by_products: bool = True) -> int | None:
        """Summaries that are not found `by_products` of matrices cost K³ slower operations a step."""
        steps, states = self.log_emission.shape[:2]
        work = math.prod(self.lanes) * states**2 * (1 if by_products else max(states // 16, 1))
        return chunk_length(parallel, steps, work)


def lane_width(batch: Chain, light: bool = False) -> int:
    _, steps, states = batch.log_emission.shape
    return block_width(steps, states, batch, light)


def best_path_lane_width(plan: Plan, batch: Chain) -> int:
    """A dense step with many states fills the vector units alone, and has no matrix product to gain from lanes."""
    is_wide = batch.log_emission.shape[2] > BEST_PATH_LANE_STATES and not plan.bandwidth
    return 1 if is_wide else lane_width(batch, light=True)


def block_width(steps: int, states: int, batch: Any, light: bool = False, channels: int = 1) -> int:
    """Sequences to run side by side. A `light` job has no backward pass, and so holds less.

    Too few to fill the vector units are quicker one after another.
    """
    if batch_size(batch) < (4 if states <= 4 else FEWEST_LANES):
        return 1
    fits = steps * states <= WIDE_BLOCK_ENTRIES * (4 if light else 1)
    width = 64 if states <= 6 else 32 if states <= 32 or fits else 16
    if channels <= states:
        return width
    fitting = BLOCK_VALUES // (steps * channels)  # the emission's arrays are then the ones that must stay small
    return min(width, fitting) if fitting >= FEWEST_LANES else 1
