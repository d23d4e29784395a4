"""What a fit may change, and one flat vector of unconstrained coordinates for it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.arrays import namespace
from jaxssm.core.module import Parameter, is_within, parameters, with_values
from jaxssm.core.protocol import Fittable
from jaxssm.core.statistics import Freedom


def freedom_of(model: Fittable, frozen: Any, floor: Any) -> Freedom:
    """The free entries: those that the user, the model's structure and each field's domain all leave free."""
    leaves = [leaf for leaf in parameters(model) if jnp.issubdtype(leaf.value.dtype, jnp.floating)]
    fixed = {leaf.path: np.full(leaf.value.shape, leaf.varies_in_time) for leaf in leaves}
    for path, mask in [*model._fixed().items(), *_as_masks(frozen, list(fixed))]:
        try:
            if np.shape(mask) == fixed[path].shape[:1] and np.size(mask) == fixed[path].size:  # no channel axis
                mask = np.reshape(mask, fixed[path].shape)
            fixed[path] = fixed[path] | np.broadcast_to(mask, fixed[path].shape)
        except ValueError:
            raise ValueError(
                f"the frozen mask for {path} has shape {np.shape(mask)}, but needs {fixed[path].shape}"
            ) from None
    masks = {
        leaf.path: leaf.constraint.free(leaf.value, ~fixed[leaf.path]) for leaf in leaves if not fixed[leaf.path].all()
    }
    floors = {} if floor is None else {path: value for path, value in model._floors(floor).items() if path in masks}
    return Freedom(masks, floors, frozenset(path for path in masks if fixed[path].any()))


def _as_masks(frozen: Any, paths: list[str]) -> list[tuple[str, np.ndarray]]:
    given = (
        frozen
        if isinstance(frozen, Mapping)
        else dict.fromkeys([frozen] if isinstance(frozen, str) else frozen or (), True)
    )
    masks = []
    for name, mask in given.items():
        if not (matches := [path for path in paths if isinstance(name, str) and name and is_within(path, name)]):
            raise ValueError(f"frozen has the unknown path {name!r}. The model's parameters are: {', '.join(paths)}")
        mask = np.asarray(getattr(mask, "values", mask))
        if not np.isin(mask, (0, 1)).all():
            raise ValueError(f"the frozen mask for {name} must be boolean, with True for the entries to keep")
        masks += [(path, mask.astype(bool)) for path in matches]
    return masks


def variance_floor(low: Any, high: Any) -> Any:
    """The least variance for each channel, from its extremes: where the precision can no longer resolve its range."""
    xp = namespace(low)
    spread = xp.where(high > low, high - low, xp.where((high == low) & (high != 0), abs(high), 1))
    return ((1e-9 if low.dtype == np.float64 else 1e-5) * spread) ** 2


class Chart(NamedTuple):
    """Coordinates about a model. They are 0 at the model, and have the shapes of its free leaves, end to end."""

    centre: Any
    freedom: Freedom

    @property
    def leaves(self) -> list[Parameter]:
        return [leaf for leaf in parameters(self.centre) if leaf.path in self.freedom.masks]

    @property
    def size(self) -> int:
        return sum(mask.size for mask in self.freedom.masks.values())

    def flat(self, function: Callable[[Parameter], Any]) -> Array:
        return jnp.concatenate([jnp.broadcast_to(function(leaf), leaf.value.shape).ravel() for leaf in self.leaves])

    def unflat(self, vector: Any) -> dict[str, Any]:
        ends = np.cumsum([leaf.value.size for leaf in self.leaves])
        return {
            leaf.path: vector[end - leaf.value.size : end].reshape(leaf.value.shape)
            for leaf, end in zip(self.leaves, ends, strict=True)
        }

    @property
    def active(self) -> Array:
        """The coordinates that count. The others must stay 0."""
        return self.flat(lambda leaf: leaf.constraint.coordinates(leaf.value, self.freedom.masks[leaf.path]))

    @property
    def room(self) -> Array:
        return self.flat(lambda leaf: leaf.constraint.room(leaf.value))

    def model(self, x: Array) -> Any:
        steps, (masks, floors, entrywise) = (
            self.unflat(x),
            (self.freedom.masks, self.freedom.floors, self.freedom.entrywise),
        )

        def moved(path: str, value: Array, constraint: Any) -> Array:
            return jnp.where(
                masks[path],
                constraint.move(value, steps[path], masks[path], floors.get(path, 0), path in entrywise),
                value,
            )

        return with_values(
            self.centre, {leaf.path: moved(leaf.path, leaf.value, leaf.constraint) for leaf in self.leaves}
        )


def count_free(model: Any, freedom: Freedom) -> int:
    return sum(
        int(leaf.constraint.coordinates(leaf.value, freedom.masks[leaf.path]).sum())
        for leaf in Chart(model, freedom).leaves
    )
