"""The HMM kernels against enumeration of paths and log-space references."""

import jax
import numpy as np
import oracles
import pytest
from helpers import TOLERANCE, close, gaussian_hmm, random_chain, trees_close, unit_gaussian, with_gaps
from hmmlearn.hmm import GaussianHMM
from scipy.stats import multivariate_normal, norm

from jaxssm import HMM, Diagonal, Stationary, em_step, emissions, fit, hmm

LR = np.array([1.0, 0]), np.array([[0.9, 0.1], [0, 1]])
HARD_CASES = {
    "best state unreachable": (LR, [0, 20], [20, 0, 0, 20, 20], -207.108),
    "best state far out of reach": (LR, [0, 40], [40, 0, 0, 40, 40], None),
    "state lost after an outlier": (LR, [0, 20], [0, 20, 0, 0, 0], -205.016),
    "state lost after a far outlier": (LR, [0, 40], [0, 40, 0, 0, 0], None),
    "probability floor": ((np.array([0.5, 0.5]), np.eye(2)), [0, 2], [0] * 40 + [2] * 30, -125.019),
    "unreachable first state only": ((np.array([1.0, 0]), np.full((2, 2), 0.5)), [0, 50], [50], None),
}


def matches_oracle(chain, log_emission, tolerance, **options):
    expected = oracles.forward_backward(*chain, log_emission.astype(float))
    smoothed, filtered = (
        hmm.smooth(*chain, log_emission, pairs=True, **options),
        hmm.filter(*chain, log_emission, **options),
    )
    path = hmm.viterbi(*chain, log_emission, **options)
    close([smoothed.log_likelihood, filtered.log_likelihood], [expected.log_likelihood] * 2, tolerance)
    close(filtered.log_normalizers, expected.log_normalizers, tolerance)
    close(filtered.probs, expected.filtered, tolerance)
    close(filtered.predicted_probs, np.vstack([chain[0], (expected.filtered[:-1, None] @ chain[1])[:, 0]]), tolerance)
    close(smoothed.probs, expected.probs, tolerance)
    close(smoothed.pair_probs, expected.pair_probs, tolerance)
    close(smoothed.transition_counts, expected.pair_probs.sum(0), tolerance)
    time = np.arange(len(log_emission))
    moves = np.broadcast_to(chain[1], (len(time) - 1, *chain[1].shape[-2:]))[
        time[:-1], path.states[:-1], path.states[1:]
    ]
    along_path = (
        np.log(chain[0][path.states[0]]) + np.log(moves).sum() + log_emission[time, path.states].sum(dtype=float)
    )
    close([path.log_prob, along_path], [expected.log_prob] * 2, tolerance)


@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_case(case, dtype):
    chain, means, y, published = HARD_CASES[case]
    log_emission = norm.logpdf(np.array(y)[:, None], means)
    expected, model = oracles.forward_backward(*chain, log_emission), HMM(*chain, unit_gaussian(means))
    assert published is None or expected.log_likelihood == pytest.approx(published, abs=1e-3)
    close(model.log_likelihood(np.array(y, dtype)), expected.log_likelihood, TOLERANCE[dtype])
    matches_oracle(chain, log_emission.astype(dtype), TOLERANCE[dtype])


def test_lost_state_as_arrays(dtype):
    assert hmm.log_likelihood(*LR, np.array([[0, 0], [-50, 0], [0, -100]], dtype)) == pytest.approx(-50.2107, abs=1e-4)


def test_zero_emission_probabilities(dtype):
    model = HMM(*LR, emissions.Categorical(np.eye(2)))
    possible, impossible = np.array([0, 0, 1, 1, 1], dtype), np.array([0, 1, 0, 0, 0], dtype)
    assert model.log_likelihood(possible) == pytest.approx(-2.40795, abs=1e-5)
    assert model.log_likelihood(impossible) == model.viterbi(impossible).log_prob == -np.inf
    assert np.isnan(model.smooth(impossible).probs).all()
    assert (model.viterbi(impossible).states == -1).all()


def test_fit_names_the_impossible_step():
    with pytest.raises(ValueError, match="sequence 1, step 2"):
        fit(HMM(*LR, emissions.Categorical(np.eye(2))), [np.array([0, 1]), np.array([0, 1, 0, 0, 0])], method="em")


