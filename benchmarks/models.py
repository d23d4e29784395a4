"""Each model's log-likelihood beside the fastest peer that has it."""

import hmmlearn.hmm
import numpy as np
import statsmodels.api as sm
from dynamax import hidden_markov_model as dynamax
from statsmodels.tsa.statespace.initialization import Initialization
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

import jaxssm
from benchmarks.kalman import in_statsmodels
from benchmarks.timing import Contest, Job, compare, compiled, summarize, table
from jaxssm import HMM, Spherical, Tied, emissions
from jaxssm.components import ARIMA, Cycle, Level, Noise, Regression, Seasonal, Trend
from jaxssm.transitions import Logistic, banded

K, M, U, STEPS = 4, 3, 2, 20_000
RNG = np.random.default_rng(0)
INITIAL, TRANSITION = np.full(K, 1 / K), banded(K, K, K)
MEAN, WEIGHTS, POSITIVE = RNG.normal(size=(K, M)), 0.3 * RNG.normal(size=(K, M, U)), RNG.uniform(1, 5, (K, M))
COV, PROBS, INPUTS = 0.7 * np.eye(M) + 0.3, RNG.dirichlet(np.ones(M), K), RNG.normal(size=(STEPS, U))
COVS, LAGGED, MIXED = np.stack([COV] * K), 0.2 * RNG.normal(size=(K, M, M)), RNG.normal(size=(K, 2, M))


def with_dynamax(peer, change=lambda y, inputs: (y, inputs), **values):
    def job(y, inputs):
        parameters, _ = peer.initialize(
            initial_probs=INITIAL, transition_matrix=TRANSITION, **{f"emission_{k}": v for k, v in values.items()}
        )
        return compiled(peer.marginal_log_prob, parameters, *change(y, inputs))

    return {"dynamax": job}


def with_hmmlearn(cls, options=None, **values):
    def job(y, inputs):
        peer = cls(K, implementation="scaling", **options or {})
        for name, value in (values | {"startprob": INITIAL, "transmat": TRANSITION}).items():
            setattr(peer, f"{name}_", value)
        return Job(lambda: peer.score(y))

    return {"hmmlearn": job}


def scalar(y, inputs):
    return y[:, 0], inputs


def families():
    learn, halves = hmmlearn.hmm, np.full((K, 2), 0.5)
    yield (
        "Gaussian",
        emissions.Gaussian(MEAN, COVS),
        (
            with_dynamax(dynamax.GaussianHMM(K, M), means=MEAN, covariances=COVS)
            | with_hmmlearn(learn.GaussianHMM, {"covariance_type": "full"}, means=MEAN, covars=COVS)
        ),
    )
    yield (
        "tied Gaussian",
        emissions.Gaussian(MEAN, Tied(COV)),
        with_dynamax(dynamax.SharedCovarianceGaussianHMM(K, M), means=MEAN, covariance=COV),
    )
    yield (
        "spherical Gaussian",
        emissions.Gaussian(MEAN, Spherical(POSITIVE[:, 0])),
        with_dynamax(dynamax.SphericalGaussianHMM(K, M), means=MEAN, scales=POSITIVE[:, 0] ** 0.5),
    )
    covs = np.stack([COVS] * 2, 1)
    yield (
        "Gaussian mixture",
        emissions.GaussianMixture(halves, MIXED, covs),
        (
            with_dynamax(dynamax.GaussianMixtureHMM(K, 2, M), weights=halves, means=MIXED, covariances=covs)
            | with_hmmlearn(
                learn.GMMHMM, {"n_mix": 2, "covariance_type": "full"}, weights=halves, means=MIXED, covars=covs
            )
        ),
    )
    yield (
        "Poisson",
        emissions.Poisson(POSITIVE),
        with_dynamax(dynamax.PoissonHMM(K, M), lambda y, _: (y * 1.0, None), rates=POSITIVE)
        | with_hmmlearn(learn.PoissonHMM, lambdas=POSITIVE),
    )
    yield "Bernoulli", emissions.Bernoulli(PROBS), with_dynamax(dynamax.BernoulliHMM(K, M), probs=PROBS)
    yield (
        "categorical",
        emissions.Categorical(PROBS),
        with_dynamax(dynamax.CategoricalHMM(K, 1, M), probs=PROBS[:, None])
        | with_hmmlearn(learn.CategoricalHMM, emissionprob=PROBS),
    )
    yield (
        "multinomial",
        emissions.Multinomial(PROBS, 10),
        with_dynamax(dynamax.MultinomialHMM(K, 1, M, 10), lambda y, _: (y[:, None] * 1.0, None), probs=PROBS[:, None]),
    )
    mean, shape = POSITIVE[:, 0], POSITIVE[:, 1]
    yield (
        "gamma",
        emissions.Gamma(mean, shape),
        with_dynamax(dynamax.GammaHMM(K), scalar, concentrations=shape, rates=shape / mean),
    )
    yield (
        "linear regression",
        emissions.LinearRegression(WEIGHTS, MEAN, COVS),
        with_dynamax(dynamax.LinearRegressionHMM(K, U, M), weights=WEIGHTS, biases=MEAN, covariances=COVS),
    )
    yield (
        "logistic regression",
        emissions.LogisticRegression(WEIGHTS[:, :1], MEAN[:, :1]),
        with_dynamax(dynamax.LogisticRegressionHMM(K, U), scalar, weights=WEIGHTS[:, 0], biases=MEAN[:, 0]),
    )
    # The first row only conditions the rest, and the uniform start is stationary.
    yield (
        "autoregressive",
        emissions.Autoregressive(LAGGED, MEAN, COVS),
        with_dynamax(
            dynamax.LinearAutoregressiveHMM(K, M),
            lambda y, _: (y[1:], y[:-1]),
            weights=LAGGED,
            biases=MEAN,
            covariances=COVS,
        ),
    )


