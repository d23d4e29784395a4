"""The E-step of a linear dynamical system.

By Fisher's identity the scores are the expected moments of the noise. For a term y ~ N(W x, Σ) with residual e,

    E[e xᵀ] = Σ ∂ℓ/∂W        E[e eᵀ] = count Σ + 2 Σ (∂ℓ/∂Σ) Σ

These hold for singular Σ and for missing entries, which count with their conditional moments.
"""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jaxssm.core import covariance
from jaxssm.core.covariance import Diffuse, Stationary
from jaxssm.core.linalg import dot, psd_inverse
from jaxssm.core.loops import before
from jaxssm.core.module import is_within, parameters
from jaxssm.core.regression import Regression
from jaxssm.core.sequences import Sequence
from jaxssm.core.statistics import Statistic, Sums
from jaxssm.kalman import kernels
from jaxssm.models import first_state

SIDES = ("transition", "emission")


def obstacle(model: Any, free: frozenset[str]) -> str | None:
    for side in SIDES:
        if _varies(model, f"{side}_cov") and (weights := free & {side, f"{side}_offset", f"{side}_input"}):
            return f"{side}_cov varies in time, which leaves no M-step for {' and '.join(sorted(weights))}"
    return None


def expectations(model: Any, sequence: Sequence) -> tuple[Array, list[Statistic]]:
    system, _ = model._system(sequence)
    scores = [name for name in (*SIDES, "transition_cov", "emission_cov") if not _varies(model, name)]
    found = kernels.infer(system, "mean", "cov_sums", "transition_offset", "y", *scores)
    mean, (first_cov, all_cov, earlier_cov) = found["mean"], found["cov_sums"]
    terms = list(_initial_term(model, mean[0], first_cov, (system.length > 0).astype(mean.dtype)))
    if "transition_cov" in scores:
        rows, inputs = (
            before(system.length - 1, len(mean)),
            None if sequence.inputs is None else jnp.roll(sequence.inputs, -1, 0),
        )
        terms.append(_regression(model, "transition", found, found["transition_offset"], rows, earlier_cov, inputs))
    if "emission_cov" in scores:
        terms.append(_regression(model, "emission", found, -found["y"], sequence.active, all_cov, sequence.inputs))
    return found["log_likelihood"], terms


def _regression(
    model: Any, side: str, found: dict[str, Any], pull: Array, rows: Array, state_cov: Array, inputs: Any
) -> Regression:
    """`pull` is the score of the offset at each step, or their sum."""
    mean = found["mean"]
    candidates = {
        side: lambda: (mean, found[side][0]),
        f"{side}_offset": lambda: (jnp.ones_like(mean[:, :1]), pull.sum(0)[:, None]),
        f"{side}_input": lambda: (inputs, dot(pull.T, inputs)),
    }
    blocks = {
        name: block()
        for name, block in candidates.items()
        if getattr(model, name) is not None and not _varies(model, name)
    }
    size, count = pull.shape[1], rows.sum().astype(mean.dtype)
    x = jnp.where(rows[:, None], jnp.concatenate([mean[:, :0], *(x for x, _ in blocks.values())], 1), 0)
    xx = dot(x.T, x)
    if side in blocks:
        xx = xx.at[: len(state_cov), : len(state_cov)].add(state_cov)
    weight_score = jnp.concatenate([pull.T[:, :0], *(score for _, score in blocks.values())], 1)

    form, cov_score, paths = getattr(model, f"{side}_cov"), found[f"{side}_cov"][0], (*blocks, f"{side}_cov")
    cov = covariance.compact(form, size)
    if not covariance.is_diagonal(form):
        return Regression.of(
            model, paths, count, xx, dot(cov, weight_score), count * cov + 2 * dot(dot(cov, cov_score), cov)
        )
    cov_score = cov_score if cov_score.ndim == 1 else jnp.diagonal(cov_score)
    return Regression.of(
        model, paths, count[None], xx[None], cov[:, None] * weight_score, cov * (count + 2 * cov * cov_score)
    )


def _initial_term(model: Any, mean: Array, cov: Array, count: Array) -> Iterator[Statistic]:
    prior_mean = model._first_state()[0]
    error = count * (mean - prior_mean)
    scatter = cov + error[:, None] * error
    if not isinstance(model.initial_cov, Diffuse | Stationary):
        paths = ("initial_mean", "initial_cov")
        if covariance.is_diagonal(model.initial_cov):
            yield Regression.of(
                model, paths, count[None], count[None, None, None], error[:, None], jnp.diagonal(scatter)
            )
        else:
            yield Regression.of(model, paths, count, count[None, None], error[:, None], scatter)
    elif (form := first_state.proper_part(model.initial_cov)) is not None:
        dynamics = ("transition", "transition_cov", "transition_offset") if isinstance(form, Stationary) else ()
        sums = count, count * mean, cov + count * mean[:, None] * mean
        yield Sums(("", "initial_mean", "initial_cov", *dynamics), sums, _expected_log_prior)


def _expected_log_prior(model: Any, sums: tuple[Array, Array, Array]) -> Array:
    count, total, squares = sums
    if not _varies(model, "transition") and not _varies(model, "transition_cov"):
        # The complete data pins down a row of the transition that has no noise, so EM must not move it.
        noisy = jnp.diagonal(covariance.full(model.transition_cov, len(total))) != 0
        model = model.replace(
            transition=jnp.where(noisy[:, None], model.transition, lax.stop_gradient(model.transition))
        )
    mean, cov, _ = model._first_state()
    precision, log_determinant = psd_inverse(cov)
    scatter = squares - total[:, None] * mean - mean[:, None] * (total - count * mean)
    return -0.5 * (count * log_determinant + jnp.sum(precision * scatter))


def _varies(model: Any, field: str) -> bool:
    return any(leaf.varies_in_time and is_within(leaf.path, field) for leaf in parameters(model))
