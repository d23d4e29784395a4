"""What inference in an HMM returns, and how it is read off the kernels."""

from typing import Any

import jax.numpy as jnp

from jaxssm.core.results import Result, per_step
from jaxssm.hmm import kernels
from jaxssm.hmm.chain import Chain


class HMMFilter(Result):
    """The states given the data so far.

    Attributes:
        log_likelihood: log p(y).
        log_normalizers: (T,) log p(y_t | y_0..y_{t−1}), which sum to the log-likelihood.
        probs: (T, K) p(z_t | y_0..y_t).
        predicted_probs: (T, K) p(z_t | y_0..y_{t−1}).
        state: The online state after the last step, for a model's `step` and `filter(start=...)`.
    """

    log_likelihood: Any
    log_normalizers: Any = per_step()
    probs: Any = per_step()
    predicted_probs: Any = per_step()
    state: Any = None

    def _table(self, columns: Any) -> dict[str, tuple[Any, Any]]:
        return {"probs": (self.probs, None)}


class HMMSmoother(Result):
    """The states given all the data.

    Attributes:
        log_likelihood: log p(y).
        probs: (T, K) γ, that is p(z_t | y).
        transition_counts: (K, K) ξ summed over time.
        pair_probs: (T − 1, K, K) ξ, that is p(z_t, z_{t+1} | y), if it was asked for.
    """

    log_likelihood: Any
    probs: Any = per_step()
    transition_counts: Any = None
    pair_probs: Any = per_step(1, default=None)

    def _table(self, columns: Any) -> dict[str, tuple[Any, Any]]:
        return {"probs": (self.probs, None)}


class ViterbiPath(Result):
    """The most probable sequence of states.

    Attributes:
        log_prob: log p(y, states).
        states: (T,) integers; −1 in padding, and throughout a sequence that is impossible.
    """

    log_prob: Any
    states: Any = per_step()

    def _table(self, columns: Any) -> dict[str, tuple[Any, Any]]:
        return {"states": (self.states, ["state"])}


def smooth(chain: Chain, pairs: bool) -> HMMSmoother:
    found = kernels.infer(chain, "smoothed", "transition_score", *["pair_scores"] * pairs)
    pair_probs = (chain.transition * found.pair_scores)[:-1] if pairs else None
    return HMMSmoother(
        found.log_likelihood, found.smoothed, jnp.sum(chain.transition * found.transition_score, 0), pair_probs
    )
