"""Fits on inputs where other libraries go wrong."""

import dataclasses
import pickle
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracles
import pytest
from helpers import close, gaussian_hmm, make_lds, random_fields, trees_close, unit_gaussian, with_gaps
from scipy.stats import norm

import jaxssm
from jaxssm import (
    HMM,
    LDS,
    Diffuse,
    FitWarning,
    Parameterized,
    Stationary,
    datasets,
    em_step,
    emissions,
    fit,
    priors,
    transitions,
)
from jaxssm.components import Level, Noise
from jaxssm.learn import driver

NILE = datasets.nile().values
LOCAL_LEVEL, FIXED = LDS(0, Diffuse(), 1, 1e4, 1, 1e4), ["transition", "emission"]
STICKY = np.array([[0.9, 0.1], [0.1, 0.9]])
START = HMM([0.5, 0.5], STICKY, unit_gaussian([1, 2]))
TWO_LEVELS = HMM([0.5, 0.5], STICKY, unit_gaussian([0, 4])).sample(0, 500)[1]
METHODS = ["auto", "em", "lbfgs"]


def variances(model):
    return [model.emission_cov.item(), model.transition_cov.item()]


def never_falls(history, dtype=np.float64):
    assert np.isfinite(history).all() and np.diff(history).min() > -30 * np.finfo(dtype).eps * np.abs(history).max()


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-6, 1, 1e3, 1e6])
def test_nile_optimum_in_any_units_without_a_start(scale):
    gappy = NILE.copy()
    gappy[20:40] = gappy[60:80] = np.nan
    for y, expected in ((NILE, [15098.52, 1469.18]), (gappy, [17899.8, 685.8])):
        result = fit(Level(), scale * y)
        assert result.converged
        assert np.array([result.model.noise.variance, result.model.level.variance]) / scale**2 == pytest.approx(
            expected, rel=1e-4
        )


@pytest.mark.parametrize("method", ["auto", "lbfgs"])
@pytest.mark.parametrize("start", [(1, 1), (1e16, 1e16), (1e-4, 1e10), (1e10, 1e-4)])
def test_nile_optimum_from_starts_in_the_wrong_units(method, start):
    result = fit(
        LOCAL_LEVEL.replace(transition_cov=start[0], emission_cov=start[1]), 1e3 * NILE, method=method, frozen=FIXED
    )
    assert result.converged and variances(result.model) == pytest.approx([15098.52e6, 1469.18e6], rel=1e-4)


@pytest.mark.slow
def test_all_methods_agree_and_auto_needs_few_passes():
    results = [
        fit(LOCAL_LEVEL, NILE, method=method, frozen=FIXED)
        for method in ["auto", "em", optax.adam(0.05), optax.lbfgs()]
    ]
    for result in results:
        assert result.converged and variances(result.model) == pytest.approx([15098.52, 1469.18], rel=2e-3)
        close(result.history[0], LOCAL_LEVEL.log_likelihood(NILE))
        close(result.log_likelihood, result.model.log_likelihood(NILE), 1e-12)
    assert results[0].passes < results[1].passes / 8


def test_slow_em_is_not_called_converged():
    with pytest.warns(FitWarning, match="did not converge"):
        assert not fit(LOCAL_LEVEL.replace(transition_cov=1e-6), NILE, method="em", frozen=FIXED).converged


def test_em_finishes_an_easy_hmm_by_itself():
    quick, thorough = fit(START, TWO_LEVELS), fit(START, TWO_LEVELS, method="lbfgs")
    assert quick.converged and quick.passes == len(quick.history)
    assert quick.log_likelihood == pytest.approx(thorough.log_likelihood, abs=1e-6)


@pytest.mark.parametrize("tiny", [1e-14, 1e-200])
def test_a_tiny_probability_that_ought_to_grow_is_not_taken_for_a_maximum(tiny):
    y = np.r_[1.5, TWO_LEVELS[TWO_LEVELS.ravel() > 3.5].ravel()[:5], TWO_LEVELS.ravel()]
    best = fit(START, y)
    wrong_start = np.where(best.model.initial > 0.5, tiny, 1 - tiny)
    result = fit(best.model.replace(initial=wrong_start), y)
    assert result.converged and result.log_likelihood == pytest.approx(best.log_likelihood, abs=1e-6)


