"""Kalman kernels on arrays, for one sequence. Batch them with `jax.vmap`. They check shapes, and `LDS` values too."""

from jaxssm.kalman.kernels import infer, log_likelihood
from jaxssm.kalman.system import System

__all__ = ["System", "infer", "log_likelihood"]
