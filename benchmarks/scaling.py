"""EM on a stream that is larger than the memory allowed, and on two devices. Each runs in a process of its own."""

import os
import resource
import subprocess
import sys
import time
import warnings

import jax
import numpy as np

from jaxssm import HMM, Diagonal, emissions, fit, transitions
from jaxssm.core.sequences import Sequence
from jaxssm.learn.search import batch_total

MODEL = HMM(
    np.full(4, 0.25),
    transitions.banded(4, 4, 4),
    emissions.Gaussian(np.arange(12).reshape(4, 3) / 3, Diagonal(np.ones((4, 3)))),
)


def batch(seed):
    rng = np.random.default_rng(seed)
    return rng.integers(4, size=(500, 40, 1)).repeat(50, 1) + rng.random((500, 2000, 3))


def stream():
    started = time.perf_counter()
    result = fit(MODEL, lambda: map(batch, range(100)), method="em", max_iter=1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts kilobytes
    print(
        f"An EM iteration on a stream of {result.num_observations:,} steps (2.4 GB): "
        f"{time.perf_counter() - started:.0f} s with its set-up, peak memory {peak:.2f} GB."
    )


def devices():
    y, seconds = batch(0), []
    for mesh in (None, jax.sharding.Mesh(np.array(jax.devices()), ("data",))):
        for _ in range(2):
            started = time.perf_counter()
            fit(MODEL, y, method="em", max_iter=40, tol=0, mesh=mesh)
        seconds.append(time.perf_counter() - started)
    with jax.enable_x64(True):
        totals = jax.eval_shape(lambda model, y: batch_total(model._expectations, Sequence(y)), MODEL, y)
    exchanged = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(totals))
    print(
        f"40 iterations on 1,000,000 steps: {seconds[0]:.2f} s on one CPU device and {seconds[1]:.2f} s on "
        f"two, {seconds[0] / seconds[1]:.2f}× as fast."
    )
    print(f"Each device contributes {exchanged} bytes to an iteration's sum.")


def main():
    print("\n### Streams and devices\n", flush=True)
    for job, count in (("stream", "1"), ("devices", "2")):
        subprocess.run(
            [sys.executable, "-m", __name__, job],
            env=os.environ | {"JAX_NUM_CPU_DEVICES": count, "JAX_PLATFORMS": "cpu"},
            check=True,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"stream": stream, "devices": devices}[sys.argv[1]]()
