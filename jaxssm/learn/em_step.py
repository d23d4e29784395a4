"""One iteration of EM, as a pure function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxssm.core import sharding
from jaxssm.core.arrays import cast, is_traced, to_numpy
from jaxssm.core.boundary import Precision, check, on_best_route
from jaxssm.core.checks import poison
from jaxssm.core.data import read
from jaxssm.core.protocol import Fittable
from jaxssm.core.routes import Route
from jaxssm.core.sequences import Sequence, make_buckets
from jaxssm.core.statistics import Freedom
from jaxssm.learn.coordinates import freedom_of, variance_floor
from jaxssm.learn.em import m_step
from jaxssm.learn.priors import LogPrior
from jaxssm.learn.search import Goal, add, expected_total

FLOOR_ROWS = 4096  # spread over a batch; they give the scale of the variance floors


def em_step(
    model: Any,
    y: Any,
    inputs: Any = None,
    *,
    lengths: Any = None,
    frozen: Any = None,
    prior: Any = None,
    parallel: bool | None = None,
) -> tuple[Any, Any]:
    """The next model, and the log-likelihood of the model given, summed over the sequences.

    It works under `jit` and `vmap`. The arguments are those of `fit`.
    """
    if not isinstance(model, Fittable):
        raise ValueError(f"{type(model).__name__} has no EM. Use fit, which learns it by gradients")
    checked = check(model)
    data = read(y, inputs, lengths, checked.needs)
    precision = Precision.of(data.dtype, data.on_host)
    freedom = freedom_of(model if is_traced(model) else to_numpy(model), frozen, None)
    pattern = checked.needs.pattern and model._lasting_pattern(freedom)  # so that the next step shares the code
    model = checked.in_precision(precision)
    require_em(model, freedom)
    buckets = make_buckets(data._replace(on_host=precision.on_host), checked.needs)
    gaps = {bucket.gaps for bucket in buckets}
    known = Route(None, None if None in gaps else any(gaps), parallel, pattern)
    with precision.scope():
        args = model, freedom, cast(LogPrior.of(prior, model), precision.dtype), [bucket.batch for bucket in buckets]
    compiled = _compile(checked.unchecked, precision, sharding.of_sequences(data.y))
    log_likelihood, model = on_best_route(compiled, precision, known, *args)
    return model, log_likelihood


def require_em(model: Fittable, freedom: Freedom) -> None:
    if obstacle := model._obstacle_to_em(frozenset(freedom.masks)):
        raise ValueError(f"{obstacle}. Use fit with method='auto' or 'lbfgs'")


@functools.cache
def _compile(unchecked: frozenset[str], precision: Precision, spread: Any) -> Callable[..., Any]:
    return precision.compile(sharding.left_to_compiler(functools.partial(_em_step, unchecked), spread))


def _em_step(
    unchecked: frozenset[str], model: Any, freedom: Freedom, prior: LogPrior, batches: list[Sequence]
) -> tuple[Array, Any]:
    dtype = jax.tree.leaves(model)[0].dtype
    model, batches = poison(model, unchecked), cast(batches, dtype)
    log_likelihood, statistics = functools.reduce(add, (expected_total(model, batch) for batch in batches))

    def some_rows(batch: Sequence) -> Array:
        rows = np.unravel_index(
            np.unique(np.linspace(0, batch.y[..., 0].size - 1, FLOOR_ROWS).astype(np.int32)), batch.y.shape[:2]
        )
        return jnp.where(
            (rows[1] < jnp.broadcast_to(batch.steps, len(batch.y))[rows[0]])[:, None], batch.y[rows], jnp.nan
        )

    rows = jax.lax.stop_gradient(jnp.concatenate([some_rows(batch) for batch in batches]))
    floors = model._floors(variance_floor(jnp.nanmin(rows, 0), jnp.nanmax(rows, 0)))
    count = jnp.asarray(sum(batch.y.size for batch in batches), dtype)
    return log_likelihood, m_step(Goal(freedom.replace(floors=floors), prior, count, 0, 0), model, statistics)