@pytest.mark.slow
def test_states_that_start_almost_alike_are_parted():
    y = np.repeat([0, 1] * 5, 30)
    y[::7] = 1 - y[::7]
    uniform = np.full((2, 2), 0.5)
    apart, alike = (
        fit(HMM(uniform[0], uniform, emissions.Categorical([[0.5, 0.5], [0.5 + gap, 0.5 - gap]])), y)
        for gap in (0.3, 1e-5)
    )
    assert alike.converged and alike.log_likelihood == pytest.approx(apart.log_likelihood, abs=1e-5)


def test_a_variance_whose_optimum_is_zero():
    y = np.random.default_rng(1).normal(size=100)
    result = fit(Level(), y)
    assert result.converged and result.model.level.variance < 1e-9
    assert result.model.noise.variance == pytest.approx(y.var(ddof=1), rel=1e-5)
    with pytest.warns(FitWarning, match="level.variance .at a boundary"):
        errors = result.standard_errors()
    assert np.isnan(errors.level.variance) and errors.noise.variance == pytest.approx(
        y.var(ddof=1) * np.sqrt(2 / 99), rel=1e-4
    )


@pytest.mark.parametrize("method", METHODS)
def test_units_and_origin_of_an_hmm(method):
    reference = fit(HMM.from_data(TWO_LEVELS, 2), TWO_LEVELS, method=method).model
    for scale, shift in ((1e-4, 0), (1e3, 0), (1, 1e4)):
        y = TWO_LEVELS * scale + shift
        model = fit(HMM.from_data(y, 2), y, method=method).model
        close((model.emission.mean - shift) / scale, reference.emission.mean, 1e-5)
        close(model.emission.cov / scale**2, reference.emission.cov, 1e-4)
        close(model.transition, reference.transition, 1e-5)


