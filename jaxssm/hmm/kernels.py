"""The HMM kernels for one sequence, with their routes, lanes and derivatives attached."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core.derivatives import differentiate_as, with_score
from jaxssm.core.hints import on_cpu
from jaxssm.core.lanes import vectorize
from jaxssm.core.routes import Route, choose, retry, route
from jaxssm.hmm import chunks, forward_backward, paths
from jaxssm.hmm.band import LOOK_UP_COST
from jaxssm.hmm.chain import Chain, Plan, best_path_lane_width, lane_width
from jaxssm.hmm.forward_backward import Inference
from jaxssm.hmm.numbers import Logarithmic, Scaled
from jaxssm.hmm.paths import Path
from jaxssm.hmm.scans import scan_states

ARITHMETICS: tuple[Any, Any] = Logarithmic, Scaled  # the careful one and the fast one
SCORES = {"initial": "initial_score", "transition": "transition_score", "log_emission": "smoothed"}


def infer(chain: Chain, *wanted: str) -> Inference:
    """The log-likelihood and the named fields of `Inference`."""
    return _infer(route(), chain, frozenset(wanted))


def log_likelihood(chain: Chain) -> Array:
    assumed = route()

    def score(chain: Chain, moving: frozenset[str]) -> tuple[Array, dict[str, Array]]:
        # The zeros of a transition have derivatives too.
        own = assumed._replace(pattern=None) if "transition" in moving else assumed
        found = _infer(own, chain, frozenset(SCORES[name] for name in moving))
        return found.log_likelihood, {name: getattr(found, SCORES[name]) for name in moving}

    return with_score(lambda chain: _infer(assumed, chain, frozenset()).log_likelihood, score)(chain)


def viterbi(chain: Chain) -> Path:
    plan = _plan(route(), chain, "best path")
    best_path = vectorize(partial(chunks.best_path, plan), partial(best_path_lane_width, plan))

    def along_path(chain: Chain) -> Path:
        states = best_path(lax.stop_gradient(chain)).states
        return Path(paths.path_log_prob(chain, states), states)

    return differentiate_as(along_path, best_path)(chain)


def sample_posterior(key: Array, chain: Chain) -> Path:
    """Forward filtering, backward sampling. With Gumbel noise on the scores, the best state is a random draw."""
    plan, chain = Plan(route().parallel), lax.stop_gradient(chain)
    found = infer(chain, "log_filtered")
    scores = found.log_filtered + jax.random.gumbel(key, chain.log_emission.shape, chain.log_emission.dtype)
    states = vectorize(partial(paths.trace_back, plan), lane_width)(chain._replace(log_emission=scores))
    return Path(found.log_likelihood, jnp.where(jnp.isfinite(found.log_likelihood), states, -1))


def sample(key: Array, initial: Array, transition: Array, steps: int) -> Array:
    noise = jax.random.gumbel(key, (steps, len(initial)), initial.dtype)
    chain = lax.stop_gradient(Chain(initial, transition, noise, jnp.asarray(steps)))
    links = chain.forwards(Plan(), jnp.log)
    return scan_states(paths.pick, links, chunk=chain.chunk_length(route().parallel), reverse=False)


def _plan(assumed: Route, chain: Chain, arithmetic: str) -> Plan:
    """The summaries of chunks that run parallel in time are dense."""
    width = assumed.pattern if on_cpu() and not assumed.parallel else None
    return Plan(assumed.parallel, width if width and LOOK_UP_COST[arithmetic] * width < len(chain.initial) else None)


def _infer(assumed: Route, chain: Chain, wanted: frozenset[str]) -> Inference:
    in_logs, scaled = (_plan(assumed, chain, arithmetic) for arithmetic in ("logarithmic", "scaled"))

    def by_both_passes(chain: Chain) -> Inference:
        found = forward_backward.infer(Scaled, frozenset({"initial_score"}), scaled, chain)
        return Inference(found.log_likelihood)

    careful: Callable[[Chain], Inference] = partial(forward_backward.infer, Logarithmic, wanted, in_logs)
    fast = partial(chunks.infer, wanted, scaled)
    if not wanted:  # a backward pass can often vouch for the fast arithmetic, at a fraction of the cost of logarithms
        careful = partial(retry, Route(), careful, by_both_passes)

    def gives_up(chain: Chain) -> Array:
        return jnp.isnan(vectorize(fast, lane_width)(chain).log_likelihood)

    plain = (partial(forward_backward.infer, number, wanted, Plan(parallel=False)) for number in ARITHMETICS)
    tuned = vectorize(partial(retry, assumed, careful, fast), partial(lane_width, light=not wanted))
    return differentiate_as(partial(choose, assumed, gives_up, *plain), tuned)(chain)
