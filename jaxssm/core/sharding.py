"""Calls on a batch that the caller has spread over devices."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec


def of_sequences(y: Any) -> NamedSharding | None:
    """How the first axis is spread. Under a trace only a mesh with explicit axes shows, in the array's type."""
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
        if rows.mesh.explicit_axes:
            shared, batches = jax.reshard(shared, _replicated(rows)), jax.reshard(batches, rows)
        specs = PartitionSpec(), *[rows.spec] * len(batches)
        mapped = jax.shard_map(function, mesh=rows.mesh, in_specs=specs, out_specs=rows.spec, check_vma=False)
        return mapped(shared, *batches)

    return call


def left_to_compiler(function: Callable[..., Any], rows: NamedSharding | None) -> Callable[..., Any]:
    """For results that every device gets whole. The kernels' reshapes have no rule for explicit axes."""
    if rows is None or not rows.mesh.explicit_axes:
        return function
    return jax.sharding.auto_axes(function, out_sharding=_replicated(rows))


def _replicated(rows: NamedSharding) -> NamedSharding:
    return NamedSharding(rows.mesh, PartitionSpec())
