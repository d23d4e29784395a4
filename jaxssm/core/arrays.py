"""Helpers for code that serves NumPy arrays, JAX arrays and traced values alike."""

import math
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

with jax.core.eval_context():
    _OUTSIDE_TRANSFORMATIONS = get_opaque_trace_state()

ALIGNMENT = 64
ALIGNED_BYTES = 2**17  # from which aligning an array costs less than copying it
_PLAIN = {np.dtype(code): np.dtype("f" if code == "f" else "d") for code in "fd?" + np.typecodes["AllInteger"]}


def inside_transformation() -> bool:
    return get_opaque_trace_state() != _OUTSIDE_TRANSFORMATIONS


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def namespace(tree: Any) -> Any:
    """`jax.numpy` if the tree holds a JAX array, and `numpy` otherwise."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)) else np


def cast(tree: Any, dtype: Any) -> Any:
    """The tree with its floating-point leaves in the given precision."""

    def convert(leaf: Any) -> Any:
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        return array.astype(dtype) if array.dtype != dtype and jnp.issubdtype(array.dtype, jnp.floating) else array

    return jax.tree.map(convert, tree)


def to_numpy(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: np.asarray(leaf)[()], tree)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array that XLA reads where it lies. It would copy a usual one, into pages that cost more than the copying."""
    size = math.prod(shape) * dtype.itemsize
    if size < ALIGNED_BYTES:
        return np.empty(shape, dtype)
    memory = np.empty(size + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def has_nan(array: Any) -> bool:
    if not array.ndim:  # a NumPy reduction would be a tenth of a small call
        return math.isnan(array)
    return bool((np if getattr(array, "is_fully_addressable", True) else jnp).isnan(array).any())


def as_floats(value: Any, name: str) -> Any:
    """A floating-point array, with NaN for whatever the value marks as missing. Only float32 and below stay narrow."""
    if type(value) is np.ndarray and value.dtype in _PLAIN:  # first, because a list may have very many short arrays
        return value.astype(_PLAIN[value.dtype], copy=False)
    if isinstance(value, jax.Array):
        return value if jnp.issubdtype(value.dtype, jnp.floating) else _real(value, name).astype(float)
    if isinstance(value, float):
        return np.asarray(value)
    if is_pandas(value):
        from jaxssm.core import frames

        return frames.values(value, name)
    if isinstance(value, list | tuple) and is_traced(value):
        return as_floats(jnp.asarray(value), name)
    try:
        array = np.ma.asarray(value)
        if array.dtype == object:
            array = np.ma.array(np.vectorize(_number, otypes=[float])(array.data), mask=array.mask)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None
    narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize <= 4
    return np.asarray(_real(array, name).astype(np.float32 if narrow else np.float64).filled(np.nan))


def is_pandas(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(
        value, pandas.Series | pandas.DataFrame | pandas.api.extensions.ExtensionArray
    )


def first_true(mask: Any) -> tuple[int, ...]:
    return tuple(int(index) for index in np.argwhere(mask)[0])


def _number(entry: Any) -> float:
    if isinstance(entry, str | bytes):
        raise TypeError(f"it holds the text {entry!r}")
    return np.nan if entry is None or entry is getattr(sys.modules.get("pandas"), "NA", None) else float(entry)


def _real(array: Any, name: str) -> Any:
    if array.dtype.kind in "USMmc":
        kind = "text" if array.dtype.kind in "US" else array.dtype
        raise ValueError(f"{name} must hold real numbers, but holds {kind}")
    return array
