"""The Kalman kernels against the dense joint Gaussian and the textbook's equations."""

import functools

import jax
import numpy as np
import oracles
import pytest
from helpers import TOLERANCE, close, make_lds, matches_oracle, random_cov, random_fields, slow, trees_close, with_gaps
from scipy import stats
from scipy.linalg import solve_discrete_lyapunov, toeplitz
from statsmodels.tsa.statespace.mlemodel import MLEModel
from statsmodels.tsa.statespace.structural import UnobservedComponents

from jaxssm import LDS, Diagonal, Diffuse, Stationary, datasets

BASE = {
    "initial_mean": np.zeros(2),
    "initial_cov": np.eye(2),
    "transition": np.array([[1.0, 1], [0, 1]]),
    "transition_cov": 0.01 * np.eye(2),
    "emission": np.array([[1.0, 0]]),
    "emission_cov": np.array([[0.01]]),
}
Y = np.array([[1], [2.1], [2.9], [4.2], [5]])
TINY = {name: 1e-12 * value for name, value in BASE.items() if name.endswith("cov")}
PARTLY_MISSING = {
    "transition": 0.9 * np.eye(2),
    "transition_cov": 0.1 * np.eye(2),
    "emission": np.eye(2),
    "emission_cov": np.array([[0.5, 0.2], [0.2, 0.4]]),
    "emission_offset": np.array([1.0, -1]),
}
HARD_CASES = {
    "base": ({}, Y, -3.4554),
    "huge prior": ({"initial_cov": 1e6 * np.eye(2)}, Y, -16.2366),
    "huger prior": ({"initial_cov": 1e12 * np.eye(2)}, Y, None),
    "prior huge for one state": ({"initial_cov": np.diag([1e-3, 1e10])}, Y, None),
    "tiny units": (TINY, 1e-6 * Y, 65.6221),
    "singular prediction": (
        {"transition_cov": np.diag([0.01, 0]), "initial_cov": np.diag([1.0, 0]), "initial_mean": np.array([0.0, 1])},
        Y,
        0.09914,
    ),
    "no observation noise": (
        {
            "emission_cov": np.zeros((1, 1)),
            "transition": np.array([[0.5, 0.3], [1, 0]]),
            "transition_cov": np.diag([1.0, 0]),
        },
        Y,
        -11.8210,
    ),
    "no noise and a huge prior": (
        {"emission_cov": np.zeros((1, 1)), "transition_cov": np.diag([0, 0.01]), "initial_cov": 1e8 * np.eye(2)},
        Y,
        None,
    ),
    "partly missing rows": (
        PARTLY_MISSING,
        np.array([[1.5, -0.5], [np.nan, 0.3], [np.nan, np.nan], [2, np.nan]]),
        -4.9621,
    ),
    "known drift": ({"transition_offset": np.array([0, 0.5])}, Y, -19.7931),
    "one step": ({}, Y[:1], None),
}


def in_units(fields, z, x):
    """The same system with its states multiplied by z and its channels by x."""
    units = [z, np.outer(z, z), np.outer(z, 1 / z), np.outer(z, z), np.outer(x, 1 / z), np.outer(x, x), z, x]
    return {name: value * unit for (name, value), unit in zip(fields.items(), units, strict=True)}


