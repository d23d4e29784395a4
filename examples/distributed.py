"""Fit one HMM in several processes, each of which loads only its own recordings.

    python examples/distributed.py --processes 2

starts the processes on this machine. On a cluster, start one on each node with --coordinator and --process-id.
"""

import argparse
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np

import jaxssm
from jaxssm import HMM, emissions

RECORDINGS = 11


def load_recording(number):
    """Stands in for reading a file."""
    rng = np.random.default_rng(number)
    return rng.poisson(np.repeat(rng.choice([2.0, 9.0], 10 + number), 20))


def work(options):
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.process_id,
        coordinator_bind_address=options.coordinator,
        cluster_detection_method="deactivate",
    )
    mine = [load_recording(number) for number in range(options.process_id, RECORDINGS, options.processes)]
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    start = HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emissions.Poisson([1, 5]))
    result = jaxssm.fit(start, mine, mesh=mesh)
    print(
        f"process {options.process_id} with {len(mine)} recordings: {result}, "
        f"rates {result.model.emission.rate.ravel()}"
    )
    if options.output:
        options.output.mkdir(exist_ok=True)
        jaxssm.save(options.output / f"model_{options.process_id}.npz", result.model)


def launch(options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", address, "--process-id"]
    workers = [subprocess.Popen([*command, str(number)]) for number in range(options.processes)]
    sys.exit(any([worker.wait() for worker in workers]))  # noqa: C419


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--coordinator", help="host:port of process 0")
    parser.add_argument("--process-id", type=int)
    parser.add_argument("--output", type=Path, help="a folder for each process's fitted model")
    options = parser.parse_args()
    (work if options.coordinator else launch)(options)
