"""Time one job in several libraries, check that they agree, and print the ratio."""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

SECONDS_EACH = {"cpu": 0.4, "gpu": 0.05}
LONGEST_SEQUENTIAL = 500  # steps; beyond this on a GPU, a peer with a parallel mode runs only in that
AGREEMENT = {"float64": 1e-5, "float32": 2e-2, "random": 5e-2}  # dynamax adds jitter to its covariances


class Job(NamedTuple):
    """`run` is what is timed. `answer` takes its result to the numbers that all libraries must agree on."""

    run: Callable
    answer: Callable = lambda result: result
    compile_seconds: float = 0.0


class Contest(NamedTuple):
    name: str
    ours: Job
    peers: dict[str, Job]
    eager: Job | None = None
    precision: str = "float64"  # a key of AGREEMENT


class Row(NamedTuple):
    name: str
    ours: float
    peers: dict[str, float]
    cold: float
    peer_cold: float | None  # dynamax's, where it took part
    eager: float | None

    @property
    def peer(self):
        return min(self.peers, key=self.peers.get)

    @property
    def ratio(self):
        return self.peers[self.peer] / self.ours

    def __str__(self):
        first_calls = f"{self.cold:.1f}" + (f" ({self.peer_cold:.1f})" if self.peer_cold else "")
        times = milliseconds(self.ours), milliseconds(self.eager), self.peer, milliseconds(self.peers[self.peer])
        return f"| {self.name} | {' | '.join(times)} | {self.ratio:.1f} | {first_calls} |"


def configure(dtype):
    jax.config.update("jax_enable_x64", dtype == "float64")
    if jax.default_backend() != "cpu":  # the peers need this for the same answers there; on a CPU it only slows them
        jax.config.update("jax_default_matmul_precision", "highest")
    warnings.simplefilter("ignore")


def compiled(function, *args, answer=lambda result: result):
    """The function under `jit`, with its arguments already on the device."""
    args, started = jax.device_put(args), time.perf_counter()
    code = jax.jit(lambda *args: function(*args)).lower(*args).compile()
    return Job(lambda: code(*args), answer, time.perf_counter() - started)


def measure(job):
    """Seconds for the first call with its compilation, the median seconds of later calls, and the answer."""

    def timed():
        started = time.perf_counter()
        result = jax.block_until_ready(job.run())
        return time.perf_counter() - started, result

    cold, result = timed()
    answer = np.array(job.answer(result), float)
    del result
    times = [cold] if job.compile_seconds and cold > 1 else []  # nothing else in a first call takes that long
    seconds = SECONDS_EACH[jax.default_backend()]
    while sum(times) < seconds * (5 if len(times) < 5 else 1) and len(times) < 2000:
        times.append(timed()[0])
    return job.compile_seconds + cold, statistics.median(times), answer


def compare(contest):
    cold, warm, answer = measure(contest.ours)
    results = {peer: measure(job) for peer, job in contest.peers.items()}
    eagerly = {"jaxssm on NumPy data": measure(contest.eager)} if contest.eager else {}
    for peer, (_, _, other) in (results | eagerly).items():
        error = np.abs(other.ravel() - answer.ravel()).max() / max(np.abs(answer).max(), 1e-300)
        if not error < AGREEMENT[contest.precision]:
            raise AssertionError(f"{contest.name}: {peer} differs from jaxssm by {error:.2g}")
    peer_cold = min((result[0] for peer, result in results.items() if peer.startswith("dynamax")), default=None)
    eager = next((result[1] for result in eagerly.values()), None)
    return Row(contest.name, warm, {peer: result[1] for peer, result in results.items()}, cold, peer_cold, eager)


def table(title, rows):
    """Print the rows as they come, and return them."""
    print(
        f"\n### {title}\n\n| job | jaxssm, ms | eager, ms | fastest peer | ms | ratio | first call, "
        "s (dynamax) |\n|---|--:|--:|---|--:|--:|--:|"
    )
    printed = []
    for row in rows:
        print(row, flush=True)
        printed.append(row)
    return printed


def summarize(title, rows):
    ratios = [row.ratio for row in rows]
    print(
        f"\n{title}: geometric mean {statistics.geometric_mean(ratios):.1f}×, least {min(ratios):.1f}×, "
        f"over {len(rows)} jobs.",
        flush=True,
    )


def milliseconds(seconds):
    return "" if seconds is None else f"{1e3 * seconds:.3g}" if seconds < 1 else f"{1e3 * seconds:.0f}"
