"""Components, factor models, trackers, forecasts and online filtering."""

import jax
import numpy as np
import oracles
import pytest
import statsmodels.api as sm
from helpers import close, gaussian_hmm, make_lds, random_fields, slow, unit_gaussian, with_gaps
from scipy import stats
from scipy.linalg import expm

from jaxssm import (
    HMM,
    ConstantAcceleration,
    ConstantVelocity,
    DynamicFactor,
    FixedLag,
    datasets,
    emissions,
    fit,
)
from jaxssm.components import ARIMA, Cycle, Level, Noise, Regression, Seasonal, Trend
from jaxssm.transitions import Logistic, left_to_right

RNG = np.random.default_rng(0)
SERIES, INPUTS = with_gaps(RNG, RNG.normal(size=60).cumsum(), 0.1), RNG.normal(size=(60, 2))


def test_components_agree_with_statsmodels():
    model = Trend(0.3, 0.01) + Seasonal(4, 0.2) + Seasonal(7.5, 0.05, harmonics=2) + Regression(2) + Noise(0.5)
    peer = sm.tsa.UnobservedComponents(
        SERIES,
        "lltrend",
        seasonal=4,
        freq_seasonal=[{"period": 7.5, "harmonics": 2}],
        exog=INPUTS,
        mle_regression=False,
        use_exact_diffuse=True,
    ).smooth([0.5, 0.3, 0.01, 0.2, 0.05])
    parts, forecast = model.decompose(SERIES, INPUTS), model.forecast(SERIES, 3, INPUTS, INPUTS[:3])
    close(parts.log_likelihood, peer.llf_obs.sum())
    close(parts.mean["trend"], peer.level.smoothed, 1e-7)
    close(parts.sd["seasonal"][20:] ** 2, peer.seasonal.smoothed_cov[20:], 1e-7)
    close(np.where(np.isnan(SERIES), np.nan, sum(parts.mean.values())), SERIES)
    close(np.hstack(forecast.interval(0.9)), peer.get_forecast(3, exog=INPUTS[:3]).conf_int(alpha=0.1), 1e-7)
    assert list(parts.mean) == ["trend", "seasonal", "seasonal_2", "regression", "noise"]


def test_seasonal_arima_agrees_with_statsmodels():
    model = ARIMA(
        (2, 0, 1), (1, 0, 1, 4), ar=[0.5, -0.3], ma=[0.4], seasonal_ar=[0.6], seasonal_ma=[-0.2], variance=2, mean=1
    )
    peer = sm.tsa.arima.ARIMA(SERIES, order=(2, 0, 1), seasonal_order=(1, 0, 1, 4))
    close(model.log_likelihood(SERIES), peer.loglike([1, 0.5, -0.3, 0.4, 0.6, -0.2, 2]))


def test_an_arima_fit_stays_invertible_when_the_optimum_is_on_the_edge():
    result = fit(ARIMA((0, 1, 1)), np.random.default_rng(1).normal(size=100))
    assert result.converged and -1 <= result.model.ma[0] < -0.9999


@pytest.mark.slow
def test_a_cycle_is_recovered():
    y = (Level(0.01) + Cycle(12, 0.95, 0.3) + Noise(0.5)).sample(0, 1000)[1]
    model = fit(Level() + Cycle(), y).model
    assert [model.cycle.period, model.cycle.damping, model.noise.variance] == pytest.approx([12, 0.95, 0.5], rel=0.15)


@pytest.mark.slow
def test_co2_fits_and_forecasts_in_three_lines():
    y = datasets.co2().values
    model = fit(Trend() + Seasonal(365.25 / 7), y[:-52]).model
    lower, upper = model.forecast(y[:-52], 52).interval(0.95)
    assert np.mean((lower[:, 0] < y[-52:]) & (y[-52:] < upper[:, 0])) > 0.85 and (upper - lower).max() < 5


