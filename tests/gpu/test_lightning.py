"""Training through Lightning gives on a GPU what it gives on the CPU. Hydra is not needed."""

import pytest
import torch
from torch import nn

from kernwerk import Split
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
