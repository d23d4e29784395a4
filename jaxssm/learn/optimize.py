"""Run a fit's methods in turn, and decide what their result is worth."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from jaxssm.learn import diagnosis, starts
from jaxssm.learn.driver import Run
from jaxssm.learn.em import EM
from jaxssm.learn.lbfgs import LBFGS
from jaxssm.learn.problem import Problem
from jaxssm.learn.search import Method, Search, Status

QUIET_SECONDS = 1.0  # after the first stretch, which includes compilation
CHECK_ITERATIONS = 10


class Outcome(NamedTuple):
    search: Search  # of the best start
    history: np.ndarray
    endings: np.ndarray  # each start's log-likelihood
    notes: tuple[str, ...] = ()


def evaluate(problem: Problem) -> Outcome:
    """The outcome of a fit with nothing to change."""
    if not np.isfinite(log_likelihood := problem.total(diagnosis.log_likelihood, problem.model)):
        raise ValueError(diagnosis.bad_start(problem))
    search = Search.at(problem.model, log_likelihood.dtype)._replace(
        log_likelihood=log_likelihood, status=Status.CONVERGED
    )
    return Outcome(search, np.array([log_likelihood], float), np.array([log_likelihood], float))


def optimize(run: Run, methods: list[Method], checkpoints: Any, progress: bool | None) -> Outcome:
    problem, start = run.problem, run.search
    outcome = _search(run, methods, checkpoints, progress)
    search = outcome.search
    if search.status == Status.INTERRUPTED:
        return outcome
    if run.minibatch:
        search = search._replace(log_likelihood=problem.total(diagnosis.log_likelihood, search.model))
    elif methods == [EM()] and search.status == Status.CONVERGED and _em_is_stuck(problem, search):
        search = search._replace(status=Status.STALLED)
    elif methods[-1] == LBFGS() and search.model._runaway(frozenset(problem.goal.freedom.masks)):
        return _without_runaway(problem, start, search, methods, progress)
    return outcome._replace(search=search)


def _search(run: Run, methods: list[Method], checkpoints: Any, progress: bool | None) -> Outcome:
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
            if stage + 1 < len(methods) and _needs_no_more(run):
                break
        if checkpoints:
            checkpoints.save(stage, force=True)
    except KeyboardInterrupt:
        if not np.isfinite(run.search.objective).any():
            raise
        run.restore(run.search._replace(status=np.full_like(run.search.status, Status.INTERRUPTED)), run.histories)
    finally:
        if bar is not None:
            bar.close()
    return _best(run)


def _needs_no_more(run: Run) -> bool:
    """Whether the warm-up of a single start has already reached a maximum."""
    search = run.search
    converged = np.ndim(search.status) == 0 and search.status == Status.CONVERGED
    return converged and not diagnosis.may_be_saddle(run.problem, search.model)


def _best(run: Run) -> Outcome:
    search, history = run.search._replace(inner=None), run.histories
    endings = np.atleast_1d(search.log_likelihood).astype(float)
    if np.ndim(search.status):
        best = diagnosis.best_start(search, run.problem.goal.freedom)
        search, history = jax.tree.map(lambda leaf: leaf[best], search), history[:, best]
        if best and starts.is_symmetric(run.problem):
            search = search._replace(model=search.model._ordered())
    return Outcome(search, history[: search.iteration + 1], endings)


def _em_is_stuck(problem: Problem, search: Search) -> bool:
    """EM barely moves a noise variance that is near 0, however far the optimum is. A few gradient steps reveal that."""
    if problem.model._regimes() is not None:
        return False
    brief = problem._replace(goal=problem.goal._replace(max_iter=np.int32(CHECK_ITERATIONS)))
    further = _search(Run(brief, Search.at(search.model, search.objective.dtype)), [LBFGS()], None, False).search
    rounding = 1e3 * np.finfo(search.objective.dtype).eps * max(abs(search.objective), problem.goal.count)
    return bool(further.objective - search.objective > max(0.01, 100 * problem.goal.tol, rounding))


def _without_runaway(
    problem: Problem, start: Search, failed: Search, methods: list[Method], progress: bool | None
) -> Outcome:
    """Where two groups of parameters can only together make the likelihood infinite, fit one and then the other."""
    free = frozenset(problem.goal.freedom.masks)
    held, last, note = failed.model._runaway(free)
    outcome = _search(Run(_with_only(problem, free - held), start), methods, None, progress)
    first = outcome.search._replace(passes=outcome.search.passes + failed.passes)
    outcome = outcome._replace(search=first, notes=(note,))
    if first.status != Status.CONVERGED:
        return outcome
    run = Run(_with_only(problem, last), first)
    run.restore(first, outcome.history)
    second = _search(run, [LBFGS()], None, progress)
    sound = second.search.status == Status.CONVERGED and not second.search.model._runaway(free)
    if not sound:
        return outcome
    endings = np.where(outcome.endings == first.log_likelihood, second.search.log_likelihood, outcome.endings)
    return Outcome(second.search, second.history, endings, outcome.notes)


def _with_only(problem: Problem, paths: frozenset[str]) -> Problem:
    """Freeze the other leaves through their masks, which compiles nothing anew."""
    freedom = problem.goal.freedom
    masks = {path: mask & (path in paths) for path, mask in freedom.masks.items()}
    return problem._replace(goal=problem.goal._replace(freedom=freedom.replace(masks=masks)))
