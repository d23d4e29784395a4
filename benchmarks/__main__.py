"""Run jaxssm beside its peers, check that the answers agree, and print Markdown tables."""

import argparse
import importlib
import os
import platform
import warnings
from importlib.metadata import version

import jax

from benchmarks import hmm, kalman
from benchmarks.timing import heading, summarize

OTHER_SUITES = {
    "small": "eager calls on 100 steps, online steps, and a whole process",
    "models": "each model beside the fastest peer that has it",
    "fitting": "default fits of 100 simulated problems",
    "shapes": "the main jobs on shapes drawn at random",
    "memory": "time and working memory at ten times the usual sizes",
    "scaling": "a stream of 100 million steps, and two devices",
}


def main():
    suites = {
        "kalman": "the Kalman table",
        "hmm": "the HMM table",
        "careful": "diffuse starts and left-to-right HMMs",
    } | OTHER_SUITES
    epilog = "\n".join(f"  {name:9}{text}" for name, text in suites.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "suites", nargs="*", default=["kalman", "hmm", "careful"], help="by default the first three below"
    )
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64", help="for the first three")
    parser.add_argument("--chart", help="a file for a chart of the first two")
    options = parser.parse_args()
    if unknown := set(options.suites) - suites.keys():
        parser.error(f"there is no suite {unknown.pop()}")
    jax.config.update("jax_enable_x64", options.dtype == "float64")
    jax.config.update("jax_default_matmul_precision", "highest")  # so that the peers give the same answers on a GPU
    warnings.simplefilter("ignore")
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
        elif suite == "careful":
            heading("Diffuse starts and left-to-right chains")
            rows = [
                row
                for shape in kalman.SHAPES[:3]
                for row in kalman.rows(shape, kalman.JOBS[:2], options.dtype, diffuse=True)
            ]
            jobs = [job for job in hmm.JOBS if job != "gradient"]
            rows += [
                row
                for shape in [(4, 3, 100_000, 1), (16, 8, 500, 256)]
                for row in hmm.rows(shape, jobs, options.dtype, left_to_right=True)
            ]
            summarize("Careful paths", rows)
        else:
            module, title = (kalman, "Kalman") if suite == "kalman" else (hmm, "HMM")
            heading(title)
            tables[title] = [row for shape in module.SHAPES for row in module.rows(shape, dtype=options.dtype)]
            on_cpu = jax.default_backend() == "cpu"  # where cuthbert is the only peer, it would flatter the mean
            summarize(
                title + ", without cuthbert's rows" * (suite == "kalman" and on_cpu),
                [row for row in tables[title] if not (on_cpu and row.peer == "cuthbert")],
            )
    if options.chart:
        importlib.import_module("benchmarks.chart").draw(tables, options.chart)


main()
