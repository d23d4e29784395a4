"""Guesses at which state each step is in."""

import itertools
from collections.abc import Callable

import numpy as np
import scipy

LLOYD_ITERATIONS = 4
MOST_FEATURES = 64
# The steps over which each guess in turn averages the values, or 0 to leave them out, and whether it uses their
# changes.
VIEWS = [
    (1, False),
    (1, False),
    (5, True),
    (1, False),
    (15, False),
    (1, True),
    (0, True),
    (45, False),
    (1, False),
    (3, False),
    (7, False),
]


class Guesser:
    """Makes labels for the steps by k-means++.

    States may differ in level, in spread, or only in the long run. So the guesses take turns at clustering the values,
    their local averages, and the local size of their changes.
    """

    def __init__(
        self,
        features: np.ndarray,
        num_states: int,
        rng: np.random.Generator,
        arrange: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        """`arrange` renumbers each guess."""
        self._arrange = arrange
        values = _standardized(features)
        if values.shape[1] > MOST_FEATURES:
            values = values @ np.linalg.eigh(values.T @ values)[1][:, -MOST_FEATURES:]
        changes = np.abs(np.diff(values, axis=0, prepend=values[:1]))
        self._values, self._roughness = values, _standardized(np.log(_local_mean(changes, 9) + 0.02))
        self._states, self._rng, self._turns = num_states, rng, itertools.cycle(VIEWS)

    def afresh(self) -> np.ndarray:
        return self._arrange(_k_means(self._next_view(), self._states, self._rng))

    def rearranged(self, probs: np.ndarray) -> np.ndarray:
        """Dissolve one state of a fitted model into the others, and use it to split another in two.

        That is the way out of the usual local optimum, in which two states share one true state and one covers two.
        """
        sizes, overlap = probs.sum(0) + 1e-9, probs.T @ probs
        spare = self._choose((1 - overlap.diagonal() / sizes + 0.01) ** 2 / np.sqrt(sizes))  # uncertain and small
        labels, points = np.where(np.arange(self._states) == spare, -1, probs).argmax(1), self._next_view()
        members = [np.flatnonzero(labels == state) for state in range(self._states)]
        split = members[
            self._choose(np.array([len(rows) * points[:, rows].var(1).sum() if len(rows) else 0 for rows in members]))
        ]
        if len(split):
            labels[split[_k_means(points[:, split], 2, self._rng) == 1]] = spare
        return self._arrange(labels)

    def _next_view(self) -> np.ndarray:
        window, with_roughness = next(self._turns)
        window = min(window, max(len(self._values) // (2 * self._states), 1))
        parts = [_local_mean(self._values, window)] if window else []
        return np.hstack(parts + [self._roughness] * with_roughness).T.astype(np.float32, order="C")

    def _choose(self, weights: np.ndarray) -> int:
        weights = weights.astype(float) + 1e-12
        return self._rng.choice(len(weights), p=weights / weights.sum())


def _local_mean(rows: np.ndarray, window: int) -> np.ndarray:
    return scipy.ndimage.uniform_filter1d(rows, window, axis=0)


def _standardized(features: np.ndarray) -> np.ndarray:
    seen = np.isfinite(features)
    count = np.maximum(seen.sum(0), 1)
    centred = np.where(seen, features - np.where(seen, features, 0).sum(0, dtype=float) / count, 0)
    spread = np.sqrt((centred**2).sum(0) / count)
    return centred / np.where(spread > 0, spread, 1)


def _k_means(points: np.ndarray, clusters: int, rng: np.random.Generator) -> np.ndarray:
    """Points are columns. Each new seed is the best of a few drawn in proportion to squared distance."""
    lengths = (points**2).sum(0)

    def distances(centres: np.ndarray) -> np.ndarray:
        return np.maximum(lengths - 2 * centres.T @ points + (centres**2).sum(0)[:, None], 0)

    seeds = [rng.integers(len(lengths))]
    nearest = distances(points[:, seeds])[0]
    for _ in range(clusters - 1):
        mass = np.cumsum(nearest + 1e-12, dtype=float)
        drawn = np.searchsorted(mass, rng.random(2 + int(np.log(clusters))) * mass[-1])
        options = np.minimum(nearest, distances(points[:, drawn]))
        best = options.sum(1).argmin()
        seeds, nearest = [*seeds, drawn[best]], options[best]
    centres = points[:, seeds]
    for _ in range(LLOYD_ITERATIONS):
        spans = distances(centres)
        members = (spans == spans.min(0)).astype(points.dtype)
        sizes = members.sum(1)
        centres = np.where(sizes > 0, points @ members.T / np.maximum(sizes, 1), centres)
    return (distances(centres) + 1e-5 * rng.random((clusters, len(lengths)), np.float32)).argmin(0)  # shares out ties
