"""Each plot draws what it was given."""

import matplotlib
import numpy as np
import pandas as pd
import pytest
from helpers import close, unit_gaussian

from jaxssm import HMM, datasets, fit, plot
from jaxssm.components import Level

matplotlib.use("Agg")
NILE = pd.Series(datasets.nile().values, pd.period_range("1871", periods=100, freq="Y"))
REGIMES = HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], unit_gaussian([0, 9]))


@pytest.fixture(autouse=True)
def _render_and_close():
    yield
    for number in matplotlib.pyplot.get_fignums():
        matplotlib.pyplot.figure(number).canvas.draw()
    matplotlib.pyplot.close("all")


def test_plots_of_a_linear_model():
    result = fit(Level(), NILE)
    model, (_, ax) = result.model, matplotlib.pyplot.subplots()
    assert plot.states(model.smooth(NILE), ax) is ax
    close(ax.lines[0].get_ydata(), model.smooth(NILE).mean[:, 0])
    assert ax.lines[0].get_xdata()[0] == np.datetime64("1871")
    assert [ax.get_ylabel() for ax in plot.components(model.decompose(NILE))] == ["level", "noise"]
    assert plot.forecast(model.forecast(NILE, 5), NILE[-20:]).lines[1].get_xdata()[0] == np.datetime64("1971")
    assert plot.forecast(model.forecast(NILE.to_numpy(), 5), NILE[-20:]).lines[0].get_xdata()[0] == 80
    close(plot.learning_curve(result).lines[0].get_ydata(), result.history)
    assert len(plot.residuals(model.innovations(NILE))[1].lines[0].get_ydata()) == 99


def test_plots_of_an_hmm_keep_names_as_text():
    y, names = [0, 0, 9, 9, 0, 9], [r"$\broken{ and $5", "_hidden"]
    ax = plot.regimes(REGIMES.viterbi(y), y, names=names)
    assert [len(shading.get_paths()) for shading in ax.collections] == [2, 2]
    assert [text.get_text().replace(r"\$", "$") for text in ax.get_legend().get_texts()] == names
    assert [text.get_text() for text in plot.transition_matrix(REGIMES, names=names).texts] == [
        "0.90",
        "0.10",
        "0.20",
        "0.80",
    ]
    with pytest.raises(ValueError, match=r"result\[i\]"):
        plot.regimes(REGIMES.viterbi([np.zeros(3), np.zeros(2)]), y)
