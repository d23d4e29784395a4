"""Data as people hold it, precision, and what is refused."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from helpers import close, unit_gaussian

from jaxssm import HMM, LDS, Diagonal, Diffuse, Stationary, em_step, emissions, fit
from jaxssm.components import ARIMA, Level, Noise
from jaxssm.core.data import Interface, read
from jaxssm.core.sequences import make_buckets

EYE, STICKY = np.eye(2), [[0.9, 0.1], [0.2, 0.8]]
PAIR, LEVEL = LDS([0, 0], EYE, 0.9 * EYE, EYE, EYE, EYE), Level(1) + Noise(2)
COUNTS, SYMBOLS = (
    HMM([0.5, 0.5], STICKY, emissions.Poisson([1, 5])),
    HMM([0.5, 0.5], STICKY, emissions.Categorical([[0.6, 0.3, 0.1], [0.1, 0.2, 0.7]])),
)
Y, ONES = np.array([1, 2, np.nan, 0, 2]), np.ones((5, 2))
DRIVEN = PAIR.replace(emission_input=np.ones((2, 1)))
DATES = pd.date_range("2020-01-31", periods=5, freq="ME")


@pytest.mark.parametrize(
    "y",
    [
        [1, 2, None, 0, 2],
        (1, 2, pd.NA, 0, 2),
        [[1], [2], [np.nan], [0], [2]],
        np.ma.masked_equal([1, 2, -1, 0, 2], -1),
        np.ma.masked_invalid([1, 2, np.inf, 0, 2]),
        np.array([1, 2, None, 0, 2], object),
        pd.Series([1, 2, None, 0, 2], dtype="Int64"),
        pd.DataFrame({"x": pd.array([1, 2, None, 0, 2], "Float64")}, index=DATES),
        pd.Series(["b", "c", None, "a", "c"], dtype="category"),
        pd.Series([1, 2, None, 0, 2], dtype="category"),
        pd.array([1, 2, None, 0, 2], "UInt8"),
    ],
    ids=lambda y: type(y).__name__,
)
def test_forms_of_the_same_data(y):
    for model in (LEVEL, COUNTS, SYMBOLS):
        assert model.log_likelihood(y) == model.log_likelihood(Y)


def test_precision_follows_the_data():
    for model in (LEVEL, COUNTS):
        assert model.log_likelihood(Y).dtype == model.log_likelihood([1, 2]).dtype == np.float64
        assert type(model.log_likelihood(Y.astype(np.float32))) is np.float32
        traced = model.log_likelihood(jnp.asarray(Y))
        assert isinstance(traced, jax.Array) and traced.dtype == np.float32
    assert {(type(leaf), leaf.dtype.name) for leaf in jax.tree.leaves(em_step(COUNTS, Y)[0])} == {
        (np.ndarray, "float64")
    }
    assert fit(Level(), np.float32([1, 3, 2, 5, 4, 7, 9, 8])).model.noise.variance.dtype == np.float32
    assert emissions.Poisson(np.float32([1, 2])).rate.dtype == np.float32 and not jax.config.jax_enable_x64


def test_numpy_and_jax_calls_mix():
    model = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.Gaussian([0, 3], [1, 1]))
    y = np.array([0.1, 2.5, 3.2, -0.4], np.float32)
    key = jax.device_put(jax.random.key(1), jax.devices()[0])
    on_host, on_device = model.sample_posterior(key, y), model.sample_posterior(key, jax.numpy.asarray(y))
    assert isinstance(on_host, np.ndarray) and on_device.devices() == {jax.devices()[0]}
    assert np.array_equal(on_host, on_device)
    assert model.log_likelihood(y) == pytest.approx(float(jax.jit(model.log_likelihood)(y)), rel=1e-6)


def test_a_model_changed_in_place_is_checked_again():
    model = COUNTS.replace(transition=np.array(STICKY))
    model.log_likelihood(Y)
    model.transition[0, 0] = 0.5
    with pytest.raises(ValueError, match=r"sums to 0\.6"):
        model.log_likelihood(Y)


def test_work_follows_the_total_length_and_lengths_share_compilations(count_compilations):
    rng = np.random.default_rng(0)
    sequences = [rng.poisson(3, length) for length in [100_000, *rng.integers(50, 150, 1000)]]
    buckets = make_buckets(read(sequences, None, None, Interface()), Interface())
    assert len(buckets) <= 3 and sum(bucket.batch.y.size for bucket in buckets) < 2.5 * sum(map(len, sequences))
    close(COUNTS.log_likelihood(sequences)[[0, 7]], [COUNTS.log_likelihood(sequences[i]) for i in (0, 7)])
    with count_compilations() as compilations:
        for length in range(130, 256, 7):
            COUNTS.viterbi(sequences[0][:length])
    assert len(compilations) == 1


REFUSED = {
    r"transition\[1\] sums to 1.1": lambda: COUNTS.replace(transition=[[0.9, 0.1], [0.3, 0.8]]).log_likelihood(Y),
    "pass its transpose": lambda: COUNTS.replace(transition=np.transpose(STICKY)).log_likelihood(Y),
    "log-probabilities": lambda: COUNTS.replace(transition=np.log(STICKY)).log_likelihood(Y),
    "transition_cov must be symmetric": lambda: PAIR.replace(transition_cov=[[1, 0.5], [0, 1]]).smooth(ONES),
    "emission_cov must be positive semi-definite, but is indefinite": lambda: PAIR.replace(
        emission_cov=[[1e-9, 2], [2, 1e9]]
    ).smooth(ONES),
    r"emission_cov.values\[1\] is -1": lambda: PAIR.replace(emission_cov=Diagonal([1, -1])).smooth(ONES),
    r"emission.cov\[0\] must be positive definite": lambda: HMM(
        [1], [[1]], emissions.Gaussian([[0, 0]], np.ones((1, 2, 2)))
    ).smooth(ONES),
    "has 3 at step 1.*symbols 0 to 2": lambda: SYMBOLS.viterbi([0, 3]),
    "has -1 at step 0.*sequence 1.*symbols": lambda: SYMBOLS.viterbi([np.array([0, 1]), np.array([-1])]),
    "has -2 .*counts": lambda: HMM.from_data([1, -2, -9], 2, emissions.Poisson),
    "has 1.5 .*counts": lambda: COUNTS.filter([1.5]),
    "inf at step 1.*infinite": lambda: LEVEL.filter([0, np.inf]),
    "width of 3, but the model has 2": lambda: PAIR.filter(np.ones((5, 3))),
    "transposed": lambda: PAIR.filter(ONES.T),
    "5 steps, but the model's time-varying fields fit 6": lambda: PAIR.replace(transition=np.stack([EYE] * 5)).filter(
        ONES
    ),
    "inputs has shape .4, 1.": lambda: DRIVEN.filter(ONES, np.ones((4, 1))),
    "no inputs were given": lambda: DRIVEN.filter(ONES),
    "no field that uses them": lambda: PAIR.filter(ONES, Y),
    "inputs has nan at step 2": lambda: DRIVEN.filter(ONES, Y),
    "future_inputs": lambda: DRIVEN.forecast(ONES, 2, np.ones(5)),
    r"transition\[0, 1\] is nan": lambda: PAIR.replace(transition=[[1, np.nan], [0, 1]]).filter(ONES),
    "y is empty": lambda: LEVEL.filter([]),
    "every value of y is missing": lambda: fit(LEVEL, [np.nan, np.nan]),
    "unknown path 'emision'.*emission.rate": lambda: fit(COUNTS, Y, frozen=["emision"]),
    r"transition_cov has shape \(2,\).*Diagonal": lambda: PAIR.replace(transition_cov=[1, 1]).filter(ONES),
    r"emission_cov has shape \(1, 1\).*Diagonal": lambda: PAIR.replace(emission_cov=0.5).filter(ONES),
    "has 2 states, but emission has 3": lambda: COUNTS.replace(emission=unit_gaussian([0, 1, 2])).filter(Y),
    "lengths holds 6": lambda: PAIR.filter(ONES[None], lengths=[6]),
    "eigenvalue of size 1": lambda: PAIR.replace(transition=EYE, initial_cov=Stationary()).filter(ONES),
    "no unique one": lambda: COUNTS.replace(initial=Stationary(), transition=EYE).filter(Y),
    "the others need a covariance": lambda: PAIR.replace(initial_cov=Diffuse([0])).filter(ONES),
    "not stationary": lambda: ARIMA(ar=[1.1], variance=1).filter(Y),
    "noise.variance is not set": lambda: Level(1).filter(Y),
    "holds text": lambda: LEVEL.filter(["1", "2"]),
    "column 'city' of y holds text": lambda: PAIR.filter(pd.DataFrame({"x": [1, 2], "city": ["a", "b"]})),
    "not sorted": lambda: LEVEL.filter(pd.Series(Y, DATES[::-1])),
    "duplicated date": lambda: LEVEL.filter(pd.Series(Y, DATES[[0, 1, 1, 2, 3]])),
    "skip from 2020-02-29": lambda: LEVEL.filter(pd.Series(Y, DATES).dropna()),
    "skip from 2020-02 to 2020-04": lambda: LEVEL.filter(pd.Series(Y, DATES.to_period("M")).dropna()),
    "different indexes": lambda: DRIVEN.filter(pd.DataFrame(ONES, DATES), pd.Series(ONES[:, 0])),
    "same ones, in the same order": lambda: PAIR.filter(
        [pd.DataFrame(ONES, columns=list(names)) for names in ("ab", "ba")]
    ),
    "read only once": lambda: fit(COUNTS, iter([Y])),
    "method is 'newton'": lambda: fit(COUNTS, Y, method="newton"),
    "Structural has no EM": lambda: fit(LEVEL, Y, method="em"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()


def test_float32_rounding_in_probabilities_is_allowed():
    thirds = np.full((3, 3), 1 / 3, np.float32)
    assert np.isfinite(HMM(thirds[0], thirds, unit_gaussian([0, 1, 2])).log_likelihood(Y))


def test_bad_values_give_nan_under_a_trace():
    for model, y in ((SYMBOLS, [0, 3]), (SYMBOLS, [-1, 0]), (COUNTS, [0.5, 1])):
        assert np.isnan(jax.jit(model.log_likelihood)(np.array(y, float)))


def test_results_keep_the_index_and_names():
    frame = pd.DataFrame(ONES, DATES, ["east", "north"])
    smoothed = PAIR.smooth(frame).to_frame()
    assert smoothed.index.equals(DATES) and list(smoothed.columns) == [("mean", 0), ("mean", 1), ("sd", 0), ("sd", 1)]
    assert list(PAIR.innovations(frame).to_frame()["standardized"].columns) == ["east", "north"]
    paths = COUNTS.viterbi([pd.Series(Y, DATES), pd.Series(Y[:2], DATES[3:])]).to_frame()
    assert paths.loc[1].index.equals(DATES[3:]) and list(paths.columns) == ["state"]
    assert list(LEVEL.decompose(pd.Series(Y, DATES)).to_frame()["mean"].columns) == ["level", "noise"]


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020-01-31", periods=7, freq="ME"),
        pd.DatetimeIndex(pd.date_range("2021-03-23", periods=7, tz="Europe/Oslo"), freq=None),
        pd.DatetimeIndex([f"2020-{month}-15" for month in range(1, 8)]),
        pd.bdate_range("2020-01-01", periods=7),
        pd.period_range("2020Q1", periods=7, freq="Q"),
        pd.Index(range(1990, 2025, 5)),
    ],
)
def test_forecasts_continue_the_index(index):
    frame = LEVEL.forecast(pd.Series(Y, index[:5], name="flow"), 2).to_frame()
    assert list(frame.index) == list(index[5:]) and list(frame.columns) == [
        ("mean", "flow"),
        ("lower", "flow"),
        ("upper", "flow"),
    ]


def test_the_core_works_without_pandas_and_matplotlib():
    script = (
        "import sys; sys.modules.update(pandas=None, matplotlib=None); import jax; "
        "before = dict(jax.config.values); import jaxssm;"
        "assert jax.config.values == before | {k: v for k, v in jax.config.values.items() if k not in before};"
        "print(jaxssm.LDS(0, 1, 1, 1, 1, 1).forecast([1, None, 2], 1).mean.item())"
    )
    assert float(
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    ) == pytest.approx(11 / 7)
