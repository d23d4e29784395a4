"""Diffuse coefficients, where inputs come close to rounding errors or to each other."""

import pickle
from pathlib import Path

import jax
import numpy as np
import oracles
import pytest
from helpers import TOLERANCE, close, slow
from scipy import stats

from jaxssm import FixedLag
from jaxssm.components import Level, Noise, Regression, Trend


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


@pytest.mark.parametrize("steps", [12, slow(1100)], ids=["at once", "in segments"])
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


def test_a_pickled_state_without_a_source_goes_on():
    model = Level(1.0) + Regression(1) + Noise(1.0)
    state = pickle.loads((Path(__file__).parent / "fixtures" / "online_state.pickle").read_bytes())  # y 1, input 2
    close(model.step(state, 3.0, [-1.0]).mean, [7 / 3, -2 / 3])
