"""Pad sequences into a few rectangular batches, so that work follows the total length and compilations are shared."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxssm.core.arrays import aligned_empty, first_true, is_traced, namespace
from jaxssm.core.data import Data, Interface

PADDING_ALLOWED = 1.5  # padded steps for each real one
FREE_STEPS = 4096  # so few cost less to run than another batch costs to compile


class Sequence(NamedTuple):
    """One sequence, or with a leading axis on each field a batch. Padding repeats a row, so its values are valid."""

    y: Any  # (T, m)
    inputs: Any = None  # (T, u)
    length: Any = None  # None if there is no padding

    @property
    def steps(self) -> Any:
        return np.int32(self.y.shape[-2]) if self.length is None else self.length

    @property
    def active(self) -> jax.Array:
        return jnp.arange(self.y.shape[-2]) < jnp.asarray(self.steps)[..., None]


class Bucket(NamedTuple):
    batch: Sequence
    members: Any  # the positions of its sequences in the data; the rows after them have length 0
    gaps: bool | None  # None if the values cannot be seen


def round_up(size: int, coarse_below: int) -> int:
    """A power of two for small sizes.

    For larger ones, where padding costs more than compiling, four sizes an octave.
    """
    octave = 1 << (size - 1).bit_length()
    stride = octave if size <= coarse_below else max(octave // 8, 1)
    return -(-size // stride) * stride


def make_buckets(data: Data, needs: Interface, *, pad: bool = True, multiple: int = 1) -> list[Bucket]:
    """Checked batches whose sizes are a multiple of `multiple`. Without `pad`, each length gets a batch of its own."""
    y, inputs, lengths = data.y, data.inputs, data.lengths
    buckets: list[tuple[Sequence, Any]]
    regroup = data.on_host and not is_traced((inputs, lengths))
    if regroup and lengths is not None and (not data.single or multiple > 1 or not pad):
        y, rows = map(list, zip(*data.sequences(), strict=True))
        inputs = None if inputs is None else rows
    if isinstance(y, list):
        groups = _group(np.array([len(item) for item in y]), pad)
        buckets = [(_stack(y, inputs, members, pad, multiple, len(groups) > 1), members) for members in groups]
    elif regroup and lengths is None and ((data.single and pad) or len(y) % multiple):
        buckets = [(_stack(y, inputs, range(len(y)), pad, multiple, False), range(len(y)))]
    else:
        batch, members = Sequence(y, inputs, lengths), range(len(y))
        return [Bucket(_refilled(batch), members, _check(batch, members, data.single, needs))]
    return [Bucket(batch, members, _check(batch, members, data.single, needs)) for batch, members in buckets]


def as_key(key: Any) -> Any:
    return jax.random.key(key) if isinstance(key, int | np.integer) else key


def keys_for(key: Any) -> Callable[[Data, Interface], tuple[Any]]:
    """Hand each sequence a random key of its own."""
    return lambda data, _: (jax.random.split(as_key(key), len(data.y)),)


def window(field: Any, rank: int, first: Any, steps: int) -> jax.Array:
    """A field's entries for `steps` steps from `first`, repeating the last if they run out.

    A fixed field has just one.
    """
    field = jnp.asarray(field)
    if field.ndim == rank:
        return field[None]
    if not len(field):
        return jnp.zeros((1, *field.shape[1:]), field.dtype)
    if isinstance(first, int) and first == 0:
        rows = field[:steps].reshape(min(steps, len(field)), -1)  # a copy of short rows would be scalar code
        # No result depends on the filler, and adding up its derivative would take a pass over all the rows.
        filler = jnp.broadcast_to(jax.lax.stop_gradient(rows[-1]), (steps - len(rows), rows.shape[1]))
        return jnp.concatenate([rows, filler]).reshape(steps, *field.shape[1:])
    return jnp.take(field, first + jnp.arange(steps), 0, mode="clip")


def _refilled(batch: Sequence) -> Sequence:
    """Overwrite whatever the caller left in the padding."""
    if batch.length is None:
        return batch
    active = (batch.length[:, None] > np.arange(batch.y.shape[1], dtype=np.int32))[..., None]
    y, inputs = jax.tree.map(lambda rows: namespace((rows, active)).where(active, rows, rows[:, :1]), batch[:2])
    return Sequence(y, inputs, batch.length)


def _group(lengths: np.ndarray, pad: bool) -> list[np.ndarray]:
    if not pad:
        return [np.flatnonzero(lengths == length) for length in np.unique(lengths)]
    groups, order = [], np.argsort(-lengths, kind="stable")
    while len(order):
        padded = lengths[order[0]] * np.arange(1, len(order) + 1)
        count = np.count_nonzero(padded <= PADDING_ALLOWED * np.cumsum(lengths[order]) + FREE_STEPS)
        count = min(count, np.count_nonzero(lengths[order] * 4 + FREE_STEPS / 8 >= lengths[order[0]]))
        groups.append(order[:count])
        order = order[count:]
    return groups


def _stack(y: Any, inputs: Any, members: Any, pad: bool, multiple: int, one_of_many: bool) -> Sequence:
    lengths = [len(y[member]) for member in members]
    count, steps = len(lengths), max(lengths)
    if pad and count == 1:
        steps = max(round_up(steps, 4096), 32)
    elif pad and (one_of_many or min(lengths) < steps):
        count, steps = round_up(count, 1), round_up(steps, 64)
    count = -(-count // multiple) * multiple
    lengths += [0] * (count - len(lengths))

    def stack(sequences: Any) -> Any:
        rows = [sequences[member] for member in members]
        rows += [rows[0][:1]] * (count - len(rows))
        if is_traced(rows):
            return jnp.stack([jnp.pad(row, ((0, steps - len(row)), (0, 0)), mode="edge") for row in rows])
        padded = aligned_empty((count, steps, rows[0].shape[1]), np.result_type(*{row.dtype for row in rows}))
        for target, row in zip(padded, map(np.asarray, rows), strict=True):
            target[: len(row)], target[len(row) :] = row, row[-1]
        return padded

    exact = min(lengths) == steps and (count > 1 or not pad)
    return Sequence(stack(y), None if inputs is None else stack(inputs), None if exact else np.array(lengths, np.int32))


def _check(batch: Sequence, members: Any, single: bool, needs: Interface) -> bool | None:
    """Refuse bad values, and say whether any are missing."""

    def refuse(name: str, values: Any, wrong: np.ndarray, reason: str) -> None:
        if wrong.any() and batch.length is not None:
            wrong = wrong & (np.arange(wrong.shape[1]) < np.asarray(batch.length)[:, None])[..., None]
        if wrong.any():
            row, step, column = first_true(wrong)
            place = f"step {step}, column {column}" + ("" if single else f" of sequence {members[row]}")
            raise ValueError(f"{name} has {values[row, step, column]:g} at {place}, but {reason}")

    inputs = None
    if batch.inputs is not None and all(map(_is_readable, (batch.inputs, batch.length))):
        inputs = np.asarray(batch.inputs)
        refuse("inputs", inputs, ~np.isfinite(inputs), "inputs must be finite: they cannot be NaN or missing")
    if not needs.finite or not all(map(_is_readable, (batch.y, batch.length))):
        return None
    y = np.asarray(batch.y)
    gaps = not np.isfinite(y).all()
    if gaps:
        refuse("y", y, np.isinf(y), "data cannot be infinite. Mark a missing value with NaN")
    if needs.check is not None:
        for name, wrong, reason in needs.check(y, inputs):
            refuse(name, y if name == "y" else inputs, wrong, reason)
    return gaps


def _is_readable(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)
