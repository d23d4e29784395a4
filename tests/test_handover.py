"""Series that are long enough to drop a diffuse prior's columns once the data has narrowed it."""

import jax
import numpy as np
import pytest
from helpers import close, make_lds, random_fields, trees_close, with_gaps
from statsmodels.tsa.statespace.structural import UnobservedComponents

from jaxssm import LDS, Diffuse, em_step
from jaxssm.components import Level, Noise, Regression, Seasonal
from jaxssm.core.routes import Route, assume
from jaxssm.kalman import inference

MODEL = Level(0.3) + Seasonal(12, 0.05) + Regression(1) + Noise(0.5)
STEPS = 211


def intervention(step, steps=STEPS):
    """A series with gaps, and an input whose coefficient stays diffuse until this step."""
    rng = np.random.default_rng(0)
    y, inputs = with_gaps(rng, rng.normal(size=steps).cumsum(), 0.1), 1.0 * (np.arange(steps)[:, None] >= step)
    y[step] = 1
    return y, inputs


@pytest.mark.slow
@pytest.mark.parametrize("step", [31, 95, 96, STEPS - 1])
def test_filter_and_innovations_agree_with_statsmodels(step):
    y, inputs = intervention(step)
    peer = UnobservedComponents(y, "llevel", seasonal=12, exog=inputs, mle_regression=False, use_exact_diffuse=True)
    expected, later = peer.filter([0.5, 0.3, 0.05]).filter_results, slice(step + 1, None)
    found, innovations = MODEL.filter(y, inputs), MODEL.innovations(y, inputs)
    close(found.log_normalizers, expected.llf_obs)
    np.testing.assert_array_equal(np.isinf(found.cov[:, -1, -1]), np.arange(STEPS) < step)
    close(found.mean[step:], expected.filtered_state.T[step:])
    close(found.cov[step:], expected.filtered_state_cov.T[step:])
    close(found.predicted_cov[later], expected.predicted_state_cov.T[:-1][later])
    close(found.state.cov, expected.filtered_state_cov.T[-1])
    assert np.isinf(innovations.cov[step]) and np.isnan(innovations.standardized[step])
    close(innovations.cov[later], expected.forecasts_error_cov.T[later])
    close(innovations.value[later], expected.forecasts_error.T[later])
    gain = expected.filtered_state_cov.T @ expected.design.transpose(2, 1, 0) / 0.5
    close(innovations.gain[later], np.where(np.isnan(y)[:, None, None], 0, gain)[later])


@pytest.mark.slow
@pytest.mark.parametrize("step", [31, 500, 1008])
def test_the_smoother_agrees_with_statsmodels(step):
    y, inputs = intervention(step, 1009)
    peer = UnobservedComponents(y, "llevel", seasonal=12, exog=inputs, mle_regression=False, use_exact_diffuse=True)
    expected, found = peer.smooth([0.5, 0.3, 0.05]).smoother_results, MODEL.smooth(y, inputs)
    close(found.log_likelihood, expected.llf)
    close(found.mean, expected.smoothed_state.T)
    close(found.cov, expected.smoothed_state_cov.T)
    later = slice(step + 1, None)  # it has no lag-one covariances for the diffuse steps
    close(found.cross_cov[later], expected.smoothed_state_autocov.transpose(2, 0, 1)[:-1][later])


@pytest.mark.slow
def test_a_batch_of_smoothers_with_a_state_that_stays_diffuse():
    (y, inputs), lengths = intervention(40, 1009), [1009, 30, 300]
    batch = MODEL.decompose(np.stack([y[:, None]] * 3), np.stack([inputs] * 3), lengths=lengths)
    for row, length in enumerate(lengths[1:], 1):
        alone = MODEL.decompose(y[:length], inputs[:length])
        for name in alone.mean:
            close(batch.mean[name][row, :length], alone.mean[name])
            close(batch.sd[name][row, :length], alone.sd[name])


@pytest.mark.slow
def test_a_batch_that_shares_its_covariances():
    rng = np.random.default_rng(1)
    model, y = make_lds(random_fields(rng, 12, 3), initial_cov=Diffuse()), rng.normal(size=(3, 1000, 3))
    batch, short = model.smooth(y), model.smooth(y[-1, :500])  # the far end is forgotten by then
    for name in ("mean", "cov", "cross_cov"):
        close(getattr(batch, name)[-1, :100], getattr(short, name)[:100])
    close(model.filter(y).cov[-1, 499], short.cov[-1])


