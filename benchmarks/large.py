"""The main jobs on millions of values, where memory costs more than arithmetic."""

from benchmarks import hmm, kalman
from benchmarks.timing import compare, summarize, table


def contests():
    for job in ("log-likelihood", "gradient"):  # statsmodels' smoother runs out of memory on such batches
        yield kalman.contest((5, 50, 1000, 100, False), job)
    for shape in ((5, 50, 1000, 200), (5, 50, 200_000, 1), (2, 1, 1_000_000, 1)):
        yield from (hmm.contest(shape, job) for job in ("log-likelihood", "Viterbi", "EM iteration"))


def main():
    summarize("Large data", table("Large data", map(compare, contests())))
