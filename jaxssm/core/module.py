"""The base of models and results: frozen dataclasses that are pytrees and declare each field's domain and shape."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple, Self, dataclass_transform

import jax
import numpy as np

from jaxssm.core.arrays import as_floats
from jaxssm.core.constraints import Real


class Spec(NamedTuple):
    """A parameter's domain and named axes. One that may vary in time has T − `shorter` entries on one more axis."""

    constraint: Real
    dims: tuple[str, ...] | None
    shorter: int | None = None


def param(
    constraint: Real | None = None, dims: str | None = None, *, shorter: int | None = None, **options: Any
) -> Any:
    """Declare a parameter, for example `rate: Array = param(Positive(), "K m")`."""
    spec = Spec(constraint or Real(), None if dims is None else tuple(dims.split()), shorter)
    return dataclasses.field(metadata={"spec": spec}, **options)


def static(**options: Any) -> Any:
    """Declare a hashable setting. It is part of the model's structure, so a new value compiles anew."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(param, static, dataclasses.field))
class Module:
    """Subclasses become frozen dataclasses and pytrees. Their constructors turn parameters into arrays of floats."""

    _children: ClassVar[tuple[str, ...]] = ()
    _settings: ClassVar[tuple[str, ...]] = ()
    _specs: ClassVar[dict[str, Spec]] = {}

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls))  # type: ignore[arg-type]
        children = cls._children = tuple(field.name for field in fields if "static" not in field.metadata)
        settings = cls._settings = tuple(field.name for field in fields if "static" in field.metadata)
        cls._specs = {field.name: field.metadata["spec"] for field in fields if "spec" in field.metadata}
        keys = [jax.tree_util.GetAttrKey(name) for name in children]

        def flatten(module: Module) -> tuple[list[Any], tuple[Any, ...]]:
            values = module.__dict__
            return [values[name] for name in children], tuple([values[name] for name in settings])

        def flatten_with_keys(module: Module) -> tuple[list[Any], tuple[Any, ...]]:
            values, fixed = flatten(module)
            return list(zip(keys, values, strict=True)), fixed

        def unflatten(fixed: tuple[Any, ...], values: Any) -> Module:
            # JAX rebuilds trees around placeholders, which the constructor must not convert.
            module = object.__new__(cls)
            module.__dict__.update(zip(children + settings, (*values, *fixed), strict=True))
            return module

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __post_init__(self) -> None:
        for name, spec in self._specs.items():
            self.__dict__[name] = _conform(self.__dict__[name], name, spec)
        for name in self._settings:
            if isinstance(self.__dict__[name], list | np.ndarray):
                self.__dict__[name] = tuple(np.asarray(self.__dict__[name]).tolist())

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]

    def _members(self) -> Iterator[tuple[str, Any, Spec | None]]:
        """The children in the order of their leaves, under the names that dotted paths use."""
        return ((name, self.__dict__[name], self._specs.get(name)) for name in self._children)

    def __repr__(self) -> str:
        return describe(
            self,
            {name: value for name, value, _ in self._members()}
            | {name: self.__dict__[name] for name in self._settings},
        )


class Form(Module):
    """A module that stands in for one array, as `Diagonal` does for a matrix. It takes its spec from its owner."""

    def _inner(self, spec: Spec) -> Spec:
        return spec


class Parameter(NamedTuple):
    path: str
    value: Any
    spec: Spec | None  # None for an array that nobody declared

    @property
    def constraint(self) -> Real:
        return self.spec.constraint if self.spec else Real()

    @property
    def varies_in_time(self) -> bool:
        spec = self.spec
        return spec is not None and spec.shorter is not None and np.ndim(self.value) == len(spec.dims or ()) + 1


def parameters(tree: Any, path: str = "", spec: Spec | None = None) -> list[Parameter]:
    """Every leaf of any pytree, in order, with its dotted path and what was declared of it."""
    if isinstance(tree, np.ndarray):
        return [Parameter(path, tree, spec)]
    if isinstance(tree, Module):
        inherited = tree._inner(spec) if isinstance(tree, Form) and spec else None
        members = [(name, value, inherited or own) for name, value, own in tree._members()]
    else:
        found = jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, Module))
        if len(found) == 1 and not found[0][0]:
            return [Parameter(path, tree, spec)]
        members = [(jax.tree_util.keystr(keys, simple=True, separator="."), value, None) for keys, value in found]
    return [leaf for name, value, own in members for leaf in parameters(value, f"{path}.{name}".strip("."), own)]


def is_within(path: str, ancestor: str) -> bool:
    return not ancestor or path == ancestor or path.startswith(ancestor + ".")


def part(tree: Any, path: str) -> Any:
    """The node at a dotted path."""
    for name in filter(None, path.split(".")):
        tree = tree[name] if isinstance(tree, Mapping) else tree[int(name)] if name.isdigit() else getattr(tree, name)
    return tree


def with_values[Tree](tree: Tree, values: Mapping[str, Any]) -> Tree:
    """The tree with the leaves at some paths replaced."""
    return jax.tree.unflatten(
        jax.tree.structure(tree), [values.get(leaf.path, leaf.value) for leaf in parameters(tree)]
    )


def _conform(value: Any, name: str, spec: Spec) -> Any:
    """An array with the axes that may be left out: all for a single number, and a lone channel's in an emission."""
    if isinstance(value, Form):
        inner = value._inner(spec)
        return value.replace(**{child: _conform(value.__dict__[child], name, inner) for child in value._children})
    if value is None or isinstance(value, Module):
        return value
    value, dims = as_floats(value, name), spec.dims or ()
    if value.size == 1 and value.ndim < len(dims):
        return value.reshape((1,) * len(dims))
    if dims[:1] == ("K",) and value.ndim == len(dims) - dims.count("m"):
        sizes = iter(value.shape)
        return value.reshape([1 if dim == "m" else next(sizes) for dim in dims])
    return value


def describe(owner: Any, fields: dict[str, Any]) -> str:
    """A short repr, which shows small arrays and only the shapes of large ones."""
    parts = [
        f"{name}={_brief(value)}" for name, value in fields.items() if value is not None and not name.startswith("_")
    ]
    line = f"{type(owner).__name__}({', '.join(parts)})"
    if len(line) <= 100 and "\n" not in line:
        return line
    return f"{type(owner).__name__}(\n" + "".join("    " + part.replace("\n", "\n    ") + ",\n" for part in parts) + ")"


def _brief(value: Any) -> str:
    if isinstance(value, list) and value and hasattr(value[0], "shape"):
        return f"[{len(value)} arrays]"
    if not isinstance(value, np.ndarray | np.generic | jax.Array) or isinstance(value, jax.core.Tracer):
        return repr(value)
    if value.size > 12:
        return f"{value.dtype}[{', '.join(map(str, value.shape))}]"
    return " ".join(
        np.array2string(np.asarray(value), separator=", ", formatter={"float_kind": "{:.6g}".format}).split()
    )
