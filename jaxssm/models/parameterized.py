"""A model given by a function of its parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxssm.core import checks
from jaxssm.core.arrays import as_floats, cast
from jaxssm.core.boundary import Precision, check
from jaxssm.core.data import Interface
from jaxssm.core.module import static
from jaxssm.core.protocol import Fittable
from jaxssm.core.sequences import Sequence


class Parameterized(Fittable):
    """`build(params)` as a model, for any pytree of unconstrained `params`.

    `fit` learns the params by gradients and gives their standard errors. The built model is `.model`, and its methods
    and fields can be reached from here too.
    """

    build: Callable[[Any], Any] = static()
    params: Any

    def __post_init__(self) -> None:
        self.__dict__["params"] = jax.tree.map(lambda leaf: as_floats(leaf, "params"), self.params)

    @property
    def model(self) -> Any:
        precision = Precision.of_tree(self.params)
        with precision.scope():
            return precision.deliver(self.build(jax.tree.map(jnp.asarray, self.params)))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "model":
            raise AttributeError(name)
        return getattr(self.model, name)

    def log_likelihood(self, y: Any, *args: Any, **options: Any) -> Any:
        return self.model.log_likelihood(y, *args, **options)

    def _interface(self) -> Interface:
        if not isinstance(model := self.model, Fittable):
            raise ValueError(f"build returned a {type(model).__name__}, but must return a jaxssm model")
        return check(model).needs

    def _built(self, sequence: Sequence) -> Fittable:
        model = cast(self.build(self.params), sequence.y.dtype)
        return checks.poison(model, checks.unchecked_paths(model))

    def _log_likelihood(self, sequence: Sequence) -> Array:
        return self._built(sequence)._log_likelihood(sequence)

    def _log_normalizers(self, sequence: Sequence) -> Array | None:
        return self._built(sequence)._log_normalizers(sequence)
