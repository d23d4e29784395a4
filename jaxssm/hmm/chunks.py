"""A long series run as a batch of chunks. `core.relaxation` has the method."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxssm.core import relaxation
from jaxssm.core.hints import once
from jaxssm.hmm import forward_backward, paths
from jaxssm.hmm.chain import Chain, Plan
from jaxssm.hmm.forward_backward import Inference
from jaxssm.hmm.numbers import Scaled
from jaxssm.hmm.paths import Path

MOST_STATES = 6  # more fill the vector units alone


def infer(wanted: frozenset[str], plan: Plan, chain: Chain) -> Inference:
    """`forward_backward.infer` in the fast arithmetic, in chunks where that suits."""

    def joined(name: str, value: Array) -> Array:
        if name in ("log_likelihood", "transition_score"):
            return value.sum(-1)
        return value[..., 0] if name == "initial_score" else relaxation.as_series(value, len(chain.log_emission))

    def join(found: Inference) -> Inference:
        return Inference(**{name: joined(name, value) for name, value in found._asdict().items() if value is not None})

    return _attempt(partial(forward_backward.infer, Scaled, wanted), join, plan, chain)


def best_path(plan: Plan, chain: Chain) -> Path:
    def join(found: Path) -> Path:
        log_prob, states = found.log_likelihood.sum(), relaxation.as_series(found.states, len(chain.log_emission))
        return Path(log_prob, jnp.where(jnp.isfinite(log_prob), states, -1))

    return _attempt(paths.best_path, join, plan, chain)


def _attempt(kernel: Callable[[Plan, Chain], Any], join: Callable[[Any], Any], plan: Plan, chain: Chain) -> Any:
    steps = len(chain.log_emission)
    chunk = relaxation.chunk_length(plan.parallel, steps)
    if not chunk or chain.lanes or len(chain.transition) > 1 or len(chain.initial) > MOST_STATES:
        return kernel(plan, chain)

    chain = chain._replace(log_emission=once(chain.log_emission))  # or each branch would get a copy computed for it

    def as_batch() -> tuple[Array, Any]:
        transition, log_emission = relaxation.as_chunks((chain.transition, chain.log_emission), chunk)
        batch = Chain(
            chain.initial[:, None], transition, log_emission, relaxation.steps_left(chain.length, chunk, steps)
        )
        found = join(kernel(plan._replace(chunked=True), batch))
        return found.log_likelihood, found

    # With zeros a chain may never forget, as from left to right.
    return relaxation.attempt(jnp.all(chain.transition > 0), as_batch, partial(kernel, plan, chain))
