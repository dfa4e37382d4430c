import pytest

from kernwerk_plugins.hsic import _autograd


def choose(back_end, monkeypatch):
    """Sizes choose the back end, and on the CPU none would bring Gaussian kernels to the tiles of a GPU."""
    monkeypatch.setattr(_autograd, "_repays_compiling", lambda *_: back_end == "fused")
    monkeypatch.setattr(_autograd, "is_small", lambda _: back_end == "whole")


@pytest.fixture(params=["fused", "whole", "tiles"])
def each_back_end(request, monkeypatch):
    choose(request.param, monkeypatch)


@pytest.fixture
def always_fused(monkeypatch):
    choose("fused", monkeypatch)
