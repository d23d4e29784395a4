"""Kalman filters and hidden Markov models in JAX."""

from jaxssm import components, datasets, emissions, hmm, kalman, priors, transitions
from jaxssm.core import constraints
from jaxssm.core.covariance import Diagonal, Diffuse, Spherical, Stationary, Tied
from jaxssm.core.module import Module, param, static
from jaxssm.learn.em_step import em_step
from jaxssm.learn.fit import fit
from jaxssm.learn.result import FitResult, FitWarning
from jaxssm.models.factor import DynamicFactor
from jaxssm.models.fixed_lag import FixedLag
from jaxssm.models.hmm import HMM
from jaxssm.models.lds import LDS
from jaxssm.models.parameterized import Parameterized
from jaxssm.models.switching import SwitchingAutoregression
from jaxssm.models.tracking import ConstantAcceleration, ConstantVelocity
from jaxssm.storage import load, save

__version__ = "0.1.0"

__all__ = [
    "HMM",
    "LDS",
    "ConstantAcceleration",
    "ConstantVelocity",
    "Diagonal",
    "Diffuse",
    "DynamicFactor",
    "FitResult",
    "FitWarning",
    "FixedLag",
    "Module",
    "Parameterized",
    "Spherical",
    "Stationary",
    "SwitchingAutoregression",
    "Tied",
    "components",
    "constraints",
    "datasets",
    "em_step",
    "emissions",
    "fit",
    "hmm",
    "kalman",
    "load",
    "param",
    "priors",
    "save",
    "static",
    "transitions",
]
