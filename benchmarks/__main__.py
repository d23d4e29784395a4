"""Run jaxssm beside its peers, check that the answers agree, and print Markdown tables."""

import argparse
import importlib
import os
import platform
from functools import partial
from importlib.metadata import version

import jax

from benchmarks import hmm, kalman
from benchmarks.timing import configure, summarize, table
from benchmarks.workers import rows_of

MAIN_SUITES = {
    "kalman": ("Kalman", [partial(kalman.contest, shape, job) for shape in kalman.SHAPES for job in kalman.JOBS]),
    "hmm": ("HMM", [partial(hmm.contest, shape, job) for shape in hmm.SHAPES for job in hmm.JOBS]),
    "careful": (
        "Diffuse starts and left-to-right chains",
        [partial(kalman.contest, shape, job, diffuse=True) for shape in kalman.SHAPES[:3] for job in kalman.JOBS[:2]]
        + [
            partial(hmm.contest, shape, job, left_to_right=True)
            for shape in (hmm.SHAPES[0], hmm.SHAPES[3], (64, 3, 5_000, 1))
            for job in hmm.JOBS
            if job != "gradient"
        ],
    ),
}
OTHER_SUITES = {
    "small": "eager calls on 100 steps, online steps, and a whole process",
    "calls": "every public call through each interface, without peers",
    "models": "each model beside the fastest peer that has it",
    "states": "filters, innovations, smoothers and decompositions of components",
    "draws": "filters, draws from the posterior and simulations",
    "workloads": "eager calls on sentences, a genome, many states and correlated channels",
    "large": "millions of values: wide batches and a very long series",
    "networks": "gradients through filters and smoothers, as inside a neural network",
    "fitting": "default fits of 100 simulated problems",
    "shapes": "the main jobs on shapes drawn at random",
    "memory": "time and working memory at ten times the usual sizes",
    "scaling": "a stream of 100 million steps, and two devices",
}


def main():
    suites = {name: title for name, (title, _) in MAIN_SUITES.items()} | OTHER_SUITES
    epilog = "\n".join(f"  {name:11}{text}" for name, text in suites.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "suites", nargs="*", default=["kalman", "hmm", "careful"], help="by default the first three below"
    )
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64", help="for the first three")
    parser.add_argument("--workers", type=int, default=1, help="processes that compile the first three at once")
    parser.add_argument("--jobs", nargs="+", default=hmm.JOBS, choices=hmm.JOBS, help="of the first three")
    parser.add_argument("--chart", help="a file for a chart of the first two")
    options = parser.parse_args()
    if unknown := set(options.suites) - suites.keys():
        parser.error(f"there is no suite {unknown.pop()}")
    configure(options.dtype)
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("jax", "statsmodels", "hmmlearn", "dynamax", "cuthbert")
    )
    print(
        f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, Python {platform.python_version()}, "
        f"{packages}, {options.dtype}"
    )

    tables = {}
    for suite in options.suites:
        if suite in OTHER_SUITES:
            importlib.import_module(f"benchmarks.{suite}").main()
            continue
        title, builders = MAIN_SUITES[suite]
        builders = [partial(build, dtype=options.dtype) for build in builders if build.args[1] in options.jobs]
        rows = tables[title] = table(title, rows_of(builders, options.workers, options.dtype))
        # On a CPU cuthbert takes part only where it is the one peer, and it would flatter the mean.
        counted = [row for row in rows if row.peer != "cuthbert" or jax.default_backend() != "cpu"]
        summarize(title + ", without cuthbert's rows" * (len(counted) < len(rows)), counted)
    if options.chart:
        importlib.import_module("benchmarks.chart").draw(
            {name: tables[name] for name in ("Kalman", "HMM")}, options.chart
        )


if __name__ == "__main__":
    main()
