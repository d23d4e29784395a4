"""How the Kalman recursions move through time: in segments, each a pass over covariances and then one over means."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import linalg, loops, parallel
from jaxssm.kalman.steps import Group
from jaxssm.kalman.system import System

SEGMENT_ENTRIES = 2**13  # of the largest array in a segment
BLOCK_STATES = 20  # from here on, matrix products beat one channel at a time even for independent channels


class Plan(NamedTuple):
    """How a kernel runs."""

    careful: bool = False
    shortcuts: bool = True  # steady state and parallel in time, which automatic derivatives must not see
    parallel: bool | None = None


class Structure(NamedTuple):
    """All that the covariances depend on."""

    transition: Array
    transition_cov: Array
    groups: Group
    continues: Array  # whether a next step exists; if not the belief is zeroed, so that padding cannot overflow


class Segments(NamedTuple):
    """A system with time cut into (segments, steps in each), and channels into (groups, channels in each)."""

    structure: Structure
    offset: Array
    y: Array


class Passes(NamedTuple):
    covariances: Callable[[Array, Any], tuple[Array, Any]]
    means: Callable[[Array, Any, Any, Any], tuple[Array, Any]]

    def __call__(self, cov: Array, mean: Array, cov_inputs: Any, mean_inputs: Any) -> tuple[Array, Array, Any]:
        cov, found = self.covariances(cov, cov_inputs)
        return cov, *self.means(mean, cov_inputs, mean_inputs, found)


def in_parallel(plan: Plan, system: System) -> bool:
    work = system.y[0].size * len(system.initial_cov) ** 2 + system.transition[0].size * len(system.initial_cov)
    return plan.shortcuts and not plan.careful and parallel.is_worthwhile(plan.parallel, len(system.y), work)


def cut(plan: Plan, system: System) -> Segments:
    (steps, channels), states = system.y.shape[:2], len(system.initial_cov)
    cov_lanes = system.covariance_lanes
    together = not system.has_diagonal_noise or (
        states >= BLOCK_STATES and 8 <= channels <= states and math.prod(cov_lanes) == 1
    )

    def grouped(a: Array) -> Array:
        return a[:, None] if together else a[:, :, None]

    noise = grouped(system.emission_cov)
    if system.has_diagonal_noise:
        noise = noise[:, :, :, None] * linalg.identity(noise.shape[2], system.initial_cov)
    seen = system.seen & loops.before(system.length, steps)[:, None]
    groups = Group(grouped(system.emission), noise, grouped(seen))
    structure = Structure(system.transition, system.transition_cov, groups, loops.before(system.length - 1, steps))

    largest = max(states, channels) * max(
        states * math.prod(cov_lanes), math.prod(system.lanes) * (1 + plan.careful * states)
    )
    length = loops.piece_length(steps, min(max(SEGMENT_ENTRIES // largest, 16), 256))
    segments = Segments(structure, system.transition_offset, grouped(system.y))
    return loops.split(segments, parallel.CHUNK if in_parallel(plan, system) else length)


def repeats_previous(inputs: Any) -> Array:
    """Which segments have the same inputs as the one before."""
    same = [(leaf == jnp.roll(leaf, 1, 0)).reshape(len(leaf), -1).all(1) for leaf in jax.tree.leaves(inputs)]
    return functools.reduce(jnp.logical_and, same).at[0].set(False)


def can_settle(plan: Plan, cov: Array, inputs: Any) -> bool:
    """Sequences with covariances of their own would rarely all settle together."""
    return plan.shortcuts and loops.count_steps(inputs) >= 4 and math.prod(cov.shape[2:]) == 1


def run(
    passes: Passes, cov: Array, mean: Array, inputs: tuple[Any, Any], repeats: Array | None, reverse: bool = False
) -> tuple[Array, Array, Any, Array | None]:
    """The final covariance and mean, each segment's results, and which segments were in the steady state.

    A segment is steady when it `repeats` the inputs of the one just run and starts, to rounding, from the same
    covariance. Then its covariance pass would give the same results, and those are used again.
    """
    if repeats is None:

        def plain(carry: tuple[Array, Array], x: tuple[Any, Any]) -> tuple[tuple[Array, Array], Any]:
            cov, mean, results = passes(*carry, *x)
            return (cov, mean), results

        (cov, mean), results = loops.fold(plain, (cov, mean), inputs, reverse=reverse, unroll=1)
        return cov, mean, results, None

    covariances = jax.jit(passes.covariances)  # traced once, for its shapes and for the loop

    def step(carry: tuple[Array, Array, Array, Any], x: tuple[Any, Any, Array]) -> tuple[Any, Any]:
        (cov, mean, last_start, found), (cov_inputs, mean_inputs, repeats) = carry, x
        spread = jnp.sqrt(jnp.abs(linalg.diagonal(cov)))
        rounding = 4 * (2 + len(cov)) * jnp.finfo(cov.dtype).eps * spread[:, None] * spread
        steady = repeats & jnp.all(jnp.abs(cov - last_start) <= rounding)
        end, found = lax.cond(steady, lambda: (cov, found), lambda: covariances(cov, cov_inputs))
        mean, results = passes.means(mean, cov_inputs, mean_inputs, found)
        return (end, mean, cov, found), (results, steady)

    shapes = jax.eval_shape(covariances, cov, jax.tree.map(lambda leaf: leaf[0], inputs[0]))[1]
    start = cov, mean, cov, jax.tree.map(jnp.zeros_like, shapes)
    (cov, mean, _, _), (results, steady) = loops.fold(step, start, (*inputs, repeats), reverse=reverse, unroll=1)
    return cov, mean, results, steady
