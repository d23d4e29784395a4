"""Forms that a covariance can take besides a full matrix. A fit keeps the form."""

from typing import Any

from jax import Array

from jaxssm.core.arrays import namespace
from jaxssm.core.constraints import Covariance
from jaxssm.core.module import Form, Spec, param, static


class Diagonal(Form):
    """A diagonal covariance, given by its variances."""

    values: Any = param()

    def _inner(self, spec: Spec) -> Spec:
        return _variances(spec, 1)


class Spherical(Form):
    """A covariance that is one variance times the identity. In an emission there is one for each state."""

    values: Any = param()

    def _inner(self, spec: Spec) -> Spec:
        return _variances(spec, 2)


class Tied(Form):
    """One covariance for all the states of an emission: a matrix, a `Diagonal` or a `Spherical`."""

    shared: Any = param()

    def _inner(self, spec: Spec) -> Spec:
        if not spec.dims or spec.dims[0] != "K":
            raise ValueError("Tied shares a covariance among the states of an HMM's emission, and fits nowhere else")
        return spec._replace(dims=spec.dims[1:])


class Stationary(Form):
    """The distribution that the transition leaves unchanged, as an LDS's `initial_cov` or an HMM's `initial`."""


class Diffuse(Form):
    """A flat prior, as an LDS's `initial_cov`. It is exact, not a large variance.

    Args:
        states: The states that are diffuse, as a boolean mask or as indices. All by default.
        rest: The covariance of the other states: an (n, n) matrix or a `Diagonal`, whose entries for diffuse states
            are ignored, or `Stationary()`.
    """

    states: Any = static(default=None)
    rest: Any = param(default=None)


def is_diagonal(cov: Any) -> bool:
    return is_diagonal(cov.shared) if isinstance(cov, Tied) else isinstance(cov, Diagonal | Spherical)


def compact(cov: Any, size: int) -> Array:
    """The variances (..., size) of a diagonal form, or else the matrices (..., size, size).

    A tied axis has length 1.
    """
    if isinstance(cov, Tied):
        return compact(cov.shared, size)[None]
    if isinstance(cov, Spherical):
        return cov.values[..., None].repeat(size, -1)
    return cov.values if isinstance(cov, Diagonal) else 0.5 * (cov + cov.mT)


def full(cov: Any, size: int) -> Array:
    values = compact(cov, size)
    return values[..., None] * namespace(values).eye(size, dtype=values.dtype) if is_diagonal(cov) else values


def pool(cov: Any, terms: Array) -> Array:
    """Sum terms that are shaped like `compact(cov)` over the entries that share one parameter."""
    if isinstance(cov, Tied):
        return pool(cov.shared, terms.sum(0))
    return terms.sum(-1) if isinstance(cov, Spherical) else terms


def _variances(spec: Spec, dropped: int) -> Spec:
    if spec.dims is None:
        return spec
    if not isinstance(spec.constraint, Covariance):
        raise ValueError("Diagonal and Spherical stand for covariances only. Pass any other matrix in full")
    return Spec(spec.constraint.diagonal, spec.dims[:-dropped], spec.shorter)


def floors(cov: Any, path: str, floor: Any) -> dict[str, Any]:
    """The least variance of the form's one leaf, by its path, given that of each channel."""
    if isinstance(cov, Tied):
        return floors(cov.shared, f"{path}.shared", floor)
    if isinstance(cov, Diagonal | Spherical):
        return {f"{path}.values": floor if isinstance(cov, Diagonal) else floor.min()}
    return {path: floor}