@pytest.mark.parametrize("varying", [False, True])
def test_against_enumeration(varying):
    rng = np.random.default_rng(0)
    initial, transition = rng.dirichlet(np.ones(3)), rng.dirichlet(np.ones(3), (5, 3) if varying else 3)
    log_emission = 3 * rng.normal(size=(6, 3))
    expected, smoothed = (
        oracles.enumerate_paths(initial, transition, log_emission),
        hmm.smooth(initial, transition, log_emission, pairs=True),
    )
    for name in ("log_likelihood", "probs", "pair_probs"):
        close(getattr(smoothed, name), getattr(expected, name))
    np.testing.assert_array_equal(hmm.viterbi(initial, transition, log_emission).states, expected.states)


@pytest.mark.parametrize(
    ("states", "steps", "parallel"), [(1, 5, False), (3, 101, False), (3, 101, True), (21, 40, False)]
)
def test_random_zeros_and_scales(states, steps, parallel):
    for seed in range(12):
        rng = np.random.default_rng(seed)
        initial, transition = random_chain(rng, states)
        if seed % 3:
            shrink = [0, 1e-200][seed % 2]
            transition = np.where(
                (rng.random(transition.shape) < 0.5) & ~np.eye(states, dtype=bool), shrink, transition
            )
            initial = np.where((rng.random(states) < 0.5) & (initial < initial.max()), shrink, initial)
        chain = initial / initial.sum(), transition / transition.sum(1, keepdims=True)
        matches_oracle(chain, rng.normal(size=(steps, states)) * 10 ** rng.uniform(-8, 3), 1e-8, parallel=parallel)


@pytest.mark.slow
def test_a_million_float32_steps():
    model = HMM([0.5, 0.5], [[0.95, 0.05], [0.1, 0.9]], unit_gaussian([0, 2]))
    y = model.sample(0, 1_000_000)[1].astype(np.float32)
    close(model.log_likelihood(y), model.log_likelihood(y.astype(float)), 1e-6)
    np.testing.assert_array_equal(model.viterbi(y).states, model.viterbi(y.astype(float)).states)
    close(model.smooth(y).probs, model.smooth(y.astype(float)).probs, 1e-4)


def test_unequal_lengths(dtype):
    rng = np.random.default_rng(1)
    model, lengths = gaussian_hmm(rng), [5, 2, 1]
    sequences = [rng.normal(size=(length, 2)).astype(dtype) for length in lengths]
    padded = np.stack([np.pad(y, ((0, 5 - len(y)), (0, 0)), constant_values=1e30) for y in sequences])
    alone = [model.smooth(y) for y in sequences]
    for result in (
        model.smooth(sequences),
        model.smooth(padded, lengths=lengths),
        jax.jit(lambda y, n: model.smooth(y, lengths=n))(padded, np.array(lengths)),
    ):
        tolerance = TOLERANCE[result.log_likelihood.dtype.type]
        close(result.log_likelihood, [one.log_likelihood for one in alone], tolerance)
        close(result.transition_counts, [one.transition_counts for one in alone], tolerance)
        for row, length in enumerate(lengths):
            close(result.probs[row][:length], alone[row].probs, tolerance)
    np.testing.assert_array_equal(
        model.viterbi(padded, lengths=lengths).states[1], [*model.viterbi(sequences[1]).states, -1, -1, -1]
    )
    trees_close(em_step(model, padded, lengths=lengths), em_step(model, sequences), 0)


@pytest.mark.parametrize("states", [3, 24])
def test_a_batch_with_one_hard_sequence(states):
    rng = np.random.default_rng(2)
    initial, transition = np.full(states, 1 / states), 0.5 * (np.eye(states) + np.roll(np.eye(states), 1, 1))
    batch = rng.normal(size=(45, 9, states))
    for factor in (1, 1000):
        batch[44] *= factor
        smoothed, paths = hmm.smooth(initial, transition, batch), hmm.viterbi(initial, transition, batch)
        for row in (0, 44):
            expected = oracles.forward_backward(initial, transition, batch[row])
            close(smoothed.probs[row], expected.probs)
            close(smoothed.transition_counts[row], expected.pair_probs.sum(0))
            close(paths.log_prob[row], expected.log_prob)


