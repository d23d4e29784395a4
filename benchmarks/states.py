"""The calls that give a result for each step, for components with a diffuse start."""

from functools import partial

import numpy as np

from benchmarks.models import linear_models, with_statsmodels
from benchmarks.timing import Contest, Job, compare, compiled, summarize, table

MODELS = "level", "trend and dummy seasonal", "level and regression", "airline ARIMA"


def _filter(kernel):
    return kernel._filter()


def _smooth(kernel):
    kernel.set_smoother_output(0, smoother_state=True, smoother_state_cov=True, smoother_state_autocov=True)
    filtered = kernel._filter()
    kernel._smooth()
    return filtered


def contests():
    """The libraries order some models' states differently, so it is their log-likelihoods that must agree."""
    for call, peer_call in ("filter", _filter), ("innovations", _filter), ("smooth", _smooth), ("decompose", _smooth):
        peers_of = partial(with_statsmodels, call=peer_call, answer=lambda found: np.sum(found.loglikelihood))
        for name, model, y, inputs, peers in linear_models(peers_of):
            if name in MODELS:
                method, answer = getattr(type(model), call), lambda found: found.log_likelihood
                ours, eager = compiled(method, model, y, inputs, answer=answer), partial(method, model, y, inputs)
                yield Contest(f"{name}: `{call}`", ours, peers, Job(eager, answer))


def main():
    summarize("States", table("States", map(compare, contests())))
