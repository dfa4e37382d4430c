import pytest

from kernwerk_plugins.hsic._backends.tiled import tiled_hsic


@pytest.fixture(params=["fused", "tiles"])
def each_back_end(request, monkeypatch):
    """Two Gaussian kernels also on the torch tiles, which serve them on a GPU."""
    if request.param == "tiles":
        monkeypatch.setattr("kernwerk_plugins.hsic._backends.cpu.statistic.numba_hsic", tiled_hsic)
