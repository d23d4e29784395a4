"""Four ways to the same optimum. EM starts well and ends slowly; the default switches to L-BFGS when it does."""

import matplotlib.pyplot as plt
import optax

from jaxssm import LDS, Diffuse, datasets, fit

flow = datasets.nile().values
start = LDS(0, Diffuse(), transition=1, transition_cov=1e4, emission=1, emission_cov=1e4)
methods = {"EM": "em", "Adam": optax.adam(0.05), "L-BFGS": "lbfgs", "auto": "auto"}
results = {name: fit(start, flow, method=method, frozen=["transition", "emission"]) for name, method in methods.items()}

best = max(result.log_likelihood for result in results.values())
for name, result in results.items():
    print(f"{name:7}{result.log_likelihood:.6f} in {result.passes} passes over the data")
    plt.semilogy(best - result.history + 1e-10, label=name)
plt.gca().set(xlabel="iteration", ylabel="nats below the optimum")
plt.legend()
plt.savefig("em_or_gradients.png")
