"""The base of what inference returns."""

import dataclasses
import functools
from typing import Any, Self

import jax
import numpy as np

from jaxssm.core.module import Module


def per_step(shorter: int = 0, **options: Any) -> Any:
    """Declare a field with one entry for each step, less `shorter`."""
    return dataclasses.field(metadata={"shorter": shorter}, **options)


class Result(Module):
    """For a batch each field has a leading axis, or for a list of sequences is a list.

    `result[i]` is one sequence's.
    """

    _labels = None  # each sequence's pandas index and columns; not part of the pytree

    @property
    def _common(self) -> tuple[str, ...]:
        """The fields that all sequences share."""
        return ()

    @classmethod
    @functools.cache
    def _step_fields(cls) -> dict[str, int]:
        return {
            field.name: field.metadata["shorter"] for field in dataclasses.fields(cls) if "shorter" in field.metadata
        }  # type: ignore[arg-type]

    def _with(self, changes: dict[str, Any], labels: Any = None) -> Self:
        result = object.__new__(type(self))
        result.__dict__.update(self.__dict__, **changes, _labels=labels)
        return result

    @property
    def _batch_size(self) -> int | None:
        return next(iter(np.shape(self.__dict__[self._children[0]])), None)

    def __len__(self) -> int:
        if self._batch_size is None:
            raise TypeError(
                f"this {type(self).__name__} is for one sequence. Its fields are: {', '.join(self._children)}"
            )
        return self._batch_size

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, sequence: int) -> Self:
        index = range(len(self))[sequence]
        fields = {name: self.__dict__[name] for name in self._children if name not in self._common}
        picked = jax.tree.map(lambda value: value[index], fields, is_leaf=lambda value: isinstance(value, list))
        return self._with(picked, self._labels and [self._labels[index]])

    def _table(self, columns: Any) -> dict[str, tuple[Any, Any]]:
        """The groups of columns for `to_frame`, each with its names or None, given the data's column names."""
        raise NotImplementedError

    def _index(self, index: Any) -> Any:
        return index

    def to_frame(self, **options: Any) -> Any:
        """A pandas DataFrame with the data's index. A batch adds the sequence's number as an outer level."""
        from jaxssm.core import frames

        if self._batch_size is not None:
            return frames.stack([self[index].to_frame(**options) for index in range(len(self))])
        index, columns = self._labels[0] if self._labels else (None, None)
        return frames.to_frame(self._table(columns, **options), self._index(index))


class Values(Result):
    """One array for each sequence, on its way out of a kernel."""

    log_likelihood: Any
    values: Any = per_step()


class Residuals(Result):
    """Residuals that are standard normal and independent in time if the model is right.

    Attributes:
        log_likelihood: log p(y).
        standardized: (T, m); NaN where y is missing.
    """

    log_likelihood: Any
    standardized: Any = per_step()

    def _table(self, columns: Any) -> dict[str, tuple[Any, Any]]:
        return {"standardized": (self.standardized, columns)}
