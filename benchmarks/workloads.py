"""Eager HMM calls on data shaped like that of tagging, genomes and speech, beside hmmlearn."""

import copy

import numpy as np
from hmmlearn.hmm import CategoricalHMM, GaussianHMM

from benchmarks.timing import Contest, Job, compare, summarize, table
from jaxssm import HMM, em_step, emissions

RNG = np.random.default_rng(0)
PEER_OPTIONS = {"init_params": "", "n_iter": 1, "implementation": "scaling"}


def with_chain(family, peer):
    states = family.num_states
    peer.startprob_ = np.full(states, 1 / states)
    peer.transmat_ = 0.9 * np.eye(states) + 0.1 * RNG.dirichlet(np.ones(states), states)
    return HMM(peer.startprob_, peer.transmat_, family), peer


def symbols(states, alphabet, lengths):
    peer = CategoricalHMM(states, n_features=alphabet, **PEER_OPTIONS)
    peer.emissionprob_ = RNG.dirichlet(np.ones(alphabet), states)
    sequences = [RNG.integers(alphabet, size=(length, 1)) for length in lengths]
    return *with_chain(emissions.Categorical(peer.emissionprob_), peer), sequences


def correlated(states, channels, lengths):
    peer = GaussianHMM(states, "full", **PEER_OPTIONS)
    peer.means_, peer.covars_ = RNG.normal(size=(states, channels)), np.tile(np.eye(channels) + 0.1, (states, 1, 1))
    peer.n_features = channels
    sequences = [RNG.normal(size=(length, channels)) for length in lengths]
    return *with_chain(emissions.Gaussian(peer.means_, peer.covars_), peer), sequences


def jobs(name, model, peer, sequences):
    y, rows, lengths = sequences, np.concatenate(sequences), [len(sequence) for sequence in sequences]
    pairs = {
        "log-likelihood": (Job(lambda: model.log_likelihood(y), np.sum), Job(lambda: peer.score(rows, lengths))),
        "smoother": (
            Job(lambda: model.smooth(y).probs, np.concatenate),
            Job(lambda: peer.predict_proba(rows, lengths)),
        ),
        "Viterbi": (Job(lambda: model.viterbi(y).log_prob, np.sum), Job(lambda: peer.decode(rows, lengths)[0])),
        "EM iteration": (
            Job(lambda: em_step(model, y)[0].transition),
            Job(lambda: copy.deepcopy(peer).fit(rows, lengths).transmat_),
        ),
    }
    return (Contest(f"{name}: {kind}", ours, {"hmmlearn": theirs}) for kind, (ours, theirs) in pairs.items())


def contests():
    yield from jobs("K 17, 5,000 symbols, 3,000 sentences", *symbols(17, 5000, RNG.integers(3, 60, 3000)))
    yield from jobs("K 2, 4 symbols, T 1,000,000", *symbols(2, 4, [1_000_000]))
    yield from jobs("K 200, 50 symbols, T 3,000", *symbols(200, 50, [3000]))
    yield from jobs("K 10, 39 correlated channels, 100 utterances", *correlated(10, 39, RNG.integers(100, 400, 100)))


def main():
    summarize("Workloads", table("Workloads", map(compare, contests())))
