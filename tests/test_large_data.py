"""Data large enough to be taken in pieces, blocks or shares."""

import jax
import numpy as np
import oracles
import pytest
from helpers import close, make_lds, random_chain, random_fields, trees_close, unit_gaussian, with_gaps
from scipy import stats

from jaxssm import HMM, em_step, emissions
from jaxssm.core import arrays, cores


@pytest.mark.slow
@pytest.mark.parametrize("share", [0, 0.2])
def test_many_channels_collapse_in_pieces_that_span_sequences(share):
    rng = np.random.default_rng(0)
    fields, y = random_fields(rng, 2, 60, diagonal=True), with_gaps(rng, rng.normal(size=(3, 401, 60)), share)
    model, expected = make_lds(fields, True), [oracles.kalman(fields, sequence) for sequence in y]
    found = model.smooth(y)
    close(found.log_likelihood, [own.log_likelihood for own in expected])
    close(found.mean, [own.mean for own in expected])


@pytest.mark.slow
def test_scores_of_many_channels_sequence_by_sequence(x64):
    rng = np.random.default_rng(0)
    model, y = make_lds(random_fields(rng, 2, 60), True), with_gaps(rng, rng.normal(size=(3, 401, 60)))
    found = jax.jit(jax.grad(lambda model: model.log_likelihood(y).sum()))(model)
    automatic = jax.jit(jax.grad(lambda model: model.filter(y).log_normalizers.sum()))(model)
    trees_close(*([slope.emission, slope.emission_cov, slope.emission_offset] for slope in (found, automatic)))


@pytest.mark.slow
def test_counts_in_pieces_with_a_padded_last_one(x64):
    rng = np.random.default_rng(0)
    chain, rate = random_chain(rng, 2), rng.uniform(1.9, 2.1, (2, 300))
    y = with_gaps(rng, rng.poisson(2, (7001, 300)), 0.1)  # a prime length, which a trace does not round up
    expected = oracles.forward_backward(*chain, np.nansum(stats.poisson.logpmf(y[:, None], rate), 2))
    stepped, log_likelihood = jax.jit(em_step)(HMM(*chain, emissions.Poisson(rate)), y)
    close(log_likelihood, expected.log_likelihood)
    close(stepped.emission.rate, expected.probs.T @ np.nan_to_num(y) / (expected.probs.T @ ~np.isnan(y)))


def test_more_shares_than_cores(monkeypatch):
    monkeypatch.setattr(cores, "SHARE_BYTES", 100)
    rows, sizes = np.arange(32 * cores.CORES * 11.0 + 11).reshape(-1, 11), []

    def total(share):
        sizes.append(len(share))
        return share.sum(1)

    close(cores.on_all_cores(total, (rows,), cores.STEPS_FOR_A_THREAD), rows.sum(1))
    assert len(sizes) > cores.CORES and len(set(sizes)) == 1


def test_a_large_padded_array_is_aligned():
    array = arrays.aligned_empty((3, 10_007, 1), np.dtype(np.float64))
    assert array.shape == (3, 10_007, 1) and array.ctypes.data % arrays.ALIGNMENT == 0


def test_a_padded_series_keeps_its_precision_and_ignores_its_padding():
    model, y = HMM([1], [[1]], unit_gaussian([0])), np.array([0.1, 1 / 3, np.inf, 1e300])
    close(model.log_likelihood(y, lengths=2), stats.norm.logpdf(y[:2]).sum(), 1e-14)
