"""The mean half in the steady state, where every step is the same affine map.

With that map written out as a table, only one small product stays inside the loop.
"""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxssm.core.hints import on_cpu, once
from jaxssm.core.linalg import vecmat
from jaxssm.core.loops import Step, count_steps, entry, scan, scan_matrices
from jaxssm.kalman.system import System

LARGEST = 8  # states or channels; larger steps are bound by their arithmetic, not by waiting for the last
FEWEST_STEPS = 2000  # that are worth the compilation


def pays(system: System) -> bool:
    """Whether a table is worth having. It serves a lone mean, without lanes or further columns."""
    lone = system.wide is None and not system.lanes
    return on_cpu() and lone and max(system.emission.shape[1:]) <= LARGEST and len(system.y) >= FEWEST_STEPS


def is_constant(coefficients: Any) -> Array:
    """Covariances that have settled from one segment to the next may still cycle within each."""

    def stays(leaf: Array) -> Array:
        if leaf.dtype == bool:
            return jnp.all(leaf == leaf[0])
        return jnp.all(jnp.abs(leaf - leaf[0]) <= float(jnp.finfo(leaf.dtype).eps) ** 0.75 * jnp.abs(leaf[0]))

    return jnp.stack([stays(leaf) for leaf in jax.tree.leaves(coefficients) if len(leaf) > 1]).all()


def scan_means(
    step: Step, start: Array, coefficients: Any, data: Any, constant: Array | None, *, reverse: bool = False
) -> tuple[Array, Any]:
    """Scan `step(mean, (coefficients, data))`, by a table if the coefficients are `constant`."""

    def stepwise() -> tuple[Array, Any]:
        return scan_matrices(step, start, (coefficients, data), reverse=reverse)

    def by_table() -> tuple[Array, Any]:
        return _scan_table(lambda mean, x: step(mean, (entry(coefficients, 0), x)), start, data, reverse)

    return stepwise() if constant is None else lax.cond(constant, by_table, stepwise)


def _scan_table(step: Step, start: Array, data: Any, reverse: bool) -> tuple[Array, Any]:
    """The table acts on changes since the first step, so that data far from its origin keeps its precision."""
    size, first = len(start), entry(data, count_steps(data) - 1 if reverse else 0)
    varying = [(leaf, one) for leaf, one in zip(*map(jax.tree.leaves, (data, first)), strict=True) if len(leaf) > 1]
    changes = jnp.concatenate([(leaf - one).reshape(len(leaf), -1) for leaf, one in varying], 1)

    # The first step runs with further columns, which follow each entry of the mean and of the data that varies.
    units = iter(np.eye(size + changes.shape[1], dtype=start.dtype))
    following, results = step(
        _with_units(start, units),
        jax.tree.map(lambda leaf, one: _with_units(one, units) if len(leaf) > 1 else one, data, first),
    )
    constant, by_mean, by_data = jnp.split(once(following.T), [1, 1 + size])
    drive = _apply(constant[0] - start[:, 0], by_data, changes)
    end, moves = scan(
        lambda move, x: (vecmat(move, by_mean) + x, move), jnp.zeros_like(drive[0]), drive, reverse=reverse
    )

    def each_step(columns: Array) -> Array:
        table = once(columns.reshape(math.prod(columns.shape[:-1]), -1).T)
        return _apply(table[0], table[1:], moves, changes).reshape(-1, *columns.shape[:-1], 1)

    return start + end[:, None], jax.tree.map(each_step, results)


def _with_units(column: Array, units: Iterator[np.ndarray]) -> Array:
    rows = np.stack([next(units) for _ in range(column.size)])
    return jnp.concatenate([column, rows.reshape(*column.shape[:-1], -1)], -1)


def _apply(constant: Array, matrix: Array, *blocks: Array) -> Array:
    """constant + [the blocks side by side] @ matrix."""
    columns = [column[:, None] for block in blocks for column in block.T]
    return once(constant + sum(column * row for column, row in zip(columns, matrix, strict=True)))
