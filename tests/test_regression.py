"""Diffuse coefficients, where inputs come close to rounding errors or to each other."""

import pickle
from pathlib import Path

import jax
import numpy as np
import oracles
import pytest
from helpers import TOLERANCE, close, with_gaps
from scipy import stats
from statsmodels.tsa.statespace.structural import UnobservedComponents

from jaxssm import FixedLag
from jaxssm.components import Level, Noise, Regression, Seasonal, Trend


def online(model, y, inputs):
    state = jax.tree.map(lambda leaf: np.asarray(leaf, y.dtype), model).start()
    for value, row in zip(y, inputs, strict=True):
        state = model.step(state, value, row)
    return state


@pytest.mark.parametrize(("unit", "first"), [(1e13, 0), (1e13, 5), (1e-6, 0), (1e-10, 0), (1e-30, 5)])
def test_online_regression_in_any_units(unit, first):
    rng, model = np.random.default_rng(0), Regression(2) + Noise(1.0)
    inputs, y = rng.normal(size=(20, 2)), rng.normal(size=20)
    inputs[:first, 0] = 0
    close(online(model, y, inputs * [unit, 1]).mean * [unit, 1], np.linalg.lstsq(inputs, y)[0])


@pytest.mark.slow
@pytest.mark.parametrize("steps", [12, 1100], ids=["at once", "in segments"])
def test_regression_after_a_first_row_at_the_limit_of_the_precision(dtype, steps):
    """No later row may be skipped: a coefficient is either right or still diffuse."""
    model, determined = Regression(2) + Noise(1.0), 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        inputs, y = rng.normal(size=(steps, 2)).astype(dtype), rng.normal(size=steps).astype(dtype)
        inputs[0] *= np.finfo(dtype).eps ** -0.625 * np.sqrt(steps / 12)
        rows, values = oracles.exact(inputs.astype(float)), oracles.exact(y.astype(float))
        (a, b), (_, d) = rows.T @ rows
        cov = np.array([[d, -b], [-b, a]]) / (a * d - b * b)
        mean, cov = (cov @ rows.T @ values).astype(float), cov.astype(float)
        filtered, smoothed = model.filter(y, inputs), model.smooth(y, inputs)
        close(filtered.log_likelihood, smoothed.log_likelihood, TOLERANCE[dtype])
        state = model.filter(y[6:], inputs[6:], start=online(model, y[:6], inputs[:6])).state
        close(state.log_likelihood, smoothed.log_likelihood, TOLERANCE[dtype])
        for found in [(state.mean, state.cov), *((result.mean[-1], result.cov[-1]) for result in (filtered, smoothed))]:
            if np.isfinite(found[1]).all():
                determined += 1
                close(found[0], mean, TOLERANCE[dtype], scale=np.sqrt(cov.diagonal()))
                close(found[1], cov, TOLERANCE[dtype])
    assert determined >= 45


@pytest.mark.slow
def test_regression_on_a_ramp_that_rises_out_of_rounding_errors():
    steps, model = 1100, Regression(2) + Noise(1.0)
    y = np.random.default_rng(0).normal(3, size=steps)
    for middle, width in ((800, 15), (700, 10), (600, 25)):
        inputs = np.c_[np.ones(steps), stats.logistic.cdf(np.arange(steps), middle, width)]
        (mean, squares, *_), found = np.linalg.lstsq(inputs, y), model.filter(y, inputs)
        expected = -0.5 * (steps * np.log(2 * np.pi) + np.linalg.slogdet(inputs.T @ inputs)[1] + squares[0])
        close(found.log_normalizers.sum(), expected)
        close(found.mean[-1], mean)


def test_an_online_input_that_starts_as_a_rounded_zero():
    angle, model = np.pi * (1 + np.arange(20) / 6), Regression(2) + Noise(1.0)
    inputs, y = np.c_[np.sin(angle), np.cos(angle)], np.random.default_rng(0).normal(size=20)
    expected = np.linalg.lstsq(inputs, y)[0]
    close(online(model, y, inputs).mean, expected)
    close(model.filter(y[1:], inputs[1:], start=model.filter(y[:1], inputs[:1])).state.mean, expected)


@pytest.mark.slow
def test_a_fixed_lag_smoother_with_tiny_inputs():
    rng, model = np.random.default_rng(0), Regression(2) + Noise(1.0)
    inputs, y = rng.normal(size=(12, 2)), rng.normal(size=12)
    found = FixedLag(model, 2).smooth(y, 1e-10 * inputs)
    close(1e-10 * found.mean, [np.linalg.lstsq(inputs[: t + 3], y[: t + 3])[0] for t in range(12)])
    close(found.log_likelihood, model.log_likelihood(y, 1e-10 * inputs))


@pytest.mark.slow
def test_the_online_derivative_for_inputs_of_zero_before_an_intervention(x64):
    model, y = Level(0.3) + Regression(1) + Noise(0.5), np.random.default_rng(0).normal(size=10)

    def by_steps(inputs):
        return jax.lax.scan(lambda state, row: (model.step(state, *row), None), model.start(), (y, inputs))[0]

    inputs = 1.0 * (np.arange(10)[:, None] >= 5)
    nudges = 1e-5 * np.eye(10)[:, :, None]
    slopes = [(model.log_likelihood(y, inputs + h) - model.log_likelihood(y, inputs - h)) / 2e-5 for h in nudges]
    close(jax.grad(lambda inputs: by_steps(inputs).log_likelihood)(inputs)[:, 0], slopes, 1e-7)