@pytest.mark.slow
def test_sequences_of_a_batch_end_before_and_after_the_handover():
    (y, inputs), lengths = intervention(40), [STEPS, 5, 50, 133]
    whole, batch = MODEL.filter(y, inputs), MODEL.filter(np.stack([y[:, None]] * 4), [inputs] * 4, lengths=lengths)
    for row, length in enumerate(lengths):
        close(batch.log_likelihood[row], whole.log_normalizers[:length].sum())
        close(batch.cov[row, :length], whole.cov[:length])
        close(batch.state.cov[row], whole.cov[length - 1])


@pytest.mark.slow
@pytest.mark.parametrize("cut", [20, 140])
def test_a_filter_resumes_before_and_after_the_handover(cut):
    y, inputs = intervention(40)
    whole = MODEL.filter(y, inputs)
    rest = MODEL.filter(y[cut:], inputs[cut:], start=MODEL.filter(y[:cut], inputs[:cut]).state)
    close(rest.state.log_likelihood, whole.log_likelihood)
    close(rest.cov, whole.cov[cut:])
    close(rest.mean[20:], whole.mean[cut + 20 :])


@pytest.mark.slow
def test_a_resumed_constant_in_tiny_units_never_settles():
    y, unit = np.random.default_rng(0).normal(size=4000), 1e-12
    model = LDS(0, unit**2, 1, 0, 1, unit**2)
    found = model.filter(unit * y[10:], start=model.filter(unit * y[:10]).state).state
    close(found.mean / unit, [y.sum() / 4001])
    close(found.cov / unit**2, [[1 / 4001]])


@pytest.mark.slow
def test_a_resumed_filter_keeps_the_columns_while_its_inputs_are_nearly_collinear():
    rng, model = np.random.default_rng(3), Regression(2) + Noise(1.0)
    inputs = rng.normal(size=(1100, 2))
    inputs[:400, 1] = inputs[:400, 0] + 1e-6 * inputs[:400, 1]
    y = inputs @ [1, 2] + rng.normal(size=1100)
    close(1e4 * model.filter(y, 1e4 * inputs, start=model.start()).state.mean, np.linalg.lstsq(inputs, y)[0])


@pytest.mark.slow
@pytest.mark.parametrize("first_seen", [0, 700])
def test_a_long_likelihood_and_its_gradient_agree_with_statsmodels(x64, first_seen):
    rng, variances = np.random.default_rng(0), np.array([0.5, 0.3, 0.05])
    y = with_gaps(rng, 1e3 + rng.normal(size=16_001).cumsum(), 0.05)
    y[:first_seen:12] = np.nan  # one season stays diffuse until then
    peer = UnobservedComponents(y, "llevel", seasonal=12, use_exact_diffuse=True, loglikelihood_burn=0)

    def log_likelihood(variances):
        return (Level(variances[1]) + Seasonal(12, variances[2]) + Noise(variances[0])).log_likelihood(y)

    value, slope = jax.value_and_grad(log_likelihood)(variances)
    close([value, log_likelihood(variances)], [peer.loglike(variances)] * 2)
    close(slope, [(peer.loglike(variances + h) - peer.loglike(variances - h)) / 2e-6 for h in 1e-6 * np.eye(3)], 1e-6)


@pytest.mark.slow
def test_gradients_and_em_under_a_huge_prior_are_those_without_a_handover(x64, monkeypatch):
    rng = np.random.default_rng(0)
    model = make_lds(random_fields(rng, 8, 3), diagonal=True, initial_cov=1e8 * np.eye(8))
    y = with_gaps(rng, rng.normal(size=(2100, 3)), 0.1)

    def results():
        jax.clear_caches()
        with assume(Route(careful=True)):
            return jax.value_and_grad(lambda model: model.log_likelihood(y))(model), em_step(model, y)

    expected = results()
    monkeypatch.setattr(inference, "GRADIENT_HANDOVER_STEPS", 0)
    trees_close(results(), expected)
