"""Hooks that are defined in a notebook, and never installed."""

from types import ModuleType

import pytest
import torch

from kernwerk import KernwerkError, build, hookimpl, register
from kernwerk._registry import discovery
from kernwerk_plugins.losses import SquaredError

CELL = """
import kernwerk

class Flat(kernwerk.Kernel):
    def __init__(self, height: float = {height}):
        super().__init__()
        self.height = height

    def forward(self, x, z):
        return self.height + 0 * x @ z.T

@kernwerk.hookimpl
def register_kernels():
    return {{"flat": Flat}}
"""


@pytest.fixture(autouse=True)
def forgotten_afterwards(add_site, monkeypatch):
    monkeypatch.setattr(discovery, "_registered", {})


def test_an_edited_cell_replaces_its_component(kernwerk):
    notebook, x = ModuleType("__main__"), torch.ones(2, 1)
    for height in (1, 2):
        exec(CELL.format(height=height), vars(notebook))
        register(notebook)
        assert build("kernel", "flat")(x, x).tolist() == [[height] * 2] * 2
        assert f"height: {height}" in kernwerk("loss.input_kernel=flat --cfg job").out


@pytest.mark.parametrize("instance", [True, False])
def test_an_object_or_its_class_adds_a_loss_that_trains(instance, kernwerk):
    calls = []

    class Counted(SquaredError):
        def forward(self, *arguments):
            calls.append(1)
            return super().forward(*arguments)

    class Hooks:
        @hookimpl
        def register_losses(self):
            return {"counted": Counted}

    register(Hooks() if instance else Hooks)
    finished = kernwerk(
        "data=synthetic data.n=64 data.features=3 model.width=4 loss=counted trainer.max_steps=2"
    )
    assert finished.metrics["solver/steps"] == 2
    assert len(calls) >= 2


class Mine(SquaredError):
    pass


@pytest.mark.parametrize(
    ("hook", "offered", "message"),
    [
        ("register_losses", {"mine": Mine, "mse": Mine}, "kernwerk has a loss 'mse'"),
        ("register_losses", {"mine": Mine, "other": int}, "not a subclass of kernwerk.Loss"),
        ("register_loses", {"mine": Mine}, "register_loses"),
        ("register_losses", None, "@hookimpl"),
    ],
)
def test_a_refused_plugin_adds_nothing(hook, offered, message):
    module = ModuleType("cell")
    setattr(module, hook, hookimpl(lambda: offered))
    with pytest.raises(KernwerkError, match=message):
        register(module)
    assert "mine" not in discovery.components("loss")
    assert type(build("loss", "mse")) is SquaredError
