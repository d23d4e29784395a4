"""Parts of structural time series models, which add up with `+`."""

from jaxssm.models.arima import ARIMA
from jaxssm.models.components import Cycle, Level, Regression, Seasonal, Trend
from jaxssm.models.structural import Component, Noise, Structural

__all__ = ["ARIMA", "Component", "Cycle", "Level", "Noise", "Regression", "Seasonal", "Structural", "Trend"]
