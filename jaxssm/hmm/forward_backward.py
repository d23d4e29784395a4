"""The forward and backward recursions (Bishop 13.59 and 13.62), and what follows from them."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxssm.hmm.chain import Chain
from jaxssm.hmm.numbers import Number
from jaxssm.hmm.scans import Link, scan_messages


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


def forward_step(previous: Number, link: Link) -> tuple[Number, tuple[Number, Number, Number]]:
    """The message is c_n α_n = p(z_n, x_n | x_1..x_{n-1}). Dividing by c_n a step late overlaps it with the product."""
    predicted = ((link.matrix @ previous).guarded() / previous.sum(0)).where(link.exists, link.otherwise)
    joint = predicted * link.evidence
    return joint, (predicted, joint, joint.sum(0))


def backward_step(following: Number, link: Link) -> tuple[Number, tuple[Number, Number]]:
    """The message is p(x_n | z_n) β_n / c_n. Each step is normalised afresh, so that rounding cannot build up."""
    joint = link.extra
    beta = (link.matrix @ following).where(link.exists, link.otherwise)
    total = (joint * beta).sum(0)
    return link.evidence * beta / total, (joint * beta / total, (following / total).where(link.exists, total.zero()))


def infer(number: type[Number], wanted: frozenset[str], parallel: bool | None, chain: Chain) -> Inference:
    """The log-likelihood and the wanted fields of `Inference`, in the given arithmetic."""
    active, parallel = chain.active, chain.in_parallel(parallel)
    relative, top = chain.relative_evidence()
    evidence = number.exp(jnp.broadcast_to(relative, relative.shape[:2] + chain.lanes))
    ones = number.of(jnp.ones((len(chain.initial), *chain.lanes), relative.dtype))

    links = Link(number.of(chain.incoming), evidence, chain.has_predecessor, number.of(chain.initial[None]))
    _, (predicted, joint, normalizers) = scan_messages(forward_step, ones, links, parallel=parallel)
    log_normalizers = jnp.where(active, normalizers.guarded().log(), 0)[:, 0] + top
    log_likelihood = log_normalizers.sum(0)
    impossible = (log_normalizers == -jnp.inf)[:, None]

    def probabilities(p: Number, undefined: Array) -> Array:
        return jnp.where(active, jnp.where(undefined, jnp.nan, p.value), 0)

    found = {
        "log_normalizers": log_normalizers,
        "predicted": probabilities(predicted, jnp.roll(impossible, 1, 0) & chain.has_predecessor),
        "filtered": probabilities(joint / normalizers, impossible),
        "log_filtered": (joint / normalizers).log(),
    }
    if not wanted <= found.keys():
        links = Link(number.of(chain.transition), evidence, chain.has_successor, ones[None], joint)
        first, (smoothed, following) = scan_messages(backward_step, ones, links, parallel=parallel, reverse=True)
        undefined = jnp.where(log_likelihood == -jnp.inf, jnp.nan, jnp.zeros_like(log_likelihood))
        found["smoothed"] = probabilities(smoothed, log_likelihood == -jnp.inf)
        found["initial_score"] = jnp.where(active[0], first.value, 0) + undefined
        found["pair_scores"] = found["transition_score"] = (joint[:, :, None] * following[:, None]).value + undefined
        if len(chain.transition) == 1:
            found["transition_score"] = joint.outer_sum(following)[None] + undefined
    return Inference(log_likelihood, **{name: found[name] for name in wanted})
