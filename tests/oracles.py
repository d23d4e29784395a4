"""Slow, plain references that share no code with the package. An LDS is a dict of its fields."""

import itertools
from types import SimpleNamespace

import mpmath
import numpy as np
from scipy.special import logsumexp

mpmath.mp.dps = 120
FLAT = mpmath.mpf(10) ** 45
exact = np.vectorize(lambda x: mpmath.mpf(float(x)), otypes=[object])


def at(field, t, rank):
    return field if np.ndim(field) == rank else field[t]


def _offset(fields, side, t, inputs, row, size):
    total = at(fields.get(f"{side}_offset", np.zeros(size)), t, 1)
    return total + at(fields[f"{side}_input"], t, 2) @ inputs[row] if f"{side}_input" in fields else total


def dense(fields, y, inputs=None, diffuse=None):
    """Condition the joint Gaussian of all states and observations on one value after another, at 120 digits."""
    (T, m), n = y.shape, len(fields["initial_mean"])
    states, size = lambda t: slice(t * n, (t + 1) * n), T * (n + m)
    mean, loading, noise = exact(np.zeros(size)), exact(np.eye(size)), exact(np.zeros((size, size)))
    mean[:n], noise[:n, :n] = exact(fields["initial_mean"]), exact(fields["initial_cov"])
    for i in np.flatnonzero(diffuse) if diffuse is not None else []:
        noise[i, :], noise[:, i], noise[i, i] = 0, 0, FLAT
    for t in range(T):
        if t:
            A = exact(at(fields["transition"], t - 1, 2))
            mean[states(t)] = A @ mean[states(t - 1)] + exact(_offset(fields, "transition", t - 1, inputs, t, n))
            loading[states(t)] += A @ loading[states(t - 1)]
            noise[states(t), states(t)] = exact(at(fields["transition_cov"], t - 1, 2))
        C, rows = exact(at(fields["emission"], t, 2)), slice(T * n + t * m, T * n + (t + 1) * m)
        mean[rows] = C @ mean[states(t)] + exact(_offset(fields, "emission", t, inputs, t, m))
        loading[rows] += C @ loading[states(t)]
        noise[rows, rows] = exact(at(fields["emission_cov"], t, 2))
    cov = loading @ noise @ loading.T

    def moments(t):
        return mean[states(t)].astype(float), cov[states(t), states(t)].astype(float)

    predicted, filtered, normalizers = [], [], np.zeros(T)
    for t in range(T):
        predicted.append(moments(t))
        for channel in np.flatnonzero(~np.isnan(y[t])):
            i = T * n + t * m + channel
            error, variance, column = mpmath.mpf(float(y[t, channel])) - mean[i], cov[i, i], cov[:, i].copy()
            scale = variance / FLAT if variance > FLAT**0.5 else variance
            normalizers[t] -= float(mpmath.log(2 * mpmath.pi * scale) + error**2 / variance) / 2
            mean, cov = mean + column * (error / variance), cov - np.outer(column, column / variance)
        filtered.append(moments(t))
    cross = [cov[states(t + 1), states(t)].astype(float) for t in range(T - 1)]
    return _results(normalizers, predicted, filtered, [moments(t) for t in range(T)], np.reshape(cross, (T - 1, n, n)))


