"""Read data as users hold it: one sequence, a batch, a padded batch or a list."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxssm.core.arrays import as_floats, is_pandas, is_traced, namespace
from jaxssm.core.checks import TIME_RULE

type Fault = tuple[str, np.ndarray, str]  # "y" or "inputs", a mask of its bad entries, and the rule that they break


class Interface(NamedTuple):
    """What a model needs of its data. None accepts anything."""

    channels: int | None = None
    inputs: int | None = None  # 0 if the model takes none
    steps: int | None = None  # set by fields that vary in time
    evenly_spaced: bool = True
    finite: bool = True  # whether infinite data is refused
    check: Callable[[np.ndarray, Any], Iterable[Fault]] | None = None  # looks through y and the inputs
    pattern: Any = None  # what the kernels may assume of the transition's zeros, as in `Route`


class Data(NamedTuple):
    """Sequences of shape (T, m), in a list or stacked in one array."""

    y: Any
    inputs: Any
    lengths: Any  # of a padded batch; None if every row counts
    single: bool
    on_host: bool  # whether the caller passed no JAX array
    labels: list[tuple[Any, Any]] | None = None  # each sequence's pandas index and columns

    @property
    def dtype(self) -> np.dtype:
        arrays = self.y if isinstance(self.y, list) else [self.y]
        return np.result_type(np.float32, *{array.dtype for array in arrays})

    @property
    def longest(self) -> int:
        return max(map(len, self.y)) if isinstance(self.y, list) else self.y.shape[1]

    def sequences(self) -> list[tuple[Any, Any]]:
        """Each sequence's y and inputs, without padding."""
        lengths = [None] * len(self.y) if self.lengths is None else self.lengths
        return [(self.y[i][:n], None if self.inputs is None else self.inputs[i][:n]) for i, n in enumerate(lengths)]


def read(y: Any, inputs: Any, lengths: Any, needs: Interface) -> Data:
    """Bring data to one layout and check its shapes. Its values are checked once it is in batches."""
    if y is None:
        raise ValueError("there is no data: y is None")
    listed = _is_list_of_sequences(y, needs.channels)
    if listed and lengths is not None:
        raise ValueError("lengths describes a padded batch, but y is a list, whose sequences have lengths of their own")
    labels = _read_labels(list(y) if listed else [y], inputs if listed or inputs is None else [inputs], needs)
    if listed:
        arrays: Any = [_with_channels(as_floats(item, f"y[{i}]"), f"y[{i}]", 2, needs) for i, item in enumerate(y)]
        single = False
        if len({array.shape[1] for array in arrays}) > 1:
            raise ValueError(
                f"the sequences of y differ in their number of channels: {sorted({a.shape[1] for a in arrays})}"
            )
    else:
        arrays = as_floats(y, "y")
        single = arrays.ndim < 3 and np.ndim(lengths) == 0
        arrays = _with_channels(arrays, "y", 2 if single else 3, needs)
        arrays = arrays[None] if single else arrays
    on_host = not any(isinstance(array, jax.Array) for array in (arrays if listed else [arrays]))
    data = Data(arrays, None, None, single, on_host, labels)
    if needs.steps is not None and needs.steps != data.longest:
        raise ValueError(
            f"y has {data.longest} steps, but the model's time-varying fields fit {needs.steps}. {TIME_RULE}"
        )
    return data._replace(inputs=read_inputs(inputs, data, needs), lengths=_read_lengths(lengths, arrays))


def _is_list_of_sequences(y: Any, channels: int | None) -> bool:
    """A list of arrays is a batch. Nested lists are one array, unless their lengths differ."""
    if (
        not isinstance(y, list | tuple)
        or not y
        or not all(isinstance(item, list | tuple) or np.ndim(item) for item in y)
    ):
        return False
    if all(isinstance(item, list | tuple) for item in y):
        return len({len(item) for item in y}) > 1
    are_rows = channels not in (None, 1) and all(np.shape(item) == (channels,) for item in y)
    return not are_rows


