"""Time one job in several libraries, check that they agree, and print the ratio."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

SECONDS_EACH = 0.4
AGREEMENT = {"float64": 1e-5, "float32": 2e-2}  # dynamax adds jitter to its covariances


class Job(NamedTuple):
    """`run` is what is timed. `answer` takes its result to the numbers that all libraries must agree on."""

    run: Callable
    answer: Callable = lambda result: result


class Row(NamedTuple):
    name: str
    ours: float
    peer: str
    theirs: float
    cold: float
    peer_cold: float | None  # dynamax's, where it took part
    eager: float | None

    @property
    def ratio(self):
        return self.theirs / self.ours


def compiled(function, *args, answer=lambda result: result):
    """The function under `jit`, with its arguments already on the device."""
    function, args = jax.jit(lambda *args, inner=function: inner(*args)), jax.device_put(args)
    return Job(lambda: function(*args), answer)


def measure(job):
    """Seconds for the first call, the median seconds of later calls, and the answer."""

    def timed():
        started = time.perf_counter()
        result = jax.block_until_ready(job.run())
        return time.perf_counter() - started, result

    cold, result = timed()
    answer = np.array(job.answer(result), float)
    del result
    times = []
    while not times or (sum(times) < SECONDS_EACH and len(times) < 2000) or (len(times) < 5 and sum(times) < 2):
        times.append(timed()[0])
    return cold, statistics.median(times), answer


def compare(name, ours, peers, eager=None, dtype="float64"):
    cold, warm, answer = measure(ours)
    results = {peer: measure(job) for peer, job in peers.items()}
    eagerly = {"jaxssm on NumPy data": measure(eager)} if eager else {}
    for peer, (_, _, other) in (results | eagerly).items():
        error = np.abs(other.ravel() - answer.ravel()).max() / max(np.abs(answer).max(), 1e-300)
        if not error < AGREEMENT[dtype]:
            raise AssertionError(f"{name}: {peer} differs from jaxssm by {error:.2g}")
    best = min(results, key=lambda peer: results[peer][1])
    peer_cold = min((result[0] for peer, result in results.items() if peer.startswith("dynamax")), default=None)
    row = Row(
        name, warm, best, results[best][1], cold, peer_cold, next((result[1] for result in eagerly.values()), None)
    )
    first_calls = f"{cold:.1f}" + (f" ({peer_cold:.1f})" if peer_cold else "")
    print(
        f"| {name} | {_ms(warm)} | {_ms(row.eager)} | {best} | {_ms(row.theirs)} | {row.ratio:.1f} | {first_calls} |",
        flush=True,
    )
    return row


def heading(title):
    print(
        f"\n### {title}\n\n| job | jaxssm, ms | eager, ms | fastest peer | ms | ratio | first call, "
        "s (dynamax) |\n|---|--:|--:|---|--:|--:|--:|"
    )


def summarize(title, rows):
    ratios = [row.ratio for row in rows]
    print(
        f"\n{title}: geometric mean {statistics.geometric_mean(ratios):.1f}×, least {min(ratios):.1f}×, "
        f"over {len(rows)} jobs.",
        flush=True,
    )


def _ms(seconds):
    return "" if seconds is None else f"{1e3 * seconds:.3g}" if seconds < 1 else f"{1e3 * seconds:.0f}"
