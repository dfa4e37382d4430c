"""A whole rotated-MNIST run, beside a hand-written LightningModule with the textbook loss."""

import json
import logging
import warnings
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.hsic import textbook
from benchmarks.timing import agree, median_seconds
from kernwerk._cli import main
from kernwerk_plugins.datasets import RotatedMNIST
from pages import Page, table

_QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


class HandWritten(LightningModule):
    def __init__(self, fused: bool) -> None:
        super().__init__()
        hidden = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()
        self.model, self.fused = nn.Sequential(*hidden, nn.Dropout(), nn.Linear(256, 10)), fused

    def training_step(self, batch: list[Tensor]) -> Tensor:
        x, y = batch
        return textbook(x, y - self.model(x), (22.0, 1.0))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=2.5e-4, fused=self.fused)


def hand_written(epochs: int, fused: bool) -> float:
    """The accuracy on the rotated images."""
    data = RotatedMNIST().load(0)
    assert data.source is not None
    assert data.target is not None
    torch.manual_seed(0)
    mean, scale = data.train.inputs.float().mean(), data.train.inputs.float().std()
    x, y = (data.train.inputs.flatten(1) - mean) / scale, nn.functional.one_hot(data.train.targets).float()
    module = HandWritten(fused)
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        trainer = Trainer(accelerator="cpu", max_epochs=epochs, **dict.fromkeys(_QUIET, False))
        trainer.fit(module, DataLoader(TensorDataset(x, y), 32, shuffle=True))
    with torch.no_grad():
        model = module.model.eval()
        offset = (y - model(x)).mean(0)
        hits = [
            (model((split.inputs.flatten(1) - mean) / scale) + offset).argmax(1) == split.targets
            for split in (data.source, data.target)
        ]
    return hits[1].float().mean().item()


def kernwerk(epochs: int) -> float:
    words = ["experiment=rotated_mnist", "trainer.accelerator=cpu", f"trainer.max_epochs={epochs}"]
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
        if main([*words, f"out={folder}"]):
            raise SystemExit(errors.getvalue())
        return json.loads(Path(folder, "metrics.json").read_text())["target/accuracy"]


def run(page: Page, quick: bool) -> None:
    epochs, accuracy = 1 if quick else 7, dict[str, float]()
    runs = {
        "hand-written": lambda: hand_written(epochs, fused=False),
        "hand-written, fused Adam": lambda: hand_written(epochs, fused=True),
        "Kernwerk": lambda: kernwerk(epochs),
    }
    kernwerk(1)  # For the imports.
    work = {name: lambda name=name: accuracy.update({name: runs[name]()}) for name in runs}
    seconds = median_seconds(work, budget=0, least=1 if quick else 5)
    agree("Kernwerk's accuracy", accuracy["Kernwerk"], accuracy["hand-written"], 0.1)
    rows = [
        [name, each, f"{seconds['Kernwerk'] / each:.2f}", accuracy[name]] for name, each in seconds.items()
    ]
    page.put("training", table(["Run", "Seconds", "Kernwerk's time over it", "Rotated accuracy"], rows))
