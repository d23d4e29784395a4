"""Plots, with matplotlib. Each function draws on the axes it is given, or on new ones, and returns them.

They take the result for one sequence. If the data was a pandas object, its index is the horizontal axis.
"""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from jaxssm.core.arrays import as_floats, is_pandas
from jaxssm.models.linear_results import deviations

__all__ = ["components", "forecast", "learning_curve", "regimes", "residuals", "states", "transition_matrix"]

MOST_LINES = 8
MOST_ANNOTATED = 12  # states in a transition matrix whose probabilities are written out
LAGS = 20


def states(result: Any, ax: Any = None, *, which: Any = None, names: Any = None, level: float = 0.95) -> Any:
    """The filtered or smoothed states of a linear model, with bands.

    `which` picks states; by default the first eight.
    """
    ax, time, sd = _axes(ax), _time(result, len(result.mean)), deviations(np.asarray(result.cov))
    chosen = range(min(sd.shape[1], MOST_LINES)) if which is None else np.atleast_1d(which)
    lines = [_band(ax, time, np.asarray(result.mean)[:, state], sd[:, state], level) for state in chosen]
    _legend(ax, lines, [f"state {state}" for state in chosen] if names is None else names)
    return ax


def components(decomposition: Any, axes: Any = None, *, level: float = 0.95) -> Any:
    """The result of `decompose`, on one set of axes for each component."""
    count = len(decomposition.mean)
    if axes is None:
        axes = plt.subplots(count, sharex=True, squeeze=False, figsize=(8, 1.8 * count), layout="constrained")[1][:, 0]
    for ax, (name, mean) in zip(axes, decomposition.mean.items(), strict=True):
        _band(ax, _time(decomposition, len(mean)), np.asarray(mean), np.asarray(decomposition.sd[name]), level)
        ax.set_ylabel(_text(name))
    return axes


def forecast(result: Any, y: Any = None, ax: Any = None, *, channel: int = 0, level: float = 0.95) -> Any:
    """One channel's forecast with its interval, after `y`, which is the data or its last part."""
    _one_sequence(result)
    ax, seen, (lower, upper) = _axes(ax), result._steps_seen(), result.interval(level)
    time = _plottable(result._index(result._labels[0][0])) if result._labels else seen + np.arange(len(result.mean))
    lines, names = [], []
    if y is not None:
        dated = (
            is_pandas(y)
            and result._labels
            and np.asarray(_plottable(y.index)).dtype.kind == np.asarray(time).dtype.kind
        )
        past = (
            _plottable(y.index)
            if dated
            else _time(result, seen)[-len(y) :]
            if result._labels and time[0] != seen
            else np.arange(seen - len(y), seen)
        )
        lines, names = ax.plot(past, _channel(y, channel), color="0.25", linewidth=1), ["data"]
    lines += ax.plot(time, np.asarray(result.mean)[:, channel], color="C0")
    lines.append(
        ax.fill_between(
            time, np.asarray(lower)[:, channel], np.asarray(upper)[:, channel], color="C0", alpha=0.25, linewidth=0
        )
    )
    _legend(ax, lines, [*names, "forecast", f"{100 * level:g}% interval"])
    return ax


def regimes(result: Any, y: Any, ax: Any = None, *, channel: int = 0, names: Any = None) -> Any:
    """One channel of the data, shaded by an HMM's Viterbi path or its most probable state at each step."""
    _one_sequence(result)
    labels = np.asarray(result.states if hasattr(result, "states") else np.argmax(result.probs, -1))
    ax, time, used = _axes(ax), _time(result, len(labels)), np.unique(labels[labels >= 0])
    ax.plot(time, _channel(y, channel), color="0.15", linewidth=1)
    x = np.asarray(ax.convert_xunits(time), float)
    edges = np.concatenate([x[:1], (x[1:] + x[:-1]) / 2, x[-1:]])
    starts = np.flatnonzero(np.diff(labels, prepend=-2))
    spans = np.column_stack([edges[starts], np.diff(edges[[*starts, len(x)]])])
    for state in used:
        ax.broken_barh(
            spans[labels[starts] == state],
            (0, 1),
            transform=ax.get_xaxis_transform(),
            color=f"C{state}",
            alpha=0.25,
            linewidth=0,
        )
    ax.margins(x=0)
    _legend(
        ax,
        [Patch(color=f"C{state}", alpha=0.25) for state in used],
        [f"state {state}" if names is None else names[state] for state in used],
    )
    return ax


