"""Guesses at which state each step is in."""

import numpy as np
from scipy.ndimage import uniform_filter1d

LLOYD_ITERATIONS = 4
MOST_FEATURES = 64
WINDOWS = (1, 1, 5, 1, 15, 1, 3, 45)  # steps over which each guess in turn averages its features


def guess_labels(features: np.ndarray, num_states: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, steps) labels by k-means++.

    States may differ in level, in spread, or only in the long run. So the guesses take turns at clustering the values,
    their local averages, and the local size of their changes.
    """
    values = _standardized(features)
    if values.shape[1] > MOST_FEATURES:
        values = values @ np.linalg.eigh(values.T @ values)[1][:, -MOST_FEATURES:]
    roughness = _standardized(
        np.log(uniform_filter1d(np.abs(np.diff(values, axis=0, prepend=values[:1])), 9, axis=0) + 0.02)
    )
    labels = []
    for number in range(count):
        window = min(
            WINDOWS[number % len(WINDOWS)] * (1 + number // len(WINDOWS) % 3) ** 2,
            max(len(values) // (2 * num_states), 1),
        )
        points = values if window == 1 else uniform_filter1d(values, window, axis=0)
        points = np.hstack([points, roughness]) if number % 8 in (2, 5) else roughness if number % 8 == 6 else points
        labels.append(_k_means(np.ascontiguousarray(points.T, np.float32), num_states, rng))
    return np.stack(labels)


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
