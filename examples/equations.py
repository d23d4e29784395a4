"""The Kalman equations and EM for an HMM, step by step beside the library's outputs (Bishop, chapter 13)."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

from jaxssm import HMM, LDS, em_step, emissions

A, gamma, C, sigma = np.array([[1.0, 1], [0, 1]]), 0.01 * np.eye(2), np.array([[1.0, 0]]), np.array([[0.25]])
lds = LDS(np.zeros(2), np.eye(2), A, gamma, C, sigma)
_, x = lds.sample(0, 20)
filtered, innovations = lds.filter(x), lds.innovations(x)

for n in range(1, len(x)):
    mu, V = filtered.mean[n - 1], filtered.cov[n - 1]
    P = A @ V @ A.T + gamma  # 13.88
    K = P @ C.T @ np.linalg.inv(C @ P @ C.T + sigma)  # 13.92
    assert_allclose(innovations.gain[n], K)
    assert_allclose(filtered.mean[n], A @ mu + K @ (x[n] - C @ A @ mu))  # 13.89
    assert_allclose(filtered.cov[n], (np.eye(2) - K @ C) @ P)  # 13.90
    assert_allclose(
        filtered.log_normalizers[n], multivariate_normal.logpdf(x[n], C @ A @ mu, C @ P @ C.T + sigma)
    )  # 13.91
print(f"Kalman: log p(X) = sum of log c_n = {filtered.log_normalizers.sum():.4f} = {lds.log_likelihood(x):.4f}")

hmm = HMM([0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]], emissions.Poisson([2, 6]))
_, counts = hmm.sample(0, 200)

# The E-step gives the expectations that Q (13.17) needs.
posterior = hmm.smooth(counts, pairs=True)
responsibilities, xi = posterior.probs, posterior.pair_probs

# Each term of Q is maximised by a weighted average.
improved, before = em_step(hmm, counts)
assert_allclose(improved.initial, responsibilities[0])  # 13.18
assert_allclose(improved.transition, xi.sum(0) / xi.sum((0, 2))[:, None])  # 13.19
assert_allclose(improved.emission.rate, responsibilities.T @ counts / responsibilities.sum(0)[:, None])
print(f"HMM: one iteration of EM raises log p(X) from {before:.4f} to {improved.log_likelihood(counts):.4f}")
