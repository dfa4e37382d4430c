"""Training through Lightning gives on a GPU what it gives on the CPU. Hydra is not needed."""

from importlib.metadata import entry_points

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import TensorDataset

from kernwerk import Loss, Split, fit
from kernwerk_plugins.hsic import GroupHSICLoss, HSICLoss
from reference.devices import DEVICE, assert_near, needs_gpu, sample

lightning = pytest.importorskip("pytorch_lightning", reason="needs Lightning")

QUIET = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


def predictions(loss, accelerator, precision):
    from kernwerk.lightning import KernwerkDataModule, KernwerkModule

    x, y = (each.double() if precision == "64-true" else each for each in sample(160))
    rows = Split(x, y + 5, (x[:, 1] > 0).long())
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
    module = KernwerkModule(model, loss(), lambda parameters: torch.optim.SGD(parameters, lr=0.05))
    trainer = lightning.Trainer(
        accelerator=accelerator, devices=1, precision=precision, max_epochs=3, **QUIET
    )
    trainer.fit(module, KernwerkDataModule(rows[:128], rows[128:]))
    assert (trainer.strategy.root_device.type, trainer.global_step) == (accelerator, 12)
    return [module(x).detach() - 5]


@pytest.mark.parametrize("loss", [HSICLoss, GroupHSICLoss, nn.MSELoss])
def test_the_module(loss):
    assert_near(predictions(loss, DEVICE, "64-true"), predictions(loss, "cpu", "64-true"), 1e-9)


@needs_gpu
@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision(precision):
    assert_near(predictions(HSICLoss, DEVICE, precision), predictions(HSICLoss, "cpu", "32-true"), 0.05)


class NoFloat64(TorchDispatchMode):
    """The rule of Apple's GPUs."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            assert not result.is_cuda, func
        return result


class ResidualVariance(Loss):
    offset_free = spans_batch = True

    def forward(self, prediction, target, inputs):
        return (prediction - target).var()


def test_the_module_puts_no_float64_on_the_device():
    with NoFloat64():
        found = predictions(ResidualVariance, DEVICE, "32-true")
    assert_near(found, predictions(ResidualVariance, "cpu", "32-true"), 1e-4)


def test_a_fit_leaves_the_callers_random_numbers_alone():
    if not entry_points(group="kernwerk"):
        pytest.skip("needs an installed Kernwerk")
    data, drawn = TensorDataset(*sample(40)), []
    for accelerator in (None, "cpu", DEVICE):
        torch.manual_seed(5)
        if accelerator:
            fit(data, "linear", "mse", trainer={"accelerator": accelerator, "devices": 1, "max_steps": 2})
        drawn.append(torch.rand(3, device=DEVICE).tolist())
    assert drawn[0] == drawn[1] == drawn[2]
