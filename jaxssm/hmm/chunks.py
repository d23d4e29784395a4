"""A long series run as a batch of chunks. `core.relaxation` has the method."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxssm.core import relaxation
from jaxssm.hmm import forward_backward, paths
from jaxssm.hmm.chain import Chain
from jaxssm.hmm.forward_backward import Inference
from jaxssm.hmm.numbers import Scaled
from jaxssm.hmm.paths import Path

MOST_STATES = 6  # more fill the vector units alone


def infer(wanted: frozenset[str], parallel: bool | None, chain: Chain) -> Inference:
    """`forward_backward.infer` in the fast arithmetic, in chunks where that suits."""
    kernel = partial(forward_backward.infer, Scaled, wanted, parallel)

    def in_chunks(batch: Chain) -> Inference:
        def joined(name: str, value: Array) -> Array:
            if name in ("log_likelihood", "transition_score"):
                return value.sum(-1)
            return value[..., 0] if name == "initial_score" else relaxation.as_series(value, len(chain.log_emission))

        found = kernel(batch, chunked=True)._asdict()
        return Inference(**{name: joined(name, value) for name, value in found.items() if value is not None})

    return _attempt(parallel, in_chunks, kernel, chain)


def best_path(parallel: bool | None, chain: Chain) -> Path:
    kernel = partial(paths.best_path, parallel)

    def in_chunks(batch: Chain) -> Path:
        log_probs, states = kernel(batch, chunked=True)
        states = relaxation.as_series(states, len(chain.log_emission))
        return Path(log_probs.sum(), jnp.where(jnp.isfinite(log_probs.sum()), states, -1))

    return _attempt(parallel, in_chunks, kernel, chain)


def _attempt(parallel: bool | None, in_chunks: Callable[[Chain], Any], kernel: Callable[..., Any], chain: Chain) -> Any:
    steps = len(chain.log_emission)
    chunk = relaxation.chunk_length(parallel, steps)
    if not chunk or chain.lanes or len(chain.transition) > 1 or len(chain.initial) > MOST_STATES:
        return kernel(chain)

    def as_batch() -> tuple[Array, Any]:
        transition, log_emission = relaxation.as_chunks((chain.transition, chain.log_emission), chunk)
        length = relaxation.steps_left(chain.length, chunk, steps)
        found = in_chunks(Chain(chain.initial[:, None], transition, log_emission, length))
        return found.log_likelihood, found

    # With zeros a chain may never forget, as from left to right.
    return relaxation.attempt(jnp.all(chain.transition > 0), as_batch, partial(kernel, chain))
