"""Published results on real data, from default starts unless the publication gives one."""

import numpy as np
import pytest
from helpers import close

from jaxssm import (
    HMM,
    LDS,
    ConstantVelocity,
    Diagonal,
    Stationary,
    SwitchingAutoregression,
    emissions,
    fit,
)
from jaxssm.components import ARIMA
from jaxssm.transitions import Logistic, banded


@pytest.mark.parametrize(
    ("rates", "trace"),
    [
        ([10, 30], [413.27542, 343.76023, 343.13618, 341.87870]),
        ([10, 20, 30], [342.90781, 332.12143, 330.63689, 328.52748]),
    ],
)
def test_earthquake_em_traces(table, rates, trace):
    count = len(rates)
    start = HMM(np.full(count, 1 / count), banded(count, count, count, 1.1 - 0.1 * count), emissions.Poisson(rates))
    result = fit(start, table("earthquakes")["count"], method="em")
    assert -result.history[[0, 1, 2, -1]] == pytest.approx(trace, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("states", "initial", "optimum"),
    [(2, None, 341.87870), (3, None, 328.52748), (2, Stationary(), 342.31827), (3, Stationary(), 329.46028)],
)
def test_earthquake_optima(table, states, initial, optimum):
    y = table("earthquakes")["count"]
    result = fit(HMM.from_data(y, states, emissions.Poisson, initial=initial), y)
    assert result.converged and -result.log_likelihood == pytest.approx(optimum, abs=1e-5)


@pytest.mark.slow
def test_lambda_phage(table):
    y = table("lambda_phage")["base"].astype("category")
    start = HMM([0.5, 0.5], banded(2, stay=0.999), emissions.Categorical([[0.3, 0.2, 0.2, 0.3], [0.2, 0.3, 0.3, 0.2]]))
    result = fit(start, y, method="em")
    assert result.history[[0, -1]] == pytest.approx([-66925.277634, -66678.071275], abs=1e-5)
    assert list(np.flatnonzero(np.diff(result.model.viterbi(y).states)) + 2) == [177, 22500, 31225, 33187, 38366, 46494]


@pytest.mark.slow
def test_blood(table):
    y = np.vstack(
        [np.full(3, np.nan), table("blood")[["wbc", "plt", "hct"]]]
    )  # the prior is one step before the first row
    noise = np.array([0.01, 0.01, 1])
    start = LDS(np.zeros(3), np.diag([0.1, 0.1, 1]), np.eye(3), np.diag(noise), np.eye(3), Diagonal(noise))
    result = fit(start, y, frozen=["emission"])
    assert result.converged and result.log_likelihood > -83.925770


@pytest.mark.slow
def test_airline(table):
    y = np.log(table("airline")["passengers"])
    result = fit(ARIMA((0, 1, 1), (0, 1, 1, 12)), y)
    model, errors = result.model, result.standard_errors()
    assert [*model.ma, *model.seasonal_ma, model.variance**0.5] == pytest.approx(
        [-0.40183, -0.55693, 0.036717], abs=1e-5
    )
    assert [*errors.ma, *errors.seasonal_ma] == pytest.approx([0.0896, 0.0731], abs=1e-4)
    assert result.log_likelihood + 13 * np.log(2 * np.pi) / 2 == pytest.approx(
        244.69651, abs=3e-5
    )  # 13 values are diffuse


@pytest.mark.slow
def test_hamilton(table):
    y = table("hamilton_gnp")["growth"]
    result = fit(SwitchingAutoregression.from_data(y, 2, lags=4), y)
    model = result.model
    assert result.log_likelihood == pytest.approx(-181.26339, abs=1e-5)
    assert [*model.mean, *model.transition[:, 0], np.log(model.variance) / 2] == pytest.approx(
        [-0.358811, 1.163516, 0.754673, 0.095915, -0.262658], abs=1e-4
    )
    assert model.ar == pytest.approx([0.013486, -0.057521, -0.246983, -0.212923], abs=1e-4)
    smoothed = model.smooth(y, pairs=True)
    close(smoothed.pair_probs.sum(2), smoothed.probs[:-1])


@pytest.mark.slow
def test_speed(table):
    series = [rows for _, rows in table("speed").groupby("series")]
    y, previous = [rows[["rt", "correct"]] for rows in series], [rows["pacc"].shift(fill_value=0) for rows in series]
    families = [emissions.Gaussian([5.52, 6.39], [0.202**2, 0.24**2]), emissions.Bernoulli([0.528, 0.902])]
    published = HMM([0, 1], [[0.899, 0.101], [0.084, 0.916]], emissions.Product(families))
    assert published.log_likelihood(y).sum() == pytest.approx(-296.115107102, abs=1e-7)
    start = HMM.from_data(y, 2, [emissions.Gaussian, emissions.Bernoulli], inputs=previous, transition=Logistic)
    assert fit(start, y, inputs=previous).log_likelihood == pytest.approx(-248.9722, abs=1e-4)


@pytest.mark.slow
def test_elk(table):
    elk = table("elk")
    elk["water"] = (elk["dist_water"] - elk["dist_water"].mean()) / elk["dist_water"].std()
    animals = [rows for _, rows in elk.groupby("id")]
    y, water = [rows[["step_km", "angle"]] for rows in animals], [rows["water"] for rows in animals]
    result = fit(
        HMM.from_data(y, 2, [emissions.Gamma, emissions.VonMises], inputs=water, transition=Logistic), y, inputs=water
    )
    steps = result.model.emission.families[0]
    assert result.log_likelihood == pytest.approx(-1884.746645, abs=1e-5)
    assert [*steps.mean.flat, *(steps.mean / np.sqrt(steps.shape)).flat] == pytest.approx(
        [0.352116, 3.338077, 0.374465, 4.310655], rel=1e-4
    )


@pytest.mark.slow
def test_gps(table):
    track = table("gps_cerknica").query("segment == 1")
    angles = np.radians(track[["lon", "lat"]].to_numpy())
    y, dt = 6_371_000 * (angles - angles[0]) * [np.cos(angles[0, 1]), 1], track["seconds"].diff().fillna(0)
    prior = Diagonal([100, 100, 4, 4])
    assert ConstantVelocity(0.05, 4, initial_cov=prior).log_likelihood(y, dt) == pytest.approx(-1103.739084, abs=1e-5)
    result = fit(ConstantVelocity(initial_cov=prior), y, inputs=dt)
    assert result.log_likelihood == pytest.approx(-949.521675, abs=1e-5)
    assert [result.model.process_noise, result.model.measurement_noise] == pytest.approx(
        [0.0159407, 0.075499], rel=1e-3
    )
