"""pandas objects on the way in and out.

This module is imported only once the caller has passed one or asked for one.
"""

from typing import Any

import numpy as np
import pandas as pd

JITTER = 0.11  # share of a step by which dates may be uneven; enough for months of 28 to 31 days


def values(data: Any, name: str) -> np.ndarray:
    """Floats, with NaN for missing entries. Categories that are not numbers give their codes."""
    if isinstance(data, pd.DataFrame):
        columns = [values(column, f"column {label!r} of {name}") for label, column in data.items()]
        return np.stack(columns).T if columns else np.empty((len(data), 0))
    series = pd.Series(data)
    if isinstance(series.dtype, pd.CategoricalDtype):
        numeric = pd.api.types.is_numeric_dtype(series.cat.categories)
        series = series.astype(float) if numeric else series.cat.codes.where(series.notna())
    kind = pd.api.types.infer_dtype(series.dropna())
    if kind not in ("floating", "integer", "mixed-integer-float", "decimal", "boolean", "empty"):
        advice = (
            "Move dates to the index" if "date" in kind or kind == "period" else "For symbols use .astype('category')"
        )
        raise ValueError(
            f"{name} holds {'text' if kind == 'string' else kind + ' values'}, but must hold numbers. {advice}"
        )
    narrow = str(series.dtype).lower() in ("float32", "float16") and not isinstance(data.dtype, pd.CategoricalDtype)
    return series.to_numpy(np.float32 if narrow else np.float64, na_value=np.nan)


def labels(data: Any) -> tuple[Any, Any]:
    """The index and the column names."""
    if isinstance(data, pd.DataFrame):
        return data.index, data.columns
    return getattr(data, "index", None), None if getattr(data, "name", None) is None else pd.Index([data.name])


def check_alike(items: list[Any], name: str) -> None:
    """Sequences must agree on what each column and each code means."""

    def meaning(data: Any) -> list[Any]:
        columns = data.items() if isinstance(data, pd.DataFrame) else [(None, data)]
        return [(label, *column.dtype.categories) if _is_coded(column) else label for label, column in columns]

    for number, data in enumerate(items[1:], 1):
        if meaning(data) != meaning(items[0]):
            raise ValueError(
                f"{name}[{number}] has the columns and categories {meaning(data)}, "
                f"but {name}[0] has {meaning(items[0])}. "
                "Give all sequences the same ones, in the same order"
            )


def _is_coded(column: Any) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype) and not pd.api.types.is_numeric_dtype(column.dtype.categories)


def check_dates(index: Any, name: str, evenly_spaced: bool) -> None:
    """Refuse dates that would be taken for something they are not: consecutive steps."""
    index = _as_dates(index)
    if index is None:
        return
    if index.hasnans:
        raise ValueError(f"the index of {name} has a missing date at row {index.isna().argmax()}")
    if not index.is_monotonic_increasing:
        raise ValueError(f"the dates of {name} are not sorted. Use .sort_index()")
    if not evenly_spaced:
        return
    if index.has_duplicates:
        raise ValueError(f"{name} has the duplicated date {index[index.duplicated()][0]}. Keep one row for each date")
    if len(index) < 3 or (not isinstance(index, pd.PeriodIndex) and _frequency(index) is not None):
        return
    steps = np.diff(index.asi8)
    if (uneven := steps > (1 + JITTER) * (index.freq.n if isinstance(index, pd.PeriodIndex) else steps.min())).any():
        row = np.argmax(uneven & (steps > (1 + JITTER) * np.median(steps))) or np.argmax(uneven)
        raise ValueError(
            f"the dates of {name} are not evenly spaced: they skip from {index[row]} to {index[row + 1]}. "
            "Use .asfreq() or "
            ".reindex() to add the missing rows as gaps, or .reset_index(drop=True) to take each row as one step"
        )


def _as_dates(index: Any) -> Any:
    if isinstance(index, pd.DatetimeIndex | pd.PeriodIndex | pd.TimedeltaIndex):
        return index
    if index is None or index.inferred_type not in ("date", "datetime", "string"):
        return None
    if index.inferred_type == "string" and not index.str.match(r"\d{4}-\d\d").all():
        return None
    return pd.to_datetime(
        index, format="ISO8601" if index.inferred_type == "string" else None, utc=True, errors="coerce"
    )


def continuation(index: Any, start: int, steps: int) -> Any:
    """The `steps` labels that follow a regular index. After any other, the row numbers from `start`."""
    if isinstance(index, pd.PeriodIndex):
        return pd.period_range(index[-1] + 1, periods=steps, name=index.name)
    if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) and (step := _frequency(index)) is not None:
        return type(index)([index[-1] + step * (ahead + 1) for ahead in range(steps)], name=index.name)
    if (
        index is not None
        and pd.api.types.is_integer_dtype(index)
        and len(strides := np.unique(np.diff(index))) == 1
        and strides[0]
    ):
        return pd.Index(index[-1] + strides[0] * np.arange(1, steps + 1), name=index.name)
    return pd.RangeIndex(start, start + steps)


def _frequency(index: Any) -> Any:
    if (frequency := index.freq or type(index)(index, freq="infer").freq) is not None:
        return frequency
    if isinstance(index, pd.DatetimeIndex) and index.day.nunique() == 1:
        months = np.unique(np.diff(12 * index.year + index.month))
        if len(months) == 1 and months[0] > 0:
            return pd.DateOffset(months=int(months[0]))
    return None


def to_frame(fields: dict[str, tuple[np.ndarray, Any]], index: Any) -> pd.DataFrame:
    """One column group for each field, given with its column names or None. A lone field needs no group."""
    frames = {}
    for name, (array, columns) in fields.items():
        array = np.asarray(array).reshape(len(array), -1)
        named = columns is not None and len(columns) == array.shape[1]
        frames[name] = pd.DataFrame(array, index=index, columns=columns if named else None)
    return frames.popitem()[1] if len(frames) == 1 else pd.concat(frames, axis=1)


def stack(frames: list[pd.DataFrame]) -> pd.DataFrame:
    return pd.concat(frames, keys=range(len(frames)), names=["sequence"])
