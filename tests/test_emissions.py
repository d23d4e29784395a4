"""One contract for every family, and their densities against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import close
from scipy import stats

from jaxssm import HMM, Diagonal, Spherical, Tied, constraints, em_step, fit, param
from jaxssm.emissions import (
    Autoregressive,
    Bernoulli,
    Categorical,
    Emission,
    Gamma,
    Gaussian,
    GaussianMixture,
    Given,
    KnownState,
    LinearRegression,
    LogisticRegression,
    Multinomial,
    NegativeBinomial,
    Poisson,
    PoissonRegression,
    Product,
    StudentT,
    VonMises,
)
from jaxssm.testing import check_emission

MEAN, COV = np.array([[0.0, 1], [4, -2]]), np.array([[1, 0.4], [0.4, 2]])
RATES, SLOPES = np.array([[1.0, 6], [8, 2]]), np.array([[[2.0]], [[-1]]])
PROBS = np.array([[0.7, 0.2, 0.1], [0.1, 0.2, 0.7]])


class Exponential(Emission):
    rate: jax.Array = param(constraints.Positive(), "K m")

    def log_density(self, y, given):
        return jnp.log(self.rate) - self.rate * y


# Each family with its options for from_data, an observation, and SciPy's distribution for state 1 given the input 0.5.
FAMILIES = {
    "tied": (Gaussian(MEAN, Tied(COV)), [1, 2], stats.multivariate_normal(MEAN[1], COV)),
    "spherical": (Gaussian(MEAN, Spherical([1, 2])), [1, 2], stats.norm(MEAN[1], 2**0.5)),
    "mixture": (
        GaussianMixture([[0.3, 0.7], [0.5, 0.5]], [[0, 5], [12, 18]], Diagonal([[1, 1], [2, 1]])),
        [15],
        stats.Mixture([stats.Normal(mu=12, sigma=2**0.5), stats.Normal(mu=18, sigma=1)]),
    ),
    "student": (StudentT(MEAN, np.ones((2, 2)), RATES + 3), [1, 2], stats.t(RATES[1] + 3, MEAN[1])),
    "poisson": (Poisson(RATES), [3, 0], stats.poisson(RATES[1])),
    "negative binomial": (
        NegativeBinomial(4 * RATES, [[3, 5], [4, 2]]),
        [3, 0],
        stats.nbinom([4, 2], [4 / 36, 2 / 10]),
    ),
    "bernoulli": (Bernoulli(PROBS), [1, 0, 1], stats.bernoulli(PROBS[1])),
    "categorical": (Categorical(PROBS), [2], stats.rv_discrete(values=(range(3), PROBS[1]))),
    "multinomial": (Multinomial(PROBS, trials=6), [1, 2, 3], stats.multinomial(6, PROBS[1])),
    "gamma": (
        Gamma(RATES, RATES + 1, [[0.1, 0.2], [0, 0]]),
        [1, 2],
        stats.gamma(RATES[1] + 1, scale=RATES[1] / (RATES[1] + 1)),
    ),
    "von mises": (VonMises([-0.5, 0.6], [12, 6]), [1.5], stats.vonmises(6, 0.6)),
    "linear": (LinearRegression(SLOPES, [0, 1], [0.3, 0.5]), [2], stats.norm(0.5, 0.5**0.5)),
    "logistic": (LogisticRegression(2 * SLOPES, [-1, 2]), [1], stats.bernoulli(1 / (1 + np.exp(-1)))),
    "poisson regression": (PoissonRegression(SLOPES / 4, [0, 2]), [4], stats.poisson(np.exp(1.875))),
    "autoregressive": (Autoregressive([[0.9, -0.5], [-0.3, 0.2]], [0, 3], [0.3, 1]), [2], stats.norm(3 - 0.3 + 0.4)),
}


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.slow
def test_contract(name):
    check_emission(FAMILIES[name][0])


@pytest.mark.slow
def test_contract_of_a_product():
    check_emission(Product([Autoregressive([[0.9], [-0.3]], [0, 3], [0.3, 1]), Poisson(RATES)]))


@pytest.mark.parametrize("name", FAMILIES)
def test_density_and_distribution_function(name, x64):
    family, y, reference = FAMILIES[name]
    y, given = jnp.array(y, float), Given(np.array([0.5]), np.array([[1.0], [2]]))
    expected = reference.logpmf(y) if hasattr(reference, "pmf") and family.discrete else reference.logpdf(y)
    close(jax.jit(type(family).log_density)(family, y, given)[1].sum(), np.sum(expected))
    if name not in ("tied", "multinomial"):
        lowest = reference.cdf(-np.pi) if name == "von mises" else 0
        close(jax.jit(type(family).cdf)(family, y, given)[1], reference.cdf(np.asarray(y)) - lowest)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("tied", {"cov": "tied"}),
        ("mixture", {"cov": "diagonal"}),
        ("student", {}),
        ("categorical", {}),
        ("multinomial", {}),
        ("linear", {}),
        ("logistic", {}),
        ("autoregressive", {"lags": 2}),
    ],
)
@pytest.mark.slow
def test_a_start_from_data_reaches_the_truth_s_optimum(name, options):
    family = FAMILIES[name][0]
    truth = HMM([0.5, 0.5], [[0.95, 0.05], [0.05, 0.95]], family)
    inputs = np.random.default_rng(0).normal(size=(2000, 1)) if family.num_inputs else None
    y = truth.sample(1, 2000, inputs)[1]
    result = fit(HMM.from_data(y, 2, type(family), inputs=inputs, **options), y, inputs=inputs)
    assert result.log_likelihood > truth.log_likelihood(y, inputs)


@pytest.mark.slow
def test_a_family_that_is_only_a_density():
    y = np.random.default_rng(0).exponential(np.repeat([1, 10, 1, 10], 100))[:, None]
    check_emission(Exponential([1, 0.1]), y)
    result = fit(HMM.from_data(y, 2, Exponential([1, 1])), y)
    assert result.model.emission.rate[:, 0] == pytest.approx([0.1, 1], rel=0.2)


@pytest.mark.slow
def test_the_contract_catches_a_wrong_sampler():
    class Wrong(Exponential):
        def draw(self, key, state, given):
            return jax.random.exponential(key, (1,)) * self.rate[state]

    with pytest.raises(AssertionError, match="draw and log_density disagree"):
        check_emission(Wrong([2, 10]), steps=400)


@pytest.mark.parametrize(
    "family", [Gaussian(MEAN, np.stack([COV, COV])), Multinomial(PROBS, 6)], ids=["correlated", "multinomial"]
)
@pytest.mark.slow
def test_em_with_gaps_within_steps_stops_at_the_maximum(family):
    truth = HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], family)
    y = truth.sample(0, 500)[1]
    y = np.where(np.random.default_rng(0).random(y.shape) < 0.3, np.nan, y)
    close(fit(truth, y, method="em").log_likelihood, fit(truth, y, method="lbfgs").log_likelihood, 1e-9)


def test_known_states():
    model = HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], Product([Poisson([1, 9]), KnownState(2)]))
    y = np.array([[0, np.nan], [1, 1], [0, np.nan], [12, 0]])
    assert model.smooth(y).probs[1, 1] == pytest.approx(1) and list(model.viterbi(y).states[[1, 3]]) == [1, 0]
    stepped, _ = em_step(model, np.array([[2, 0], [4, 0], [7, 1], [9, 1.0]]))
    close(stepped.emission.families[0].rate[:, 0], [3, 8])


@pytest.mark.parametrize("dispersion", [19, 21, 1e6])
def test_a_negative_binomial_near_the_poisson_limit(dispersion, dtype):
    y, mean = np.arange(30, dtype=dtype), 9
    expected = stats.nbinom.logpmf(np.arange(30), dispersion, dispersion / (dispersion + mean)).sum()
    close(
        HMM([1], [[1]], NegativeBinomial([mean], [dispersion])).log_likelihood(y),
        expected,
        1e-9 if dtype is np.float64 else 1e-5,
    )


@pytest.mark.parametrize("largest", [1023, 1024, 10**6])
def test_small_and_large_counts(largest):
    y = np.array([[0, 3], [170, largest], [1, 0]])
    alone = [[1.0], [[1.0]]]
    poisson, multinomial = Poisson([[2.0, largest]]), Multinomial([[0.1, 0.9]])
    close(HMM(*alone, poisson).log_likelihood(y), stats.poisson([2, largest]).logpmf(y).sum())
    close(HMM(*alone, multinomial).log_likelihood(y), stats.multinomial.logpmf(y, y.sum(1), [0.1, 0.9]).sum())
