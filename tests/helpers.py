"""Random problems, and comparisons."""

import jax
import numpy as np
import pytest

from jaxssm import HMM, LDS, Diagonal, emissions

TOLERANCE = {np.float64: 1e-8, np.float32: 1e-3}


def slow(*values):
    """One case of a test, left out of the default run."""
    return pytest.param(*values, marks=pytest.mark.slow)


def close(actual, expected, tolerance=1e-8, scale=None):
    """Equal to within `tolerance` times the scale, which by default is the largest expected value."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1 if scale is None else scale
    np.testing.assert_allclose(actual / scale, expected / scale, rtol=0, atol=tolerance)


def trees_close(actual, expected, tolerance=1e-8):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: close(a, b, tolerance), actual, expected)


def random_cov(rng, size, rank=None, leading=()):
    factor = rng.normal(size=(*leading, size, size + 2 if rank is None else rank))
    return factor @ factor.mT / (size + 2)


def random_fields(rng, n, m, *, steps=None, inputs=0, diagonal=False):
    """An LDS's fields. With `steps`, every field that can varies in time."""
    moves, rows = ((), ()) if steps is None else ((steps - 1,), (steps,))
    fields = {
        "initial_mean": rng.normal(size=n),
        "initial_cov": random_cov(rng, n),
        "transition": 0.9 * np.linalg.qr(rng.normal(size=(*moves, n, n)))[0],
        "transition_cov": random_cov(rng, n, leading=moves),
        "emission": rng.normal(size=(*rows, m, n)),
        "emission_cov": random_cov(rng, m, leading=rows) * (np.eye(m) if diagonal else 1) + 0.2 * np.eye(m),
        "transition_offset": rng.normal(size=(*moves, n)),
        "emission_offset": rng.normal(size=(*rows, m)),
    }
    if inputs:
        fields |= {
            "transition_input": rng.normal(size=(*moves, n, inputs)),
            "emission_input": rng.normal(size=(*rows, m, inputs)),
        }
    return fields


def make_lds(fields, diagonal=False, **changes):
    noise = {"emission_cov": Diagonal(np.diagonal(fields["emission_cov"], axis1=-2, axis2=-1))} if diagonal else {}
    return LDS(**fields | noise | changes)


def with_gaps(rng, y, share=0.25):
    return np.where(rng.random(np.shape(y)) < share, np.nan, y)


def random_chain(rng, states):
    return rng.dirichlet(np.ones(states)), 0.4 * rng.dirichlet(np.ones(states), states) + 0.6 * np.eye(states)


def gaussian_hmm(rng, states=3, channels=2):
    return HMM(
        *random_chain(rng, states),
        emissions.Gaussian(2.5 * rng.normal(size=(states, channels)), random_cov(rng, channels, leading=(states,))),
    )


def unit_gaussian(means):
    return emissions.Gaussian(np.array(means, float)[:, None], Diagonal(np.ones((len(means), 1))))


def matches_oracle(model, y, expected, tolerance=1e-8, inputs=None, filtering=True, **options):
    """Every result of an LDS, with each state measured in its own units. Steps that are still diffuse must say so."""
    smoothed = model.smooth(y, inputs, **options)
    results = [(smoothed.mean, smoothed.cov, expected.mean, expected.cov)]
    totals = [smoothed.log_likelihood]
    if filtering:
        filtered = model.filter(y, inputs, **options)
        results += [(filtered.mean, filtered.cov, expected.filtered_mean, expected.filtered_cov)]
        results += [(filtered.predicted_mean, filtered.predicted_cov, expected.predicted_mean, expected.predicted_cov)]
        totals += [filtered.log_likelihood, model.log_likelihood(y, inputs, **options)]
        close(filtered.log_normalizers, expected.log_normalizers, tolerance)
    close(totals, [expected.log_likelihood] * len(totals), tolerance, np.abs(expected.log_normalizers).sum())
    variances = np.diagonal(expected.cov, axis1=1, axis2=2)
    typical = np.where(variances < 1e30, variances, 0).max(0)
    typical = np.where(typical > 1e-60, typical, np.maximum(1e-6 * np.abs(expected.mean).max(0) ** 2, 1e-60))
    for mean, cov, right_mean, right_cov in results:
        own = np.diagonal(right_cov, axis1=1, axis2=2)
        known = own < 1e30
        np.testing.assert_array_equal(np.isfinite(np.diagonal(cov, axis1=1, axis2=2)), known)
        spread, both = np.sqrt(np.maximum(own, typical)), known[:, None] & known[:, :, None]
        close(np.where(known, mean, 0), np.where(known, right_mean, 0), tolerance, spread + np.abs(right_mean))
        close(np.where(both, cov, 0), np.where(both, right_cov, 0), tolerance, spread[:, None] * spread[:, :, None])
        np.testing.assert_array_equal(cov, cov.mT)
        assert np.linalg.eigvalsh(np.where(both, cov, 0) / (spread[:, None] * spread[:, :, None])).min() > -tolerance
    if (variances < 1e30).all():
        close(smoothed.cross_cov, expected.cross_cov, tolerance, np.sqrt(np.outer(typical, typical)))


def directional_derivative(function, tree, direction, step=1e-5):
    """By a central difference of fourth order."""

    def value(distance):
        return function(jax.tree.map(lambda x, d: x + distance * step * d, tree, direction))

    return jax.tree.map(
        lambda a, b, c, d: (8 * (a - b) - (c - d)) / (12 * step), value(1), value(-1), value(2), value(-2)
    )


def random_like(rng, tree):
    return jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)), tree)


def inner(first, second):
    return sum(np.sum(a * b) for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True))
