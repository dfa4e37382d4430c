"""Hooks that are defined in a notebook, and never installed."""

from types import ModuleType
from typing import Annotated, Literal

import pytest
import torch
from pydantic import Field

from kernwerk import Kernel, KernwerkError, build, hookimpl, register
from kernwerk.utils import validate_settings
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


pytestmark = pytest.mark.usefixtures("add_site")  # It forgets what a test has registered.


def test_an_edited_cell_replaces_its_component(kernwerk):
    notebook, x = ModuleType("__main__"), torch.ones(2, 1)
    for height in (1, 2):
        exec(CELL.format(height=height), vars(notebook))
        register(notebook)
        assert build("kernel", "flat")(x, x).tolist() == [[height] * 2] * 2
        assert f"height: {height}" in kernwerk("loss.input_kernel=flat --cfg job").out


def test_an_object_or_its_class_adds_a_loss_that_trains(kernwerk):
    calls = []

    class Counted(SquaredError):
        def forward(self, *arguments):
            calls.append(1)
            return super().forward(*arguments)

    class Hooks:
        @hookimpl
        def register_losses(self):
            return {"counted": Counted}

    class MoreHooks:
        @hookimpl
        def register_losses(self):
            return {"counted_too": Counted}

    register(Hooks())
    register(MoreHooks)
    assert type(build("loss", "counted_too")) is Counted
    finished = kernwerk(
        "data=synthetic data.n=64 data.features=3 model.width=4 loss=counted trainer.max_steps=2"
    )
    assert finished.metrics["solver/steps"] == 2
    assert len(calls) >= 2


class Power(Kernel):
    @validate_settings
    def __init__(
        self, p: Annotated[float, Field(ge=1, le=2)] = 1.0, route: Literal["exact", "low_rank"] = "exact"
    ) -> None:
        super().__init__()
        self.p = p

    def forward(self, x, z):
        return (-(torch.cdist(x, z) ** self.p)).exp()


@pytest.mark.parametrize(
    ("key", "value", "fault"),
    [
        ("p", 3, "is 3, but must be less than or equal to 2."),
        ("route", "exakt", "is 'exakt', but must be 'exact' or 'low_rank'. Did you mean 'exact'?"),
    ],
)
def test_annotations_refuse_a_setting_once_in_python_and_on_the_command_line(key, value, fault, kernwerk):
    module = ModuleType("cell")
    module.register_kernels = hookimpl(lambda: {"power": Power})
    register(module)
    assert build("kernel", {"_name_": "power", "p": "1.5"}).p == 1.5
    with pytest.raises(KernwerkError) as caught:
        Power(**{key: value})
    assert str(caught.value) == f"{key} {fault}"
    finished = kernwerk(f"loss.input_kernel=power loss.input_kernel.{key}={value}")
    assert finished.err == f"error: loss.input_kernel.{key} {fault}\n"


class Mine(SquaredError):
    pass


@pytest.mark.parametrize(
    ("hook", "offered", "message"),
    [
        ("register_losses", {"mine": Mine, "mse": Mine}, "kernwerk already has a loss 'mse'"),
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
    with pytest.raises(KernwerkError, match="Unknown loss 'mine'"):
        build("loss", "mine")
    assert type(build("loss", "mse")) is SquaredError
