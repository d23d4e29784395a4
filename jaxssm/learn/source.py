"""Where a fit's data is: in memory or in a stream, on one device, on several, or in several processes."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxssm.core.arrays import cast, is_pandas, to_numpy
from jaxssm.core.boundary import Precision
from jaxssm.core.data import Data, Interface, read
from jaxssm.core.hints import on_cpu
from jaxssm.core.sequences import Bucket, Sequence, make_buckets
from jaxssm.learn.search import add

AXIS = "sequences"


class Extent(NamedTuple):
    """What one pass over the data found."""

    sequences: Any
    steps: Any  # with at least one observed value
    values: Any
    gaps: Any
    checksum: Any
    low: Any
    high: Any

    @classmethod
    def of(cls, bucket: Bucket) -> Extent:
        y, lengths = np.asarray(bucket.batch.y), bucket.batch.length
        rows = y.reshape(-1, y.shape[2]) if lengths is None else y[np.arange(y.shape[1]) < np.asarray(lengths)[:, None]]
        channels = np.ascontiguousarray(rows.T)  # NumPy reduces long rows much faster than short ones
        seen = ~np.isnan(channels) if bucket.gaps else None
        steps, values = (len(rows), rows.size) if seen is None else (seen.any(0).sum(), seen.sum())
        checksum = np.sum(channels, where=True if seen is None else seen, dtype=float)
        return cls(
            len(bucket.members),
            steps,
            values,
            bool(bucket.gaps),
            checksum,
            np.fmin.reduce(channels, 1),
            np.fmax.reduce(channels, 1),
        )

    def merge(self, other: Extent) -> Extent:
        if len(self.low) != len(other.low):
            raise ValueError(f"the batches differ in their number of channels: {len(self.low)} and {len(other.low)}")
        sums = (a + b for a, b in zip(self[:5], other[:5], strict=True))
        return Extent(*sums, np.fmin(self.low, other.low), np.fmax(self.high, other.high))  # type: ignore[call-arg, arg-type]


def is_stream(y: Any) -> bool:
    """Whether y is a source of batches rather than the data itself."""
    if isinstance(y, Iterator):
        raise ValueError(
            "y is an iterator or generator, which can be read only once, but a fit reads the data many times. "
            "Pass a list, an object whose __iter__ starts afresh, or a function that returns a new iterator"
        )
    if isinstance(y, list | tuple):
        return bool(y) and all(isinstance(item, Mapping) or getattr(item, "ndim", 0) == 3 for item in y)
    return callable(y) or (
        isinstance(y, Iterable) and not (hasattr(y, "__array__") or is_pandas(y) or isinstance(y, str | Mapping))
    )


def read_stream(y: Any, needs: Interface) -> Iterator[Data]:
    for item in y() if callable(y) else y:
        fields = item if isinstance(item, Mapping) else {"y": item}
        if "y" not in fields or fields.keys() - {"y", "inputs", "lengths"}:
            raise ValueError(
                f"a batch has the keys {list(fields)}, but takes 'y' and optionally 'inputs' and 'lengths'"
            )
        yield read(fields["y"], fields.get("inputs"), fields.get("lengths"), needs)


def first_data(y: Any, inputs: Any, lengths: Any, needs: Interface) -> Data:
    """The data, or a stream's first batch."""
    if not is_stream(y):
        return read(y, inputs, lengths, needs)
    if inputs is not None or lengths is not None:
        raise ValueError(
            "a stream carries its own inputs and lengths: let it yield dicts with the keys 'y', 'inputs' and 'lengths'"
        )
    if (data := next(read_stream(y, needs), None)) is None:
        raise ValueError("there is no data: the stream has no batches")
    return data


