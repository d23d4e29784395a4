"""Checks of a model's parameters against what its fields declare."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxssm.core.constraints import Covariance
from jaxssm.core.module import Form, Module, Parameter, parameters, with_values


def axis_sizes(module: Module, path: str = "") -> dict[str, int]:
    """The size of each named axis of a module's own parameters, and T if one varies in time.

    Raises if they disagree.
    """
    sizes: dict[str, tuple[int, str]] = {}
    for name, value, spec in module._members():
        if spec and spec.dims is not None and (isinstance(value, Form) or not isinstance(value, Module)):
            for leaf in parameters(value, f"{path}.{name}" if path else name, spec):
                _bind(leaf, sizes)
    return {dim: size for dim, (size, _) in sizes.items()}


def _bind(leaf: Parameter, sizes: dict[str, tuple[int, str]]) -> None:
    assert leaf.spec and leaf.spec.dims is not None
    dims, shape = leaf.spec.dims, np.shape(leaf.value)

    def wrong_shape(source: str) -> ValueError:
        known = {dim: str(size) for dim, (size, origin) in sizes.items() if origin != leaf.path}
        wanted = f"({', '.join(known.get(dim, dim) for dim in dims)}{',' * (len(dims) == 1)})"
        reason = f" to match {source}" if source != leaf.path else ""
        too_small = isinstance(leaf.constraint, Covariance) and (len(shape) < len(dims) or np.size(leaf.value) == 1)
        hint = ". A plain array is a full matrix: for variances alone use jaxssm.Diagonal" if too_small else ""
        return ValueError(f"{leaf.path} has shape {shape}, but needs the shape {wanted}{reason}{hint}")

    if len(shape) != len(dims) and not leaf.varies_in_time:
        raise wrong_shape(leaf.path)
    named = list(zip(dims, shape[len(shape) - len(dims) :], strict=True))
    if leaf.varies_in_time:
        named.append(("T", shape[0] + (leaf.spec.shorter or 0)))
    for dim, size in named:
        known, source = sizes.setdefault(dim, (size, leaf.path))
        if size != known and dim == "T":
            raise ValueError(
                f"{leaf.path} varies in time and fits {size} steps, but {source} fits {known}. {TIME_RULE}"
            )
        if size != known:
            raise wrong_shape(source)


TIME_RULE = "T steps need T − 1 entries on the transition side and T on the emission side"


def check_values(model: Any) -> None:
    """Raise a ValueError for the first concrete parameter that is outside its domain."""
    for leaf in parameters(model):
        if not isinstance(leaf.value, jax.core.Tracer) and (leaf.spec or np.isnan(leaf.value).any()):
            leaf.constraint.check(leaf.path, np.asarray(leaf.value))


def poison[Tree](model: Tree, paths: frozenset[str]) -> Tree:
    """Turn each of these parameters to NaN if it is outside its domain."""

    def guarded(leaf: Parameter) -> Any:
        return leaf.value * jnp.where(leaf.constraint.holds(lax.stop_gradient(leaf.value)), 1, jnp.nan)

    return with_values(model, {leaf.path: guarded(leaf) for leaf in parameters(model) if leaf.path in paths})


def unchecked_paths(model: Any) -> frozenset[str]:
    return frozenset(leaf.path for leaf in parameters(model) if leaf.spec and isinstance(leaf.value, jax.core.Tracer))
