"""Time and working memory at the usual sizes and at ten times those."""

import jax

from benchmarks import hmm, kalman
from benchmarks.timing import Job, measure
from jaxssm import HMM, LDS, em_step

GRADIENT = jax.grad(lambda model, y: model.log_likelihood(y).sum())
CASES = [
    (kalman, (4, 2, 50_000, 1, True), {"log-likelihood": LDS.log_likelihood, "smoother": LDS.smooth}),
    (kalman, (32, 16, 2_000, 1, False), {"log-likelihood": LDS.log_likelihood, "gradient": GRADIENT}),
    (hmm, (16, 3, 50_000, 1), {"smoother": HMM.smooth, "gradient": GRADIENT}),
    (hmm, (64, 8, 500, 64), {"EM iteration": em_step}),
]


def main():
    print("\n### Ten times the steps\n\n| job | ms | × 10 | working memory, MB | × 10 |\n|---|--:|--:|--:|--:|")
    for module, (states, channels, steps, *rest), jobs in CASES:
        for name, function in jobs.items():
            times, sizes = [], []
            for factor in (1, 10):
                args = jax.device_put(module.problem(states, channels, factor * steps, *rest))
                code = jax.jit(function).lower(*args).compile()
                times.append(f"{1e3 * measure(Job(lambda code=code, args=args: code(*args), lambda _: 0))[1]:.0f}")
                sizes.append(f"{code.memory_analysis().temp_size_in_bytes / 1e6:.0f}")
            label = f"{'LDS' if module is kalman else 'HMM'}, {states} states, T {steps:,}" + f" × {rest[0]}" * (
                rest[0] > 1
            )
            print(f"| {label}: {name} | {' | '.join(times + sizes)} |", flush=True)
