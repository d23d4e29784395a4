"""The Nile's two variances by NumPyro's NUTS. The Kalman filter integrates the level out."""

import jax
import numpyro
from numpyro.distributions import HalfNormal
from numpyro.infer import MCMC, NUTS

from jaxssm import datasets
from jaxssm.components import Level, Noise


def model(flow):
    level_sd, noise_sd = (numpyro.sample(name, HalfNormal(200.0)) for name in ("level_sd", "noise_sd"))
    numpyro.factor("flow", (Level(level_sd**2) + Noise(noise_sd**2)).log_likelihood(flow))


sampler = MCMC(NUTS(model), num_warmup=500, num_samples=1000, progress_bar=False)
sampler.run(jax.random.key(0), datasets.nile().values)
sampler.print_summary()