def transition_matrix(model: Any, ax: Any = None, *, names: Any = None) -> Any:
    """An HMM's transition probabilities, or a matrix of them."""
    matrix = getattr(model, "transition", model)
    if np.ndim(matrix) != 2:
        raise ValueError("the transitions vary with time or inputs. Pass one (K, K) matrix instead of the model")
    ax, matrix = _axes(ax, (4.5, 4)), np.asarray(matrix)
    image = ax.imshow(matrix, cmap="Blues", vmin=0, vmax=1)
    ax.set(xlabel="to state", ylabel="from state")
    if len(matrix) <= MOST_ANNOTATED or names is not None:
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_ticks(
                range(len(matrix)), [_text(name) for name in (range(len(matrix)) if names is None else names)]
            )
    if len(matrix) > MOST_ANNOTATED:
        ax.figure.colorbar(image, ax=ax)
        return ax
    for (row, column), value in np.ndenumerate(matrix):
        ax.text(
            column,
            row,
            f"{value:.2f}" if value else "0",
            ha="center",
            va="center",
            color="white" if value > 0.6 else "black",
        )
    return ax


def learning_curve(result: Any, ax: Any = None) -> Any:
    """A fit's history."""
    ax = _axes(ax)
    ax.plot(result.history, marker="." if len(result.history) < 60 else None)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="iteration", ylabel="log-likelihood" + " + log prior" * bool(result._problem.goal.prior))
    return ax


def residuals(result: Any, axes: Any = None, *, channel: int = 0) -> Any:
    """Innovations or pseudo-residuals on three axes: in time, against normal quantiles, and their autocorrelations."""
    time, values = _time(result, len(result.standardized)), np.asarray(result.standardized)[:, channel]
    if axes is None:
        axes = plt.subplots(1, 3, figsize=(11, 3), layout="constrained")[1]
    axes[0].plot(time, values, ".", markersize=3)
    axes[0].set(ylabel="standardized residual")
    ordered = np.sort(values[~np.isnan(values)])
    axes[1].plot(ndtri((np.arange(len(ordered)) + 0.5) / len(ordered)), ordered, ".", markersize=3)
    axes[1].axline((0, 0), slope=1, color="0.5", linewidth=1)
    axes[1].set(xlabel="normal quantile", ylabel="residual quantile")
    centred, lags = np.nan_to_num(values - ordered.mean()), range(1, min(LAGS + 1, len(values)))
    axes[2].bar(lags, [centred[lag:] @ centred[:-lag] / (centred @ centred) for lag in lags], width=0.4)
    axes[2].axhspan(*(1.96 / np.sqrt(len(ordered)) * np.array([-1, 1])), color="0.5", alpha=0.2, linewidth=0)
    axes[2].xaxis.set_major_locator(MaxNLocator(integer=True))
    axes[2].set(xlabel="lag", ylabel="autocorrelation")
    return axes


def _axes(ax: Any, size: tuple[float, float] = (8, 3)) -> Any:
    return plt.subplots(figsize=size, layout="constrained")[1] if ax is None else ax


def _one_sequence(result: Any) -> None:
    if result._batch_size is not None:
        raise ValueError(f"this result is for {len(result)} sequences, but a plot shows one. Pass result[i]")


def _time(result: Any, steps: int) -> Any:
    _one_sequence(result)
    index = result._labels[0][0] if result._labels else None
    return np.arange(steps) if index is None else _plottable(index)


def _plottable(index: Any) -> Any:
    """Dates and numbers as they are; any other labels as row numbers."""
    index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
    return (
        index.tz_localize(None).to_numpy()
        if index.dtype.kind == "M"
        else index.to_numpy()
        if index.dtype.kind in "iuf"
        else np.arange(len(index))
    )


def _channel(y: Any, channel: int) -> np.ndarray:
    values = np.asarray(as_floats(y, "y"))
    return values.reshape(len(values), -1)[:, channel]


def _band(ax: Any, time: Any, mean: np.ndarray, sd: np.ndarray, level: float) -> Any:
    mean, width = np.where(np.isfinite(sd), mean, np.nan), ndtri((1 + level) / 2) * sd
    (line,) = ax.plot(time, mean, linewidth=1.2)
    ax.fill_between(time, mean - width, mean + width, color=line.get_color(), alpha=0.25, linewidth=0)
    return line


def _legend(ax: Any, handles: list[Any], names: Any) -> None:
    legend = ax.legend(handles, ["name"] * len(handles))
    for entry, name in zip(
        legend.get_texts(), names, strict=True
    ):  # set afterwards, or a name like "_x" would be dropped
        entry.set_text(_text(name))


def _text(name: Any) -> str:
    """The user's words, which matplotlib must not read as mathematics."""
    return str(name).replace("$", r"\$")
