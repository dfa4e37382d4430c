import numpy as np
import pytest

from kernwerk import KernwerkError, KernwerkWarning, Ranks
from kernwerk_plugins.granger import granger


def test_automatic_lags_stay_within_the_memory_and_given_ones_are_refused(monkeypatch):
    series = np.random.default_rng(0).normal(size=(300, 2))
    series[2:, 1] += series[:-2, 0]
    monkeypatch.setattr(Ranks, "free_memory", lambda *_: (7e5, 7e5))
    with pytest.warns(KernwerkWarning, match="Lags above 2 were not tried"):
        assert granger(series).edges.query("selected")[["cause", "effect"]].values.tolist() == [["x0", "x1"]]
    with pytest.raises(KernwerkError, match="2 nodes and 300 rows need about"):
        granger(series, lags=3)