@pytest.mark.parametrize("separation", [1, 1e6], ids=["expanded", "by residuals"])
def test_gaps_within_steps_of_correlated_channels(separation):
    rng = np.random.default_rng(3)
    model = gaussian_hmm(rng, channels=3)
    model = model.replace(emission=model.emission.replace(mean=model.emission.mean * separation))
    complete = model.sample(0, 30)[1]
    for y in (complete, np.where(rng.random((30, 1)) < 0.3, np.nan, complete), with_gaps(rng, complete, 0.4)):
        log_emission = np.zeros((30, 3))
        for t, k in np.ndindex(30, 3):
            if (seen := ~np.isnan(y[t])).any():
                log_emission[t, k] = multivariate_normal.logpdf(
                    y[t, seen], model.emission.mean[k, seen], model.emission.cov[k][np.ix_(seen, seen)]
                )
        expected = oracles.forward_backward(model.initial, model.transition, log_emission)
        close(model.log_likelihood(y), expected.log_likelihood)


def test_samples_follow_the_prior_and_the_posterior(x64):
    rng = np.random.default_rng(4)
    initial, transition = np.array([0.3, 0.7, 0]), np.array([[0.5, 0.5, 0], [0.1, 0.6, 0.3], [0.4, 0, 0.6]])
    model, y, keys = (
        HMM(initial, transition, unit_gaussian([0, 1, 2])),
        rng.normal(size=3),
        jax.random.split(jax.random.key(0), 40_000),
    )
    prior, posterior = jax.vmap(lambda key: (model.sample(key, 3)[0], model.sample_posterior(key, y)))(keys)
    for states, evidence in ((prior, np.zeros((3, 3))), (posterior, norm.logpdf(y[:, None], [0, 1, 2]))):
        expected = oracles.enumerate_paths(initial, transition, evidence).weights
        frequencies = np.bincount(np.asarray(states) @ [9, 3, 1], minlength=27) / len(keys)
        close(frequencies, expected, 0.008, scale=1)
        assert not frequencies[expected == 0].any()


def test_parallel_sampling_gives_the_same_draw():
    rng = np.random.default_rng(5)
    args = 0, *random_chain(rng, 3), rng.normal(size=(2, 70, 3))
    np.testing.assert_array_equal(hmm.sample_posterior(*args, parallel=True), hmm.sample_posterior(*args))


def test_stationary_start_with_rare_moves():
    model = HMM(Stationary(), [[1 - 1e-13, 1e-13], [3e-13, 1 - 3e-13]], unit_gaussian([0, 1]))
    close(model.filter([0.0]).predicted_probs[0], [0.75, 0.25])


def test_agrees_with_hmmlearn():
    model = gaussian_hmm(np.random.default_rng(6))
    y = model.sample(0, 200)[1]
    peer = GaussianHMM(3, "full", init_params="", n_iter=1, covars_prior=0, min_covar=0)
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = jax.tree.leaves(model)
    close(model.smooth(y).probs, peer.predict_proba(y))
    np.testing.assert_array_equal(model.viterbi(y).states, peer.predict(y))
    stepped, log_likelihood = em_step(model, y)
    close(log_likelihood, peer.score(y))
    peer.fit(y)
    trees_close(jax.tree.leaves(stepped), [peer.startprob_, peer.transmat_, peer.means_, peer.covars_])


def test_many_states_on_a_prime_number_of_steps():
    rng = np.random.default_rng(7)
    chain, log_emission = random_chain(rng, 21), rng.normal(size=(1277, 21))
    close(hmm.smooth(*chain, log_emission[None]).probs[0], oracles.forward_backward(*chain, log_emission).probs)


@pytest.mark.parametrize("states", [13, 101, 131])
def test_the_best_path_among_many_states(states):
    rng = np.random.default_rng(states)
    peer = GaussianHMM(states)
    peer.startprob_, peer.transmat_ = random_chain(rng, states)
    peer.means_, peer.covars_ = rng.normal(size=(states, 1)), np.ones((states, 1))
    y = rng.normal(size=(60, 1))
    log_prob, path = peer.decode(y)
    found = HMM(peer.startprob_, peer.transmat_, unit_gaussian(peer.means_[:, 0])).viterbi(y)
    close(found.log_prob, log_prob)
    np.testing.assert_array_equal(found.states, path)


