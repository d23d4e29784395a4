"""Trend plus season on the weekly CO2 record, gaps and all."""

import pandas as pd

from jaxssm import datasets, fit, plot
from jaxssm.components import Seasonal, Trend

dates, ppm = datasets.co2()
co2 = pd.Series(ppm, dates, name="co2")

result = fit(Trend() + Seasonal(365.25 / 7), co2)
forecast = result.model.forecast(co2, 156)

print(result.summary())
print(forecast.to_frame().tail(3))
ax = plot.forecast(forecast, co2["1994":])
ax.set_ylabel("CO₂ at Mauna Loa, ppm")
ax.figure.savefig("co2_forecast.png", dpi=110)
