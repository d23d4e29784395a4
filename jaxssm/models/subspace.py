"""Starting values for a linear dynamical system, from regressions on the data."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from jaxssm.core.covariance import Diagonal
from jaxssm.emissions.base import column_moments
from jaxssm.learn import starts

MOST_COLUMNS = 600  # of stacked lags
SHRINKAGE = 1e-3  # of each covariance towards the identity, in standardised units, so that none starts singular


def best_start(cls: type, y: Any, state_dim: int, inputs: Any, lengths: Any, diagonal: bool) -> Any:
    """Try several depths of lags, and keep the one that is best after a few iterations of EM."""
    if not isinstance(state_dim, int | np.integer) or state_dim < 1:
        raise ValueError(f"state_dim is {state_dim!r}, but must be a whole number of at least 1")
    sample = starts.Sample.of(y, inputs, lengths)
    least = -(-state_dim // sample.rows()[0].shape[1])
    candidates = [cls(**identify(sample, state_dim, depth, diagonal)) for depth in (least, least + 1, 2 * least + 3)]
    return starts.sift(candidates, sample)


def identify(sample: starts.Sample, size: int, depth: int, diagonal: bool) -> dict[str, Any]:
    """An LDS's fields. The states are the directions of the next `depth` rows that the past predicts best."""
    rows, inputs = sample.rows()
    mean, variance = column_moments(rows)
    scale, channels = np.sqrt(variance), rows.shape[1]
    depth = max(min(depth, MOST_COLUMNS // channels), -(-size // channels))
    series = [filled((y - mean) / scale) for y, _ in sample.sequences]
    future, past = (np.vstack([_stacked(y, depth, ahead) for y in series]) for ahead in (True, False))
    predictable = past @ regress(past, future, ridge=past.shape[1])
    directions = np.linalg.eigh(predictable.T @ predictable + 1e-3 * future.T @ future)[1][:, ::-1][:, :size]
    states = future @ (directions * np.sign(directions[np.abs(directions).argmax(0), np.arange(size)]))
    states /= np.sqrt(column_moments(states)[1])

    ends = np.cumsum([len(y) for y in series])
    moves = np.setdiff1d(np.arange(len(states)), ends - 1)
    extra = np.empty((len(rows), 0)) if inputs is None else inputs - inputs.mean(0)
    transition, push, transition_cov = _gaussian_regression(states[moves], extra[moves + 1], states[moves + 1])
    emission, shift, emission_cov = _gaussian_regression(states, extra, np.vstack(series))
    # States built from the observations carry their noise, and so explain them too well.
    emission_cov = (emission_cov + 0.2 * np.diag(np.diag(emission @ transition_cov @ emission.T))) * np.outer(
        scale, scale
    )
    fields = {
        "initial_mean": states[np.r_[0, ends[:-1]]].mean(0),
        "initial_cov": np.eye(size),
        "transition": transition / max(1, np.abs(np.linalg.eigvals(transition)).max()),
        "transition_cov": transition_cov,
        "emission": scale[:, None] * emission,
        "emission_cov": Diagonal(np.diag(emission_cov).copy()) if diagonal else emission_cov,
        "emission_offset": mean,
    }
    if inputs is None:
        return fields
    shift, level = scale[:, None] * shift, inputs.mean(0)
    return fields | {
        "transition_input": push,
        "transition_offset": -push @ level,
        "emission_input": shift,
        "emission_offset": mean - shift @ level,
    }


def filled(y: np.ndarray) -> np.ndarray:
    """Centred data with its gaps interpolated."""
    time, result = np.arange(len(y)), np.nan_to_num(y)
    for channel in np.flatnonzero(np.isnan(y).any(0) & ~np.isnan(y).all(0)):
        seen = ~np.isnan(y[:, channel])
        result[:, channel] = np.interp(time, time[seen], y[seen, channel], left=0, right=0)
    return result


def regress(x: np.ndarray, y: np.ndarray, ridge: float = SHRINKAGE) -> np.ndarray:
    """Least squares, with a penalty of `ridge` rows on each standardised coefficient."""
    gram = x.T @ x
    return np.linalg.solve(
        gram + ridge * np.diag(np.where(gram.diagonal() > 0, gram.diagonal() / max(len(x), 1), 1)), x.T @ y
    )


def _stacked(y: np.ndarray, depth: int, ahead: bool) -> np.ndarray:
    """Row t holds the `depth` rows from t on, or those before t."""
    padded = np.pad(y, ((0, depth - 1) if ahead else (depth, 0), (0, 0)), mode="edge")
    return sliding_window_view(padded, depth, 0)[: len(y)].reshape(len(y), -1)


def _gaussian_regression(
    states: np.ndarray, inputs: np.ndarray, y: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    x = np.hstack([states, inputs])
    weights = regress(x, y)
    residual = y - x @ weights
    cov = residual.T @ residual / max(len(y), 1)
    cov += np.diag(SHRINKAGE * np.where(cov.diagonal() > 1e-12, cov.diagonal(), 1))
    return weights[: states.shape[1]].T, weights[states.shape[1] :].T, cov