@pytest.mark.slow
def test_dynamic_factors_from_a_panel_with_ragged_edges():
    rng = np.random.default_rng(2)
    loadings = np.tril(rng.normal(size=(30, 2)), -1) + 2 * np.eye(30, 2)
    truth = DynamicFactor.of(
        loadings, [[0.5, 0.1, 0.2, 0], [0, 0.6, 0, -0.2]], rng.uniform(0.5, 1, 30), rng.normal(size=30)
    )
    y = truth.sample(0, 500)[1].copy()
    y[:100, :10] = y[-3:, 15:] = np.nan
    result = fit(DynamicFactor.from_data(y, 2, lags=2), y)
    assert result.converged and result.num_parameters == 59 + 8 + 60 and result.log_likelihood > truth.log_likelihood(y)
    close(result.model.loadings, loadings, 0.15)
    close(result.model.ar, truth.ar, 0.25)


def test_tracks_with_their_own_time_steps_and_known_noise():
    rng = np.random.default_rng(3)
    tracks, inputs = (
        [make(length) for length in (12, 7)]
        for make in (lambda n: rng.normal(size=(n, 1)), lambda n: rng.uniform(0.1, 2, (n, 2)))
    )
    found, drift = ConstantAcceleration(0.7, 0.1, dim=1, initial_cov=np.eye(3)).smooth(tracks, inputs), np.eye(3, k=1)
    for row, (y, (dt, noise)) in enumerate(zip(tracks, (rows.T for rows in inputs), strict=True)):
        van_loan = np.array(
            [expm(step * np.block([[-drift, np.diag([0, 0, 0.7])], [0 * drift, drift.T]])) for step in dt[1:]]
        )
        transition = van_loan[:, 3:, 3:].mT
        fields = {
            "initial_mean": np.zeros(3),
            "initial_cov": np.eye(3),
            "transition": transition,
            "transition_cov": transition @ van_loan[:, :3, 3:],
        }
        close(
            found.mean[row],
            oracles.kalman(fields | {"emission": np.eye(1, 3), "emission_cov": 0.1 + noise[:, None, None]}, y).mean,
        )


def online_case(name):
    rng = np.random.default_rng(4)
    y, inputs = with_gaps(rng, rng.normal(size=(12, 2))), rng.normal(size=(12, 1))
    if name == "hmm":
        family = emissions.Autoregressive(
            rng.normal(size=(2, 2, 2)) / 3, rng.normal(size=(2, 2)), np.stack([np.eye(2)] * 2)
        )
        return HMM([0.3, 0.7], Logistic(rng.normal(size=(2, 2, 1)), rng.normal(size=(2, 2))), family), y, inputs
    if name == "lost state":
        return (
            HMM([1, 0], left_to_right(2), unit_gaussian([0, 45])),
            np.array([0, 45, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0.0])[:, None],
            None,
        )
    if name == "tracker":
        return ConstantVelocity(0.5, 0.2), y, np.abs(inputs)
    fields = random_fields(rng, 3, 2, steps=12, inputs=1)
    return make_lds(fields, initial_cov=fields["initial_cov"] * (1e12 if name == "wide" else 1)), y, inputs


@pytest.mark.parametrize("name", ["lds", slow("wide"), slow("tracker"), "hmm", "lost state"])
def test_online_steps_and_resumed_filters_equal_the_batch_filter(name):
    model, y, inputs = online_case(name)
    rows = lambda index: (y[index], None if inputs is None else inputs[index])  # noqa: E731
    whole, state = model.filter(y, inputs), model.start()
    fields = ["probs"] if isinstance(model, HMM) else ["mean", "cov"]
    for t in range(12):
        state = model.step(state, *rows(t))
        close(state.log_likelihood, whole.log_normalizers[: t + 1].sum())
        close(getattr(state, fields[-1]), getattr(whole, fields[-1])[t])
    resumed = model.filter(
        *rows(slice(2, None)),
        start=model.filter(*rows(slice(2)), start=model.start() if name in ("lds", "wide") else None),
    )
    for field in [*fields, f"predicted_{fields[0]}", "log_normalizers"]:
        close(getattr(resumed, field)[2:], getattr(whole, field)[4:])
    close(resumed.state.log_likelihood, whole.log_likelihood)
    with jax.enable_x64(True):
        scanned, _ = jax.lax.scan(lambda state, row: (model.step(state, *row), None), model.start(), (y, inputs))
        close(getattr(scanned, fields[0]), getattr(whole, fields[0])[-1])


