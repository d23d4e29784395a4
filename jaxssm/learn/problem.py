"""Gather a model, its data and the options of a fit into one checked problem."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core.arrays import cast, has_nan, inside_transformation, to_numpy
from jaxssm.core.boundary import Precision, check
from jaxssm.core.data import Data, Interface
from jaxssm.core.module import Spec, static
from jaxssm.core.protocol import Fittable
from jaxssm.core.routes import Route, assume
from jaxssm.core.sequences import Sequence
from jaxssm.learn.coordinates import freedom_of, variance_floor
from jaxssm.learn.priors import LogPrior
from jaxssm.learn.search import Goal
from jaxssm.learn.source import Source, first_data, is_stream

FEW_VALUES = 1024  # for so little data the careful Kalman kernel is quick, and compiling the fast one too would not pay


class Foreign(Fittable):
    """A user's own pytree with a method `log_likelihood(y)`, which sees one whole sequence at a time."""

    model: Any
    vector: bool = static()  # whether the user's sequences have no channel axis

    def _members(self) -> Iterator[tuple[str, Any, Spec | None]]:
        yield "", self.model, None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("model"), name)

    def _log_likelihood(self, sequence: Sequence) -> Array:
        options = {} if sequence.inputs is None else {"inputs": sequence.inputs}
        value = jnp.sum(self.model.log_likelihood(sequence.y[:, 0] if self.vector else sequence.y, **options))
        return jnp.where(sequence.steps > 0, value, 0).astype(sequence.y.dtype)


class Problem(NamedTuple):
    model: Any  # NumPy leaves, in the precision of the fit
    goal: Goal
    source: Source
    data: Data  # or a stream's first batch
    route: Route

    @classmethod
    def of(
        cls,
        model: Any,
        y: Any,
        inputs: Any = None,
        lengths: Any = None,
        *,
        frozen: Any = None,
        prior: Any = None,
        max_iter: int = 0,
        tol: float = 0,
        mesh: Any = None,
        parallel: bool | None = None,
    ) -> Problem:
        if inside_transformation():
            raise ValueError(
                "fit and from_data run a loop in Python, so they cannot be traced. Under jit or vmap use em_step"
            )
        foreign = not isinstance(model, Fittable)
        if foreign:
            model = _adopt(model, y)
        else:
            first = first_data(y, inputs, lengths, Interface()) if is_stream(y) else None
            model = (
                model._started(y, inputs, lengths)
                if first is None
                else model._started(first.y, first.inputs, first.lengths)
            )
        needs = check(model).needs
        data = first_data(y, inputs, lengths, needs)
        precision = Precision.of(data.dtype, data.on_host)
        with precision.scope():
            source = Source(y, data, needs, precision, mesh, pad=not foreign)
            model, extent = source.agree_on(cast(to_numpy(model), precision.dtype)), source.extent
            freedom = freedom_of(model, frozen, variance_floor(*cast((extent.low, extent.high), precision.dtype)))
            log_prior = LogPrior.of(prior, model)
            if foreign:
                log_prior = log_prior.replace(functions=tuple(_OnWrapped(function) for function in log_prior.functions))
            goal = cast(
                Goal(freedom, log_prior, float(extent.values), float(tol), np.int32(min(max_iter, 2**31 - 1))),
                precision.dtype,
            )
        careful = True if extent.values <= FEW_VALUES and model._regimes() is None else None
        pattern = model._lasting_pattern(freedom)
        return cls(model, goal, source, data, Route(careful, bool(extent.gaps), parallel, pattern))

    @property
    def hopeful_route(self) -> Route:
        """The route to try first. A user's own model may call kernels that the fit cannot see give up."""
        return (
            self.route._replace(careful=False)
            if self.route.careful is None and not isinstance(self.model, Foreign)
            else self.route
        )

    def total(self, function: Callable[..., Any], *args: Any) -> Any:
        """The sum over the data of a compiled function(mesh, *args, batch)."""
        return self.on_cheapest_route(self.source.total, functools.partial(function, self.source.mesh, *args))

    def on_cheapest_route(self, function: Callable[..., Any], *args: Any) -> Any:
        """function(*args) as NumPy arrays. The careful kernels are compiled only if the fast ones give a NaN."""
        for assumed in dict.fromkeys([self.hopeful_route, self.route]):
            with assume(assumed):
                result = to_numpy(function(*args))
            if not any(map(has_nan, jax.tree.leaves(result))):
                break
        return result

    @contextmanager
    def scope(self) -> Iterator[None]:
        # The caller's `set_mesh` would clash with the source's mesh, whose axes are its own.
        no_other_mesh = nullcontext() if self.source.mesh is None else jax.set_mesh(None)
        with no_other_mesh, self.source.precision.scope(), assume(self.route):
            yield

    def deliver(self, model: Any) -> Any:
        """A model, or something shaped like one, as the caller should get it."""
        model = jax.tree.map(np.array, model)
        model = model if self.source.precision.on_host else jax.tree.map(jnp.asarray, model)
        return model.model if isinstance(model, Foreign) else model


class _OnWrapped(NamedTuple):
    function: Any

    def __call__(self, foreign: Foreign) -> Any:
        return self.function(foreign.model)


def _adopt(model: Any, y: Any) -> Foreign:
    if not callable(getattr(model, "log_likelihood", None)) or isinstance(model, type):
        hint = ". For a function from parameters to a model, pass Parameterized(function, params)" * inspect.isroutine(
            model
        )
        raise ValueError(f"the model is {model!r}, but must be a pytree with a method log_likelihood{hint}")
    if jax.tree_util.treedef_is_leaf(jax.tree.structure(model)):
        raise ValueError(
            f"{type(model).__name__} is not a pytree. Derive it from jaxssm.Module, or register it with JAX"
        )
    first = y[0] if isinstance(y, list | tuple) and y and hasattr(y[0], "shape") and np.ndim(y[0]) else y
    model = jax.tree.map(lambda leaf: float(leaf) if type(leaf) is int else leaf, model)
    return Foreign(model, vector=not is_stream(y) and np.ndim(first) == 1)
