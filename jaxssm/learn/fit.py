"""From a model and data to an estimate."""

import functools
import warnings
from typing import Any

import jax
import numpy as np
import optax
from tqdm import tqdm

from jaxssm.learn import diagnosis, starts
from jaxssm.learn.checkpoints import Checkpoints
from jaxssm.learn.coordinates import count_free
from jaxssm.learn.driver import Run
from jaxssm.learn.em import EM, StochasticEM
from jaxssm.learn.em_step import require_em
from jaxssm.learn.first_order import FirstOrder
from jaxssm.learn.lbfgs import LBFGS
from jaxssm.learn.problem import Problem
from jaxssm.learn.result import FitResult, FitWarning
from jaxssm.learn.search import Method, Search, Status

QUIET_SECONDS = 1.0  # after the first stretch, which includes compilation
CHECK_ITERATIONS = 10
REASONS = {
    Status.MAX_ITER: "it reached max_iter. Raise that, or fit again from result.model",
    Status.STALLED: "it stopped making progress short of a maximum",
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
        prior: A dict from path to one of `jaxssm.priors`, a function from the model to its log prior, or a list of those.
        max_iter: The most iterations.
        tol: The gain, in nats, that may be estimated to remain. With 0 the fit never counts as converged.
        restarts: Further starts, which run as one batch with the given one. The best result is returned.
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
    with problem.scope():
        if not count_free(problem.model, problem.goal.freedom):
            return _result(
                problem, _evaluated(problem, problem.model)._replace(status=Status.CONVERGED), None, np.zeros(0)
            )
        dtype = problem.source.precision.dtype
        search = (
            starts.searches_from(starts.with_restarts(problem, restarts, key), restarts + 1, dtype)
            if restarts
            else Search.at(problem.model, dtype)
        )
        run = Run(
            problem, search, None if batch_size is None else (batch_size, int(starts.generator(key).integers(2**31)))
        )
        interrupted = _search(
            run, methods, checkpoint and Checkpoints(checkpoint, checkpoint_every, run, methods), progress
        )
        result = _conclude(run, methods, interrupted)
    complaints = (
        []
        if result.converged or (batch_size and result.status == "max_iter")
        else [f"the fit did not converge: {REASONS[Status[result.status.upper()]]}"]
    )
    for complaint in complaints + list(result.notes):
        warnings.warn(complaint, FitWarning, stacklevel=2)
    return result


def _methods(problem: Problem, method: Any, stochastic: bool) -> list[Method]:
    model, source, freedom = problem.model, problem.source, problem.goal.freedom
    if stochastic and (source.resident is None or source.is_distributed or method in ("auto", "lbfgs")):
        raise ValueError(
            "batch_size needs method='em' or an optax optimiser, and data that is in the memory of one process"
        )
    if isinstance(method, optax.GradientTransformation):
        return [FirstOrder.of(method, stochastic)]
    if method == "em":
        require_em(model, freedom)
        if model._retains_data() and (stochastic or source.resident is None or source.mesh is not None):
            raise ValueError(
                "this model's M-step needs all the data at once, not a stream, a mesh or mini-batches. Use a gradient method"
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


def _search(run: Run, methods: list[Method], checkpoints: Any, progress: bool | None) -> bool:
    """Run the methods in turn. Returns whether the user interrupted them."""
    resumed, bar = checkpoints.resume() if checkpoints else None, None

    def between(stage: int) -> None:
        nonlocal bar
        if np.ravel(run.search.status)[0] == Status.INVALID:
            raise ValueError(diagnosis.bad_start(run.problem))
        if checkpoints:
            checkpoints.save(stage)
        if bar is None and progress is not False and (progress or np.any(run.search.status == Status.RUNNING)):
            bar = tqdm(
                desc="fit",
                disable=False if progress else None,
                delay=0 if progress else QUIET_SECONDS,
                leave=bool(progress),
            )
        if bar is not None:
            bar.set_postfix_str(f"objective {np.max(run.search.objective):.4f}", refresh=False)
            bar.update(int(np.max(run.search.iteration)) - bar.n)

    try:
        for stage in range(resumed or 0, len(methods)):
            if stage != resumed:
                run.begin(methods[stage])
            run.finish(methods[stage], functools.partial(between, stage))
    except KeyboardInterrupt:
        if not np.isfinite(run.search.objective).any():
            raise
        return True
    else:
        if checkpoints:
            checkpoints.save(len(methods) - 1, force=True)
        return False
    finally:
        if bar is not None:
            bar.close()


def _conclude(run: Run, methods: list[Method], interrupted: bool) -> FitResult:
    problem, search, history = run.problem, run.search._replace(inner=None), run.histories
    endings = np.atleast_1d(search.log_likelihood)
    if np.ndim(search.status):
        best = diagnosis.best_start(search, problem.goal.freedom)
        search, history = jax.tree.map(lambda leaf: leaf[best], search), history[:, best]
        if best and starts.is_symmetric(problem):
            search = search._replace(model=search.model._ordered())
    if interrupted:
        search = search._replace(status=Status.INTERRUPTED)
    elif run.minibatch:
        search = search._replace(log_likelihood=_evaluated(problem, search.model).log_likelihood)
    elif (
        methods == [EM()]
        and search.status == Status.CONVERGED
        and problem.model._regimes() is None
        and _can_improve(problem, search)
    ):
        search = search._replace(status=Status.STALLED)
    return _result(problem, search, history[: search.iteration + 1], endings)


def _can_improve(problem: Problem, search: Search) -> bool:
    """EM barely moves a noise variance that is near 0, however far the optimum is. A few gradient steps reveal that."""
    run = Run(
        problem._replace(goal=problem.goal._replace(max_iter=np.int32(CHECK_ITERATIONS))),
        Search.at(search.model, search.objective.dtype),
    )
    run.begin(LBFGS())
    run.finish(LBFGS())
    rounding = 1e3 * np.finfo(search.objective.dtype).eps * max(abs(search.objective), problem.goal.count)
    return bool(run.search.objective - search.objective > max(0.01, 100 * problem.goal.tol, rounding))


def _evaluated(problem: Problem, model: Any) -> Search:
    log_likelihood = problem.source.total(functools.partial(diagnosis.log_likelihood, problem.source.mesh, model))
    return Search.at(model, log_likelihood.dtype)._replace(log_likelihood=log_likelihood)


def _result(problem: Problem, search: Search, history: np.ndarray | None, endings: np.ndarray) -> FitResult:
    log_likelihood, status = float(search.log_likelihood), Status(search.status)
    if not np.isfinite(log_likelihood) and history is None:
        raise ValueError(diagnosis.bad_start(problem))
    return FitResult(
        model=problem.deliver(search.model),
        log_likelihood=log_likelihood,
        history=np.array([log_likelihood]) if history is None else history,
        status=status.name.lower(),
        notes=() if status == Status.INTERRUPTED else tuple(diagnosis.notes(problem, search.model)),
        passes=int(search.passes),
        restart_log_likelihoods=endings.astype(float) if len(endings) > 1 else np.array([log_likelihood]),
        _problem=problem,
        _fitted=search.model,
    )