@pytest.mark.parametrize("name", ["tracker", "hmm"])
@pytest.mark.slow
def test_fixed_lag_smoother(name):
    model, y, inputs = online_case(name)
    field, smoother = "probs" if name == "hmm" else "mean", FixedLag(model, 3)
    expected = [getattr(model.smooth(y[: t + 4], inputs[: t + 4]), field)[t] for t in range(12)]
    found, state = smoother.smooth(y, inputs), smoother.start(1)
    close(getattr(found, field)[2:], expected[2:])
    for row in zip(y, inputs, strict=True):
        state = smoother.step(state, *row)
    close(getattr(state.smoothed, field), expected[-4:])
    close([found.log_likelihood, state.log_likelihood], [model.log_likelihood(y, inputs)] * 2)


def test_lds_forecast_is_the_prediction_through_a_gap():
    rng = np.random.default_rng(5)
    fields, inputs, y = random_fields(rng, 2, 2, steps=10, inputs=1), rng.normal(size=(10, 1)), rng.normal(size=(7, 2))
    forecast = make_lds(fields).forecast(y, 3, inputs[:7], inputs[7:])
    expected, C = oracles.kalman(fields, np.vstack([y, np.full((3, 2), np.nan)]), inputs), fields["emission"][7:]
    close(forecast.state_mean, expected.mean[7:])
    close(forecast.cov, C @ expected.cov[7:] @ C.mT + fields["emission_cov"][7:])
    close(
        forecast.mean,
        (C @ expected.mean[7:, :, None] + fields["emission_input"][7:] @ inputs[7:, :, None])[..., 0]
        + fields["emission_offset"][7:],
    )


@pytest.mark.slow
def test_lds_forecasts_start_from_each_sequence_s_own_last_step():
    rng = np.random.default_rng(5)
    fields, y, lengths = random_fields(rng, 3, 2), with_gaps(rng, rng.normal(size=(3, 700, 2))), [700, 523, 431]
    forecast = make_lds(fields).forecast(y, 1, lengths=lengths)
    for row, length in enumerate(lengths):
        expected = oracles.kalman(fields, np.vstack([y[row, :length], [np.nan, np.nan]]))
        close(forecast.state_mean[row], expected.mean[-1:])
        close(forecast.state_cov[row], expected.cov[-1:])


def test_hmm_forecast_has_the_mixture_s_mean_and_quantiles():
    model = gaussian_hmm(np.random.default_rng(6))
    sequences = [model.sample(0, 9)[1], model.sample(0, 9)[1][:4]]
    batch = model.forecast(sequences, 2)
    forecast, probs = batch[1], model.filter(sequences[1]).probs[-1] @ model.transition @ model.transition
    close(forecast.mean[1], probs @ model.emission.mean)
    states = stats.norm(model.emission.mean, np.sqrt(np.diagonal(model.emission.cov, axis1=1, axis2=2)))
    close([probs @ states.cdf(bound[1]) for bound in forecast.interval(0.9)], [[0.05] * 2, [0.95] * 2])
    close(batch.interval(0.9)[0][1], forecast.interval(0.9)[0])
    counts = HMM([1], [[1]], emissions.Poisson([7.0])).forecast([3], 1)
    assert [bound.item() for bound in counts.interval(0.9)] == list(stats.poisson(7).ppf([0.05, 0.95]))


def test_autoregressive_forecast():
    forecast = HMM([1], [[1]], emissions.Autoregressive([[0.5]], [1], [1])).forecast([0, 4.0], 2)
    close(forecast.mean[:, 0], [3, 2.5])
    close(forecast.interval(0.9)[1][:, 0], [3, 2.5] + 1.645 * np.sqrt([1, 1.25]), 0.02)


