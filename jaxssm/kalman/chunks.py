"""A long series whose covariances never settle, run as a batch of chunks. `core.relaxation` has the method."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxssm.core import relaxation
from jaxssm.kalman import filtering, inference
from jaxssm.kalman.inference import STEP_FIELDS
from jaxssm.kalman.segments import Plan
from jaxssm.kalman.system import System

MOST_STATES = 6  # more fill the vector units alone
SAMPLES, FEWEST_CHANGES = 512, 4  # fewer changes than this leave long steady stretches, which are quicker still
WITHOUT_STEPS = "initial_mean", "initial_cov", "parts"


def length(plan: Plan, system: System) -> int | None:
    """The steps in a chunk, if chunks apply."""
    if plan.careful or system.lanes or len(system.initial_cov) > MOST_STATES or not _varying(system):
        return None
    return relaxation.chunk_length(plan.parallel, len(system.y))


def infer(plan: Plan, wanted: frozenset[str], chunk: int, system: System) -> dict[str, Any]:
    """`inference.infer`, in chunks of so many steps unless the covariances settle or the chunks do not agree."""
    in_chunks, sequential = (
        partial(_in_chunks, plan, wanted, chunk, system),
        partial(inference.infer, plan, wanted, system),
    )
    return relaxation.attempt(_changes_often(_varying(system)), in_chunks, sequential)


def _varying(system: System) -> list[Array]:
    return [field for field in system.covariance_inputs[1:-1] if len(field) > 1]  # all but the prior and the length


def _changes_often(fields: list[Array]) -> Array:
    samples = [field[:: len(field) // SAMPLES].reshape(-1, field[0].size) for field in fields]
    return jnp.concatenate([sample[1:] != sample[:-1] for sample in samples], 1).any(1).sum() >= FEWEST_CHANGES


def _in_chunks(plan: Plan, wanted: frozenset[str], chunk: int, system: System) -> tuple[Array, dict[str, Any]]:
    steps = len(system.y)
    batch = system._replace(
        **jax.tree.map(lambda leaf: leaf[..., None], {name: getattr(system, name) for name in WITHOUT_STEPS}),
        length=relaxation.steps_left(system.length, chunk, steps),
        **relaxation.as_chunks({name: getattr(system, name) for name in (*STEP_FIELDS, "y", "seen")}, chunk),
    )
    # A backward pass that failed shows in the score of the first state.
    goes_back = bool(wanted) and not wanted & filtering.RESULTS
    found = inference.infer(plan._replace(chunked=True), wanted | ({"initial_mean"} if goes_back else set()), batch)

    def joined(name: str, value: Any) -> Any:
        if name.startswith("initial"):
            return value[..., 0]
        if name == "final":
            return jax.tree.map(lambda leaf: leaf[..., jnp.maximum(system.length - 1, 0) // chunk], value)
        if name == "cov_sums":
            return value[0][..., 0], value[1].sum(-1), value[2].sum(-1)
        if name in STEP_FIELDS and len(getattr(system, name)) == 1:
            return value.sum(-1)
        return relaxation.as_series(value, steps - (name == "cross_cov"))

    log_likelihood = found["log_likelihood"].sum()
    results = {name: joined(name, found[name]) for name in wanted} | {"log_likelihood": log_likelihood}
    return log_likelihood + (found["initial_mean"].sum() if goes_back else 0), results