def with_statsmodels(peer, parameters, call=lambda kernel: kernel.loglike(), answer=lambda result: result):
    """Its own filter on its own system matrices, with the parameters already in place."""
    peer.update(np.asarray(parameters, float))

    def job(univariate):
        def run():
            peer.ssm.filter_univariate = univariate
            return call(peer.ssm)

        return Job(run, answer)

    return {"statsmodels": job(False), "statsmodels univariate": job(True)}


def linear_models(with_statsmodels=with_statsmodels):
    y, inputs = RNG.normal(size=2000).cumsum(), INPUTS[:2000]

    def structural(parameters, **options):
        return with_statsmodels(
            sm.tsa.UnobservedComponents(y, use_exact_diffuse=True, loglikelihood_burn=0, **options), parameters
        )

    yield "level", Level(1) + Noise(0.5), y, None, structural([0.5, 1], level="llevel")
    yield (
        "trend and dummy seasonal",
        Trend(1, 0.01) + Seasonal(12, 0.1) + Noise(0.5),
        y,
        None,
        structural([0.5, 1, 0.01, 0.1], level="lltrend", seasonal=12),
    )
    yield (
        "trend and trigonometric seasonal",
        Trend(1, 0.01) + Seasonal(10.4, 0.1) + Noise(0.5),
        y,
        None,
        structural([0.5, 1, 0.01, 0.1], level="lltrend", freq_seasonal=[{"period": 10.4, "harmonics": 4}]),
    )
    yield (
        "level and regression",
        Level(1) + Regression(U) + Noise(0.5),
        y,
        inputs,
        structural([0.5, 1], level="llevel", exog=inputs, mle_regression=False),
    )
    yield (
        "trend, dummy seasonal and regression",
        Trend(1, 0.01) + Seasonal(12, 0.1) + Regression(U) + Noise(0.5),
        y,
        inputs,
        structural([0.5, 1, 0.01, 0.1], level="lltrend", seasonal=12, exog=inputs, mle_regression=False),
    )
    cycle = sm.tsa.UnobservedComponents(
        y, "llevel", cycle=True, stochastic_cycle=True, damped_cycle=True, use_exact_diffuse=True, loglikelihood_burn=0
    )
    cycle.ssm.initialization = Initialization.from_components(
        3, np.zeros(3), Pstar=np.diag([0, 1, 1]) * 0.3 / 0.19, Pinf=np.diag([1.0, 0, 0])
    )
    yield (
        "level and cycle",
        Level(1) + Cycle(20, 0.9, 0.3) + Noise(0.5),
        y,
        None,
        with_statsmodels(cycle, [0.5, 1, 0.3, np.pi / 10, 0.9]),
    )
    arma = sm.tsa.SARIMAX(np.diff(y), order=(2, 0, 1))
    yield (
        "ARMA(2, 1)",
        ARIMA((2, 0, 1), ar=[0.5, -0.2], ma=[0.3], variance=1),
        np.diff(y),
        None,
        with_statsmodels(arma, [0.5, -0.2, 0.3, 1]),
    )
    airline = sm.tsa.SARIMAX(
        y, order=(0, 1, 1), seasonal_order=(0, 1, 1, 12), use_exact_diffuse=True, loglikelihood_burn=0
    )
    yield (
        "airline ARIMA",
        ARIMA((0, 1, 1), (0, 1, 1, 12), ma=[-0.4], seasonal_ma=[-0.6], variance=1),
        y,
        None,
        with_statsmodels(airline, [-0.4, -0.6, 1]),
    )

    lags = np.vstack([0.1 * RNG.normal(size=(3, 12)), np.eye(9, 12)])
    shocks, exact = np.diag([1.0] * 3 + [0] * 9), jaxssm.Diagonal(np.zeros(3))
    var, rows = jaxssm.LDS(np.zeros(12), np.eye(12), lags, shocks, np.eye(3, 12), exact), RNG.normal(size=(2000, 3))
    yield (
        "VAR(4) of 3 series, seen without noise",
        var,
        rows,
        None,
        {f"statsmodels{' univariate' * flag}": Job(in_statsmodels(var, rows, flag).loglike) for flag in (False, True)},
    )

    factors = jaxssm.DynamicFactor.of(RNG.normal(size=(100, 3)), 0.7 * np.eye(3), np.ones(100))
    panel = np.where(np.arange(500)[:, None] < RNG.integers(100, size=100), np.nan, factors.sample(0, 500)[1])
    parameters = np.concatenate([factors.loadings.ravel(), np.ones(100), factors.ar.ravel()])
    yield (
        "3 factors of 100 ragged series",
        factors,
        panel,
        None,
        with_statsmodels(sm.tsa.DynamicFactor(panel, 3, 1), parameters),
    )

    track, dt = RNG.normal(size=(2000, 2)).cumsum(0), RNG.uniform(0.5, 2, 2000)
    peer, gap = KalmanFilter(2, 4, filter_univariate=True), np.roll(dt, -1)
    peer.bind(track)
    peer["design"], peer["obs_cov"], peer["selection"] = np.eye(2, 4), np.eye(2), np.eye(4)
    peer["transition"] = np.eye(4)[..., None] + np.eye(4, k=2)[..., None] * gap
    peer["state_cov"] = np.kron(np.array([[gap**3 / 3, gap**2 / 2], [gap**2 / 2, gap]]), np.eye(2)[..., None])
    peer.initialize_known(np.zeros(4), np.eye(4))
    yield (
        "constant velocity",
        jaxssm.ConstantVelocity(1, 1, initial_cov=np.eye(4)),
        track,
        dt,
        {"statsmodels univariate": Job(peer.loglike)},
    )


