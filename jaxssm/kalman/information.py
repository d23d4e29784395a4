"""The information form, for more channels than states.

By the Woodbury identity the update needs the data only through Cᵀ Σ⁻¹ C and Cᵀ Σ⁻¹ x. Factoring the first gives n
pseudo-observations with unit noise that say the same about the state, and the ordinary filter runs on those.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxssm.core.hints import on_cpu
from jaxssm.core.linalg import LOG_2PI, apply, dot, einsum, reciprocal, root, stacked_ldl
from jaxssm.core.loops import before, fold, join, piece_length, split
from jaxssm.core.routes import anywhere
from jaxssm.kalman.conditioning import has_noise_above
from jaxssm.kalman.system import System

EMISSION_SCORES = frozenset({"emission", "emission_cov", "y"})


def applies(system: System) -> bool:
    channels, states = system.emission.shape[1:]
    return channels > 2 * states and len(system.emission) == len(system.emission_cov) == 1


def is_blocked(wanted: frozenset[str], system: System) -> Array:
    """Whether the noise is too small to divide by, or cannot be whitened once for all steps.

    The latter happens when it is correlated and different channels are missing at each step.
    """
    eps = float(jnp.finfo(system.y.dtype).eps)
    blocked = ~has_noise_above(system, eps**0.4 if wanted & EMISSION_SCORES else eps)
    if system.has_diagonal_noise:
        return blocked
    return blocked | (jnp.any(jnp.triu(system.emission_cov[0], 1) != 0) & _has_gaps(system))


def run_collapsed(kernel: Callable[..., dict[str, Any]], wanted: frozenset[str], system: System) -> dict[str, Any]:
    """The results of `kernel(wanted, system)`, from the collapsed system."""
    active = before(system.length, len(system.y))
    seen, y = system.observed
    whiten, log_variances = _whitener(system)
    seen, design, y = seen.astype(y.dtype), whiten(system.emission[0].T).T, whiten(y)

    # In an orthonormal basis only the gaps, and not the channels' units, can make Cᵀ Σ⁻¹ C ill-conditioned.
    basis, coordinates = jnp.linalg.qr(design)
    factor, inverse = _factor_information(basis, system)
    pseudo = apply(inverse, dot(seen * y, basis))
    unexplained = seen * (y - dot(apply(inverse.mT, pseudo), basis.T))
    size = basis.shape[1]
    rest = -0.5 * ((unexplained**2).sum(1) + dot(seen, log_variances + LOG_2PI) - active * size * LOG_2PI)

    ones = jnp.ones((1, size), y.dtype)
    collapsed = system._replace(emission=dot(factor, coordinates), emission_cov=ones, y=pseudo, seen=ones > 0)
    scores = wanted & EMISSION_SCORES
    found = kernel(wanted - scores | ({"smoothed"} if scores else set()), collapsed)
    found["log_likelihood"] += rest.sum()
    if "log_normalizers" in wanted:
        found["log_normalizers"] += rest
    if scores:
        found |= _emission_scores(system, whiten, design, y, seen, *found["smoothed"][:2])
    return {name: found[name] for name in wanted | {"log_likelihood"}}


def _has_gaps(system: System) -> Array:
    return jnp.any(~system.seen & before(system.length, len(system.y))[:, None])


def _by_gaps[Result](system: System, with_gaps: Callable[[], Result], without: Callable[[], Result]) -> Result:
    is_known_whole = len(system.seen) == 1 < len(system.y)
    return without() if is_known_whole else lax.cond(anywhere(_has_gaps(system)), with_gaps, without)


def _whitener(system: System) -> tuple[Callable[..., Array], Array]:
    """A function that multiplies rows by L⁻ᵀ (or by L⁻¹), where Σ = L Lᵀ, and the logs of L's squared diagonal."""
    noise = system.emission_cov[0]
    if system.has_diagonal_noise:
        return lambda rows, back=False: rows * lax.rsqrt(noise), jnp.log(noise)
    lower = jnp.linalg.cholesky(noise)
    inverse = solve_triangular(lower, jnp.eye(len(noise), dtype=noise.dtype), lower=True)
    return lambda rows, back=False: dot(rows, inverse if back else inverse.T), 2 * jnp.log(jnp.diagonal(lower))


def _factor_information(basis: Array, system: System) -> tuple[Array, Array]:
    """For each step, U with Uᵀ U = basisᵀ diag(seen) basis, and a generalised inverse of Uᵀ."""
    size, steps = basis.shape[1], len(system.seen)
    squares = (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1)

    def factor(_: None, seen: Array) -> tuple[None, tuple[Array, Array]]:
        lower, pivots, inverse = stacked_ldl(dot(seen.astype(basis.dtype), squares).reshape(-1, size, size))
        scale = root(pivots)[..., None]
        return None, (scale * lower.mT, reciprocal(scale, scale != 0) * inverse)

    def with_gaps() -> tuple[Array, Array]:
        length = piece_length(steps, max(2**13 // size**2, 16)) if on_cpu() else steps
        return join(fold(factor, None, split(system.seen, length), unroll=1)[1], steps)

    eye = jnp.broadcast_to(jnp.eye(size, dtype=basis.dtype), (steps, size, size))
    return _by_gaps(system, with_gaps, lambda: (eye, eye))


def _emission_scores(
    system: System, whiten: Callable[..., Array], design: Array, y: Array, seen: Array, mean: Array, cov: Array
) -> dict[str, Array]:
    """Fisher's identity: the expected gradient of log N(x | C z, Σ) under the smoothed states."""
    error = seen * (y - dot(mean, design.T))

    def spread(seen: Array, cov: Array) -> tuple[Array, Array]:
        """The sums of C V and of C V Cᵀ, or of its diagonal, over the steps in which the channels are seen."""
        one_sided = einsum("ci,cij->cj", design, einsum("tc,tij->cij", seen, cov))
        if system.has_diagonal_noise:
            return one_sided, (one_sided * design).sum(1)
        designs = seen[:, :, None] * design
        return one_sided, einsum("tci,tij,tdj->cd", designs, cov, designs)

    shared_cov, signal = _by_gaps(
        system, lambda: spread(seen, cov), lambda: spread(jnp.ones_like(seen, shape=(1, len(design))), cov.sum(0)[None])
    )
    if system.has_diagonal_noise:
        noise = ((error**2 - seen).sum(0) + signal) / system.emission_cov[0]
    else:
        noise = whiten(whiten(dot(error.T, error) - jnp.diag(seen.sum(0)) + signal, back=True).T, back=True)
    emission = whiten((dot(error.T, mean) - shared_cov).T, back=True).T
    return {"emission": emission[None], "emission_cov": 0.5 * noise[None], "y": -whiten(error, back=True)}
