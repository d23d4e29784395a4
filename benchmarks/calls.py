"""Every public call through each interface, to show that none is out of line with the others."""

import copy
from functools import partial

import jax
import numpy as np

from benchmarks import hmm, kalman
from benchmarks.timing import Job, compiled, measure, milliseconds
from jaxssm import HMM, LDS, em_step, fit
from jaxssm.components import Noise, Seasonal, Trend

STEPS, BATCH = 20_011, (101, 199)  # about as many steps in all
KEY = jax.random.key(0)
CALLS = {
    "log_likelihood": lambda model, y: model.log_likelihood(y),
    "filter": lambda model, y: model.filter(y),
    "smooth": lambda model, y: model.smooth(y),
    "viterbi": lambda model, y: model.viterbi(y),
    "sample_posterior": lambda model, y: model.sample_posterior(KEY, y),
    "forecast": lambda model, y: model.forecast(y, 50).mean,
    "em_step": em_step,
}


def problems():
    structural = Trend(0.1, 0.001) + Seasonal(12, 0.01) + Noise(1.0)
    yield "LDS", kalman.problem(5, 3, STEPS, 1, True)
    yield "seasonal", (structural, structural.sample(0, STEPS)[1])
    yield "HMM", hmm.problem(5, 3, STEPS, 1)


def row(name, *jobs):
    times = [measure(job._replace(answer=lambda _: 0))[1] for job in jobs]
    print(f"| {name} | {' | '.join(map(milliseconds, times + [None] * (5 - len(times))))} |", flush=True)


def main():
    print("\n### Every call\n\n| call, ms | eager | `jit` | `jit`, float32 | batch, eager | batch, `vmap` |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (model, y) in problems():
        narrow = jax.tree.map(lambda leaf: np.asarray(leaf, np.float32), (model, y))
        batch = np.resize(y, (*BATCH, y.shape[1]))
        for label, call in CALLS.items():
            if not hasattr(model, label) and (label != "em_step" or name == "seasonal"):
                continue
            single = Job(partial(call, model, y)), compiled(call, model, y), compiled(call, *narrow)
            batched = Job(partial(call, model, batch)), compiled(jax.vmap(call, (None, 0)), model, batch)
            row(f"{name}: `{label}`", *single, *batched)
        sample = partial(type(model).sample, key=KEY, steps=STEPS)
        row(f"{name}: `sample`", Job(partial(sample, model)), compiled(sample, model), compiled(sample, narrow[0]))

        y = model.sample(1, 2003)[1]
        start = {"LDS": partial(LDS.from_data, y, 5), "HMM": partial(HMM.from_data, y, 5)}.get(name)
        if start:
            row(f"{name}: `from_data`", Job(start))
        for method in ["auto", "lbfgs", *["em"] * (name != "seasonal")]:
            row(f"{name}: 20 iterations of `fit`, {method}", Job(partial(fit, model, y, method=method, max_iter=20)))
        fitted = fit(model, y, max_iter=20)
        # A result remembers its standard errors, so each call gets a copy.
        row(f"{name}: `standard_errors`", Job(lambda fitted=fitted: copy.copy(fitted).standard_errors()))
