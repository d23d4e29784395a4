"""The HMM kernels as functions of arrays, for emission log-likelihoods that come from anywhere."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxssm.core.boundary import run
from jaxssm.core.checks import axis_sizes
from jaxssm.core.constraints import Simplex
from jaxssm.core.data import Interface
from jaxssm.core.module import param
from jaxssm.core.protocol import Fittable
from jaxssm.core.results import Values
from jaxssm.core.sequences import Sequence, keys_for, window
from jaxssm.hmm import kernels, results
from jaxssm.hmm.band import bandwidth
from jaxssm.hmm.chain import Chain
from jaxssm.hmm.results import HMMFilter, HMMSmoother, ViterbiPath


class _Weights(Fittable):
    """Nothing is renormalised, so these need not sum to 1, and each entry has a derivative of its own."""

    initial: Any = param(Simplex(normalized=False), "K")
    transition: Any = param(Simplex(normalized=False), "K K", shorter=1)

    def _interface(self) -> Interface:
        sizes = axis_sizes(self)
        return Interface(sizes["K"], 0, sizes.get("T"), finite=False, pattern=bandwidth(self.transition))

    def _chain(self, sequence: Sequence) -> Chain:
        return Chain(
            self.initial, window(self.transition, 2, 0, len(sequence.y)), sequence.y, jnp.asarray(sequence.steps)
        )

    def _log_likelihood(self, sequence: Sequence) -> Array:
        return kernels.log_likelihood(self._chain(sequence))

    def _filter(self, sequence: Sequence) -> HMMFilter:
        found = kernels.infer(self._chain(sequence), "log_normalizers", "filtered", "predicted")
        return HMMFilter(found.log_likelihood, found.log_normalizers, found.filtered, found.predicted)

    def _smooth(self, sequence: Sequence, pairs: bool) -> HMMSmoother:
        return results.smooth(self._chain(sequence), pairs)

    def _viterbi(self, sequence: Sequence) -> ViterbiPath:
        return ViterbiPath(*kernels.viterbi(self._chain(sequence)))

    def _sample_posterior(self, sequence: Sequence, key: Array) -> Values:
        return Values(*kernels.sample_posterior(key, self._chain(sequence)))


def log_likelihood(
    initial: Any, transition: Any, log_emission: Any, *, lengths: Any = None, parallel: bool | None = None
) -> Any:
    """log p(y) = Σ log c_n. Its gradient comes from the backward pass.

    Args:
        initial: (K,) probabilities of the first state.
        transition: (K, K), or (T − 1, K, K) where entry t carries t to t + 1.
        log_emission: (T, K) log p(y_t | z_t), or a batch or list of them. A row of zeros is a missing step.
        lengths: The real steps of each sequence in a padded batch.
        parallel: Whether to run parallel in time. By default the platform and the shapes decide.
    """
    return run(_Weights._log_likelihood, _Weights(initial, transition), log_emission, None, lengths, parallel=parallel)


def filter(
    initial: Any, transition: Any, log_emission: Any, *, lengths: Any = None, parallel: bool | None = None
) -> HMMFilter:
    """The forward pass. The arguments are those of `log_likelihood`."""
    return run(_Weights._filter, _Weights(initial, transition), log_emission, None, lengths, parallel=parallel)


def smooth(
    initial: Any,
    transition: Any,
    log_emission: Any,
    *,
    lengths: Any = None,
    pairs: bool = False,
    parallel: bool | None = None,
) -> HMMSmoother:
    """Forward-backward. With `pairs`, the result also has ξ for every step."""
    return run(
        _Weights._smooth, _Weights(initial, transition), log_emission, None, lengths, parallel=parallel, pairs=pairs
    )


def viterbi(
    initial: Any, transition: Any, log_emission: Any, *, lengths: Any = None, parallel: bool | None = None
) -> ViterbiPath:
    """The most probable sequence of states."""
    return run(_Weights._viterbi, _Weights(initial, transition), log_emission, None, lengths, parallel=parallel)


def sample_posterior(
    key: Any, initial: Any, transition: Any, log_emission: Any, *, lengths: Any = None, parallel: bool | None = None
) -> Any:
    """One sequence of states from the posterior."""
    weights = _Weights(initial, transition)
    return run(
        _Weights._sample_posterior, weights, log_emission, None, lengths, parallel=parallel, extra=keys_for(key)
    ).values
