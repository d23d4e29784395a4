"""Fit a local level to the Nile's flow and an HMM to US GDP growth, each by EM and by gradients."""

import numpy as np

from jaxssm import HMM, LDS, Diffuse, datasets, fit

years, flow = datasets.nile()
level = LDS(initial_mean=0, initial_cov=Diffuse(), transition=1, transition_cov=1e4, emission=1, emission_cov=1e4)
print("The Nile: a level that drifts, seen through noise")
for method in ("em", "lbfgs"):
    result = fit(level, flow, method=method, frozen=["transition", "emission"])
    model = result.model
    print(
        f"  {method:5}  log-likelihood {result.log_likelihood:.4f}, level variance {model.transition_cov.item():.0f}, "
        f"noise variance {model.emission_cov.item():.0f}, {result.status} in {result.iterations} iterations"
    )
smoothed = model.smooth(flow).mean[:, 0]
print(
    f"  The level went from {smoothed[0]:.0f} to {smoothed[-1]:.0f}, "
    f"and fell fastest in {years[np.diff(smoothed).argmin() + 1]}."
)

quarters, growth = datasets.gdp_growth()
start = HMM.from_data(growth, num_states=2)
print("\nUS GDP growth: two regimes")
for method in ("em", "lbfgs"):
    result = fit(start, growth, method=method)
    means, deviations = result.model.emission.mean.ravel(), np.sqrt(result.model.emission.cov).ravel()
    print(
        f"  {method:5}  log-likelihood {result.log_likelihood:.4f}, means {means.round(2)}, "
        f"standard deviations {deviations.round(2)}, {result.status} in {result.iterations} iterations"
    )
states = result.model.viterbi(growth).states
for change in np.flatnonzero(np.diff(states, prepend=-1)):
    print(
        f"  from {quarters[change].astype('datetime64[M]')}: "
        f"{'volatile' if states[change] == deviations.argmax() else 'calm'}"
    )