@pytest.mark.slow
def test_units_and_origin_of_an_lds():
    y = LDS([0, 0], np.eye(2), [[0.8, 0.3], [-0.3, 0.8]], np.eye(2), [[1, 0], [1, 1], [0, 2]], np.eye(3)).sample(
        0, 300
    )[1]
    reference = fit(LDS.from_data(y, 2), y)
    for scale, shift in (([1e-4, 1, 1e3], 0), ([1, 1, 1], 1e4)):
        moved = y * scale + shift
        result = fit(LDS.from_data(moved, 2), moved)
        assert result.converged and result.log_likelihood + 300 * np.log(scale).sum() == pytest.approx(
            reference.log_likelihood, abs=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_empty_state(method):
    with pytest.warns(FitWarning, match="state 2 is empty"):
        result = fit(
            HMM(np.full(3, 1 / 3), np.full((3, 3), 1 / 3), unit_gaussian([0, 4, 100])), TWO_LEVELS, method=method
        )
    assert result.converged and "state 2" in result.summary()
    close(
        [result.model.emission.mean[2, 0], result.model.emission.cov.values[2, 0], *result.model.transition[2]],
        [100, 1, 1 / 3, 1 / 3, 1 / 3],
    )


def test_state_seen_only_at_the_last_step():
    model, _ = em_step(HMM([0.5, 0.5], STICKY, unit_gaussian([0, 100])), [0.3, -1, 0.5, 100])
    close(model.transition, [[2 / 3, 1 / 3], STICKY[1]])


@pytest.mark.parametrize("method", ["auto", "em"])
@pytest.mark.slow
def test_stuck_sensor_and_constant_channel(method, dtype):
    stuck = np.where(np.arange(500)[:, None] // 50 % 2, TWO_LEVELS, 7.3).astype(dtype)
    with pytest.warns(FitWarning, match="variance of state 1, channel 0"):
        result = fit(HMM([0.5, 0.5], STICKY, unit_gaussian([2, 7])), stuck, method=method)
    assert np.isfinite(result.log_likelihood) and result.converged
    constant = np.hstack([TWO_LEVELS, np.full((500, 1), 3.0)]).astype(dtype)
    for start in (HMM.from_data(constant, 2), LDS.from_data(constant, 1, diagonal=True)):
        with pytest.warns(FitWarning) as caught:
            assert np.isfinite(fit(start, constant, method=method, max_iter=200).log_likelihood)
        assert any("channel 1" in str(warning.message) for warning in caught)


@pytest.mark.filterwarnings("ignore:the fit did not converge")
@pytest.mark.parametrize("method", [*METHODS, optax.adam(0.05)])
def test_structural_zeros_and_frozen_entries(method):
    start = HMM([0.6, 0.4, 0], [[0.8, 0.2, 0], [0.3, 0.5, 0.2], [0, 0.5, 0.5]], unit_gaussian([0, 2, 4]))
    frozen = {"transition": np.eye(3, k=-1, dtype=bool), "emission.mean": [[True], [False], [False]]}
    result = fit(start, TWO_LEVELS, method=method, frozen=frozen, max_iter=50)
    model = result.model
    assert model.initial[2] == model.transition[0, 2] == model.transition[2, 0] == model.emission.mean[0, 0] == 0
    assert model.transition[1, 0] == 0.3 and result.log_likelihood > result.history[0]
    close(model.transition.sum(1), np.ones(3), 1e-12)
    assert result.num_parameters == 1 + 2 + 2 + 3 and result.bic == pytest.approx(
        8 * np.log(500) - 2 * result.log_likelihood
    )


@pytest.mark.slow
def test_initial_covariance_from_several_sequences_far_from_zero(dtype):
    truth = LDS([1e3, -2e3], np.eye(2), np.eye(2), np.eye(2), np.eye(2), np.eye(2))
    batch = np.stack([truth.sample(seed, 20)[1] for seed in range(8)]).astype(dtype)
    model, _ = em_step(truth.replace(initial_mean=[990, -1990]), batch)
    smoothed = truth.replace(initial_mean=[990, -1990]).smooth(batch.astype(float))
    close(model.initial_cov, smoothed.cov[0, 0] + np.cov(smoothed.mean[:, 0].T, bias=True), 1e-3)


@pytest.mark.filterwarnings("ignore::jaxssm.FitWarning")
@pytest.mark.parametrize("family", ["100 channels", "100 states"])
@pytest.mark.slow
def test_long_runs(family, dtype):
    rng = np.random.default_rng(2)
    truth = (
        make_lds(random_fields(rng, 2, 100, diagonal=True), True)
        if family == "100 channels"
        else gaussian_hmm(rng, 100, 1)
    )
    y = with_gaps(rng, truth.sample(0, 128 if family == "100 channels" else 1024)[1], 0.05).astype(dtype)
    result = fit(truth, y, method="em", max_iter=500, tol=0)
    assert len(result.history) == 501
    never_falls(result.history, dtype)


def test_frozen_mean_and_free_covariance():
    model, _ = em_step(START, TWO_LEVELS, frozen=["emission.mean"])
    weights = oracles.forward_backward(START.initial, STICKY, norm.logpdf(TWO_LEVELS, [1, 2])).probs
    close(model.emission.cov.values[:, 0], (weights * (TWO_LEVELS - [1, 2]) ** 2).sum(0) / weights.sum(0))


def test_lds_m_step_is_the_textbook_s():
    rng = np.random.default_rng(3)
    fields, y, inputs = random_fields(rng, 2, 3, inputs=1), rng.normal(size=(40, 3)), rng.normal(size=(40, 1))
    s, (model, _) = oracles.kalman(fields, y, inputs), em_step(make_lds(fields), y, inputs)
    current = np.hstack([s.mean, np.ones((40, 1)), inputs])
    earlier = np.hstack([s.mean[:-1], current[1:, 2:]])
    for side, x, target, cov, cross, own in (
        ("transition", earlier, s.mean[1:], s.cov[:-1].sum(0), s.cross_cov.sum(0), s.cov[1:].sum(0)),
        ("emission", current, y, s.cov.sum(0), np.zeros((3, 2)), 0),
    ):
        yx = target.T @ x + np.pad(cross, ((0, 0), (0, 2)))
        weights = yx @ np.linalg.inv(x.T @ x + np.pad(cov, (0, 2)))
        close(np.column_stack([getattr(model, side + suffix) for suffix in ("", "_offset", "_input")]), weights)
        close(getattr(model, f"{side}_cov"), (target.T @ target + own - weights @ yx.T) / len(x))
    close(model.initial_cov, s.cov[0])


@pytest.mark.filterwarnings("ignore:the fit did not converge")
@pytest.mark.parametrize("case", ["entries", "covariance entries", "stationary"])
@pytest.mark.slow
def test_constrained_em_climbs_and_stops_where_the_gradient_does(case):
    rng = np.random.default_rng(4)
    start = make_lds(
        random_fields(rng, 2, 3) | {"transition_offset": None},
        **({"initial_cov": Stationary()} if case == "stationary" else {}),
    )
    y = with_gaps(rng, start.sample(0, 300)[1], 0.1)
    frozen = {
        "initial_mean": True,
        "emission": np.array([[1, 1], [1, 1], [0, 0]], bool),
        "transition_cov": case == "entries",
    }
    frozen |= {"emission_cov": ~np.eye(3, dtype=bool)} if case == "covariance entries" else {}
    frozen |= {} if case == "stationary" else {"initial_cov": True}
    never_falls(fit(start, y, method="em", frozen=frozen, max_iter=20).history)
    best = fit(start, y, frozen=frozen)
    again = fit(best.model, y, method="em", frozen=frozen, max_iter=20)
    assert best.converged and again.log_likelihood == pytest.approx(best.log_likelihood, abs=1e-6)
    np.testing.assert_array_equal(again.model.emission[frozen["emission"]], start.emission[frozen["emission"]])


@pytest.mark.parametrize("method", [*METHODS, optax.adam(0.01)])
def test_out_of_iterations(method):
    with pytest.warns(FitWarning, match="max_iter"):
        result = fit(START, TWO_LEVELS, method=method, max_iter=2)
    assert not result.converged and result.status == "max_iter" and len(result.history) == 3


@pytest.mark.filterwarnings("ignore:the fit did not converge")
@pytest.mark.parametrize("method", ["auto", "em", "adam"])
def test_a_second_fit_compiles_nothing(method, count_compilations):
    def run(y, **options):
        return fit(START, y, method=optax.adam(0.01) if method == "adam" else method, **options)

    run(TWO_LEVELS)
    with count_compilations() as compilations:
        run(TWO_LEVELS[::-1] + 0.5, max_iter=77, tol=1e-5)
    assert not compilations


def test_priors_in_closed_form():
    prior = {"transition": priors.Sticky(30, 2), "emission": priors.NormalInverseWishart([1.0], 5, [[2.0]], 4)}
    model, _ = em_step(START, TWO_LEVELS, prior=prior)
    expected = oracles.forward_backward(START.initial, STICKY, norm.logpdf(TWO_LEVELS, [1, 2]))
    counts, weights = expected.pair_probs.sum(0) + 1 + 30 * np.eye(2), expected.probs
    mean = ((weights * TWO_LEVELS).sum(0) + 5) / (weights.sum(0) + 5)
    close(model.transition, counts / counts.sum(1, keepdims=True))
    close(model.emission.mean[:, 0], mean)
    close(
        model.emission.cov.values[:, 0],
        ((weights * (TWO_LEVELS - mean) ** 2).sum(0) + 5 * (mean - 1) ** 2 + 2) / (weights.sum(0) + 7),
    )


@pytest.mark.slow
def test_any_log_prior_equals_the_conjugate_one():
    start = HMM([0.5, 0.5], STICKY, emissions.Poisson([2, 6]))
    y = start.sample(0, 100)[1]

    def log_prior(model):
        return jnp.sum(19 * jnp.log(model.emission.rate) - 5 * model.emission.rate)

    reference = fit(start, y, prior={"emission.rate": priors.Gamma(20, 5)}, frozen=["initial"])
    for method in ("em", "auto"):
        result = fit(start, y, prior=log_prior, method=method, frozen=["initial"])
        trees_close(result.model, reference.model, 1e-4)
        close(result.log_likelihood, result.model.log_likelihood(y))


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Normal:
    mean: float
    log_sd: float

    def log_likelihood(self, y):
        return jax.scipy.stats.norm.logpdf(y, self.mean, jnp.exp(self.log_sd)).sum()


def test_a_model_of_one_s_own():
    result, sd = fit(Normal(0, 0), [NILE[:70], NILE[70:]]), NILE.std()
    assert result.converged and result.aic == pytest.approx(4 - 2 * norm.logpdf(NILE, NILE.mean(), sd).sum())
    close(jax.tree.leaves(result.standard_errors()), [sd / 10, 1 / np.sqrt(200)], 1e-5)
    assert fit(Normal(900.0, 0.0), NILE, frozen=["mean"]).model.mean == 900


def test_a_function_of_parameters_and_the_delta_method():
    result = fit(
        Parameterized(lambda p: Level(jnp.exp(p["level"])) + Noise(jnp.exp(p["noise"])), {"level": 0, "noise": 0}), NILE
    )
    natural = fit(Level(), NILE)
    assert result.log_likelihood == pytest.approx(natural.log_likelihood, abs=1e-7) and result.aic == pytest.approx(
        natural.aic
    )
    close(
        result.standard_errors().params["level"] * result.model.level.variance,
        natural.standard_errors().level.variance,
        1e-4,
    )
    close(result.model.smooth(NILE).mean, natural.model.smooth(NILE).mean, 1e-5)


@pytest.mark.slow
def test_standard_errors_of_probabilities_and_unidentified_parameters():
    y = HMM([1, 0], STICKY, emissions.Categorical(np.eye(2))).sample(0, 500)[1]
    result = fit(HMM([1, 0], STICKY, emissions.Categorical(np.eye(2))), y)
    p, visits = result.model.transition, np.bincount(y[:-1, 0])
    close(result.standard_errors().transition, np.sqrt(p * (1 - p) / visits[:, None]), 1e-5)

    result = fit(LOCAL_LEVEL.replace(initial_cov=0, initial_mean=1e3), NILE, frozen=["transition"])
    with pytest.warns(FitWarning, match=r"emission \(not identified"):
        errors = result.standard_errors()
    assert np.isnan(errors.transition_cov) and errors.emission_cov > 0 and errors.transition == 0


@pytest.mark.slow
def test_restarts_rescue_a_bad_start():
    y = HMM(np.full(3, 1 / 3), jaxssm.transitions.banded(3, 2, 2), unit_gaussian([0, 8, 40])).sample(0, 300)[1]
    result = fit(HMM(np.full(3, 1 / 3), np.full((3, 3), 1 / 3), unit_gaussian([39.5, 4, 40.5])), y, restarts=4)
    assert len(result.restart_log_likelihoods) == 5 and result.log_likelihood > result.restart_log_likelihoods[0] + 50
    close(result.model.emission.mean[:, 0], [0, 8, 40], 0.02)
    assert np.ptp(fit(Level(), NILE, restarts=2).restart_log_likelihoods) < 1e-6


@pytest.mark.slow
def test_starts_are_reproducible_from_gappy_ragged_data():
    rng = np.random.default_rng(5)
    sequences = [with_gaps(rng, TWO_LEVELS[start:end]) for start, end in ((0, 300), (300, 301), (301, 500))]
    first, second = (HMM.from_data(sequences, 2, cov="diagonal") for _ in range(2))
    trees_close(first, second, 0)
    close(first.emission.mean[:, 0], [0, 4], 0.1)


@pytest.mark.parametrize("method", ["em", optax.adam(0.03)])
@pytest.mark.slow
def test_mini_batches(method):
    batch = HMM([0.5, 0.5], STICKY, unit_gaussian([0, 4])).sample(1, 8000)[1].reshape(200, 40, 1)
    result = fit(START, batch, method=method, batch_size=16, max_iter=300)
    assert result.log_likelihood == pytest.approx(result.model.log_likelihood(batch).sum())
    assert result.log_likelihood > fit(START, batch).log_likelihood - 15


def test_interrupt_keeps_the_best_model_so_far(monkeypatch):
    stretch, calls = driver._stretch, []

    def interrupted(*args):
        calls.append(args)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return stretch(*args)

    monkeypatch.setattr(driver, "_stretch", interrupted)
    with pytest.warns(FitWarning, match="interrupted"):
        result = fit(LOCAL_LEVEL, NILE, method="em", frozen=FIXED, tol=0)
    assert result.status == "interrupted" and result.iterations > 100
    close(result.model.log_likelihood(NILE), result.history.max(), 1e-12)


def test_progress_is_quiet_without_a_terminal(capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        fit(LOCAL_LEVEL, NILE, method="em", frozen=FIXED)
    assert capsys.readouterr().err == ""
    fit(LOCAL_LEVEL, NILE, method="em", frozen=FIXED, progress=True)
    assert "objective" in capsys.readouterr().err


@pytest.mark.parametrize("means", [[0, 3, 6], [0, 3, 0]])
@pytest.mark.slow
def test_a_left_to_right_start_follows_time(means):
    y = np.repeat(means, [500, 1500, 4000]) + np.random.default_rng(0).normal(size=6000)
    start = HMM.from_data(y, 3, initial=[1, 0, 0], transition=jaxssm.transitions.left_to_right(3))
    close(start.emission.mean[:, 0], means, 0.05)


@pytest.mark.slow
def test_a_start_follows_known_states():
    labels = np.where(np.abs(TWO_LEVELS - 2) > 4, TWO_LEVELS < 2, np.nan)
    start = HMM.from_data(np.hstack([TWO_LEVELS, labels]), 2, [emissions.Gaussian, emissions.KnownState])
    close(start.emission.families[0].mean[:, 0], [4, 0], 0.1)


@pytest.mark.slow
def test_endings_that_are_no_maximum_say_so():
    for start, y, method, reason in (
        (
            HMM([0.5, 0.5], np.full((2, 2), 0.5), unit_gaussian([1, 1])),
            TWO_LEVELS,
            "em",
            "states 0 and 1 are identical",
        ),
        (LOCAL_LEVEL, NILE, "auto", "Freeze emission"),
    ):
        with pytest.warns(FitWarning):
            result = fit(start, y, method=method, max_iter=50)
        assert not result.converged and reason in result.notes[0]


def test_a_result_survives_pickling():
    result = fit(Level(), NILE)
    assert pickle.loads(pickle.dumps(result)).summary() == result.summary()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxssm.FitWarning")
@pytest.mark.parametrize("method", ["em", "lbfgs"])
def test_a_banded_chain_learns_as_a_dense_one_does(method, monkeypatch):
    truth = HMM(np.full(40, 1 / 40), transitions.banded(40, stay=0.6), unit_gaussian(np.arange(40)))
    y, start = truth.sample(0, 300)[1], truth.replace(transition=transitions.banded(40, stay=0.3))
    options = {"method": method, "frozen": "emission", "max_iter": 5, "restarts": 2}
    banded = fit(start, y, **options)
    monkeypatch.setattr(HMM, "_lasting_pattern", lambda *_: None)
    dense = fit(start, y, **options)
    close(banded.restart_log_likelihoods, dense.restart_log_likelihoods)
    trees_close(banded.model, dense.model, 1e-6)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::jaxssm.FitWarning")
@pytest.mark.parametrize("form", ["free", "frozen", "parameterized"])
def test_a_fit_relies_only_on_the_zeros_that_it_keeps(form):
    n, transition = 10, 0.8 * np.eye(10, k=-1)
    start = LDS(np.zeros(n), np.eye(n), transition, np.eye(n), np.eye(n)[:2], np.eye(2))
    y = start.replace(transition=transition + 0.1 * np.eye(n)).sample(0, 200)[1]
    if form == "parameterized":
        result = fit(Parameterized(lambda p: start.replace(transition=transition + p * np.eye(n)), 0.0), y, max_iter=3)
    else:
        result = fit(start, y, frozen={"transition": (transition == 0) & (form == "frozen")}, max_iter=3)
    assert (np.count_nonzero(result.model.transition) == n - 1) == (form == "frozen")
    close(result.log_likelihood, result.model.log_likelihood(y))


@pytest.mark.slow
def test_em_steps_from_a_sparse_start_share_one_compilation(count_compilations, x64):
    start = LDS(np.zeros(10), np.eye(10), 0.8 * np.eye(10, k=-1), np.eye(10), np.eye(2, 10), np.eye(2))
    y, frozen = start.sample(0, 50)[1], {"transition": start.transition == 0}
    stepped, log_likelihood = em_step(start, y)
    with count_compilations() as compilations:
        em_step(stepped, y)
    assert not compilations
    sparse = start.replace(transition=jnp.asarray(start.transition))
    close(jax.jit(lambda C: em_step(sparse.replace(emission=C), y, frozen=frozen)[1])(start.emission), log_likelihood)
