"""The public boundary: check a call, choose its precision, run it in batches and hand back what the caller expects."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxssm.core import checks, sharding
from jaxssm.core.arrays import cast, has_nan, inside_transformation, is_traced, namespace, to_numpy
from jaxssm.core.cores import calling_thread, on_all_cores
from jaxssm.core.data import Data, Interface, read
from jaxssm.core.hints import in_one_kernel, on_cpu
from jaxssm.core.lanes import compact_vmap
from jaxssm.core.protocol import Fittable
from jaxssm.core.results import Result
from jaxssm.core.routes import Route, assume
from jaxssm.core.sequences import Bucket, Sequence, make_buckets

REMEMBERED_ENTRIES = 2**16  # models up to this size are checked once and then recognised by their contents


class Precision(NamedTuple):
    """Outside JAX's transformations, NumPy data sets the precision and gets NumPy results.

    Otherwise JAX's rules hold.
    """

    dtype: np.dtype
    on_host: bool

    @classmethod
    def of(cls, dtype: Any, on_host: bool) -> Precision:
        on_host = on_host and not inside_transformation()
        return cls(np.dtype(dtype) if on_host else jax.dtypes.canonicalize_dtype(dtype), on_host)

    @classmethod
    def of_tree(cls, tree: Any) -> Precision:
        dtypes = {
            jnp.result_type(leaf) if isinstance(leaf, jax.Array) else np.asarray(leaf).dtype
            for leaf in jax.tree.leaves(tree)
        }
        floats = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.floating)]
        return cls.of(np.result_type(np.float32, *floats or [np.dtype(float)]), namespace(tree) is np)

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        with (
            jax.enable_x64(True) if self.on_host and self.dtype == np.float64 else contextlib.nullcontext(),
            jax.default_device(calling_thread()) if self.on_host and on_cpu() else contextlib.nullcontext(),
        ):
            yield

    def place(self, tree: Any, spread: Any = None) -> Any:
        with self.scope():
            return jax.device_put(cast(tree, self.dtype), spread)

    def compile(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self.on_host:
            return jax.jit(function)
        # Only the outermost jit can take options. By default XLA leaves half of a 512-bit vector unit idle.
        options = {"xla_cpu_prefer_vector_width": 512}
        return jax.jit(functools.partial(in_one_kernel, function), compiler_options=options)

    def deliver(self, tree: Any) -> Any:
        return to_numpy(tree) if self.on_host else tree


class Checked(NamedTuple):
    needs: Interface
    unchecked: frozenset[str]  # traced parameters, which turn to NaN if they are outside their domain
    in_precision: Callable[[Precision], Any]


def check(model: Fittable) -> Checked:
    leaves, structure = jax.tree.flatten(model)
    if is_traced(leaves) or inside_transformation() or sum(map(np.size, leaves)) > REMEMBERED_ENTRIES:
        return Checked(
            _check(model),
            checks.unchecked_paths(model),
            lambda precision: cast(model if is_traced(leaves) else to_numpy(model), precision.dtype),
        )
    return _check_contents(
        structure, tuple([(array.dtype, array.shape, array.tobytes()) for array in map(np.asarray, leaves)])
    )


@functools.lru_cache(maxsize=64)
def _check_contents(structure: Any, contents: tuple[tuple[np.dtype, tuple[int, ...], bytes], ...]) -> Checked:
    model = structure.unflatten([np.frombuffer(raw, dtype).reshape(shape) for dtype, shape, raw in contents])

    @functools.cache
    def in_precision(precision: Precision) -> Any:
        with precision.scope():
            return _onto_device(cast(model, precision.dtype))

    return Checked(_check(model), frozenset(), in_precision)


@jax.jit
def _onto_device[Tree](tree: Tree) -> Tree:
    """For small arrays this is several times as quick as `device_put`."""
    return tree


def _check(model: Fittable) -> Interface:
    needs = model._interface()
    checks.check_values(model)
    if not is_traced(model):
        model._check_concrete()
    return needs


def run(
    method: Callable[..., Any],
    model: Fittable,
    y: Any,
    inputs: Any = None,
    lengths: Any = None,
    *,
    parallel: bool | None = None,
    extra: Callable[[Data, Interface], Any] | None = None,
    any_length: bool = False,
    pad: bool = True,
    widen_for_gaps: bool = False,
    **options: Any,
) -> Any:
    """Call `method(model, sequence, *extra, **options)` on each sequence. It returns a log-likelihood or a `Result`.

    `extra` gives a tuple of further arguments, whose arrays have one entry for each sequence. `any_length` lets the
    data cover only part of the time-varying fields. `pad` lets series of different lengths share a compilation.
    `widen_for_gaps` computes in float64 where it can, if float32 data has gaps.
    """
    checked = check(model)
    needs = checked.needs._replace(steps=None) if any_length else checked.needs
    data = read(y, inputs, lengths, needs)
    precision = asked = Precision.of(data.dtype, data.on_host)
    buckets = make_buckets(data._replace(on_host=precision.on_host), needs, pad=pad)
    if widen_for_gaps and precision.on_host and any(bucket.gaps for bucket in buckets):
        precision = Precision(np.dtype(np.float64), True)
    model, extras, results = checked.in_precision(precision), [()] * len(buckets), []
    if extra:
        with precision.scope():
            extras = _share_out(cast(extra(data, checked.needs), precision.dtype), buckets)
    for bucket, own in zip(buckets, extras, strict=True):
        count, steps = bucket.batch.y.shape[:2]
        compiled = _compile(
            method, tuple(options.items()), checked.unchecked, data.single, precision, sharding.of_sequences(data.y)
        )
        known, rows = Route(None, bucket.gaps, parallel, needs.pattern, precision.on_host), (bucket.batch, own)
        call = functools.partial(on_best_route, compiled, precision, known, model)
        results.append(on_all_cores(call, rows, steps) if precision.on_host and count > 1 else call(*rows))
    if precision != asked:
        results = to_numpy(cast(results, asked.dtype))
    if precision.on_host or is_traced(results) or not isinstance(data.y, list):
        return _assemble(results, buckets, data)
    # Slicing in JAX would compile once for each length.
    return jax.device_put(_assemble(to_numpy(results), buckets, data))


def on_best_route(function: Callable[..., Any], precision: Precision, known: Route, *args: Any) -> Any:
    """Outside a trace, try the fast kernels alone, and compile the careful ones only if those give up.

    The result is a log-likelihood, or has one as its first field.
    """

    def attempt(assumed: Route) -> Any:
        with precision.scope(), assume(assumed):
            return precision.deliver(function(*args))

    if not precision.on_host and inside_transformation():
        ambient = assume.value
        parallel = ambient.parallel if known.parallel is None else known.parallel
        return attempt(known._replace(careful=ambient.careful, parallel=parallel))
    result = attempt(known._replace(careful=False))
    log_likelihood = (
        jax.tree.leaves(result)[0] if isinstance(result, Result | tuple) else getattr(result, "log_likelihood", result)
    )
    return attempt(known._replace(careful=True)) if has_nan(log_likelihood) else result


def over_batch(function: Callable[..., Any], batch: Sequence, *extras: Any) -> Any:
    """`vmap`, which a batch of one does without."""
    if len(batch.y) > 1:
        return jax.vmap(function)(batch, *extras)
    return jax.tree.map(lambda leaf: leaf[None], function(*_take((batch, *extras), 0)))


@functools.lru_cache(maxsize=1024)
def _compile(
    method: Callable[..., Any],
    options: tuple[Any, ...],
    unchecked: frozenset[str],
    single: bool,
    precision: Precision,
    spread: Any,
) -> Callable[..., Any]:
    def batched(model: Fittable, batch: Sequence, extras: tuple[Any, ...]) -> Any:
        model = checks.poison(model, unchecked)

        def one(sequence: Sequence, *extras: Any) -> Any:
            return method(model, cast(sequence, precision.dtype), *extras, **dict(options))

        if single:
            return one(*_take((batch, *extras), 0))
        return (compact_vmap if precision.on_host and len(batch.y) > 1 else over_batch)(one, batch, *extras)

    return precision.compile(sharding.on_each_device(batched, spread))


def _take(tree: Any, index: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf[index], tree)


def _share_out(extras: Any, buckets: list[Bucket]) -> list[Any]:
    if isinstance(buckets[0].members, range):
        return [extras]
    return [_take(extras, np.resize(bucket.members, len(bucket.batch.y))) for bucket in buckets]


def _assemble(results: list[Any], buckets: list[Bucket], data: Data) -> Any:
    """Undo the bucketing: drop the padding that was added, and restore the caller's order."""
    first = results[0]
    fields = first._step_fields() if isinstance(first, Result) else {}
    if isinstance(buckets[0].members, range):
        if not isinstance(first, Result):
            return first
        trimmed = {}
        if data.longest < buckets[0].batch.y.shape[1]:
            for name, shorter in fields.items():
                trimmed[name] = _take(
                    getattr(first, name), (*[slice(None)] * (not data.single), slice(data.longest - shorter))
                )
        return first._with(trimmed, data.labels)

    places = sorted(
        (member, number, row) for number, bucket in enumerate(buckets) for row, member in enumerate(bucket.members)
    )
    starts = np.cumsum([0, *(len(bucket.batch.y) for bucket in buckets)])
    order = np.array([starts[number] + row for _, number, row in places])

    def gather(*leaves: Any) -> Any:
        return namespace(leaves).concatenate(leaves)[order]

    def cut(shorter: int, *leaves: Any) -> Any:
        return _as_given(data, list(_rows(leaves, places, data, shorter)), shorter)

    if not isinstance(first, Result):
        return gather(*results)
    combined = {
        name: jax.tree.map(
            functools.partial(cut, fields[name]) if name in fields else gather,
            *(getattr(result, name) for result in results),
        )
        for name in first._children
    }
    return first._with(combined, data.labels)


def _rows(leaves: Any, places: list[tuple[int, int, int]], data: Data, shorter: int) -> Iterator[Any]:
    for member, number, row in places:
        length = len(data.y[member]) if data.lengths is None else data.lengths[member]
        yield leaves[number][row, : length - shorter]


def _as_given(data: Data, rows: list[Any], shorter: int) -> Any:
    """A list for a list, and for a padded batch an array padded as the kernels do."""
    if isinstance(data.y, list):
        return rows
    xp = namespace(rows)
    filler = -1 if rows[0].dtype.kind == "i" else 0
    widths = [[(0, data.longest - shorter - len(row))] + [(0, 0)] * (row.ndim - 1) for row in rows]
    return xp.stack([xp.pad(row, width, constant_values=filler) for row, width in zip(rows, widths, strict=True)])
