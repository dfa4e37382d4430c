"""Whole runs: rotated MNIST beside a hand-written LightningModule, and `compare` beside fits made singly."""

import json
import logging
import subprocess
import sys
import time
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
from pages import DOCS, Page, table
from reproductions.public_data import data_file

_QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
# Any such key makes `compare` fit one model at a time, and this value changes nothing else.
_UNSTACKED = "trainer.accumulate_grad_batches=1"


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


def compare(*words: str) -> tuple[float, dict[str, float]]:
    """The seconds of the whole command in a new process, and its metrics."""
    with TemporaryDirectory() as folder:
        command, start = (
            [sys.executable, "-m", "kernwerk", "compare", *words, f"out={folder}"],
            time.perf_counter(),
        )
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
        if finished.returncode:
            raise SystemExit(finished.stderr)
        return time.perf_counter() - start, json.loads(Path(folder, "metrics.json").read_text())


def run(page: Page, quick: bool) -> None:
    time_training(page, quick)
    time_compare(page, quick)


def time_compare(page: Page, quick: bool) -> None:
    power = f"data.path={DOCS.parent / 'examples/tables/power.csv'}"
    cases = {"`power.csv`, linear": [power, "data.target=load", "data.group=date", "model=linear"]}
    if quick:
        cases["`power.csv`, linear"] += ["trainer.max_steps=5", "baselines=[]", "trainer.devices=1"]
    else:
        ozone = f"data.path={data_file('shifts/beijing_ozone.csv.gz')}"
        cases["ozone, MLP"] = [ozone, "data.target=target", "data.group=group"]
    rows = []
    for name, words in cases.items():
        (seconds, stacked), (slower, single) = compare(*words), compare(*words, _UNSTACKED)
        errors = [[each[f"{method}/error"] for method in ("mse", "hsic")] for each in (stacked, single)]
        agree(f"The error of the stacked fits on {name}", errors[0], errors[1], 0.02)
        rows.append([name, stacked["compare/fits"], seconds, slower, errors[0][1], errors[1][1]])
    header = ["Table and model", "Fits", "Seconds", "One at a time", "Error under HSIC", "One at a time"]
    page.put("compare", table(header, rows))


def time_training(page: Page, quick: bool) -> None:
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
