"""How often default settings reach the best likelihood known, and how quickly, on 100 simulated problems.

Each library starts from the data in its own way. A problem's best likelihood is the highest that any of them reaches,
or that jaxssm reaches from the true parameters.
"""

import logging
import statistics
import time
from collections import defaultdict

import hmmlearn.hmm
import jax
import numpy as np
import statsmodels.api as sm
from dynamax import hidden_markov_model as dynamax

from jaxssm import HMM, Diagonal, emissions, fit
from jaxssm.components import ARIMA, Level, Noise, Seasonal, Trend

SEEDS = 20
REACHED = 0.1  # nats
logging.getLogger("hmmlearn").setLevel(logging.CRITICAL)


def chain(rng, states):
    stay = rng.uniform(0.7, 0.98)
    return np.full(states, 1 / states), stay * np.eye(states) + (1 - stay) * rng.dirichlet(np.full(states, 2), states)


def with_dynamax(peer, y, seed, **options):
    parameters, properties = peer.initialize(jax.random.key(seed), **options)
    return peer.marginal_log_prob(peer.fit_em(parameters, properties, y, verbose=False)[0], y)


def gaussian_hmm(rng, seed):
    scale = 10 ** rng.uniform(-3, 3)
    truth = HMM(
        *chain(rng, 4),
        emissions.Gaussian(2 * scale * rng.normal(size=(4, 3)), Diagonal(scale**2 * rng.uniform(0.5, 2, (4, 3)))),
    )
    y = np.array(truth.sample(seed, 4000)[1])
    return (
        truth,
        y,
        lambda: HMM.from_data(y, 4, cov="diagonal"),
        {
            "hmmlearn": lambda: (
                hmmlearn.hmm.GaussianHMM(4, n_iter=1000, random_state=seed, implementation="scaling").fit(y).score(y)
            ),
            "dynamax": lambda: with_dynamax(dynamax.DiagonalGaussianHMM(4, 3), y, seed, method="kmeans", emissions=y),
        },
    )


def poisson_hmm(rng, seed):
    truth = HMM(*chain(rng, 3), emissions.Poisson(np.exp(rng.uniform(0, 3, (3, 2)))))
    y = np.array(truth.sample(seed, 2000)[1])
    return (
        truth,
        y,
        lambda: HMM.from_data(y, 3, emissions.Poisson),
        {
            "hmmlearn": lambda: (
                hmmlearn.hmm.PoissonHMM(3, n_iter=1000, random_state=seed, implementation="scaling").fit(y).score(y)
            ),
        },
    )


def with_statsmodels(peer):
    return peer.loglike(peer.fit(disp=0, return_params=True))


def local_level(rng, seed):
    scale = 10 ** rng.uniform(-6, 6)
    truth = Level(scale * 10 ** rng.uniform(-2, 0.5)) + Noise(scale)
    y = np.where(rng.random(500) < 0.1, np.nan, truth.sample(seed, 500)[1][:, 0])
    return (
        truth,
        y,
        Level,
        {"statsmodels": lambda: with_statsmodels(sm.tsa.UnobservedComponents(y, "llevel", use_exact_diffuse=True))},
    )


def trend_and_seasonal(rng, seed):
    noise, level, slope, seasonal = 10 ** (rng.uniform(-6, 6) + rng.uniform([0, -2, -4, -3], [0, 0, -2, -1]))
    truth = Trend(level, slope) + Seasonal(4, seasonal) + Noise(noise)
    y = truth.sample(seed, 250)[1][:, 0]
    peer = {
        "statsmodels": lambda: with_statsmodels(
            sm.tsa.UnobservedComponents(y, "lltrend", seasonal=4, use_exact_diffuse=True)
        )
    }
    return truth, y, lambda: Trend() + Seasonal(4), peer


def arma(rng, seed):
    first, second = rng.uniform(-0.9, 0.9, 2)
    truth = ARIMA(
        (2, 0, 1),
        ar=[first * (1 - second), second],
        ma=rng.uniform(-0.9, 0.9, 1),
        variance=10 ** rng.uniform(-6, 6),
        mean=0,
    )
    y = truth.sample(seed, 500)[1][:, 0]

    def peer():
        model = sm.tsa.arima.ARIMA(y, order=(2, 0, 1))
        return model.loglike(model.fit(return_params=True))

    return truth, y, lambda: ARIMA((2, 0, 1)), {"statsmodels": peer}


def timed(function):
    started = time.perf_counter()
    try:
        value = float(function())
    except ValueError, np.linalg.LinAlgError:
        value = np.nan
    return value, time.perf_counter() - started


def main():
    print(
        "\n### Default fits\n\n| problems | jaxssm | peers | jaxssm, ms | ratio | first fit, "
        "s |\n|---|--:|---|--:|--:|--:|"
    )
    successes, all_ratios = 0, []
    for kind in (gaussian_hmm, poisson_hmm, local_level, trend_and_seasonal, arma):
        reached, seconds, ratios = defaultdict(int), [], []
        for seed in range(SEEDS):
            truth, y, start, peers = kind(np.random.default_rng(seed), seed)
            contenders = {"jaxssm": lambda start=start, y=y: fit(start(), y).log_likelihood} | peers
            if seed == 0:
                cold = timed(contenders["jaxssm"])[1]
            results = {name: timed(function) for name, function in contenders.items()}
            results["jaxssm"] = timed(contenders["jaxssm"])
            best = np.nanmax([fit(truth, y).log_likelihood, *(value for value, _ in results.values())])
            there = {name: duration for name, (value, duration) in results.items() if value > best - REACHED}
            for name in contenders:
                reached[name] += name in there
            seconds.append(results["jaxssm"][1])
            if (ours := there.pop("jaxssm", None)) and there:
                ratios.append(min(there.values()) / ours)
        successes, all_ratios = successes + reached["jaxssm"], all_ratios + ratios
        others = ", ".join(f"{name} {reached[name]}" for name in peers)
        label = f"{SEEDS} × {kind.__name__.replace('_', ' ')}"
        print(
            f"| {label} | {reached['jaxssm']} | {others} | {1e3 * statistics.median(seconds):.1f} | "
            f"{statistics.geometric_mean(ratios):.1f} | {cold:.1f} |",
            flush=True,
        )
    print(
        f"\njaxssm reached the best likelihood on {successes} of {5 * SEEDS} problems, "
        f"{statistics.geometric_mean(all_ratios):.1f}× as quickly as the fastest peer that did."
    )