def kalman(fields, y, inputs=None, information_form=False):
    """Bishop's equations 13.88 to 13.92 and 13.100 to 13.104, in float64."""
    n, inv = len(fields["initial_mean"]), np.linalg.inv
    mean, P = fields["initial_mean"], fields["initial_cov"]
    predicted, filtered, normalizers, gains = [], [], [], []
    for t, row in enumerate(y):
        if t:
            A = at(fields["transition"], t - 1, 2)
            mean = A @ mean + _offset(fields, "transition", t - 1, inputs, t, n)
            P = A @ P @ A.T + at(fields["transition_cov"], t - 1, 2)
        predicted.append((mean, P))
        seen = ~np.isnan(row)
        C, R = at(fields["emission"], t, 2)[seen], at(fields["emission_cov"], t, 2)[np.ix_(seen, seen)]
        error, F = (row - _offset(fields, "emission", t, inputs, t, len(row)))[seen] - C @ mean, C @ P @ C.T + R
        if information_form:
            P = inv(inv(P) + C.T @ inv(R) @ C)
            K = P @ C.T @ inv(R)
        else:
            K = P @ C.T @ inv(F)
            P = (np.eye(n) - K @ C) @ P
        mean, P = mean + K @ error, (P + P.T) / 2
        filtered.append((mean, P))
        gains.append(K @ np.eye(len(row))[seen])
        normalizers.append(-0.5 * (np.linalg.slogdet(2 * np.pi * F)[1] + error @ inv(F) @ error))
    smoothed, cross = [filtered[-1]], []
    for t in reversed(range(len(y) - 1)):
        (mean, V), (later_mean, later_cov), (ahead, P) = filtered[t], smoothed[0], predicted[t + 1]
        J = V @ at(fields["transition"], t, 2).T @ inv(P)
        smoothed.insert(0, (mean + J @ (later_mean - ahead), V + J @ (later_cov - P) @ J.T))
        cross.insert(0, later_cov @ J.T)
    results = _results(np.array(normalizers), predicted, filtered, smoothed, np.reshape(cross, (-1, n, n)))
    results.gain = np.array(gains)
    return results


def _results(normalizers, predicted, filtered, smoothed, cross):
    results = SimpleNamespace(log_likelihood=normalizers.sum(), log_normalizers=normalizers, cross_cov=cross)
    for name, steps in (("predicted_", predicted), ("filtered_", filtered), ("", smoothed)):
        vars(results).update(
            {f"{name}mean": np.array([s[0] for s in steps]), f"{name}cov": np.array([s[1] for s in steps])}
        )
    return results


def enumerate_paths(initial, transition, log_emission):
    T, K = log_emission.shape
    paths = np.array(list(itertools.product(range(K), repeat=T)))
    with np.errstate(divide="ignore"):
        scores = np.log(initial)[paths[:, 0]] + log_emission[np.arange(T), paths].sum(1)
        for t in range(T - 1):
            scores += np.log(at(transition, t, 2))[paths[:, t], paths[:, t + 1]]
    total = logsumexp(scores)
    weights, onehot = np.exp(scores - total), np.eye(K)[paths]
    return SimpleNamespace(
        log_likelihood=total,
        probs=np.einsum("p,ptk->tk", weights, onehot),
        pair_probs=np.einsum("p,ptj,ptk->tjk", weights, onehot[:, :-1], onehot[:, 1:]),
        states=paths[scores.argmax()],
        log_prob=scores.max(),
        paths=paths,
        weights=weights,
    )


def forward_backward(initial, transition, log_emission):
    """In log space, for sequences too long to enumerate."""
    with np.errstate(divide="ignore"):
        log_initial, log_transition = np.log(initial), np.log(transition)
    alpha, best, beta = [log_initial + log_emission[0]], log_initial + log_emission[0], [np.zeros(len(initial))]
    for t in range(1, len(log_emission)):
        alpha.append(np.logaddexp.reduce(alpha[-1][:, None] + at(log_transition, t - 1, 2), 0) + log_emission[t])
        best = (best[:, None] + at(log_transition, t - 1, 2)).max(0) + log_emission[t]
    for t in reversed(range(1, len(log_emission))):
        beta.append(np.logaddexp.reduce(at(log_transition, t - 1, 2) + log_emission[t] + beta[-1], 1))
    alpha, beta = np.array(alpha), np.array(beta[::-1])
    totals = logsumexp(alpha, 1)
    pairs = np.exp(alpha[:-1, :, None] + log_transition + (log_emission + beta)[1:, None] - totals[-1])
    return SimpleNamespace(
        log_likelihood=totals[-1],
        log_normalizers=np.diff(totals, prepend=0),
        filtered=np.exp(alpha - totals[:, None]),
        probs=np.exp(alpha + beta - totals[-1]),
        pair_probs=pairs,
        log_prob=best.max(),
    )
