"""The shortcuts that only long series take: chunks with guessed starts, and the steady state's table."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from helpers import close, make_lds, random_fields, trees_close, with_gaps
from hmmlearn.hmm import GaussianHMM

from jaxssm import HMM, LDS, Diagonal, emissions
from jaxssm.core import relaxation

STEPS = relaxation.SHORTEST + 627  # a prime


@pytest.fixture
def no_fallback(monkeypatch):
    """Only the chunks can give the answer."""
    monkeypatch.setattr(relaxation, "attempt", lambda worthwhile, in_chunks, sequential: in_chunks()[1])
    jax.clear_caches()
    yield
    jax.clear_caches()


def smooths_as_the_oracle(fields, y):
    expected, found = oracles.kalman(fields, y), LDS(**fields).smooth(y)
    close(found.log_likelihood, expected.log_likelihood)
    close(found.mean, expected.mean, scale=np.sqrt(np.diagonal(expected.cov, axis1=1, axis2=2)))
    close(found.cov, expected.cov)
    close(found.cross_cov, expected.cross_cov)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("decay", [0.5, 1], ids=["forgets", "remembers"])
def test_chunks_are_right_or_say_that_they_failed(decay, reverse, x64):
    def step(total, x):
        return (decay * total + x,) * 2

    xs = np.random.default_rng(0).normal(size=5 * 256)
    totals = relaxation.scan(step, jnp.zeros(5), relaxation.as_chunks(xs, 256), reverse=reverse)[1]
    if decay == 1:
        assert np.isnan(totals).any()
    else:
        close(relaxation.as_series(totals, len(xs)), jax.lax.scan(step, 0.0, xs, reverse=reverse)[1], 1e-15)


@pytest.mark.slow
def test_kalman_in_chunks(no_fallback):
    rng = np.random.default_rng(1)
    smooths_as_the_oracle(random_fields(rng, 3, 2), with_gaps(rng, rng.normal(size=(STEPS, 2))))


@pytest.mark.slow
def test_kalman_filter_and_gradient_in_chunks(no_fallback, x64):
    rng = np.random.default_rng(2)
    model = make_lds(random_fields(rng, 2, 2, steps=STEPS, diagonal=True), True, transition=0.8 * np.eye(2))
    y = with_gaps(rng, rng.normal(size=(STEPS, 2)))
    gradient = jax.jit(jax.grad(LDS.log_likelihood), static_argnames="parallel")
    trees_close(gradient(model, y), gradient(model, y, parallel=False))
    found, expected = model.filter(y), model.filter(y, parallel=False)
    for name in ("log_normalizers", "mean", "cov", "predicted_mean"):
        close(getattr(found, name), getattr(expected, name))
    trees_close(found.state.belief, expected.state.belief)


@pytest.mark.slow
def test_a_kalman_filter_that_forgets_too_slowly_for_chunks():
    rng = np.random.default_rng(3)
    fields = random_fields(rng, 1, 1) | {"transition": np.eye(1), "transition_offset": np.zeros(1)}
    fields |= {"initial_cov": np.eye(1) / 1e3, "transition_cov": np.eye(1) / 1e7}
    smooths_as_the_oracle(fields, with_gaps(rng, rng.normal(size=(STEPS, 1))))


def test_the_table_far_from_the_origin_with_offsets_that_vary():
    rng = np.random.default_rng(4)
    fields = random_fields(rng, 2, 1) | {"transition": np.array([[1.0, 1], [0, 0.5]]), "emission": np.eye(1, 2)}
    fields |= {"initial_mean": np.array([1e6, 0]), "transition_offset": rng.normal(size=(2502, 2))}
    smooths_as_the_oracle(fields, LDS(**fields).sample(0, 2503)[1])


def test_covariances_that_cycle_inside_a_long_gap():
    quarter_turn, noise = np.array([[0.0, 1], [-1, 0]]), np.zeros((2, 2))
    fields = {"initial_mean": np.zeros(2), "initial_cov": np.diag([1e-3, 3e-3]), "transition": quarter_turn}
    fields |= {"transition_cov": noise, "emission": np.eye(1, 2), "emission_cov": np.eye(1)}
    y = np.random.default_rng(5).normal(size=(2048, 1))
    y[300:1700] = np.nan
    smooths_as_the_oracle(fields, y)


@pytest.mark.parametrize(("stay", "separation"), [(0.9, 1), (1 - 1e-7, 0.003)], ids=["forgets", "remembers"])
def test_hmm_in_chunks(stay, separation, request):
    if separation == 1:
        request.getfixturevalue("no_fallback")
    rng = np.random.default_rng(6)
    chain = rng.dirichlet(np.ones(4)), stay * np.eye(4) + (1 - stay) * rng.dirichlet(np.ones(4), 4)
    mean, variances = separation * rng.normal(size=(4, 2)), np.ones((4, 2))
    model = HMM(*chain, emissions.Gaussian(mean, Diagonal(variances)))
    y = model.sample(0, STEPS)[1]
    peer = GaussianHMM(4, "diag", init_params="", n_iter=1, implementation="scaling")
    peer.startprob_, peer.transmat_, peer.means_, peer.covars_ = *chain, mean, variances
    (log_likelihood, probs), found, path = peer.score_samples(y), model.smooth(y), model.viterbi(y)
    close(found.log_likelihood, log_likelihood)
    close(found.probs, probs)
    close(model.filter(y).probs[-1], probs[-1])
    log_prob, states = peer.decode(y)
    close(path.log_prob, log_prob)
    np.testing.assert_array_equal(path.states, states)
    close(found.transition_counts / found.transition_counts.sum(1, keepdims=True), peer.fit(y).transmat_)
