"""The forward and backward recursions (Bishop 13.59 and 13.62), and what follows from them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxssm.core.linalg import once, reduce_axis
from jaxssm.core.loops import fold, join, split
from jaxssm.core.parallel import CHUNK
from jaxssm.hmm.chain import Chain, Segment
from jaxssm.hmm.numbers import Logarithmic, Number
from jaxssm.hmm.scans import Link, scan_messages

FORWARD_RESULTS = frozenset({"log_normalizers", "predicted", "filtered", "log_filtered"})


class Inference(NamedTuple):
    """What a pass found. Fields that were not asked for are None, and per-step fields are 0 in the padding."""

    log_likelihood: Array
    log_normalizers: Any = None
    predicted: Any = None
    filtered: Any = None
    log_filtered: Any = None
    smoothed: Any = None
    initial_score: Any = None  # ∂ log-likelihood / ∂ initial
    transition_score: Any = None  # times the transition, this is ξ: summed over time if the transition is fixed
    pair_scores: Any = None  # the same, step by step


def forward_step(
    protect: Callable[[Number], Number], previous: Number, link: Link
) -> tuple[Number, tuple[Number, Number, Number]]:
    """The message is c_n α_n = p(z_n, x_n | x_1..x_{n-1}). Dividing by c_n a step late overlaps it with the product."""
    predicted = (protect(previous @ link.matrix) / previous.sum(0)).where(link.exists, link.otherwise)
    joint = predicted * link.evidence
    return joint, (predicted, joint, joint.sum(0))


def backward_step(following: Number, link: Link) -> tuple[Number, tuple[Number, Number]]:
    """The message is p(x_n | z_n) β_n / c_n. Each step is normalised afresh, so that rounding cannot build up."""
    joint = link.extra
    beta = (following @ link.matrix).where(link.exists, link.otherwise)
    following = following.where(link.exists, following.zero())
    total = (joint * beta).sum(0).guarded(following.sum(0))
    return link.evidence * beta / total, (joint * beta / total, following / total)


def infer(number: type[Number], wanted: frozenset[str], parallel: bool | None, chain: Chain) -> Inference:
    """The log-likelihood and the wanted fields of `Inference`, in the given arithmetic.

    Underflow can lose a state for good. A forward pass alone gives up if any state comes near it. With a backward pass
    there is a sharper test: pad the predictions by more than can be lost, and give up only if the padding matters.
    """
    (steps, states), parallel = chain.log_emission.shape[:2], chain.in_parallel(parallel)
    has_backward, fixed = not wanted <= FORWARD_RESULTS, len(chain.transition) == 1
    ones = number.of(jnp.ones((states, *chain.lanes), chain.log_emission.dtype))

    def evidence_of(relative: Array) -> Number:
        return number.exp(once(jnp.broadcast_to(relative, relative.shape[:2] + chain.lanes)))

    def forward(message: Number, segment: Segment) -> tuple[Number, dict[str, Any]]:
        relative, top = segment.relative_evidence()
        links = Link(
            number.of(segment.transition), evidence_of(relative), segment.linked, number.of(chain.initial[None])
        )
        step = partial(forward_step, number.padded if has_backward else number.guarded)
        message, (predicted, joint, normalizers) = scan_messages(step, message, links, parallel=parallel)
        log_normalizers = once(normalizers.guarded().where(segment.active, ones[None, :1])).log()[:, 0] + top
        found = {
            "log_normalizers": lambda: log_normalizers,
            "predicted": lambda: jnp.where(segment.active, predicted.value, 0),
            "filtered": lambda: jnp.where(segment.active, (joint / normalizers).value, 0),
            "log_filtered": lambda: predicted.log() + relative - normalizers.log(),
        }
        kept = {"joint": joint} if has_backward else {name: found[name]() for name in wanted}
        return message, kept | {"log_likelihood": reduce_axis(jnp.add, log_normalizers)[None]}

    def backward(message: Number, x: tuple[Segment, Number]) -> tuple[Number, dict[str, Array]]:
        segment, joint = x
        links = Link(
            number.of(segment.transition),
            evidence_of(segment.relative_evidence()[0]),
            segment.linked,
            ones[None],
            joint,
        )
        message, (smoothed, following) = scan_messages(backward_step, message, links, parallel=parallel, reverse=True)
        found: dict[str, Callable[[], Array]] = {
            "smoothed": lambda: jnp.where(segment.active, smoothed.unpadded().value, 0),
            "pair_scores": lambda: (joint[:, :, None] * following[:, None]).value,
            "transition_score": lambda: joint.outer_sum(following)[None] if fixed else found["pair_scores"](),
        }
        alarm = 0 * smoothed[::CHUNK].value.sum((0, 1)) if parallel else 0 * message.value[0]  # the guard's NaN
        return message, {name: found[name]() for name in wanted & found.keys()} | {"alarm": alarm[None]}

    length = steps if parallel else chain.segment_length()
    found = fold(forward, ones, split(chain.forwards(), length), unroll=1)[1]
    log_likelihood = found.pop("log_likelihood").sum((0, 1))
    if not has_backward:
        found = join(found, steps)
        return Inference(log_likelihood, **_mark_impossible(found, chain.active) if number is Logarithmic else found)

    first, found = fold(backward, ones, (split(chain.backwards(), length), found["joint"]), reverse=True, unroll=1)
    log_likelihood += found.pop("alarm").sum((0, 1))
    found = {
        name: value.sum(0) if fixed and name == "transition_score" else join(value, steps)
        for name, value in found.items()
    }
    found["initial_score"] = jnp.where(chain.length > 0, first.value, 0)
    if number is Logarithmic:
        largest = jnp.finfo(log_likelihood.dtype).max
        found = jax.tree.map(
            lambda value: jnp.where(log_likelihood == -jnp.inf, jnp.nan, jnp.minimum(value, largest)), found
        )
    return Inference(log_likelihood, **{name: found[name] for name in wanted})


def _mark_impossible(found: dict[str, Array], active: Array) -> dict[str, Array]:
    """Once the data has become impossible no state has any probability, and there is no distribution."""
    lost = {
        name: active & (reduce_axis(jnp.add, found[name], 1)[:, None] == 0)
        for name in found.keys() & {"predicted", "filtered"}
    }
    return found | {name: jnp.where(mask, jnp.nan, found[name]) for name, mask in lost.items()}
