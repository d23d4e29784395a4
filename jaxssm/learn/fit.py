"""From a model and data to an estimate."""

__lazy_modules__ = ["optax"]

import warnings
from typing import Any

import jax
import numpy as np
import optax

from jaxssm.learn import diagnosis, starts
from jaxssm.learn.checkpoints import Checkpoints
from jaxssm.learn.coordinates import count_free
from jaxssm.learn.driver import Run
from jaxssm.learn.em import EM, StochasticEM
from jaxssm.learn.em_step import require_em
from jaxssm.learn.first_order import FirstOrder
from jaxssm.learn.lbfgs import LBFGS
from jaxssm.learn.optimize import evaluate, optimize
from jaxssm.learn.problem import Problem
from jaxssm.learn.result import FitResult, FitWarning
from jaxssm.learn.search import Method, Search, Status

REASONS = {
    Status.MAX_ITER: "it reached max_iter. Raise that, or fit again from result.model",
    Status.STALLED: "it stopped short of a maximum. There is none if the model can predict some of the data exactly",
    Status.INTERRUPTED: "it was interrupted. The result holds the best model so far",
}


def fit(
    model: Any,
    y: Any,
    *,
    inputs: Any = None,
    lengths: Any = None,
    method: Any = "auto",
    frozen: Any = None,
    prior: Any = None,
    max_iter: int = 1000,
    tol: float = 1e-8,
    restarts: int = 0,
    key: Any = 0,
    batch_size: int | None = None,
    mesh: jax.sharding.Mesh | None = None,
    checkpoint: Any = None,
    checkpoint_every: float = 60.0,
    parallel: bool | None = None,
    progress: bool | None = None,
) -> FitResult:
    """Maximise the likelihood, or with a prior the posterior, starting from `model`.

    Args:
        model: A jaxssm model, a `Parameterized`, or any pytree with a method `log_likelihood(y)`.
        y: The data, as for inference; or a re-iterable source of batches, each an array or a dict with the keys `y`,
            `inputs` and `lengths`.
        inputs: As for inference.
        lengths: As for inference.
        method: "auto" (EM while it is fast, then L-BFGS), "em", "lbfgs", or an optax optimiser.
        frozen: Dotted paths to keep as they are, or a dict from path to a boolean mask of the entries to keep.
        prior: A dict from path to one of `jaxssm.priors`, a function from the model to its log prior, or a list of
            those.
        max_iter: The most iterations.
        tol: The gain, in nats, that may be estimated to remain. With 0 the fit never counts as converged.
        restarts: Further starts, which run together with the given one. The best result is returned.
        key: A seed or JAX random key, for restarts and mini-batches.
        batch_size: Sequences in each mini-batch, for an optax optimiser or for "em", which then is stochastic.
        mesh: Devices to spread the sequences over. If it spans processes, each passes its own sequences.
        checkpoint: A file for the state of the search. If it exists, the fit resumes from it.
        checkpoint_every: Seconds between checkpoints.
        parallel: As for inference.
        progress: Whether to show a progress bar. By default one appears on a terminal if the fit takes a while.
    """
    for name, value in (
        ("max_iter", max_iter),
        ("restarts", restarts),
        ("batch_size", 1 if batch_size is None else batch_size),
    ):
        if not isinstance(value, int | np.integer) or value < (name == "batch_size"):
            raise ValueError(f"{name} is {value!r}, but must be a whole number of at least {int(name == 'batch_size')}")
    if not tol >= 0:
        raise ValueError(f"tol is {tol}, but must be at least 0")
    problem = Problem.of(
        model, y, inputs, lengths, frozen=frozen, prior=prior, max_iter=max_iter, tol=tol, mesh=mesh, parallel=parallel
    )
    methods = _methods(problem, method, stochastic=batch_size is not None)
    rng = starts.generator(key)
    with problem.scope():
        if count_free(problem.model, problem.goal.freedom):
            models = starts.with_restarts(problem, restarts, rng) if restarts else problem.model
            minibatch = None if batch_size is None else (batch_size, int(rng.integers(2**31)))
            run = Run(problem, Search.at(models, problem.source.precision.dtype, restarts and restarts + 1), minibatch)
            outcome = optimize(
                run, methods, checkpoint and Checkpoints(checkpoint, checkpoint_every, run, methods), progress
            )
        else:
            outcome = evaluate(problem)
        search = outcome.search
        status = Status(int(search.status))
        faults = [] if status == Status.INTERRUPTED else diagnosis.notes(problem, search.model)
        if reason := search.model._no_maximum(problem.goal.freedom):
            faults, status = [reason, *faults], Status.STALLED if status == Status.CONVERGED else status
        result = FitResult(
            model=problem.deliver(search.model),
            log_likelihood=float(search.log_likelihood),
            history=outcome.history,
            status=status.name.lower(),
            notes=(*outcome.notes, *faults),
            passes=int(search.passes),
            restart_log_likelihoods=outcome.endings if restarts else np.array([search.log_likelihood], float),
            _problem=problem,
            _fitted=search.model,
        )
    if status in REASONS and not (batch_size and status == Status.MAX_ITER):  # mini-batches have no stopping rule
        faults.insert(0, f"the fit did not converge: {REASONS[status]}")
    for fault in faults:
        warnings.warn(fault, FitWarning, stacklevel=2)
    return result


def _methods(problem: Problem, method: Any, stochastic: bool) -> list[Method]:
    model, source, freedom = problem.model, problem.source, problem.goal.freedom
    if stochastic and (source.resident is None or source.is_distributed or method in ("auto", "lbfgs")):
        raise ValueError(
            "batch_size needs method='em' or an optax optimiser, and data that is in the memory of one process"
        )
    if not isinstance(method, str) and isinstance(method, optax.GradientTransformation):
        return [FirstOrder.of(method, stochastic)]
    if method == "em":
        require_em(model, freedom)
        if model._retains_data() and (stochastic or source.resident is None or source.mesh is not None):
            raise ValueError(
                "this model's M-step needs all the data at once, not a stream, a mesh or mini-batches. "
                "Use a gradient method"
            )
        return [StochasticEM() if stochastic else EM()]
    if method not in ("auto", "lbfgs"):
        raise ValueError(
            f"method is {method!r}, but must be 'auto', 'em', 'lbfgs' or an optax optimiser such as optax.adam(1e-2)"
        )
    quick_em = not (
        model._obstacle_to_em(frozenset(freedom.masks)) or model._retains_data() or problem.goal.prior.functions
    )
    return [EM(warm_up=True), LBFGS()] if method == "auto" and quick_em else [LBFGS()]
