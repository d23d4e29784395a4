"""Filter with a wide prior only until the data has narrowed it, and then as a plain filter (de Jong's collapse)."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxssm.core import loops
from jaxssm.core.lanes import shared
from jaxssm.core.linalg import diagonal, dot
from jaxssm.kalman import integration, segments, wide
from jaxssm.kalman.conditioning import is_wide
from jaxssm.kalman.segments import Passes, Segments
from jaxssm.kalman.system import Belief, Moments, System, WidePart


class Head(NamedTuple):
    """The augmented filter after some segments."""

    cov: Array
    columns: Array
    factor: wide.Factor
    final: Any = None  # the belief after the last step so far
    following: Any = None  # the moments of the next state
    is_narrow: Any = None


def run(
    wanted: frozenset[str], augmented: Passes, plain: Passes, system: System, cov: Array, columns: Array, cut: Segments
) -> tuple[dict[str, Any], Belief | None, Array]:
    """Each segment's results, the augmented filter's last belief, and the number of steps that it took."""
    (count, length), inputs = cut.y.shape[:2], (cut.structure, (cut.offset, cut.y))

    @jax.jit  # traced once, for its shapes and for the loop
    def segment(done: Array, head: Head) -> tuple[Head, dict[str, Any]]:
        cov, columns, trace = augmented(head.cov, head.columns, *loops.entry(inputs, done))
        own, left = loops.entry(cut, done), system.length - done * length
        found, *rest = system.in_each_lane(partial(_absorb, wanted), trace, system.wide, own, left, head, cov, columns)
        return Head(cov, columns, *rest), found

    def advance(state: tuple[Array, Head, Any]) -> tuple[Array, Head, Any]:
        done, head, results = state
        after, found = segment(done, head._replace(final=None, following=None, is_narrow=None))
        has_ended = (system.length <= done * length) & (done > 0)
        after = after._replace(final=jax.tree.map(partial(jnp.where, has_ended), head.final, after.final))
        # Covariances do not depend on the data's values, so sequences that share them in the tail do so here too.
        found = {name: shared(rows[None], results[name][:1].shape) for name, rows in found.items()}
        return done + 1, after, {name: loops.with_piece(results[name], done, found[name]) for name in results}

    factor = system.in_each_lane(wide.Factor.of, system.wide)
    factor = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, np.broadcast_shapes(leaf.shape, system.lanes)), factor)
    first = Head(cov, columns, factor)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(segment, jnp.int32(0), first)[0])
    plain = plain.traced_once()
    results = segments.blank_results(plain, cov, columns[:, :1], inputs, {})
    done, head, results = lax.while_loop(
        lambda state: (state[0] < count) & ~state[1].is_narrow.all(),
        advance,
        (jnp.int32(0), Head(*first[:3], *blank[3:]), results),
    )
    cov, mean = shared(head.following.cov, cov.shape), head.following.mean[:, None]
    return segments.with_steady_state(plain, inputs, (done, cov, mean, results))[2], head.final, done * length


def _absorb(
    wanted: frozenset[str],
    trace: dict[str, Array],
    prior: WidePart,
    steps: Segments,
    left: Array,
    before: Head,
    cov: Array,
    columns: Array,
) -> tuple[dict[str, Array], wide.Factor, Belief | None, Moments, Array]:
    """A segment's results, and the rest of the `Head` after it."""
    start = prior._replace(basis=before.columns[:, 1:])
    factor = wide.noting_sizes(before.factor, trace["standardized"], start, steps.structure.transition.values)
    found, final, resolved = integration.over_filter(wanted, trace, prior, factor, steps, left)
    following = wide.integrate(dot(columns, resolved.mixing[-1]), cov, resolved.flat[-1], prior).moments()
    is_narrow = ~following.unknown.any() & ~is_wide(following.cov, jnp.maximum(diagonal(cov), prior.scale))
    return found, resolved.factor, final, following, is_narrow
