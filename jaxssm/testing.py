"""The contract that every emission family meets, as a test to run on your own."""

import contextlib
from typing import Any

import jax
import numpy as np
from numpy.testing import assert_allclose
from scipy.special import logsumexp, ndtr

from jaxssm.emissions import Emission, Given
from jaxssm.learn.em_step import em_step
from jaxssm.learn.fit import fit
from jaxssm.models.hmm import HMM
from jaxssm.models.transitions import banded

__all__ = ["check_emission"]

RECOVERY_NATS = 12  # with one more for each parameter, this is passed by chance less than once in 10,000


def check_emission(emission: Emission, y: Any = None, inputs: Any = None, *, steps: int = 2000) -> None:
    """Raise an AssertionError if the family breaks its contract.

    Its density must agree with inference, skip gaps and have finite gradients, and EM must not lower the likelihood.
    If the family can draw, its fit to its own samples must come back to it, and its `expectation` and `cdf` must
    describe those samples.

    Args:
        emission: An instance whose states are easy to tell apart.
        y: Data of shape (T, m), for a family that cannot draw its own.
        inputs: (T, u), for a family that takes them. By default they are standard normal.
        steps: The length of the sample, if there is no y.
    """
    count, own_sample, rng = emission.num_states, y is None, np.random.default_rng(0)
    model = HMM(np.full(count, 1 / count), banded(count, count, count), emission)
    if inputs is None and emission.num_inputs:
        inputs = rng.normal(size=(steps if own_sample else len(y), emission.num_inputs))
    states, y = model.sample(0, steps, inputs) if own_sample else (None, y)
    y = np.asarray(y, float).reshape(len(y), -1)
    gappy = np.where(rng.random((len(y), 1)) < 0.1, np.nan, y)

    with jax.enable_x64(True):
        model = jax.tree.map(lambda leaf: np.asarray(leaf, float), model)
        _check_density(model, y, inputs)
        gradient = jax.grad(HMM.log_likelihood)(model, gappy, inputs)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient)), "the gradient is not finite with gaps"
    normalizers = model.filter(gappy, inputs).log_normalizers
    assert_allclose(normalizers[np.isnan(gappy[:, 0])], 0, atol=1e-9, err_msg="a missing step must have probability 1")

    stepped, before = em_step(model, gappy, inputs)
    assert em_step(stepped, gappy, inputs)[1] >= before - 1e-9 * abs(before), "EM lowered the likelihood"
    if own_sample:
        result = fit(model, gappy, inputs=inputs)
        gain = result.log_likelihood - before
        assert gain < RECOVERY_NATS + result.num_parameters, (
            f"draw and log_density disagree: a fit gains {gain:.1f} nats"
        )
        settled = em_step(em_step(result.model, gappy, inputs)[0], gappy, inputs)[1]
        assert_allclose(
            settled, result.log_likelihood, atol=1e-4, rtol=0, err_msg="EM and the gradient disagree on the maximum"
        )
        _check_description(model, states, y, inputs)


def _check_density(model: HMM, y: np.ndarray, inputs: Any) -> None:
    lags = model.emission.lags
    history = y[:lags][::-1] if lags else None
    emission = jax.tree.map(jax.numpy.asarray, model.emission)
    terms = np.asarray(
        jax.jit(type(emission).log_density)(emission, y[lags], Given(None if inputs is None else inputs[lags], history))
    )
    assert terms.shape in ((model.num_states,), (model.num_states, y.shape[1])), (
        f"log_density has the shape {terms.shape}"
    )
    filtered = model.filter(y, inputs)
    expected = logsumexp(terms.reshape(len(terms), -1).sum(1), b=filtered.predicted_probs[lags])
    assert_allclose(filtered.log_normalizers[lags], expected, rtol=1e-8, err_msg="log_prob and log_density disagree")


def _check_description(model: HMM, states: Any, y: np.ndarray, inputs: Any) -> None:
    bound = 5 / np.sqrt(len(y))
    with contextlib.suppress(NotImplementedError):
        residuals = model.pseudo_residuals(y, inputs).standardized[model.emission.lags :]
        assert np.abs(ndtr(residuals).mean(0) - 0.5).max() < 0.3 * bound, "cdf does not describe the samples"
    if not model.emission.lags:
        emission = jax.tree.map(jax.numpy.asarray, model.emission)
        means = jax.vmap(lambda state, row: emission.expectation(Given(row))[state])(states, inputs)
        errors = y - np.asarray(means)
        assert np.all(np.abs(errors.mean(0)) <= 1.5 * bound * errors.std(0)), (
            "expectation does not describe the samples"
        )