def _with_channels(array: Any, name: str, rank: int, needs: Interface) -> Any:
    if array.size == 0:
        raise ValueError(f"there is no data: {name} is empty, with shape {array.shape}")
    shape = array.shape
    if array.ndim == rank - 1:
        array = array[..., None]
    if array.ndim != rank:
        raise ValueError(
            f"{name} has shape {shape}, but must be (T,) or (T, m) for a sequence, or (B, T, m) for a batch"
        )
    if needs.channels not in (None, array.shape[-1]):
        hint = ""
        if len(shape) > 1 and shape[-2] == needs.channels:
            hint = ". It looks transposed: time is the first axis of a sequence"
        elif needs.channels == 1 and len(shape) == 2:
            hint = ". If its rows are sequences, add a channel axis with y[..., None]"
        raise ValueError(
            f"{name} has shape {shape}, so a width of {array.shape[-1]}, "
            f"but the model has {needs.channels} channels{hint}"
        )
    return array


def read_inputs(inputs: Any, data: Data, needs: Interface, name: str = "inputs") -> Any:
    """Inputs in the layout of the data. One sequence of them may serve a whole batch."""
    if inputs is None:
        if needs.inputs:
            raise ValueError(f"the model takes {needs.inputs} inputs at each step, but no inputs were given")
        return None
    if needs.inputs == 0:
        raise ValueError("inputs were given, but the model has no field that uses them")

    def shaped(value: Any, like: Any, name: str) -> Any:
        array, lead = as_floats(value, name), like.shape[:-1]
        shape = array.shape
        if shape in (lead, lead[-1:]) and (needs.inputs in (None, 1) or array.ndim == 1):
            array = array[..., None]
        if array.shape[:-1] not in (lead, lead[-1:]) or needs.inputs not in (None, array.shape[-1]):
            wanted = (*lead[data.single :], needs.inputs or array.shape[-1] if array.ndim else 1)
            raise ValueError(f"{name} has shape {shape}, but needs one row for each step: the shape {wanted}")
        return namespace(array).broadcast_to(array, (*lead, array.shape[-1]))

    if not isinstance(data.y, list):
        return shaped(inputs, data.y, name)
    if not hasattr(inputs, "__len__") or len(inputs) != len(data.y):
        raise ValueError(f"y is a list of {len(data.y)} sequences, so inputs must be a list of as many")
    return [shaped(item, like, f"inputs[{i}]") for i, (item, like) in enumerate(zip(inputs, data.y, strict=True))]


def _read_lengths(lengths: Any, y: Any) -> Any:
    if lengths is None:
        return None
    traced = is_traced(lengths)
    lengths = (jax.numpy if traced else np).atleast_1d((jax.numpy if traced else np).asarray(lengths))
    if lengths.shape != y.shape[:1]:
        raise ValueError(f"lengths has shape {lengths.shape}, but needs one entry for each of the {len(y)} sequences")
    if not traced and (wrong := ~((lengths >= 1) & (lengths <= y.shape[1]) & (lengths % 1 == 0))).any():
        raise ValueError(f"lengths holds {lengths[wrong][0]}, but must hold whole numbers from 1 to {y.shape[1]}")
    return lengths.astype(np.int32)


def _read_labels(items: list[Any], inputs: Any, needs: Interface) -> list[tuple[Any, Any]] | None:
    if not all(map(is_pandas, items)):
        return None
    from jaxssm.core import frames

    frames.check_alike(items, "y")
    labels = [frames.labels(item) for item in items]
    for number, (index, _) in enumerate(labels):
        name = f"y[{number}]" if len(items) > 1 else "y"
        frames.check_dates(index, name, needs.evenly_spaced)
        other: Any = inputs[number] if isinstance(inputs, list | tuple) and number < len(inputs) else None
        if (
            index is not None
            and is_pandas(other)
            and len(other) == len(index)
            and not index.equals(getattr(other, "index", index))
        ):
            raise ValueError(
                f"{name} and its inputs have different indexes. Align them, or pass the inputs as an array"
            )
    return labels


def shared_inputs(widths: list[int | None]) -> int | None:
    """The number of inputs of a model whose parts each take this many. Those that take any see the same columns."""
    if len(used := {width for width in widths if width}) > 1:
        raise ValueError(f"every part of a model sees the same inputs, but the parts take {sorted(used)} of them")
    return used.pop() if used else None if None in widths else 0
