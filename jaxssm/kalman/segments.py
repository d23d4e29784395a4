"""How the Kalman recursions move through time: in segments, each a pass over covariances and then one over means."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import linalg, loops, parallel, relaxation
from jaxssm.core.hints import apart, count_true, on_cpu
from jaxssm.core.lanes import shared
from jaxssm.core.sparse import Square
from jaxssm.kalman import tabulated
from jaxssm.kalman.steps import Group
from jaxssm.kalman.system import System

SEGMENT_ENTRIES = 2**13  # of the largest array in a segment
FEWEST_TO_SETTLE = 4  # segments
BLOCK_STATES = 20  # from here on, matrix products beat one channel at a time even for independent channels


class Plan(NamedTuple):
    """How a kernel runs."""

    careful: bool = False
    shortcuts: bool = True  # steady state and parallel in time, which automatic derivatives must not see
    parallel: bool | None = None
    flat: bool = False  # whether a state may be left undetermined
    by_table: bool = False  # whether the means may use a table in the steady state
    chunked: bool = False  # whether the lanes are consecutive chunks of one series
    rare: bool = False  # whether the kernel is compiled just in case, and so is not worth more code


class Structure(NamedTuple):
    """All that the covariances depend on."""

    transition: Square
    transition_cov: Array
    groups: Group
    continues: Array  # whether a next step exists; if not the belief is zeroed, so that padding cannot overflow
    coupling: Any = None

    def without_gaps(self, data: tuple[Array, Array]) -> tuple[Array, Array]:
        """A segment's offsets and y, with 0 where it is not seen. Masking the whole series would copy it."""
        return data[0], jnp.where(self.groups.seen[:, :, :, None], data[1], 0)


class Segments(NamedTuple):
    """A system with time cut into (segments, steps in each), and channels into (groups, channels in each)."""

    structure: Structure
    offset: Array
    y: Array  # anything, even NaN, where it is not seen


class Passes(NamedTuple):
    """The covariances find a tuple for the means, which begins with the coefficients of their steps."""

    covariances: Callable[[Array, Any], tuple[Array, Any]]
    means: Callable[[Array, Any, Any, Array | None], tuple[Array, Any]]
    scale: Any = 0  # of each state that the data may determine exactly, which leaves only rounding for its variance
    cancelled: Any = 0  # variance that a step adds and takes away again, and whose rounding stays
    summed: frozenset[str] = frozenset()  # results of which only the sum over the segments matters

    def traced_once(self) -> Passes:
        """For both their shapes and a loop."""
        return self._replace(covariances=jax.jit(self.covariances), means=jax.jit(self.means))

    def is_settled(self, start: Array, end: Array) -> Array:
        spread = self._spread(start)
        return jnp.all(jnp.abs(end - start) <= _rounding(start) * spread[:, None] * spread)

    def agree(self, backwards: bool, new: tuple[Array, Array], old: tuple[Array, Array]) -> Array:
        """Whether two pairs of a covariance and a mean differ by no more than rounding can explain.

        The rounding of a state that is far from its origin spreads to the others. Going backwards, r's covariance may
        not have been computed.
        """
        (cov, mean), eps = new, float(jnp.finfo(new[0].dtype).eps)
        rounding = _rounding(cov) * jnp.abs(mean[:, 0])
        spread = self._spread(cov) + (jnp.abs(mean[:, 0]) if backwards else 0)
        share = jnp.clip((rounding * linalg.reciprocal(spread, spread > 0)).max(0), eps**0.75, eps**0.55)
        return self.is_settled(cov, old[0]) & jnp.all(jnp.abs(mean - old[1])[:, 0] <= rounding + share * spread)

    def _spread(self, cov: Array) -> Array:
        variance = jnp.abs(linalg.diagonal(cov)) + self.cancelled
        return jnp.sqrt(jnp.where(variance <= _rounding(cov) * self.scale, self.scale, variance))

    def __call__(
        self, cov: Array, mean: Array, cov_inputs: Any, mean_inputs: Any, constant: Array | None = None
    ) -> tuple[Array, Array, Any]:
        cov, found = self.covariances(cov, cov_inputs)
        return cov, *self.means(mean, mean_inputs, found, constant)


