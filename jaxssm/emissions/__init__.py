"""Emission families for HMMs. Parameters have the state axis first."""

from jaxssm.emissions.base import Emission, Given
from jaxssm.emissions.bernoulli import Bernoulli
from jaxssm.emissions.categorical import Categorical
from jaxssm.emissions.exponential import ExponentialFamily
from jaxssm.emissions.gamma import Gamma
from jaxssm.emissions.gaussian import Autoregressive, Gaussian, LinearRegression
from jaxssm.emissions.glm import LogisticRegression, PoissonRegression
from jaxssm.emissions.known_state import KnownState
from jaxssm.emissions.mixture import GaussianMixture
from jaxssm.emissions.multinomial import Multinomial
from jaxssm.emissions.negative_binomial import NegativeBinomial
from jaxssm.emissions.poisson import Poisson
from jaxssm.emissions.product import Product
from jaxssm.emissions.student_t import StudentT
from jaxssm.emissions.von_mises import VonMises

__all__ = [
    "Autoregressive",
    "Bernoulli",
    "Categorical",
    "Emission",
    "ExponentialFamily",
    "Gamma",
    "Gaussian",
    "GaussianMixture",
    "Given",
    "KnownState",
    "LinearRegression",
    "LogisticRegression",
    "Multinomial",
    "NegativeBinomial",
    "Poisson",
    "PoissonRegression",
    "Product",
    "StudentT",
    "VonMises",
]