def test_best_paths_of_a_padded_batch_with_many_states():
    rng = np.random.default_rng(8)
    peer = GaussianHMM(41)
    peer.startprob_, peer.transmat_ = random_chain(rng, 41)
    peer.means_, peer.covars_ = rng.normal(size=(41, 1)), np.ones((41, 1))
    y, lengths = rng.normal(size=(13, 30, 1)), rng.integers(20, 31, 13)
    found = HMM(peer.startprob_, peer.transmat_, unit_gaussian(peer.means_[:, 0])).viterbi(y, lengths=lengths)
    for row, length in enumerate(lengths):
        log_prob, path = peer.decode(y[row, :length])
        close(found.log_prob[row], log_prob)
        np.testing.assert_array_equal(found.states[row, :length], path)


@pytest.mark.parametrize("stay", [0.6, 1], ids=["forgets", "never forgets"])
def test_parallel_in_time_on_a_long_series(stay):
    rng = np.random.default_rng(8)
    chain = np.array([0.9, 0.1]), np.array([[stay, 1 - stay], [1 - stay, stay]])
    matches_oracle(chain, 0.1 * rng.normal(size=(2053, 2)), 1e-8, parallel=True)


@pytest.mark.slow
@pytest.mark.parametrize(("states", "channels", "gaps"), [(3, 20, True), (3, 50, True), (7, 50, False), (7, 50, True)])
def test_many_channels_on_a_prime_number_of_steps(states, channels, gaps):
    rng = np.random.default_rng(9)
    mean, variance = 0.1 * rng.normal(size=(states, channels)), rng.uniform(0.9, 1.1, (states, channels))
    model = HMM(*random_chain(rng, states), emissions.Gaussian(mean, Diagonal(variance)))
    y = with_gaps(rng, rng.normal(size=(1669, channels)), 0.2 * gaps)
    log_emission = np.nansum(norm.logpdf(y[:, None], mean, np.sqrt(variance)), 2)
    expected = oracles.forward_backward(model.initial, model.transition, log_emission)
    stepped, log_likelihood = em_step(model, y[None])
    close(log_likelihood, expected.log_likelihood)
    close(stepped.emission.mean, expected.probs.T @ np.nan_to_num(y) / (expected.probs.T @ ~np.isnan(y)))


def test_a_batch_shared_unevenly_among_cores(monkeypatch):
    monkeypatch.setattr("jaxssm.core.cores.CORES", 3)
    rng = np.random.default_rng(10)
    chain, batch = random_chain(rng, 2), rng.normal(size=(101, 257, 2))
    smoothed = hmm.smooth(*chain, batch)
    for row in (0, 33, 34, 67, 68, 100):
        close(smoothed.probs[row], oracles.forward_backward(*chain, batch[row]).probs)


@pytest.mark.slow
def test_parallel_in_time_with_many_states_and_outliers():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        initial, transition = random_chain(rng, 13)
        transition = np.triu(transition) if seed % 2 else transition
        chain = initial, transition / transition.sum(1, keepdims=True)
        matches_oracle(chain, rng.normal(size=(70, 13)) * 10.0 ** (seed // 2), 1e-8, parallel=True)


def sparse_chain(rng, states):
    """At most two moves into and out of any state, in no particular order. No move leads to state 0."""
    order, transition = rng.permutation(states), np.diag(rng.uniform(0.1, 1, states))
    transition[order[:-3], order[1:-2]] = rng.uniform(0.1, 1, states - 3)
    transition[:, 0] = 0
    return rng.dirichlet(np.ones(states)), transition


@pytest.mark.slow
def test_few_moves_among_many_states(count_compilations):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        with count_compilations() as compilations:
            matches_oracle(sparse_chain(rng, 29), rng.normal(size=(41, 29)) * [1, 1000][seed % 2], 1e-8)
        assert seed < 2 or not compilations


@pytest.mark.slow
def test_few_moves_in_a_ragged_batch():
    rng = np.random.default_rng(11)
    chain, batch, lengths = sparse_chain(rng, 29), rng.normal(size=(19, 37, 29)), rng.integers(19, 38, 19)
    for factor in (1, 1000):
        smoothed = hmm.smooth(*chain, factor * batch, lengths=lengths)
        paths = hmm.viterbi(*chain, factor * batch, lengths=lengths)
        for row in (0, 7, 18):
            expected = oracles.forward_backward(*chain, factor * batch[row, : lengths[row]])
            close(smoothed.probs[row, : lengths[row]], expected.probs)
            close(smoothed.transition_counts[row], expected.pair_probs.sum(0))
            close(paths.log_prob[row], expected.log_prob)
