"""The information form, for more channels than states.

By the Woodbury identity the update needs the data only through Cᵀ Σ⁻¹ C and Cᵀ Σ⁻¹ x. Factoring the first gives n
pseudo-observations with unit noise that say the same about the state, and the ordinary filter runs on those.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import solve_triangular

from jaxssm.core.lanes import blockwise, rowwise
from jaxssm.core.linalg import LOG_2PI, apply, dot, einsum, reciprocal, root, stacked_ldl
from jaxssm.core.loops import PIECE_ENTRIES, before, in_pieces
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


class Whitener(NamedTuple):
    """For Σ = L Lᵀ."""

    inverse: Array  # L⁻¹, or its diagonal
    log_variances: Array  # of L's squared diagonal

    @classmethod
    def of(cls, noise: Array) -> Whitener:
        if noise.ndim == 1:
            return cls(lax.rsqrt(noise), jnp.log(noise))
        lower = jnp.linalg.cholesky(noise)
        inverse = solve_triangular(lower, jnp.eye(len(noise), dtype=noise.dtype), lower=True)
        return cls(inverse, 2 * jnp.log(jnp.diagonal(lower)))

    def __call__(self, rows: Array, back: bool = False) -> Array:
        """The rows times L⁻ᵀ, or going `back` times L⁻¹."""
        return rows * self.inverse if self.inverse.ndim == 1 else dot(rows, self.inverse if back else self.inverse.T)


def run_collapsed(kernel: Callable[..., dict[str, Any]], wanted: frozenset[str], system: System) -> dict[str, Any]:
    """The results of `kernel(wanted, system)`, from the collapsed system."""
    whiten = Whitener.of(system.emission_cov[0])
    design = whiten(system.emission[0].T).T
    # In an orthonormal basis only the gaps, and not the channels' units, can make Cᵀ Σ⁻¹ C ill-conditioned.
    basis, coordinates = jnp.linalg.qr(design)

    def collapse(gaps: bool) -> tuple[Array, Array, Array]:
        factor, pseudo, rest = rowwise(partial(_collapse, gaps))((whiten, basis), system.y)
        size = len(coordinates)
        emission = dot(factor, coordinates) if gaps else jnp.broadcast_to(coordinates, (len(system.seen), size, size))
        return emission, pseudo, jnp.where(before(system.length, len(rest)), rest, 0)

    emission, pseudo, rest = _by_gaps(system, partial(collapse, True), partial(collapse, False))
    ones = jnp.ones((1, len(coordinates)), pseudo.dtype)
    collapsed = system._replace(emission=emission, emission_cov=ones, y=pseudo, seen=ones > 0)
    scores = wanted & EMISSION_SCORES
    found = kernel(wanted - scores | ({"smoothed"} if scores else set()), collapsed)
    found["log_likelihood"] += rest.sum()
    if "log_normalizers" in wanted:
        found["log_normalizers"] += rest
    if scores:
        width = max(PIECE_ENTRIES // system.y.size, 1)
        score = blockwise(partial(_emission_scores, scores), lambda _: width)
        found |= score((system, whiten, design, *found["smoothed"][:2]))
    return {name: found[name] for name in wanted | {"log_likelihood"}}


def _collapse(gaps: bool, channels: tuple[Whitener, Array], y: Array) -> tuple[Any, Array, Array]:
    """Each step's factor if there are gaps, its pseudo-observations, and the log-density that those leave out.

    Padding may hold anything, so its results are for the caller and the kernel to mask.
    """
    whiten, basis = channels
    size = basis.shape[1]

    def piece(y: Array) -> tuple[Any, Array, Array]:
        seen = ~jnp.isnan(y) if gaps else jnp.ones((), bool)
        y = whiten(jnp.where(seen, y, 0))
        factor = None
        fitted = pseudo = dot(y, basis)
        if gaps:
            factor, inverse = _factor_information(basis, seen)
            pseudo = apply(inverse, pseudo)
            fitted = apply(inverse.mT, pseudo)
        terms = jnp.where(seen, (y - dot(fitted, basis.T)) ** 2 + (whiten.log_variances + LOG_2PI), 0)
        return factor, pseudo, -0.5 * (terms.sum(1) - size * LOG_2PI)

    return in_pieces(piece, y, max(len(basis), 4 * gaps * size**2), PIECE_ENTRIES)


def _has_gaps(system: System) -> Array:
    return jnp.any(~system.seen & before(system.length, len(system.y))[:, None])


def _by_gaps[Result](system: System, with_gaps: Callable[[], Result], without: Callable[[], Result]) -> Result:
    is_known_whole = len(system.seen) == 1 < len(system.y)
    return without() if is_known_whole else lax.cond(anywhere(_has_gaps(system)), with_gaps, without)


def _factor_information(basis: Array, seen: Array) -> tuple[Array, Array]:
    """For each step, U with Uᵀ U = basisᵀ diag(seen) basis, and a generalised inverse of Uᵀ."""
    squares = (basis[:, :, None] * basis[:, None]).reshape(len(basis), -1)
    lower, pivots, inverse = stacked_ldl(dot(seen.astype(basis.dtype), squares).reshape(-1, *basis.shape[1:] * 2))
    scale = root(pivots)[..., None]
    return scale * lower.mT, reciprocal(scale, scale != 0) * inverse


def _emission_scores(wanted: frozenset[str], problem: tuple[System, Whitener, Array, Array, Array]) -> dict[str, Array]:
    """Fisher's identity: the expected gradient of log N(x | C z, Σ) under the smoothed states."""
    system, whiten, design, mean, cov = problem
    seen, y = system.observed
    seen, y = seen.astype(y.dtype), whiten(y)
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
    scores = {"emission": emission[None], "emission_cov": 0.5 * noise[None], "y": -whiten(error, back=True)}
    return {name: scores[name] for name in wanted}
