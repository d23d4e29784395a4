"""Save and load models."""

import dataclasses
from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jaxssm import emissions
from jaxssm.core import archive, covariance
from jaxssm.core.results import Result
from jaxssm.models import (
    arima,
    components,
    factor,
    fixed_lag,
    hmm,
    lds,
    parameterized,
    structural,
    switching,
    tracking,
    transitions,
)
from jaxssm.models.base import OnlineState

# The names are part of the file format.
_FAMILIES = {f"emissions.{name}": getattr(emissions, name) for name in emissions.__all__}
_COMPONENTS = [
    components.Level,
    components.Trend,
    components.Seasonal,
    components.Cycle,
    components.Regression,
    arima.ARIMA,
]
_OTHERS = [
    *(covariance.Diagonal, covariance.Spherical, covariance.Tied, covariance.Diffuse, covariance.Stationary),
    *(hmm.HMM, transitions.Logistic, switching.SwitchingAutoregression, lds.LDS, factor.DynamicFactor),
    *(
        tracking.ConstantVelocity,
        tracking.ConstantAcceleration,
        structural.Structural,
        structural.Noise,
        structural._DefaultNoise,
    ),
    *(parameterized.Parameterized, fixed_lag.FixedLag),
]
_BUILT_IN: dict[str, Any] = _FAMILIES | {cls.__name__.lstrip("_"): cls for cls in [*_COMPONENTS, *_OTHERS]}
_NAMES = {cls: name for name, cls in _BUILT_IN.items()}
_CONTAINERS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict, "ordered": OrderedDict}


def save(path: Any, model: Any) -> None:
    """Write a model to one .npz file, at exactly this path. If the write fails, an earlier file stays intact.

    A class of your own must be a dataclass or a named tuple, as any `jaxssm.Module` is. Of it and of any function, such
    as that of a `Parameterized`, only the name is written.
    """
    if isinstance(model, OnlineState | Result):
        raise ValueError(f"save is for models, and load could not read this {type(model).__name__}. Pickle it instead")
    arrays: list[Any] = []
    archive.write(path, "model", _describe(model, arrays), arrays)


def load(path: Any, custom: Iterable[Any] = ()) -> Any:
    """Read a model, with NumPy arrays in the precision that was saved. No code in or named by the file is run.

    Args:
        path: A file from `save`.
        custom: Your own classes and functions that the model uses. They are matched by name.
    """
    description, arrays = archive.read(path, "model")
    known = {item.__name__: item for item in custom}
    try:
        return _rebuild(description, arrays, known)
    except (KeyError, IndexError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} is damaged, or its classes have other fields than those supplied: {error!r}"
        ) from None


def _describe(node: Any, arrays: list[Any]) -> Any:
    if node is None or type(node) in (bool, int, float, str):
        return node
    if isinstance(node, np.ndarray | np.generic | jax.Array) and node.dtype.kind in "biuf":
        arrays.append(node)
        return {"scalar" if isinstance(node, np.generic) else "array": len(arrays) - 1}
    for kind, container in _CONTAINERS.items():
        if type(node) is container:
            return {kind: [_describe(item, arrays) for item in (node.items() if isinstance(node, dict) else node)]}
    if (dataclasses.is_dataclass(node) and not isinstance(node, type)) or (
        isinstance(node, tuple) and hasattr(node, "_fields")
    ):
        names = (
            node._fields
            if isinstance(node, tuple)
            else [field.name for field in dataclasses.fields(node) if field.init]
        )  # type: ignore[attr-defined]
        head = {"class": _NAMES[type(node)]} if type(node) in _NAMES else {"custom": type(node).__name__}
        return head | {"fields": {name: _describe(getattr(node, name), arrays) for name in names}}
    if callable(node) and hasattr(node, "__name__"):
        return {"custom": node.__name__}
    raise ValueError(
        f"cannot save a {type(node).__name__}: a model may hold arrays, numbers, text, containers, "
        "dataclasses and functions"
    )


def _rebuild(node: Any, arrays: list[np.ndarray], custom: dict[str, Any]) -> Any:
    if not isinstance(node, dict):
        return node
    kind, content = next(iter(node.items()))
    if kind in ("array", "scalar"):
        return arrays[content] if kind == "array" else arrays[content][()]
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](_rebuild(item, arrays, custom) for item in content)
    if kind == "custom" and content not in custom:
        raise ValueError(
            f"the model uses {content!r}, which is not part of jaxssm. Supply it with load(path, custom=[...])"
        )
    if kind == "class" and content not in _BUILT_IN:
        raise ValueError(f"the model uses {content!r}, which this jaxssm does not have")
    target = {"class": _BUILT_IN, "custom": custom}[kind][content]
    if "fields" not in node:
        return target
    if not isinstance(target, type):
        raise TypeError(f"{content} is not a class")
    return target(**{name: _rebuild(value, arrays, custom) for name, value in node["fields"].items()})
