"""Say what is wrong with a start, or odd about a result."""

import functools
from typing import Any

import jax
import numpy as np

from jaxssm.core.boundary import over_batch
from jaxssm.core.constraints import Covariance, entry_name
from jaxssm.core.linalg import dot
from jaxssm.core.module import parameters
from jaxssm.core.sequences import Sequence
from jaxssm.core.statistics import Freedom
from jaxssm.learn.problem import Problem
from jaxssm.learn.search import Search, batch_total
from jaxssm.learn.source import across_devices

EMPTY = 1e-3  # expected steps in a state
ALIKE = 0.9  # the cosine between two states' probabilities over time
MOST_NOTES = 10


def bad_start(problem: Problem) -> str:
    """Why the start's objective is not finite."""
    source, seen = problem.source, 0
    for bucket in source.buckets():
        totals, steps = _log_likelihoods(problem.model, jax.device_get(source.place(bucket.batch)))
        for row in np.flatnonzero(~np.isfinite(totals))[:1]:
            number = bucket.members[row] + (seen if source.resident is None else 0)
            place = f"sequence {number}" + ("" if steps is None else f", step {np.argmin(np.isfinite(steps[row]))}")
            if totals[row] == -np.inf:
                return (
                    f"the data is impossible under the starting model: {place} has probability 0. "
                    "Zeros stay zero in a fit, so change the start"
                )
            return f"the starting model's log-likelihood is {totals[row]} at {place}"
        seen += len(bucket.members)
    return "the starting model's log prior, or its log-likelihood in another process, is not finite"


def collapsed(model: Any, freedom: Freedom) -> list[tuple[Any, np.ndarray]]:
    """Each leaf that has a floor, and the mask of its variances that are on it. The model may have a leading axis."""
    found = []
    for leaf in parameters(model):
        if leaf.path in freedom.floors:
            value, floor = np.asarray(leaf.value), freedom.floors[leaf.path]
            if isinstance(leaf.constraint, Covariance):
                variances = np.diagonal(value, axis1=-2, axis2=-1)
                on_floor = (variances > 0) & (variances < 4 * floor)
                if leaf.constraint.definite and value.shape[-1] > 1:
                    scale = np.sqrt(np.nan_to_num(variances, nan=1))
                    sizes, directions = np.linalg.eigh(np.nan_to_num(value / scale[..., None] / scale[..., None, :]))
                    on_floor |= (sizes[..., :1] < 256 * value.shape[-1] * np.finfo(value.dtype).eps) & (
                        np.abs(directions[..., 0]) > 0.1
                    )
                found.append((leaf, on_floor))
            else:
                found.append((leaf, (value > 0) & (value < 4 * floor)))
    return found


def best_start(search: Search, freedom: Freedom) -> int:
    """The highest objective. A degenerate model can make it as high as it likes, so those come last."""
    objective = np.nan_to_num(search.objective, nan=-np.inf, neginf=-np.inf)
    models = (jax.tree.map(lambda leaf, start=start: leaf[start], search.model) for start in range(len(objective)))
    degenerate = np.array([model._runaway(frozenset(freedom.masks)) is not None for model in models])
    for leaf, mask in collapsed(search.model, freedom):
        if leaf.spec.dims[:1] == ("K",):
            degenerate |= mask.reshape(len(mask), -1).any(1)
    return int(np.lexsort((-objective, degenerate, objective == -np.inf))[0])


def may_be_saddle(problem: Problem, model: Any) -> bool:
    """EM also stands still where two discrete states or components are alike, or a state is empty."""
    if model._has_mixtures():
        return True
    overlap = problem.total(_overlap, model)
    sizes = np.sqrt(overlap.diagonal())
    return bool((overlap.sum(1) < EMPTY).any() or np.triu(overlap > ALIKE * np.outer(sizes, sizes), 1).any())


def notes(problem: Problem, model: Any) -> list[str]:
    """Degeneracies in a fitted model."""
    extent = problem.source.extent
    unseen: Any = np.flatnonzero(np.isnan(extent.low)) if model._interface().channels else []
    found = [
        f"channel {channel} is never observed, so the data says nothing about its parameters" for channel in unseen
    ]
    if model._regimes() is not None:
        occupancy = problem.total(_overlap, model).sum(1)
        found += [
            f"state {state} is empty: no step belongs to it, so it keeps its parameters"
            for state in np.flatnonzero(occupancy < EMPTY)
        ]
    for leaf, mask in collapsed(model, problem.goal.freedom):
        dims = leaf.spec.dims
        for index in map(tuple, np.argwhere(mask)):
            owners = [
                f"{'state' if dim == 'K' else 'channel'} {i}"
                for dim, i in zip(dims, index, strict=False)
                if dim in ("K", "m")
            ]
            # In a continuous state, the state itself can explain all of a channel. That is an ordinary optimum.
            constant = extent.low == extent.high
            if model._regimes() is not None or (constant[index[-1]] if index else constant.any()):
                found.append(
                    f"the variance of {', '.join(owners) or 'the noise'} ({entry_name(leaf.path, index)}) "
                    "fell to its floor: the data there is constant, or determined by other channels"
                )
    return found[:MOST_NOTES] + [f"and {len(found) - MOST_NOTES} more"] * (len(found) > MOST_NOTES)


@jax.jit
def _log_likelihoods(model: Any, batch: Sequence) -> Any:
    return over_batch(lambda sequence: (model._log_likelihood(sequence), model._log_normalizers(sequence)), batch)


@functools.partial(jax.jit, static_argnums=0)
def log_likelihood(mesh: Any, model: Any, batch: Sequence) -> Any:
    return across_devices(mesh, lambda model, batch: batch_total(model._log_likelihood, batch))(model, batch)


@functools.partial(jax.jit, static_argnums=0)
def _overlap(mesh: Any, model: Any, batch: Sequence) -> Any:
    """Σ_n γ_nj γ_nk."""

    def of_sequence(model: Any, sequence: Sequence) -> Any:
        probs = model._state_probs(sequence)
        return dot(probs.T, probs)

    return across_devices(mesh, lambda model, batch: batch_total(functools.partial(of_sequence, model), batch))(
        model, batch
    )
