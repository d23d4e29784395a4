"""Large alphabets, many states and many channels, where the work is arranged differently from small models."""

import jax
import numpy as np
import pytest
from helpers import close, make_lds, random_chain, random_cov, random_fields, trees_close
from hmmlearn.hmm import CategoricalHMM
from scipy import stats

from jaxssm import HMM, em_step, emissions, fit
from jaxssm.learn import driver, search


def categorical_pair(rng, states, alphabet):
    model = HMM(*random_chain(rng, states), emissions.Categorical(rng.dirichlet(np.ones(alphabet), states)))
    peer = CategoricalHMM(states, n_features=alphabet, n_iter=1, init_params="")
    peer.startprob_, peer.transmat_, peer.emissionprob_ = model.initial, model.transition, model.emission.probs
    return model, peer


def test_em_on_many_short_sequences_over_a_large_alphabet():
    rng = np.random.default_rng(0)
    (model, peer), y = categorical_pair(rng, 3, 2000), rng.integers(2000, size=(601, 5, 1))  # a prime, so groups pad
    stepped, log_likelihood = em_step(model, y)
    peer.fit(y.reshape(-1, 1), [5] * 601)
    close(log_likelihood, peer.monitor_.history[0])
    trees_close(jax.tree.leaves(stepped), [peer.startprob_, peer.transmat_, peer.emissionprob_])


@pytest.mark.slow
def test_groups_of_linear_sequences_add_up(monkeypatch):
    rng = np.random.default_rng(0)
    model, y = make_lds(random_fields(rng, 2, 2)), rng.normal(size=(11, 6, 2))
    expected = em_step(model, y)
    monkeypatch.setattr(search, "STATISTICS_ENTRIES", 0)
    monkeypatch.setattr(search, "SMALLEST_GROUP", 4)
    jax.clear_caches()
    trees_close(em_step(model, y), expected)


def test_a_subclass_of_categorical_keeps_its_density():
    class Tempered(emissions.Categorical):
        def log_density(self, y, given):
            return 0.5 * super().log_density(y, given)

    close(HMM([1], [[1]], Tempered([[0.2, 0.8]])).log_likelihood([0, np.nan, 1]), 0.5 * np.log(0.16))


def test_draws_and_quantiles_of_symbols():
    probs = np.random.default_rng(0).dirichlet(np.ones(11)) * (np.arange(11) % 5 > 0)  # none of the first or the last
    probs /= probs.sum()
    model = HMM([1], [[1]], emissions.Categorical([probs]))
    counts = np.bincount(model.sample(0, 20_000)[1][:, 0], minlength=11)
    assert not counts[probs == 0].any()
    assert stats.chisquare(counts[probs > 0], 20_000 * probs[probs > 0]).pvalue > 0.01
    symbols = np.flatnonzero(probs)
    close(stats.norm.cdf(model.pseudo_residuals(symbols).standardized[:, 0]), (probs.cumsum() - probs / 2)[symbols])


@pytest.mark.slow
@pytest.mark.parametrize("states", [131, 192])
def test_best_paths_through_many_states(states):
    rng = np.random.default_rng(0)
    (model, peer), y = categorical_pair(rng, states, 20), rng.integers(20, size=(3, 25, 1))
    found, (log_prob, path) = model.viterbi(y), peer.decode(y.reshape(-1, 1), [25] * 3)
    close(found.log_prob.sum(), log_prob)
    np.testing.assert_array_equal(found.states.ravel(), path)


@pytest.mark.slow
def test_a_few_gaps_among_many_correlated_channels():
    rng = np.random.default_rng(0)
    mean, cov, y = rng.normal(size=20), random_cov(rng, 20), rng.normal(size=(2, 400, 20))
    y[rng.random(y.shape) < [[[0.002]], [[0.02]]]], y[0, 7] = np.nan, np.nan
    model, densities, filled = HMM([1], [[1]], emissions.Gaussian([mean], [cov])), [], []
    for row in y.reshape(-1, 20):
        seen = ~np.isnan(row)
        own = cov[seen][:, seen]
        densities.append(stats.multivariate_normal.logpdf(row[seen], mean[seen], own) if seen.any() else 0)
        filled += [mean + cov[:, seen] @ np.linalg.solve(own, (row - mean)[seen])] if seen.any() else []
    close(model.filter(y).log_normalizers.ravel(), densities)
    close(em_step(model, y)[0].emission.mean[0], np.mean(filled, 0))


@pytest.mark.slow
@pytest.mark.parametrize("diagonal", [True, False])
def test_scores_of_many_channels_in_a_padded_batch_without_gaps(x64, diagonal):
    rng = np.random.default_rng(0)
    model, y, lengths = make_lds(random_fields(rng, 2, 7), diagonal), rng.normal(size=(2, 9, 7)), [9, 4]
    found = jax.grad(lambda model: model.log_likelihood(y, lengths=lengths).sum())(model)
    automatic = jax.grad(lambda model: model.filter(y, lengths=lengths).log_normalizers.sum())(model)
    close(found.emission, automatic.emission)
    noises = (jax.tree.leaves(slope.emission_cov)[0] for slope in (found, automatic))
    close(*(noise + noise.T for noise in noises))


@pytest.mark.slow
def test_starts_that_take_turns_end_where_they_would_side_by_side(monkeypatch):
    rng = np.random.default_rng(0)
    model, y = categorical_pair(rng, 2, 4)[0], rng.integers(4, size=(12, 30, 1))

    def objective():
        jax.clear_caches()
        with pytest.warns(UserWarning):
            return fit(model, y, method="em", restarts=3, max_iter=5).log_likelihood

    in_turns = objective()
    monkeypatch.setattr(driver, "SEQUENCES_FOR_LANES", 100)
    close(in_turns, objective())


@pytest.mark.slow
def test_a_series_that_divides_into_more_chunks_than_usual():
    rng = np.random.default_rng(0)
    (model, peer), y = categorical_pair(rng, 2, 4), rng.integers(4, size=(131_000, 1))
    close(model.smooth(y).probs, peer.predict_proba(y))
