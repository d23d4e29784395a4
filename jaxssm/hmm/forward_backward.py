"""The forward and backward recursions (Bishop 13.59 and 13.62), and what follows from them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxssm.core.parallel import CHUNK
from jaxssm.hmm.chain import Chain
from jaxssm.hmm.numbers import Number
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
    predicted = (protect(link.matrix @ previous) / previous.sum(0)).where(link.exists, link.otherwise)
    joint = predicted * link.evidence
    return joint, (predicted, joint, joint.sum(0))


def backward_step(following: Number, link: Link) -> tuple[Number, tuple[Number, Number]]:
    """The message is p(x_n | z_n) β_n / c_n. Each step is normalised afresh, so that rounding cannot build up."""
    joint = link.extra
    beta = (link.matrix @ following).where(link.exists, link.otherwise)
    following = following.where(link.exists, following.zero())
    total = (joint * beta).sum(0).guarded(following.sum(0))
    return link.evidence * beta / total, (joint * beta / total, following / total)


def infer(number: type[Number], wanted: frozenset[str], parallel: bool | None, chain: Chain) -> Inference:
    """The log-likelihood and the wanted fields of `Inference`, in the given arithmetic.

    Underflow can lose a state for good. A forward pass alone gives up if any state comes near it. With a backward pass
    there is a sharper test: pad the predictions by more than can be lost, and give up only if the padding matters.
    """
    active, parallel, backward = chain.active, chain.in_parallel(parallel), not wanted <= FORWARD_RESULTS
    relative, top = chain.relative_evidence()
    evidence = number.exp(jnp.broadcast_to(relative, relative.shape[:2] + chain.lanes))
    ones = number.of(jnp.ones((len(chain.initial), *chain.lanes), relative.dtype))

    links = Link(number.of(chain.incoming), evidence, chain.has_predecessor, number.of(chain.initial[None]))
    step = partial(forward_step, number.padded if backward else number.guarded)
    _, (predicted, joint, normalizers) = scan_messages(step, ones, links, parallel=parallel)
    log_normalizers = jnp.where(active, normalizers.guarded().log(), 0)[:, 0] + top
    log_likelihood = log_normalizers.sum(0)

    def probabilities(p: Number, undefined: Array) -> Array:
        return jnp.where(active, jnp.where(undefined, jnp.nan, p.value), 0)

    if not backward:
        impossible = (log_normalizers == -jnp.inf)[:, None]
        found = {
            "log_normalizers": lambda: log_normalizers,
            "predicted": lambda: probabilities(predicted, jnp.roll(impossible, 1, 0) & chain.has_predecessor),
            "filtered": lambda: probabilities(joint / normalizers, impossible),
            "log_filtered": lambda: predicted.log() + relative - normalizers.log(),
        }
        return Inference(log_likelihood, **{name: found[name]() for name in wanted})

    links = Link(number.of(chain.transition), evidence, chain.has_successor, ones[None], joint)
    first, (smoothed, following) = scan_messages(backward_step, ones, links, parallel=parallel, reverse=True)
    log_likelihood += 0 * (smoothed[::CHUNK] if parallel else smoothed[:1]).value.sum(
        (0, 1)
    )  # passes on the guard's NaN
    undefined = jnp.where(log_likelihood == -jnp.inf, jnp.nan, jnp.zeros_like(log_likelihood))

    def pair_scores() -> Array:
        return (joint[:, :, None] * following[:, None]).value + undefined

    found = {
        "smoothed": lambda: probabilities(smoothed.unpadded(), log_likelihood == -jnp.inf),
        "initial_score": lambda: jnp.where(active[0], first.value, 0) + undefined,
        "transition_score": pair_scores
        if len(chain.transition) > 1
        else lambda: joint.outer_sum(following)[None] + undefined,
        "pair_scores": pair_scores,
    }
    return Inference(log_likelihood, **{name: found[name]() for name in wanted})