class Source:
    """Batches that can be gone through any number of times. Use it within its precision's scope."""

    def __init__(
        self, y: Any, data: Data, needs: Interface, precision: Precision, mesh: Mesh | None, pad: bool
    ) -> None:
        """`data` is what `first_data` gave."""
        self.precision, self._needs, self._pad = precision, needs, pad
        self.is_distributed = mesh is not None and mesh.is_multi_process
        # Each process shards its own sequences over its own devices, so their batches need not match in shape.
        self.mesh = None if mesh is None else Mesh(np.array(mesh.local_devices), (AXIS,))
        self._stream = y if is_stream(y) else None
        self.first = self._bucket(data)
        extent = functools.reduce(Extent.merge, map(Extent.of, self.buckets()))
        self._local_sequences = extent.sequences
        self.extent = functools.reduce(Extent.merge, self._from_each_process(extent))
        if not self.extent.values:
            raise ValueError("there is no data: every value of y is missing")

    @functools.cached_property
    def resident(self) -> tuple[Sequence, ...] | None:
        """All the batches on their devices, unless they are a stream."""
        return None if self._stream is not None else tuple(self.place(bucket.batch) for bucket in self.first)

    def __getstate__(self) -> dict[str, Any]:
        """Device arrays would be unpickled in JAX's default precision, so they are placed afresh."""
        return {name: value for name, value in self.__dict__.items() if name != "resident"}

    def buckets(self) -> Iterator[Bucket]:
        if self._stream is None:
            return iter(self.first)
        return (bucket for data in read_stream(self._stream, self._needs) for bucket in self._bucket(data))

    def place(self, batch: Sequence) -> Sequence:
        if self.mesh is None and on_cpu():  # a compiled function reads NumPy arrays far sooner than they can be placed
            return cast(batch, self.precision.dtype)
        return self.precision.place(batch, self.mesh and NamedSharding(self.mesh, PartitionSpec(AXIS)))

    def total(self, function: Callable[[Sequence], Any]) -> Any:
        """The sum of a compiled function over all batches, in all processes."""
        if self.resident is not None:
            total = functools.reduce(add, map(function, self.resident))
        else:
            total, sequences = None, 0
            for bucket in self.buckets():
                part = jax.block_until_ready(function(self.place(bucket.batch)))  # or batches would queue up in memory
                total, sequences = part if total is None else add(total, part), sequences + len(bucket.members)
            if sequences != self._local_sequences:
                raise ValueError(
                    f"the stream gave {self._local_sequences} sequences on its first pass and then "
                    f"{sequences}. It must start afresh each time"
                )
        return functools.reduce(add, self._from_each_process(total))

    def minibatch(self, size: int, rng: np.random.Generator) -> tuple[Sequence, float]:
        """Random sequences of similar length, and the factor that makes their totals unbiased."""
        counts = np.array([len(bucket.members) for bucket in self.first])
        choice = rng.choice(len(counts), p=counts / counts.sum())
        size = -(-size // self._devices) * self._devices
        rows = rng.choice(int(counts[choice]), size, replace=bool(size > counts[choice]))
        return self.place(jax.tree.map(lambda leaf: leaf[rows], self.first[choice].batch)), counts.sum() / size

    def agree_on(self, tree: Any) -> Any:
        """The first process's version."""
        return self._from_each_process(tree)[0]

    @property
    def _devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def _bucket(self, data: Data) -> list[Bucket]:
        on_host = data._replace(y=to_numpy(data.y), inputs=to_numpy(data.inputs), on_host=True)
        return make_buckets(on_host, self._needs, pad=self._pad, multiple=self._devices)

    def _from_each_process(self, tree: Any) -> list[Any]:
        if not self.is_distributed:
            return [tree]
        leaves, structure = jax.tree.flatten(to_numpy(tree))
        ends = np.cumsum([leaf.nbytes for leaf in leaves])
        messages = multihost_utils.process_allgather(
            np.frombuffer(b"".join(leaf.tobytes() for leaf in leaves), np.uint8)
        )
        return [
            jax.tree.unflatten(
                structure,
                [
                    message[end - leaf.nbytes : end].copy().view(leaf.dtype).reshape(leaf.shape)
                    for leaf, end in zip(leaves, ends, strict=True)
                ],
            )
            for message in messages
        ]


def across_devices(mesh: Mesh | None, function: Callable[[Any, Sequence], Any]) -> Callable[[Any, Sequence], Any]:
    """Let each device total its own share of a batch. Only the totals are exchanged."""
    if mesh is None:
        return function
    specs = {"in_specs": (PartitionSpec(), PartitionSpec(AXIS)), "out_specs": PartitionSpec()}
    return jax.shard_map(
        lambda shared, batch: lax.psum(function(shared, batch), AXIS), mesh=mesh, check_vma=False, **specs
    )  # type: ignore[call-overload]