def _rounding(cov: Array) -> float:
    return 4 * (2 + len(cov)) * float(jnp.finfo(cov.dtype).eps)


def chunk_length(plan: Plan, system: System) -> int | None:
    """The steps in each segment if they run parallel in time. A step has about eight times an HMM's kernels."""
    (steps, channels), states = system.y.shape[:2], len(system.initial_cov)
    work = states * (states + channels) * (states * math.prod(system.covariance_lanes) + math.prod(system.lanes)) // 8
    return parallel.chunk_length(plan.parallel, steps, work) if plan.shortcuts and not plan.careful else None


def cut(plan: Plan, system: System) -> Segments:
    (steps, channels), states = system.y.shape[:2], len(system.initial_cov)
    cov_lanes = system.covariance_lanes
    in_blocks = states >= BLOCK_STATES and 8 <= channels <= states and math.prod(cov_lanes) == 1
    together = not system.has_diagonal_noise or (in_blocks if on_cpu() else 3 < channels <= 2 * states)

    def grouped(a: Array) -> Array:
        return a[:, None] if together else a[:, :, None]

    noise = grouped(system.emission_cov)
    if system.has_diagonal_noise:
        noise = noise[:, :, :, None] * linalg.identity(noise.shape[2], system.initial_cov)
    seen, columns = system.observed[0], system.y[:, :, None]
    if system.regressors is not None:  # `integration.mix` multiplies these before a pass masks them
        columns = jnp.where(seen[:, :, None], linalg.concatenate([columns, -system.regressors], 2), 0)
    groups = Group(grouped(system.emission), noise, grouped(seen))
    transition = Square(system.transition, system.pattern if plan.shortcuts else None)
    continues = loops.before(system.length - 1, steps)
    structure = Structure(transition, system.transition_cov, groups, continues, system.coupling)

    largest = max(states, channels) * max(
        states * math.prod(cov_lanes), math.prod(system.lanes) * (1 + plan.careful * states)
    )
    shortest, longest = (16, 256) if system.coupling is None else (4, 32)  # a leap is several steps
    length = loops.piece_length(steps, min(max(SEGMENT_ENTRIES // largest, shortest), longest))
    segments = Segments(structure, system.transition_offset[:, :, None], grouped(columns))
    return loops.split(segments, chunk_length(plan, system) or (relaxation.SEGMENT // 2 if plan.chunked else length))


def run(
    plan: Plan, passes: Passes, cov: Array, mean: Array, inputs: Any, backwards_into: dict[str, int] | None = None
) -> tuple[Array, Array, dict[str, Any]]:
    """The final covariance and mean, and each segment's results.

    With `backwards_into` time runs backwards, and the results that it names are joined into so many rows.
    """
    reverse, rows = backwards_into is not None, backwards_into or {}
    # Sequences with covariances of their own would rarely all settle together.
    if plan.shortcuts and loops.count_steps(inputs) >= FEWEST_TO_SETTLE and math.prod(cov.shape[2:]) == 1:
        passes = passes.traced_once()
        results = blank_results(passes, cov, mean, inputs, rows, plan.by_table)
        return with_steady_state(passes, inputs, (jnp.int32(0), cov, mean, results), backwards_into, plan.by_table)

    def step(carry: tuple[Array, Array], x: tuple[Any, Any]) -> tuple[tuple[Array, Array], Any]:
        cov, mean, results = passes(*carry, *x)
        return (cov, mean), results

    fold: Any = functools.partial(loops.fold, unroll=1)
    if plan.chunked:
        fold = functools.partial(relaxation.fold, agree=functools.partial(passes.agree, reverse))
    (cov, mean), results = fold(step, (cov, mean), inputs, reverse=reverse)
    return cov, mean, joined(results, rows)


def joined(results: dict[str, Any], rows: dict[str, Any]) -> dict[str, Any]:
    return {name: loops.join(value, rows[name]) if name in rows else value for name, value in results.items()}


def ungroup(a: Array) -> Array:
    """From (steps, groups, channels in each, ...) to (steps, channels, ...)."""
    return jnp.reshape(a, (len(a), -1, *a.shape[3:]))


def blank_results(
    passes: Passes, cov: Array, mean: Array, inputs: Any, rows: dict[str, int], by_table: bool = False
) -> dict[str, Any]:
    """Arrays for `with_steady_state` to fill."""

    def shapes() -> dict[str, Any]:
        cov_inputs, mean_inputs = loops.entry(inputs, 0)
        result = passes(cov, mean, cov_inputs, mean_inputs, jnp.zeros((), bool) if by_table else None)[2]
        count = loops.count_steps(inputs)
        return joined(jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (count, *leaf.shape)), result), rows)

    results = loops.blank(jax.eval_shape(shapes))
    return results | {name: jnp.zeros_like(results[name][:1]) for name in passes.summed & results.keys()}


def with_results(results: dict[str, Any], index: Array, pieces: dict[str, Any]) -> dict[str, Any]:
    """Write one segment's. There are several segments, so a result with a single row is a sum, and is added to.

    The augmented passes give each lane a copy of a covariance that the plain ones share.
    """

    def write(whole: Array, piece: Array) -> Array:
        piece = shared(piece, whole.shape)
        return whole + piece if len(whole) == 1 else loops.with_piece(whole, index, piece)

    return results | {name: jax.tree.map(write, results[name], piece) for name, piece in pieces.items()}


def with_steady_state(
    passes: Passes,
    inputs: Any,
    start: tuple[Array, Array, Array, Any],
    backwards_into: dict[str, int] | None = None,
    by_table: bool = False,
    spare: Any = 0,
) -> tuple[Array, Array, dict[str, Any]]:
    """`run`, from the number of segments that are done, the covariance, the mean and the results so far.

    It stops `spare` segments before the end. A covariance pass that ends where it began, to rounding, also serves the
    next segments with the same inputs.
    """
    reverse, rows = backwards_into is not None, backwards_into or {}
    count, repeats = loops.count_steps(inputs), _repeats(inputs[0], reverse)
    stop = count - spare

    def place(done: Array) -> Array:
        return count - 1 - done if reverse else done

    def stretch(state: tuple[Array, Array, Array, Any]) -> tuple[Array, Array, Array, Any]:
        first, cov, mean, results = state
        cov_inputs = loops.entry(inputs[0], place(first))
        end, found = passes.covariances(cov, cov_inputs)
        settled = passes.is_settled(cov, end)
        constant = lax.cond(settled, tabulated.is_constant, lambda _: False, found[0]) if by_table else None

        def is_served(state: tuple[Array, Array, Any]) -> Array:
            return (state[0] == first) | (settled & (state[0] < stop) & loops.entry(repeats, place(state[0])))

        def segment(state: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            done, mean, results = state
            mean, result = apart(passes.means)(mean, loops.entry(inputs[1], place(done)), found, constant)
            pieces = joined(jax.tree.map(lambda leaf: leaf[None], result), dict.fromkeys(rows))
            return done + 1, mean, with_results(results, place(done), pieces)

        done, mean, results = lax.while_loop(is_served, segment, (first, mean, results))
        return done, end, mean, results

    return lax.while_loop(lambda state: state[0] < stop, stretch, start)[1:]


def _repeats(inputs: Any, reverse: bool) -> Array:
    """Which segments have the same inputs as the one that runs before."""
    rows = [leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(inputs) if len(leaf) > 1]
    changes = sum(count_true(row[1:] != row[:-1], 1) for row in rows)
    return jnp.pad(changes == 0, (0, 1) if reverse else (1, 0))
