"""Hidden Markov kernels on arrays. They take emission log-likelihoods, so any network can supply them."""

from jaxssm.hmm.arrays import filter, log_likelihood, sample_posterior, smooth, viterbi

__all__ = ["filter", "log_likelihood", "sample_posterior", "smooth", "viterbi"]
