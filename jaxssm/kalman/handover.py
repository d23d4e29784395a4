"""Carry a wide prior's columns only until the data has narrowed it (de Jong's collapse).

The head of the series runs on the augmented passes, and the tail on the plain ones.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxssm.core import loops
from jaxssm.core.lanes import shared
from jaxssm.core.linalg import dot, ldl, reciprocal, root, symmetrize
from jaxssm.kalman import evidence, integration, segments
from jaxssm.kalman.conditioning import is_wide, posterior_variance
from jaxssm.kalman.segments import Passes, Plan, Segments
from jaxssm.kalman.system import Belief, System, WidePart


class Head(NamedTuple):
    """The augmented filter after some segments."""

    cov: Array
    columns: Array
    progress: evidence.Progress
    mixing: Any = None  # δ's posterior so far, as in `wide.Resolved`
    final: Any = None  # the belief after the last step so far
    following: Any = None  # the belief about the next state


def applies(plan: Plan, system: System, cut: Segments) -> bool:
    can_go = system.wide is not None and system.regressors is None  # regressors apart enter only through the columns
    return can_go and plan.shortcuts and not plan.rare and len(cut.y) >= segments.FEWEST_TO_SETTLE


def forward(
    wanted: frozenset[str], passes: tuple[Passes, Passes], system: System, cut: Segments, cov: Array, columns: Array
) -> tuple[dict[str, Any], Head, Array]:
    """Each segment's results from the augmented and the plain passes, the head, and the number of its segments.

    The head can also keep the `start_columns` of its own segments. With `log_likelihood` it keeps nothing by step.
    """
    (count, length), inputs = cut.y.shape[:2], (cut.structure, (cut.offset, cut.y))
    augmented, plain = passes[0], passes[1].traced_once()
    pinned = system.in_each_lane(partial(posterior_variance, steps=len(system.y)), system)

    @jax.jit  # traced once, for its shapes and for the loop
    def segment(done: Array, head: Head) -> tuple[Head, dict[str, Any]]:
        cov, columns, trace = augmented(head.cov, head.columns, *loops.entry(inputs, done))
        own, left = loops.entry(cut, done), system.length - done * length
        found, *rest = system.in_each_lane(partial(_resolve, wanted), trace, system.wide, own, left, head, cov, columns)
        found |= {"start_cov": head.cov, "start_columns": head.columns}
        return Head(cov, columns, *rest), {name: found[name] for name in wanted & found.keys()}

    def goes_on(state: tuple[Array, Head, Any]) -> Array:
        done, head, _ = state
        return (done == 0) | ((done < count) & system.in_each_lane(_is_wide, head, pinned).any())

    def advance(state: tuple[Array, Head, Any]) -> tuple[Array, Head, Any]:
        done, head, results = state
        after, found = segment(done, Head(head.cov, head.columns, head.progress))
        has_ended = (system.length <= done * length) & (done > 0)
        after = after._replace(final=jax.tree.map(partial(jnp.where, has_ended), head.final, after.final))
        return done + 1, after, segments.with_results(results, done, {name: rows[None] for name, rows in found.items()})

    progress = system.in_each_lane(partial(evidence.Progress.of, with_record=system.has_regressors), system.wide)
    progress = jax.tree.map(lambda a: jnp.broadcast_to(a, np.broadcast_shapes(a.shape, system.lanes)), progress)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(segment, jnp.int32(0), Head(cov, columns, progress))[0])
    results = segments.blank_results(plain, cov, columns[:, :1], inputs, {})
    own = {name: jnp.zeros((count, *columns.shape), columns.dtype) for name in wanted & {"start_columns"}}
    first = blank._replace(cov=cov, columns=columns, progress=progress)
    done, head, results = lax.while_loop(goes_on, advance, (jnp.int32(0), first, results | own))

    own = {name: results.pop(name) for name in own}
    following = system.in_each_lane(Belief.moments, head.following)
    start = done, shared(following.cov, cov.shape), following.mean[:, None], results
    return segments.with_steady_state(plain, inputs, start)[2] | own, head, done


def take_back(head: Head, information: Array, r: Array) -> tuple[Array, Array, Array]:
    """From the plain smoother's N and r at the handover: N and r given ε, and the mixing given all the data.

    The state there is a + X ε plus noise. The tail moves ε to N(Xᵀ r, I − Xᵀ N X), which is then made standard again.
    """
    spread = head.following.wide.finite
    pulled = dot(information, spread)
    lower, variance, inverse = ldl(jnp.eye(len(r), dtype=r.dtype) - symmetrize(dot(spread.T, pulled)))
    explained = dot(pulled, inverse.T) * reciprocal(root(variance), variance > 0)
    update = jnp.hstack([dot(spread.T, r), lower * root(variance)])
    mixing = dot(head.mixing, jnp.vstack([jnp.eye(1, len(r) + 1, dtype=r.dtype), update]))
    return information + dot(explained, explained.T), jnp.hstack([r, -explained]), mixing


def _resolve(
    wanted: frozenset[str],
    trace: dict[str, Array],
    prior: WidePart,
    steps: Segments,
    left: Array,
    before: Head,
    cov: Array,
    columns: Array,
) -> tuple[dict[str, Array], evidence.Progress, Array, Belief | None, Belief]:
    """A segment's results, and the rest of the `Head` after it."""
    start = prior._replace(basis=before.columns[:, 1:])
    progress = evidence.noting_sizes(before.progress, trace["standardized"], start, steps.structure.transition.values)
    if "log_likelihood" in wanted:
        trace = integration.as_one_step({name: trace[name] for name in ("log_scale", "standardized")})
    found, final, (mixing, flat, _, progress) = integration.over_filter(wanted, trace, prior, progress, steps, left)
    found["log_likelihood"] = found["log_normalizers"].sum(0)
    return found, progress, mixing[-1], final, integration.from_columns(columns, cov, mixing[-1], flat[-1], prior)


def _is_wide(head: Head, pinned: Array) -> Array:
    """Whether δ still dominates a variance that is too wide for a plain filter, beside what the data will pin it to."""
    _, cov, unknown = head.following.moments()
    from_prior = cov - head.cov
    return unknown.any() | is_wide(from_prior - head.cov, pinned)