@pytest.mark.slow
def test_collinear_inputs_stay_undetermined_on_a_long_float32_series():
    rng, model = np.random.default_rng(0), Regression(3) + Noise(1.0)
    inputs, y = rng.normal(size=(30_000, 2)) @ [[1, 0, 0.3], [0, 1, 0.7]], rng.normal(size=30_000)
    expected, rows = model.log_likelihood(y, inputs), (np.float32(y), np.float32(inputs))
    state = jax.lax.scan(lambda state, row: (model.step(state, *row), None), model.start(), rows)[0]
    for found in (state, model.filter(*rows).state):
        assert np.isinf(found.cov.diagonal()).all()
        close(found.log_likelihood, expected, 1e-5)
    close(model.log_likelihood(*rows), expected, 1e-5)


@pytest.mark.slow
def test_two_levels_stay_undetermined_on_a_long_float32_series():
    model, y = Level(1e-4) + Trend(1e-4, 1e-8) + Noise(1.0), np.random.default_rng(0).normal(size=30_000)
    close(model.log_likelihood(np.float32(y)), model.log_likelihood(y), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("place", [0, 12])
def test_the_inputs_of_a_missing_value_may_be_placeholders(place):
    rng, model = np.random.default_rng(0), Regression(2) + Noise(1.0)
    inputs, y = rng.normal(size=(20, 2)), rng.normal(size=20)
    expected = np.linalg.lstsq(np.delete(inputs, place, 0), np.delete(y, place))[0]
    y[place], inputs[place] = np.nan, 1e14
    for found in (online(model, y, inputs).mean, model.filter(y, inputs).mean[-1], model.smooth(y, inputs).mean[0]):
        close(found, expected)


def test_online_inputs_that_grow_by_many_digits_at_once(dtype):
    rng, model = np.random.default_rng(0), Regression(2) + Noise(1.0)
    inputs, y, unit = rng.normal(size=(20, 2)), rng.normal(size=20), 1 / float(np.finfo(dtype).eps)
    inputs[10:] *= unit
    found = online(model, y.astype(dtype), inputs.astype(dtype))
    close(unit * found.mean, unit * np.linalg.lstsq(inputs, y)[0], TOLERANCE[dtype])


def seasonal_regression(variances):
    noise, level, seasonal = variances
    return Level(level) + Seasonal(12, seasonal) + Regression(2) + Noise(noise)


def seasonal_peer(y, inputs):
    options = {"mle_regression": False, "use_exact_diffuse": True, "loglikelihood_burn": 0}
    return UnobservedComponents(y, "llevel", seasonal=12, exog=inputs, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "gaps"), [(45, 0.1), (403, 0.1), (1500, 0)], ids=["short", "gaps", "steady"])
def test_the_likelihood_and_its_gradient_with_regressors_as_data(x64, steps, gaps):
    rng, variances = np.random.default_rng(0), np.array([0.5, 0.3, 0.2])
    inputs = np.c_[rng.normal(size=steps), np.arange(steps) > steps // 2]
    y = with_gaps(rng, rng.normal(size=steps).cumsum() + inputs @ [30, 5], gaps)
    value, slope = jax.value_and_grad(lambda v: seasonal_regression(v).log_likelihood(y, inputs))(variances)
    peer = seasonal_peer(y, inputs)
    close([value, seasonal_regression(variances).log_likelihood(y, inputs)], [peer.loglike(variances)] * 2)
    close(slope, [(peer.loglike(variances + h) - peer.loglike(variances - h)) / 2e-5 for h in 1e-5 * np.eye(3)], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(None, 0, 0), (None, 0, None), (0, None, None)], ids=["inputs", "data", "models"])
def test_batches_with_regressors_as_data(x64, axes):
    rng = np.random.default_rng(0)
    batches = rng.uniform(0.1, 1, (16, 3)), rng.normal(size=(16, 150)), rng.normal(size=(16, 150, 2))
    args = [batch[0] if axis is None else batch for batch, axis in zip(batches, axes, strict=True)]
    function = jax.value_and_grad(lambda variances, *data: seasonal_regression(variances).log_likelihood(*data))
    values, slopes = jax.vmap(function, axes)(*args)
    variances, *data = (arg if axis is None else arg[-1] for arg, axis in zip(args, axes, strict=True))
    peer = seasonal_peer(*data)
    close(values[-1], peer.loglike(variances))
    close(
        slopes[-1], [(peer.loglike(variances + h) - peer.loglike(variances - h)) / 2e-5 for h in 1e-5 * np.eye(3)], 1e-6
    )


@pytest.mark.slow
def test_mixed_derivatives_in_a_variance_and_the_inputs(x64):
    rng = np.random.default_rng(0)
    y, inputs, direction = rng.normal(size=30), *rng.normal(size=(2, 30, 1))

    def function(variance, shift):
        return (Level(variance) + Regression(1) + Noise(0.5)).log_likelihood(y, inputs + shift * direction)

    in_variance = jax.grad(function)
    expected = (in_variance(0.3, 1e-5) - in_variance(0.3, -1e-5)) / 2e-5
    close([jax.grad(in_variance, 1)(0.3, 0.0), jax.grad(jax.grad(function, 1))(0.3, 0.0)], [expected] * 2, 1e-7)


def test_a_pickled_state_without_a_source_goes_on():
    model = Level(1.0) + Regression(1) + Noise(1.0)
    state = pickle.loads((Path(__file__).parent / "fixtures" / "online_state.pickle").read_bytes())  # y 1, input 2
    close(model.step(state, 3.0, [-1.0]).mean, [7 / 3, -2 / 3])
