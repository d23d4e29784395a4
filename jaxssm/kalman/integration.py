"""From the augmented filter's columns to moments: integrate over the posterior of a wide prior's δ.

These functions are written without lanes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxssm.core.linalg import absolute_dot, apply, dot, einsum, zeroed
from jaxssm.core.loops import each_row
from jaxssm.core.routes import anywhere
from jaxssm.kalman import evidence, wide
from jaxssm.kalman.conditioning import column_size
from jaxssm.kalman.forward import INNOVATIONS, forward_passes
from jaxssm.kalman.segments import Segments
from jaxssm.kalman.system import Belief, Moments, WidePart, rank_tolerance


class Integrated(NamedTuple):
    results: dict[str, Array]  # as the plain filter keeps them, with infinite variances for what is unknown
    final: Belief | None
    resolved: wide.Resolved


def needed_for(wanted: frozenset[str]) -> frozenset[str]:
    """What the augmented filter must keep for `over_filter`."""
    predicted = {"predicted_mean", "predicted_cov"} if wanted & INNOVATIONS else set()
    return (wanted - INNOVATIONS - {"log_normalizers", "log_likelihood"}) | predicted | {"log_scale", "standardized"}


def as_one_step(trace: dict[str, Array]) -> dict[str, Array]:
    """As if one step had made all the observations, which is quicker to resolve. Other results must add up."""
    return {name: (rows if name == "standardized" else rows.sum(0))[None] for name, rows in trace.items()}


def over_filter(
    wanted: frozenset[str],
    trace: dict[str, Array],
    prior: WidePart,
    progress: evidence.Progress,
    steps: Segments,
    length: Array,
) -> Integrated:
    """At each step, integrate over the posterior that the steps so far give the wide part."""
    rows = trace["standardized"].reshape(len(trace["log_scale"]), -1, len(prior.flat) + 1)
    mixing, flat, log_weight, progress = resolved = wide.resolve(
        jnp.concatenate([jnp.zeros_like(rows[:1]), rows]), prior, progress
    )
    beliefs = {
        stage: from_columns(trace[f"{stage}_mean"], trace[f"{stage}_cov"], mixing[known], flat[known], prior)
        for stage, known in (("predicted", slice(None, -1)), ("filtered", slice(1, None)))
        if f"{stage}_mean" in trace
    }
    found, final = {"log_normalizers": trace["log_scale"] + log_weight[1:]}, None
    if wanted & INNOVATIONS:
        design = steps.structure.groups.design
        beliefs["signal"] = beliefs["predicted"].project(design.reshape(len(design), -1, len(prior.flat)))
        found |= each_row(_update, beliefs["predicted"].moments(), beliefs["signal"].moments().unknown, steps)
    for stage, belief in beliefs.items():
        if f"{stage}_mean" in wanted:
            moments = belief.moments()
            found |= {f"{stage}_mean": moments.mean[:, :, None], f"{stage}_cov": moments.reported_cov()}
    if "filtered" in beliefs:
        mean, cov, part, _ = beliefs["filtered"]
        mean, cov, basis, flat = last_step((mean, cov, part.basis, part.flat), length)
        final = Belief(mean, cov, part._replace(basis=basis, flat=flat))
        if prior.progress is not None:
            columns, cov = last_step((trace["filtered_mean"], trace["filtered_cov"]), length)
            source = Belief(columns[:, 0], cov, prior._replace(basis=columns[:, 1:], progress=progress))
            final = final._replace(source=source)
    return Integrated(found, final, resolved)


def _update(predicted: Moments, unknown: Array, step: Segments) -> dict[str, Array]:
    """One step's gain and standardized innovations, for the channels whose prediction is finite."""
    groups = step.structure.groups
    structure = step.structure._replace(groups=groups._replace(seen=groups.seen & ~unknown.reshape(groups.seen.shape)))
    inputs = jax.tree.map(lambda leaf: leaf[None], (structure, (step.offset, step.y)))
    passes = forward_passes(True, frozenset({"gain", "standardized"}))
    _, _, found = passes(predicted.cov, predicted.mean[:, None], *inputs)
    return {name: rows[0] for name, rows in found.items()}


def mix(mixing: Array, columns: Array) -> Array:
    """Columns for (1, δ) as columns for (1, ε)."""
    lead = columns.shape[: 1 - mixing.ndim]
    mixed = einsum("rc...,cd...->rd...", columns.reshape(-1, *columns.shape[len(lead) :]), mixing)
    return mixed.reshape(*lead, *mixed.shape[1:])


def over_smoother(
    posterior: tuple[Array, Array],
    prior: WidePart,
    columns: Array,
    beyond: Array,
    given: dict[str, Array],
    readout: Array | None,
) -> dict[str, Any]:
    """A segment's moments from those given ε. `beyond` has the columns of the step after its last.

    With a `readout`, the covariances that are given and all the results are those of readout @ z.
    """
    mixing, flat = posterior
    belief = _from_mixed(columns, given.get("cov", 0), mixing, flat, prior)
    if readout is not None:
        return Belief(apply(readout, belief.mean), belief.cov, belief.wide.project(readout)).moments()._asdict()
    spread = belief.wide.finite
    following = jnp.concatenate([spread[1:], jnp.where(flat, 0, beyond[None, :, 1:])])
    return belief.moments()._asdict() | {"cross_cov": given.get("cross_cov", 0) + dot(following, spread.mT)}


def from_columns(columns: Array, cov: Any, mixing: Array, flat: Array, prior: WidePart) -> Belief:
    """The belief about a state with mean columns @ (1, δ) and covariance `cov` given δ. They may be stacked."""
    return _belief(dot(columns, mixing), cov, flat, prior, lambda: absolute_dot(columns[..., 1:], mixing[..., 1:, 1:]))


def _from_mixed(mixed: Array, cov: Any, mixing: Array, flat: Array, prior: WidePart) -> Belief:
    """The same from columns for (1, ε), with one mixing for all."""

    def terms() -> Array:
        square = lax.stop_gradient(mixing[1:, 1:])
        unmixing = solve_triangular(square, jnp.eye(len(flat), dtype=square.dtype))
        return absolute_dot(mixed[..., 1:], absolute_dot(unmixing, square))

    return _belief(mixed, cov, flat, prior, terms)


def _belief(mixed: Array, cov: Any, flat: Array, prior: WidePart, terms: Callable[[], Array]) -> Belief:
    """`terms` bounds what was summed for each entry of ε's columns. It is needed only while some are flat."""
    basis = mixed[..., 1:]

    def is_rounding() -> Array:
        """Tiny beside the terms of its column. A whole column is, once a singular transition has wiped it out."""
        noise = rank_tolerance(basis.dtype) ** 2 * column_size(terms(), prior.scale)
        return flat[..., None, :] & (basis**2 / prior.scale[:, None] <= noise[..., None, :])

    basis = zeroed(basis, lax.cond(anywhere(flat), is_rounding, lambda: jnp.zeros(basis.shape, bool)))
    return Belief(mixed[..., 0], cov, WidePart(basis, jnp.ones_like(prior.precision), flat, prior.scale))


def last_step(per_step: Any, length: Array) -> Any:
    return jax.tree.map(lambda leaf: leaf[jnp.clip(length - 1, 0, len(leaf) - 1)], per_step)
