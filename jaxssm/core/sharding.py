"""Calls on a batch that the caller has spread over devices."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def of_sequences(y: Any) -> NamedSharding | None:
    """How the first axis is spread, if it is, or if the mesh has explicit axes. Under a trace only those show."""
    if not isinstance(y, jax.Array):
        return None
    sharding = jax.typeof(y).sharding if isinstance(y, jax.core.Tracer) else y.sharding
    if not isinstance(sharding, NamedSharding):
        return None
    rows = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[:1]))
    return rows if any(rows.spec) or rows.mesh.are_all_axes_explicit else None


def on_each_device(function: Callable[..., Any], rows: NamedSharding | None) -> Callable[..., Any]:
    """function(shared, *batches), where each device gets its own rows of the batches."""
    if rows is None or not any(rows.spec):
        return left_to_compiler(function, rows)

    def call(shared: Any, *batches: Any) -> Any:
        if explicit := rows.mesh.explicit_axes:  # along these, `shard_map` moves nothing by itself
            own = tuple(axis for axis in jax.tree.leaves(rows.spec[0]) if axis in explicit)
            shared = jax.reshard(shared, _replicated(rows))
            batches = jax.reshard(batches, NamedSharding(rows.mesh, PartitionSpec(own or None)))
        specs = PartitionSpec(), *[rows.spec] * len(batches)
        mapped = jax.shard_map(function, mesh=rows.mesh, in_specs=specs, out_specs=rows.spec, check_vma=False)
        return mapped(shared, *batches)

    return call


def left_to_compiler(function: Callable[..., Any], rows: NamedSharding | None) -> Callable[..., Any]:
    """The kernels' reshapes have no rule for explicit axes. Every device gets the whole result."""
    if rows is None or not rows.mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, out_sharding=_replicated(rows))


def _replicated(rows: NamedSharding) -> NamedSharding:
    return NamedSharding(rows.mesh, PartitionSpec())