@pytest.mark.parametrize("case", HARD_CASES)
def test_hard_case(case, dtype):
    changes, y, published = HARD_CASES[case]
    expected = oracles.dense(BASE | changes, y)
    assert published is None or expected.log_likelihood == pytest.approx(published, abs=1e-4)
    matches_oracle(LDS(**BASE | changes), y.astype(dtype), expected, TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("diagonal", [True, False])
def test_a_vector_autoregression_with_channels_that_have_no_noise(diagonal):
    """On the fast kernel, and with shocks that are too nearly the same for it."""
    rng = np.random.default_rng(0)
    transition, y = np.vstack([0.3 * rng.normal(size=(3, 6)), np.eye(3, 6)]), with_gaps(rng, rng.normal(size=(7, 3)))
    for own in (0.3, 1e-6):
        shocks = np.pad(1 + own * np.eye(3), (0, 3))
        values = np.zeros(6), random_cov(rng, 6), transition, shocks, np.eye(3, 6), np.diag([0, 0, 0.5])
        fields = dict(zip(BASE, values, strict=True))
        matches_oracle(make_lds(fields, diagonal), y, oracles.dense(fields, y))


@pytest.mark.parametrize("channels", [1, slow(2)])
def test_a_moving_average_without_noise_in_parallel(channels):
    """θ and 1 / θ give the same process, but only one of them is invertible."""
    y, one = np.random.default_rng(0).normal(size=(200, channels)), np.eye(channels)
    expected = stats.multivariate_normal.logpdf(y.T, cov=toeplitz([5, 2] + [0] * 198)).sum()
    for theta, variance in ((0.5, 4), (2, 1)):
        matrices = np.eye(2), [[0, 0], [1, 0]], np.diag([1, 0]), [[1, theta]]
        prior, transition, noise, emission = (np.kron(matrix, one) for matrix in matrices)
        model = LDS(np.zeros(2 * channels), variance * prior, transition, variance * noise, emission, 0 * one)
        close(model.log_likelihood(y, parallel=True), expected)


def test_far_from_the_origin_with_x64_off():
    y = 1e6 + np.array([1, 2.125, 2.875, 4.25, 5])
    result = LDS(**BASE | {"initial_mean": [1e6, 0]}).smooth(y)
    assert isinstance(result.mean, np.ndarray) and result.mean.dtype == np.float64 and not jax.config.jax_enable_x64
    close(result.log_likelihood, oracles.dense(BASE, y[:, None] - 1e6).log_likelihood)
    assert result.log_likelihood == pytest.approx(-4.5036, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("diagonal", [True, False])
def test_many_precise_sensors(dtype, diagonal):
    rng = np.random.default_rng(0)
    y = (rng.normal(size=(6, 1)) + 0.01 * rng.normal(size=(6, 100))).astype(dtype)
    one = np.ones((1, 1))
    fields = dict(zip(BASE, [np.zeros(1), one, 0.9 * one, one, np.ones((100, 1)), 1e-4 * np.eye(100)], strict=True))
    # Their average is one sensor with a hundredth of the variance, and their scatter about it is independent of the
    # state.
    expected = oracles.dense(
        fields | {"emission": one, "emission_cov": 1e-6 * one}, y.mean(1, keepdims=True, dtype=float)
    )
    expected.log_normalizers -= 0.5 * (100 * y.var(1, dtype=float) / 1e-4 + 99 * np.log(2 * np.pi * 1e-4) + np.log(100))
    expected.log_likelihood = expected.log_normalizers.sum()
    matches_oracle(make_lds(fields, diagonal), y, expected, TOLERANCE[dtype], filtering=False)


def test_integers_and_scalars_act_as_floats():
    close(
        LDS(0, 4, 1, 1, 2, 3).log_likelihood([1, 2, 4]),
        LDS(0.0, 4.0, 1.0, 1.0, 2.0, 3.0).log_likelihood(np.array([1.0, 2, 4])),
        0,
    )


@pytest.mark.slow
def test_a_million_float32_steps():
    model = LDS(**BASE | {"transition": [[0.9, 0.1], [0, 0.8]]})
    y = with_gaps(np.random.default_rng(0), model.sample(0, 1_000_000)[1], 0.05).astype(np.float32)
    single = model.log_likelihood(y)
    assert single.dtype == np.float32
    close(single, model.log_likelihood(y.astype(float)), 1e-6)


@pytest.mark.parametrize(("n", "m", "diagonal"), [slow(1, 1, False), (3, 2, True), slow(2, 3, False), slow(1, 4, True)])
def test_random_scales_ranks_and_gaps(n, m, diagonal):
    for seed in range(8):
        rng = np.random.default_rng(seed)
        fields = random_fields(rng, n, m, diagonal=diagonal)
        fields["initial_cov"] = random_cov(rng, n, rng.integers(1, n + 1)) * 10.0 ** rng.choice([0, 0, 4, 7])
        fields["transition_cov"] = random_cov(rng, n, rng.integers(n + 1))
        z, x = 10 ** rng.uniform(-8, 8, n), 10 ** rng.uniform(-8, 8, m)
        fields = in_units(fields, z, x)
        y = with_gaps(rng, 2 * x * rng.normal(size=(5, m)))
        matches_oracle(make_lds(fields, diagonal), y, oracles.dense(fields, y))


@pytest.mark.parametrize("diffuse", [[True, True, True], slow([True, False, True])])
def test_diffuse_start_with_gaps_at_the_start(diffuse, dtype):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        fields = random_fields(rng, 3, 2)
        y = rng.normal(size=(6, 2)).astype(dtype)
        y[0], y[1, 0], y[2 + seed :, :] = np.nan, np.nan, np.nan if seed == 0 else y[2 + seed :]
        model = make_lds(fields, initial_cov=Diffuse(diffuse, rest=fields["initial_cov"]))
        matches_oracle(model, y, oracles.dense(fields, y, diffuse=diffuse), TOLERANCE[dtype])


@pytest.mark.slow
def test_diffuse_state_that_is_never_observed():
    fields = BASE | {"transition": np.eye(2), "emission": np.array([[1.0, 2]])}
    expected = oracles.dense(fields, Y, diffuse=[True, True])
    matches_oracle(LDS(**fields | {"initial_cov": Diffuse()}), Y, expected)
    assert np.isfinite(LDS(**fields | {"initial_cov": Diffuse()}).forecast(Y, 2).cov).all()


def test_a_state_that_only_rounding_reveals_stays_diffuse():
    y = np.where(np.arange(200) % 4, np.nan, np.random.default_rng(0).normal(size=200))
    cosine = np.cos(np.pi / 2)  # 6e-17
    found = LDS(None, Diffuse(), [[cosine, 1], [-1, cosine]], 0.1 * np.eye(2), [[1, 0]], 1).filter(y)
    close(found.log_likelihood, UnobservedComponents(y[::4], "llevel", use_exact_diffuse=True).loglike([1, 0.4]))
    assert np.isinf(found.cov[::4, 1, 1]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transition", "emission", "gap"),
    [([[0.5, 1], [0, 0]], [1, 0.3], 1), ([[0.3, 0.7], [0.3, 0.7]], [1, 0.1], 2), ([[0.3, 0.7], [0, 0]], [0.3, 0.7], 0)],
)
def test_a_singular_transition_wipes_out_a_diffuse_direction(transition, emission, gap):
    fields, y = BASE | {"transition": np.array(transition), "emission": np.array([emission])}, Y.copy()
    y[:gap] = np.nan
    model, expected = LDS(**fields | {"initial_cov": Diffuse()}), oracles.dense(fields, y, diffuse=[True, True])
    matches_oracle(model, y, expected)
    state = functools.reduce(model.step, y, model.start())
    close(state.log_likelihood, expected.log_likelihood)
    close(state.cov, expected.filtered_cov[-1])


def test_a_diffuse_constant_with_one_very_precise_step(dtype):
    noise, y = np.ones((10, 1, 1)), np.arange(10, dtype=dtype)
    noise[5], y[5] = np.finfo(dtype).eps ** 1.5, np.nan
    found = LDS(None, Diffuse(), 1, 0, 1, noise).filter(y).state
    close([found.mean[0], found.cov[0, 0]], [np.nanmean(y), 1 / 9], TOLERANCE[dtype])


def test_explosive_transition_without_noise_from_a_diffuse_start():
    y = np.random.default_rng(0).normal(size=(400, 1))
    powers = 1.1 ** -np.arange(400.0)[::-1]  # a regression on the last state
    residual = y[:, 0] - powers * (powers @ y) / (powers @ powers)
    expected = -0.5 * (400 * np.log(2 * np.pi) + residual @ residual + np.log(powers @ powers) + 2 * 399 * np.log(1.1))
    close(LDS(0, Diffuse(), 1.1, 0, 1, 1).log_likelihood(y), expected)


def test_channels_that_repeat_each_other_without_noise():
    model = LDS(0, 1, 0.9, 1, [[1], [1]], Diagonal([0, 0]))
    close(model.log_likelihood(np.hstack([Y, Y])), LDS(0, 1, 0.9, 1, 1, 0).log_likelihood(Y))
    assert model.log_likelihood(np.hstack([Y, Y + 0.1])) == -np.inf


def test_time_varying_fields_and_inputs():
    rng = np.random.default_rng(1)
    fields, inputs = random_fields(rng, 2, 2, steps=5, inputs=3), rng.normal(size=(5, 3))
    y = with_gaps(rng, rng.normal(size=(5, 2)))
    matches_oracle(make_lds(fields), y, oracles.dense(fields, y, inputs), inputs=inputs)


def test_stationary_start():
    rng = np.random.default_rng(2)
    fields, y = random_fields(rng, 3, 2), rng.normal(size=(5, 2))
    solved = {
        "initial_cov": solve_discrete_lyapunov(fields["transition"], fields["transition_cov"]),
        "initial_mean": np.linalg.solve(np.eye(3) - fields["transition"], fields["transition_offset"]),
    }
    close(
        make_lds(fields, initial_mean=None, initial_cov=Stationary()).log_likelihood(y),
        oracles.kalman(fields | solved, y).log_likelihood,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "m", "diagonal", "steps"),
    [(2, 1, True, 1201), (3, 10, True, 1100), (2, 9, False, 150), (21, 9, True, 211)],
    ids=["small", "information form", "information form, correlated", "blocks"],
)
def test_long_series_with_steady_stretches_between_gaps(n, m, diagonal, steps):
    rng = np.random.default_rng(3)
    fields = random_fields(rng, n, m, diagonal=diagonal)
    model = make_lds(fields, diagonal)
    complete = rng.normal(size=(steps, m))
    y = complete.copy()
    y[steps // 2 : steps // 2 + 9] = with_gaps(rng, y[:9], 0.7)
    matches_oracle(model, y, oracles.kalman(fields, y, information_form=m > n))
    matches_oracle(model, complete, oracles.kalman(fields, complete), filtering=False)


@pytest.mark.slow
def test_parallel_in_time():
    rng = np.random.default_rng(4)
    fields = random_fields(rng, 3, 2, steps=150)
    y = with_gaps(rng, rng.normal(size=(150, 2)))
    matches_oracle(make_lds(fields), y, oracles.kalman(fields, y), parallel=True)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["plain", "diffuse"])
def test_batches_match_single_sequences(start):
    rng = np.random.default_rng(5)
    model = make_lds(random_fields(rng, 2, 2), **({"initial_cov": Diffuse()} if start == "diffuse" else {}))
    complete = rng.normal(size=(139, 13, 2))
    for batch in (complete, with_gaps(rng, complete)):
        smoothed = model.smooth(batch)
        for row in (0, 70, 138):
            trees_close(smoothed[row], model.smooth(batch[row]))
    lengths = np.array([13, 1, 6])
    padded = np.where((np.arange(13) < lengths[:, None])[..., None], complete[:3], np.inf)
    listed, filtered = (
        model.filter([y[:n] for y, n in zip(complete, lengths, strict=False)]),
        model.filter(padded, lengths=lengths),
    )
    for row, length in enumerate(lengths):
        alone = model.filter(complete[row, :length])
        close(listed.mean[row], alone.mean)
        close(filtered.cov[row, :length], alone.cov)
        close(listed[row].state.mean, alone.mean[-1])
        assert not filtered.mean[row, length:].any()


@pytest.mark.slow
@pytest.mark.parametrize("sequences", [3, pytest.param(301, marks=pytest.mark.slow)])
def test_a_batch_without_gaps_holds_its_covariances_once(sequences):
    rng = np.random.default_rng(7)
    model, batch = make_lds(random_fields(rng, 2, 1)), rng.normal(size=(sequences, 64, 1))
    first = model.filter(batch[:, :32])
    rest, whole = model.filter(batch[:, 32:], start=first), model.filter(batch)
    assert np.shares_memory(whole.cov[0], whole.cov[-1])
    for row in (0, sequences // 2, sequences - 1):
        alone = model.filter(batch[row])
        trees_close(whole[row], alone)
        close(rest.mean[row], alone.mean[32:])
        close(rest.cov[row], alone.cov[32:])


@pytest.mark.slow
@pytest.mark.parametrize("spoilt", [0, 4])
def test_a_sequence_that_overflows_leaves_the_rest_of_a_large_batch_alone(spoilt):
    model, others = LDS(0, 1, 0.9, 1, 0.5, 0.1), np.arange(5) != spoilt
    batch = np.random.default_rng(0).normal(size=(5, 4096, 1)).astype(np.float32)
    expected = model.smooth(batch)
    batch[spoilt, 100:103] = np.finfo(np.float32).min
    jax.tree.map(lambda a, b: close(a[others], b[others], 1e-3), model.smooth(batch), expected)


def test_padding_does_not_overflow_under_an_explosive_transition(x64):
    model, y = LDS(0, 1, 3.0, 1, 1, 1), jax.numpy.ones((2, 1000, 1))
    close(model.smooth(y, lengths=[3, 1000]).mean[0, :3], model.smooth(np.ones(3)).mean)


def test_innovations_and_gains():
    rng = np.random.default_rng(6)
    fields = random_fields(rng, 3, 2)
    y = with_gaps(rng, rng.normal(size=(20, 2)))
    found, expected, C = make_lds(fields).innovations(y), oracles.kalman(fields, y), fields["emission"]
    close(found.gain, expected.gain)
    close(found.value, y - expected.predicted_mean @ C.T - fields["emission_offset"])
    close(found.cov, C @ expected.predicted_cov @ C.T + fields["emission_cov"])
    whole = ~np.isnan(y).any(1)
    close(
        found.standardized[whole],
        np.linalg.solve(np.linalg.cholesky(found.cov[whole]), found.value[whole, :, None])[..., 0],
    )
    np.testing.assert_array_equal(np.isnan(found.standardized), np.isnan(y))


@pytest.mark.slow
def test_samples_have_the_moments_of_the_prior_and_the_posterior(x64):
    rng = np.random.default_rng(7)
    fields = random_fields(rng, 2, 2) | {"transition_cov": random_cov(rng, 2, rank=1)}
    model, y, keys = (
        make_lds(fields),
        with_gaps(rng, rng.normal(size=(4, 2))),
        jax.random.split(jax.random.key(0), 40_000),
    )
    states, observations = jax.vmap(lambda key: model.sample(key, 4))(keys)
    posterior = jax.vmap(lambda key: model.sample_posterior(key, y))(keys)
    for draws, expected in ((states, oracles.dense(fields, y * np.nan)), (posterior, oracles.dense(fields, y))):
        error = np.asarray(draws) - expected.mean
        close(error.mean(0), 0 * expected.mean, 0.03)
        close(np.einsum("bti,btj->tij", error, error) / len(keys), expected.cov, 0.03)
        close(np.einsum("bti,btj->tij", error[:, 1:], error[:, :-1]) / len(keys), expected.cross_cov, 0.04)
    close(np.cov((observations - states @ fields["emission"].T)[:, 2].T), fields["emission_cov"], 0.03)


def test_agrees_with_statsmodels():
    rng = np.random.default_rng(8)
    fields, y = random_fields(rng, 3, 2), with_gaps(rng, rng.normal(size=(20, 2)))
    peer = MLEModel(
        y,
        k_states=3,
        initialization="known",
        initial_state=fields["initial_mean"],
        initial_state_cov=fields["initial_cov"],
    )
    names = ("transition", "state_cov", "design", "obs_cov", "state_intercept", "obs_intercept")
    for name, value in zip(names, list(fields.values())[2:], strict=True):
        peer[name] = value
    peer["selection"] = np.eye(3)
    expected, found = peer.ssm.smooth(), make_lds(fields).smooth(y)
    close(found.log_likelihood, expected.llf)
    close(found.mean, expected.smoothed_state.T)


def test_nile_published_values():
    y, model = datasets.nile().values, LDS(0, Diffuse(), 1, 1469.1, 1, 15099)
    smoothed = model.smooth(y)
    assert smoothed.log_likelihood == pytest.approx(-633.4645636, abs=1e-7)
    assert smoothed.mean[[0, -1], 0] == pytest.approx([1111.668319, 798.370293], abs=1e-6)
    assert smoothed.cov[-1, 0, 0] == pytest.approx(4032.157942, abs=1e-6)
    assert model.replace(initial_cov=1e7).log_likelihood(y) == pytest.approx(-641.5855785, abs=1e-7)


def test_co2_likelihood():
    model = LDS([316, 0], Diagonal([100, 1]), [[1, 1], [0, 1]], Diagonal([0.02, 0.01]), [[1, 0]], 0.07)
    assert model.log_likelihood(datasets.co2().values) == pytest.approx(-1481.813145, abs=1e-5)


def test_a_stable_diffuse_state_stays_flat_through_a_long_gap(dtype):
    model, y = LDS(0, Diffuse(), 0.5, 1, 1, 1), np.concatenate([np.full((40, 1), np.nan), Y]).astype(dtype)
    late, early = model.filter(y), model.filter(Y)
    assert np.isinf(late.cov[:40]).all()
    close(late.mean[40:], early.mean, TOLERANCE[dtype])
    close([late.log_likelihood, model.log_likelihood(y)], [early.log_likelihood + 40 * np.log(2)] * 2, TOLERANCE[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("sequences", [1, 3], ids=["steady state", "batched"])
def test_random_scales_on_long_series(sequences):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        fields, z, x = random_fields(rng, 2, 1), 10 ** rng.uniform(-8, 8, 2), 10 ** rng.uniform(-8, 8, 1)
        y = rng.normal(size=(sequences, 1201, 1))
        y[:, 600:620] = with_gaps(rng, y[:, 600:620], 0.5 * (seed % 2))
        expected, model = oracles.kalman(fields, y[-1]), make_lds(in_units(fields, z, x))
        found = model.smooth(x * y)[-1]
        close(found.log_likelihood + np.log(x[0]) * np.isfinite(y[-1]).sum(), expected.log_likelihood)
        close(found.mean / z, expected.mean)
        close(found.cov / np.outer(z, z), expected.cov)


def test_smoothed_variances_inside_a_long_gap(dtype):
    y = np.random.default_rng(0).normal(size=(120, 1)).astype(dtype)
    y[10:110] = np.nan
    smoothed = LDS(**BASE).smooth(y)
    assert smoothed.cov.dtype == smoothed.log_likelihood.dtype == dtype
    close(smoothed.cov[:, 0, 0] / oracles.kalman(BASE, y).cov[:, 0, 0], np.ones(120), TOLERANCE[dtype])


def seasonal_fields(period, noise):
    """A trend and dummy seasonal effects."""
    n = period + 1
    transition = np.eye(n, k=-1)
    transition[:3] = 0
    transition[:2, :2], transition[2, 2:] = BASE["transition"], -1
    noises = np.diag([0.1, 0.01, 0.05, *[0] * (n - 3)])
    emission = np.eye(n)[:1] + np.eye(n)[2]
    return dict(zip(BASE, [np.zeros(n), np.eye(n), transition, noises, emission, noise * np.eye(1)], strict=True))


@pytest.mark.parametrize("sequences", [1, 17])
def test_known_zeros_in_the_transition(sequences):
    rng, fields = np.random.default_rng(9), seasonal_fields(10, 0.5)
    y = with_gaps(rng, rng.normal(size=(sequences, 83, 1)), 0.1)
    expected, found = oracles.kalman(fields, y[-1]), LDS(**fields).smooth(y)[-1]
    for name in ("log_likelihood", "mean", "cov", "cross_cov"):
        close(getattr(found, name), getattr(expected, name))


def test_the_steady_state_when_the_data_determines_some_states_exactly():
    transition = np.vstack([[0.5, 0.3, -0.2, 0.7], np.eye(4)[:2], np.zeros(4)])  # an ARMA(3, 1)
    shock = np.array([1.0, 0, 0, 1])
    fields = dict(zip(BASE, [np.zeros(4), np.eye(4), transition, np.outer(shock, shock), np.eye(1, 4), 0], strict=True))
    y = np.random.default_rng(10).normal(size=(1531, 1))
    peer = MLEModel(y, 4, initialization="known", initial_state=np.zeros(4), initial_state_cov=np.eye(4), tolerance=0)
    peer["transition"], peer["state_cov"], peer["design"] = transition, fields["transition_cov"], fields["emission"]
    peer["selection"] = np.eye(4)
    expected, found = peer.ssm.smooth(), LDS(**fields).smooth(y)
    close(found.log_likelihood, expected.llf)
    close(found.mean, expected.smoothed_state.T)
    close(found.cov, expected.smoothed_state_cov.T)


@pytest.mark.parametrize(
    ("steps", "width"), [(1201, 1), (1216, 1), slow(1201, 1e5)], ids=["prime", "round", "wide prior"]
)
def test_a_smoother_that_finds_its_segments_again(steps, width):
    rng = np.random.default_rng(11)
    fields = random_fields(rng, 15, 4, diagonal=True)
    fields["initial_cov"] *= width
    y = rng.normal(size=(1, steps, 4))
    y[0, 500:530] = with_gaps(rng, y[0, :30], 0.5)
    expected, found = oracles.kalman(fields, y[0]), make_lds(fields, diagonal=True).smooth(y)[0]
    close(found.log_likelihood, expected.log_likelihood)
    for name in ("mean", "cov", "cross_cov"):  # the reference loses digits while the prior is wide
        close(getattr(found, name)[10:], getattr(expected, name)[10:])


@pytest.mark.slow
def test_parallel_in_time_when_the_past_is_never_forgotten():
    fields = BASE | {"transition": np.eye(2), "transition_cov": np.diag([0.1, 0]), "emission": np.eye(2)}
    fields["emission_cov"] = 10 * np.eye(2)
    y = np.random.default_rng(12).normal(size=(1021, 2))
    matches_oracle(LDS(**fields), y, oracles.kalman(fields, y), filtering=False, parallel=True)


def test_log_likelihoods_of_a_batch_with_gaps_and_many_states():
    rng = np.random.default_rng(20)
    fields, y = random_fields(rng, 14, 4), with_gaps(rng, rng.normal(size=(17, 20, 4)))
    close(LDS(**fields).log_likelihood(y), [oracles.kalman(fields, sequence).log_likelihood for sequence in y])
