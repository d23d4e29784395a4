"""Three public-domain series, as distributed with statsmodels."""

from importlib import resources
from typing import NamedTuple

import numpy as np

__all__ = ["Series", "co2", "gdp_growth", "nile"]


class Series(NamedTuple):
    """Values with their times. `pandas.Series(series.values, series.time)` gives a dated series."""

    time: np.ndarray
    values: np.ndarray


def nile() -> Series:
    """The Nile's annual flow at Aswan from 1871 to 1970, in 10⁸ m³ (Cobb, 1978). The times are years."""
    time, values = _read("nile.csv")
    return Series(time.astype(int), values)


def co2() -> Series:
    """Weekly CO₂ at Mauna Loa from 1958 to 2001, in ppm, with 59 gaps as NaN (Keeling and Whorf, 2004)."""
    time, values = _read("co2.csv")
    return Series(time.astype("datetime64[s]"), values)


def gdp_growth() -> Series:
    """The quarterly growth of US real GDP from 1959 to 2009, in per cent (Bureau of Economic Analysis, via FRED)."""
    time, values = _read("gdp.csv")
    return Series(time[1:].astype("datetime64[s]"), 100 * np.diff(np.log(values)))


def _read(name: str) -> tuple[np.ndarray, np.ndarray]:
    table = np.loadtxt(
        resources.files(__name__).joinpath(name).read_text().splitlines(), str, delimiter=",", skiprows=1
    )
    return table[:, 0], table[:, 1].astype(float)