def switching_models():
    y, inputs = RNG.normal(size=2000), INPUTS[:2000, :1]
    model = jaxssm.SwitchingAutoregression([[0.8, 0.2], [0.1, 0.9]], [-1, 1], [0.1, 0.2, -0.1, 0.05], 1)
    peer = sm.tsa.MarkovAutoregression(y, 2, 4, switching_ar=False)
    yield (
        "Hamilton's model, 4 lags",
        model,
        y,
        None,
        {"statsmodels": Job(lambda: peer.loglike([0.8, 0.1, -1, 1, 1, *model.ar]))},
    )
    moves = Logistic([[[0], [-0.5]], [[0.3], [0]]], [[0, -2], [-1, 0]])
    driven = sm.tsa.MarkovRegression(y, 2, exog_tvtp=np.column_stack([np.ones(2000), inputs]))
    model = HMM(jaxssm.Stationary(), moves, emissions.Gaussian([-1, 1], Tied(1)))
    yield (
        "logistic transitions",
        model,
        y,
        inputs,
        {"statsmodels": Job(lambda: driven.loglike([2, -1, 0.5, 0.3, -1, 1, 1]))},
    )


def hidden_markov_models():
    for name, family, peers in families():
        model, inputs = HMM(INITIAL, TRANSITION, family), INPUTS if family.num_inputs else None
        y = np.array(model.sample(0, STEPS, inputs)[1])
        yield f"{name} HMM", model, y, inputs, {peer: job(y, inputs) for peer, job in peers.items()}


def contests():
    for group in (hidden_markov_models, switching_models, linear_models):
        for name, model, y, inputs, peers in group():
            eager = Job(lambda model=model, y=y, inputs=inputs: model.log_likelihood(y, inputs))
            yield Contest(f"{name}, T {len(y):,}", compiled(type(model).log_likelihood, model, y, inputs), peers, eager)


def main():
    summarize("Models", table("Models: log-likelihood", map(compare, contests())))
