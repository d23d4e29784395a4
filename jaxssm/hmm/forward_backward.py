"""The forward and backward recursions (Bishop 13.59 and 13.62), and what follows from them."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import relaxation
from jaxssm.core.hints import on_cpu, once
from jaxssm.core.linalg import larger, reduce_axis
from jaxssm.core.loops import Step, fold, join, split
from jaxssm.hmm.band import Band, look_up, spread
from jaxssm.hmm.chain import Chain, Link, Plan
from jaxssm.hmm.numbers import Logarithmic, Scaled
from jaxssm.hmm.scans import scan_messages

AT_ONCE_ENTRIES = 2**20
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
    transition_score: Any = None  # times the transition, this is ξ, summed if that is fixed; 0 outside a `Band`
    pair_scores: Any = None  # the same, step by step


class Passage(NamedTuple):
    """What one step saw, in either direction."""

    incoming: Any  # the message of the step before
    moved: Any  # that, through the transition: going backwards, β_n up to its scale
    predicted: Any  # the same, divided by the incoming message's sum
    message: Any  # times the evidence: going forwards, c_n α_n = p(z_n, x_n | x_1..x_{n-1})
    total: Any  # its sum, c_n


def propagate[Number: (Scaled, Logarithmic)](
    protect: Callable[[Number], Number], incoming: Number, link: Link
) -> tuple[Number, Passage]:
    """A step of both recursions. Dividing by the sum a step late overlaps that with the product."""
    matrix = link.matrix
    if isinstance(matrix, Band):
        product = (look_up(incoming, matrix.sources) * matrix.entries).sum(0)[0]
    else:
        product = incoming @ matrix
    moved = protect(product).where(link.exists, link.otherwise)
    scale = incoming.sum(0).where(link.exists, incoming.one())
    message = moved * (link.evidence / scale)
    return message, Passage(incoming, moved, moved / scale, message, message.sum(0))


def infer[Number: (Scaled, Logarithmic)](
    number: type[Number], wanted: frozenset[str], plan: Plan, chain: Chain
) -> Inference:
    """The log-likelihood and the wanted fields of `Inference`, in the given arithmetic.

    Underflow can lose a state for good. A forward pass alone gives up if any state comes near it. With a backward pass
    there is a sharper test: pad the predictions by more than can be lost, and give up only if the padding matters.
    """
    has_backward, steps = not wanted <= FORWARD_RESULTS, len(chain.log_emission)
    chunk = chain.chunk_length(plan.parallel, by_products=number is Scaled)
    ones = number.of(jnp.ones((len(chain.initial), *chain.lanes), chain.log_emission.dtype))
    length = steps if chunk or not on_cpu() else chain.segment_length(number is Scaled and not plan.bandwidth)
    length = relaxation.SEGMENT if plan.chunked else length
    run: Any = partial(relaxation.fold, agree=_agree) if plan.chunked else partial(fold, unroll=1)
    # A lone sequence's exponentials can occupy several cores, if they are taken all at once.
    at_once = length == steps or (number is Scaled and not chain.lanes and chain.log_emission.size <= AT_ONCE_ENTRIES)

    segments = split((chain.forwards(plan, number.of), chain.active), steps if at_once else length)
    # Keeping the evidence elsewhere would save an exponential, but cost more in fresh pages of memory.
    kept = wanted if not has_backward else {"joint", "evidence"} if at_once else {"joint"}
    found = run(partial(_forward, number, frozenset(kept), chunk), ones, segments)[1]
    log_likelihood = found.pop("log_likelihood").sum((0, 1))
    if not has_backward:
        found = join(found, steps)
        return Inference(log_likelihood, **_mark_impossible(found, chain.active) if number is Logarithmic else found)

    links = chain.backwards(plan, number.of, ones)
    links = links._replace(evidence=join(found["evidence"])) if at_once else links
    segments = split((links, chain.active, join(found["joint"])), length)
    sums = {"alarm": jnp.zeros_like(log_likelihood)}
    if "transition_score" in wanted and len(chain.transition) == 1:
        shape = 1, plan.bandwidth or len(chain.initial), len(chain.initial), *chain.lanes
        sums["transition_score"] = jnp.zeros(shape, log_likelihood.dtype)
    backward = partial(_backward, number, wanted, chunk)
    if plan.chunked:
        first, (sums, found) = run(partial(_with_own_sums, backward, sums), ones, segments, reverse=True)
        sums = {name: terms.sum(0) for name, terms in sums.items()}
    else:
        (first, sums), found = run(backward, (ones, sums), segments, reverse=True)
    log_likelihood += sums.pop("alarm")
    if plan.bandwidth and "transition_score" in wanted:
        sums["transition_score"] = spread(sums["transition_score"][0], links.matrix.sources[0])[None]
    found = join(found, steps) | sums
    found["initial_score"] = jnp.where(chain.length > 0, (first / (number.of(chain.initial) * first).sum(0)).value, 0)
    if number is Logarithmic:
        largest = jnp.finfo(log_likelihood.dtype).max
        found = jax.tree.map(
            lambda value: jnp.where(log_likelihood == -jnp.inf, jnp.nan, jnp.minimum(value, largest)), found
        )
    return Inference(log_likelihood, **{name: found[name] for name in wanted})


def _forward[Number: (Scaled, Logarithmic)](
    number: type[Number], wanted: frozenset[str], chunk: int | None, message: Number, segment: tuple[Link, Array]
) -> tuple[Number, dict[str, Any]]:
    links, active = segment
    relative, top = _relative(links.evidence, active)
    step = partial(propagate, number.padded if "joint" in wanted else number.guarded)
    links = links._replace(evidence=number.exp(relative))
    message, seen = scan_messages(step, message, links, chunk=chunk)
    log_normalizers = seen.total.guarded().where(active, message.one()).log()[:, 0] + top
    found = {
        "joint": lambda: seen.message,
        "evidence": lambda: links.evidence,
        "log_normalizers": lambda: log_normalizers,
        "predicted": lambda: jnp.where(active, seen.predicted.value, 0),
        "filtered": lambda: jnp.where(active, (seen.message / seen.total).value, 0),
        "log_filtered": lambda: seen.predicted.log() + relative - seen.total.log(),
    }
    kept = {name: found[name]() for name in wanted}
    return message, kept | {"log_likelihood": reduce_axis(jnp.add, log_normalizers)[None]}


def _backward[Number: (Scaled, Logarithmic)](
    number: type[Number], wanted: frozenset[str], chunk: int | None, carry: Any, segment: tuple[Link, Array, Number]
) -> tuple[Any, dict[str, Array]]:
    """The carry is the message, and the results that are summed over time. `alarm` is 0, or NaN for giving up."""
    (message, sums), (links, active, joint) = carry, segment
    if not isinstance(links.evidence, number):  # the forward pass did not keep it
        links = links._replace(evidence=number.exp(_relative(links.evidence, active)[0]))
    message, seen = scan_messages(partial(propagate, number.padded), message, links, chunk=chunk, reverse=True)
    total = once((joint * seen.moved).sum(1).guarded())  # each step is normalised afresh, so rounding cannot build up
    weight = joint / total
    leaving = weight.where(links.exists, weight.zero())

    def pair_scores() -> Array:
        return (leaving[:, :, None] * seen.incoming[:, None]).value

    def transition_score() -> Array:
        if isinstance(links.matrix, Band):
            return (leaving[:, None] * look_up(seen.incoming, links.matrix.sources[0], 1)).value.sum(0)
        return leaving.outer_sum(seen.incoming) if "transition_score" in sums else pair_scores()

    found: dict[str, Callable[[], Array]] = {
        "smoothed": lambda: jnp.where(active, (weight * seen.moved).unpadded().value, 0),
        "pair_scores": pair_scores,
        "transition_score": transition_score,
        "alarm": total.alarm,
    }
    sums = {name: value + found[name]() for name, value in sums.items()}
    return (message, sums), {name: found[name]() for name in wanted & found.keys() - sums.keys()}


def _with_own_sums[Number: (Scaled, Logarithmic)](
    backward: Step, zeros: Any, message: Number, segment: Any
) -> tuple[Number, Any]:
    """A segment that may run twice cannot add to running sums."""
    (message, sums), found = backward((message, zeros), segment)
    return message, (sums, found)


def _agree(new: Scaled, old: Scaled) -> Array:
    """State by state, since later evidence can revive the least probable."""
    return jnp.isclose(new.value, old.value, float(jnp.finfo(new.value.dtype).eps) ** 0.75, 0).all()


def _relative(log_emission: Array, active: Array) -> tuple[Array, Array]:
    """The log emission less its largest entry at each step, and that entry. Both are 0 in the padding."""
    top = reduce_axis(larger, lax.stop_gradient(log_emission), 1)[:, None]
    top = once(jnp.where(active & jnp.isfinite(top), top, 0))
    return jnp.where(active, log_emission - top, 0), top[:, 0]


def _mark_impossible(found: dict[str, Array], active: Array) -> dict[str, Array]:
    """Once the data has become impossible no state has any probability, and there is no distribution."""
    lost = {
        name: active & (reduce_axis(jnp.add, found[name], 1)[:, None] == 0)
        for name in found.keys() & {"predicted", "filtered"}
    }
    return found | {name: jnp.where(mask, jnp.nan, found[name]) for name, mask in lost.items()}
