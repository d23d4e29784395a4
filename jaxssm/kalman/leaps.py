"""Several steps as one, for the log-likelihood and its gradient when the channels are few.

A step costs n³ to move the covariance and only n² for each channel. A leap observes the channels of k steps at once,
and moves the covariance once. Its two noises are correlated, so it runs on the steps of `kalman.coupled`.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import loops
from jaxssm.core.hints import on_cpu
from jaxssm.core.linalg import dot, symmetrize
from jaxssm.kalman import inference
from jaxssm.kalman.segments import Plan
from jaxssm.kalman.stationary import double
from jaxssm.kalman.system import System

LENGTHS = 16, 8, 4, 2  # longer leaps gain little, and lose more digits to a trend
STATES_PER_CHANNEL = 4  # with no more than this, the channels cost as much as the move
FEWEST_STEPS = 64  # that repay the making of a leap's matrices
LEAST_WORK = 2**15  # steps × states², that are worth the compilation

FIELDS = frozenset({*inference.STEP_FIELDS, "y"})
NOISES = frozenset({"transition_cov", "emission_cov", "coupling"})


def length(parallel: bool | None, wanted: frozenset[str], system: System) -> int | None:
    """The steps in a leap, if leaps apply to a sequence without lanes."""
    (steps, channels), states = system.y.shape[:2], len(system.initial_cov)
    matrices = system.transition, system.transition_cov, system.emission, system.emission_cov
    applies = wanted <= FIELDS | {"initial_mean", "initial_cov"} and all(len(matrix) == 1 for matrix in matrices)
    pays = states > STATES_PER_CHANNEL * channels and steps >= max(FEWEST_STEPS, LEAST_WORK // states**2)
    if not (on_cpu() and applies and pays) or parallel:
        return None
    # They pay best with a little fewer channels than states.
    return next(length for length in LENGTHS if length * channels <= 0.8 * states)


def infer(plan: Plan, wanted: frozenset[str], steps: int, system: System) -> dict[str, Any]:
    """`inference.infer`, in leaps of so many steps. The log-likelihood is NaN if they lost too many digits."""
    seen, y = system.observed
    system = system._replace(y=y)
    moving = {name: getattr(system, name) for name in wanted & FIELDS}
    fields, pull_back = jax.vjp(lambda moving: _combine(steps, system._replace(**moving)), moving)
    seen = loops.split(seen, steps).reshape(fields["y"].shape)
    leaping = system._replace(**fields, seen=seen, length=-(-system.length // steps), pattern=None)
    if system.regressors is not None:
        leaping = leaping._replace(regressors=loops.split(system.regressors, steps).reshape(*seen.shape, -1))

    # Variances, which are often all that a fit learns, move only the noises of a leap.
    moved = (NOISES if moving.keys() <= NOISES else NOISES | FIELDS) if moving else frozenset()
    found = inference.infer(plan, wanted - FIELDS | moved, leaping)
    found |= pull_back({name: found[name] if name in moved else jnp.zeros_like(fields[name]) for name in fields})[0]
    # A channel that no noise reaches may be known exactly, and only single steps tell its variance from rounding.
    is_noisy = jnp.all(jnp.diagonal(leaping.emission_cov[0])[-y.shape[1] :] > 0)
    log_likelihood = jnp.where(is_noisy, found["log_likelihood"], jnp.nan)
    return {name: found[name] for name in wanted} | {"log_likelihood": log_likelihood}


def _combine(steps: int, system: System) -> dict[str, Array]:
    """The fields of a leap, from a system whose state also holds the last few observations."""
    (m, n), noise = system.emission.shape[1:], system.emission_cov[0]
    held = steps * m
    observes, moves = slice(held - m, held), slice(held, None)
    shift = jnp.eye(held + n, k=m, dtype=noise.dtype).at[held - m :].set(0)
    matrix = shift.at[held - m :, moves].set(jnp.concatenate([system.emission[0], system.transition[0]]))
    cov = jnp.zeros_like(matrix).at[moves, moves].set(system.transition_cov[0])
    cov = cov.at[observes, observes].set(jnp.diag(noise) if system.has_diagonal_noise else noise)
    power, cov = lax.fori_loop(0, steps.bit_length() - 1, lambda _, pair: double(*pair), (matrix, cov))
    cov = symmetrize(cov)

    offsets = loops.split(jnp.pad(system.transition_offset, [(0, 0), (held, 0)]), steps).swapaxes(0, 1)
    offsets = jnp.broadcast_to(offsets, (steps, *offsets.shape[1:]))
    offset = lax.scan(lambda total, own: (dot(total, matrix.T) + own, None), jnp.zeros_like(offsets[0]), offsets)[0]
    return {
        "transition": power[None, moves, moves],
        "transition_cov": cov[None, moves, moves],
        "transition_offset": offset[:, moves],
        "emission": power[None, :held, moves],
        "emission_cov": cov[None, :held, :held],
        "coupling": cov[None, :held, moves],
        "y": loops.split(system.y, steps).reshape(-1, held) - offset[:, :held],
    }