def test_pseudo_residuals_of_the_true_model_are_standard_normal():
    model = gaussian_hmm(np.random.default_rng(7))
    residuals = model.pseudo_residuals(model.sample(0, 4000)[1]).standardized[:, 0]
    assert (
        stats.kstest(residuals, "norm").pvalue > 0.01 and abs(np.corrcoef(residuals[1:], residuals[:-1])[0, 1]) < 0.05
    )


def test_logistic_transitions_use_the_inputs_of_the_step_they_enter():
    rng = np.random.default_rng(8)
    moves, inputs, y = (
        Logistic(rng.normal(size=(2, 2, 1)), rng.normal(size=(2, 2))),
        rng.normal(size=(6, 1)),
        rng.normal(size=6),
    )
    odds = np.exp(moves.weights[..., 0] * inputs[1:, :, None] + moves.bias)
    expected = oracles.enumerate_paths(
        np.array([0.5, 0.5]), odds / odds.sum(2, keepdims=True), stats.norm.logpdf(y[:, None], [0, 1])
    )
    close(HMM([0.5, 0.5], moves, unit_gaussian([0, 1])).smooth(y, inputs).probs, expected.probs)


def test_an_arima_gets_a_mean_unless_something_else_sets_the_level():
    y = 50 + ARIMA(ar=[0.7], variance=1).sample(0, 60)[1]
    assert ARIMA(ar=[0.5], variance=1).from_data(y).mean == (ARIMA() + Seasonal(4)).from_data(y).arima.mean == y.mean()
    assert (ARIMA() + Level()).from_data(y).arima.mean is None and ARIMA((1, 1, 0)).from_data(y).mean is None


@pytest.mark.slow
@pytest.mark.parametrize("period", [25, 60])
def test_a_long_cycle_is_found(period):
    rng = np.random.default_rng(1)
    y = 2 * np.sin(2 * np.pi * np.arange(1000) / period) + 0.1 * rng.normal(size=1000).cumsum() + rng.normal(size=1000)
    assert fit(Level() + Cycle(), y).model.cycle.period == pytest.approx(period, rel=0.05)


def test_residuals_of_counts_with_their_own_totals_and_of_wound_angles():
    family = emissions.Product([emissions.Multinomial([[0.3, 0.7]]), emissions.VonMises([3.0], [5.0])])
    residuals = HMM([1], [[1]], family).pseudo_residuals([[6, 14, 4], [2, 3, 4 - 2 * np.pi]]).standardized
    counts = stats.binom([20, 5], 0.3)
    close(stats.norm.cdf(residuals[:, 0]), counts.cdf([6, 2]) - counts.pmf([6, 2]) / 2)
    close(residuals[0, 2], residuals[1, 2])
    turning = HMM([0.5, 0.5], np.full((2, 2), 0.5), emissions.VonMises([3, -3], [20, 20]))
    close(np.abs(turning.forecast([3.0], 1).mean), [[np.pi]])


def test_a_forecast_made_under_vmap_has_intervals():
    model, batch = (
        HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], unit_gaussian([0, 3])),
        np.float32([[0, 1], [3, 4], [1, 1]]),
    )
    mapped = jax.vmap(lambda y: model.forecast(y, 2))(batch)
    close(mapped.interval()[1][1], mapped[1].interval()[1], 1e-5)
    close(mapped[1].interval()[1], model.forecast(batch[1], 2).interval()[1], 1e-4)


def test_online_tracking_in_any_unit_of_time():
    rng, unit = np.random.default_rng(0), 1e12
    y, gaps, model = rng.normal(size=(10, 2)).cumsum(0), rng.uniform(0.5, 2, 10), ConstantVelocity(0.5 / unit**3, 0.2)
    state = model.start()
    for row, gap in zip(y, gaps, strict=True):
        state = model.step(state, row, unit * gap)
    close(state.mean * [1, 1, unit, unit], ConstantVelocity(0.5, 0.2).filter(y, gaps).mean[-1])
