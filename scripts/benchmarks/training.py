"""A whole rotated-MNIST run, beside a plain PyTorch loop that does the same with the textbook loss."""

import json
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn

from benchmarks.hsic import textbook
from benchmarks.timing import agree, median_seconds
from kernwerk._cli import main
from kernwerk_plugins.datasets import RotatedMNIST
from pages import Page, table


def plain(epochs: int, fused: bool) -> float:
    """The accuracy on the rotated images."""
    data = RotatedMNIST().load(0)
    assert data.source is not None
    assert data.target is not None
    torch.manual_seed(0)
    mean, scale = data.train.inputs.float().mean(), data.train.inputs.float().std()
    x, y = (data.train.inputs.flatten(1) - mean) / scale, nn.functional.one_hot(data.train.targets).float()
    layers = nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10)
    model = nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters(), lr=2.5e-4, fused=fused)
    for _ in range(epochs):
        for rows in torch.randperm(len(x)).split(32):
            inputs = x[rows]
            optimizer.zero_grad()
            textbook(inputs, y[rows] - model(inputs), (22.0, 1.0)).backward()
            optimizer.step()
    with torch.no_grad():
        offset = (y - model.eval()(x)).mean(0)
        hits = [
            (model((split.inputs.flatten(1) - mean) / scale) + offset).argmax(1) == split.targets
            for split in (data.source, data.target)
        ]
    return hits[1].float().mean().item()


def kernwerk(epochs: int) -> float:
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()), redirect_stderr(StringIO()) as errors:
        if main(["experiment=rotated_mnist", f"trainer.max_epochs={epochs}", f"out={folder}"]):
            raise SystemExit(errors.getvalue())
        return json.loads(Path(folder, "metrics.json").read_text())["target/accuracy"]


def run(page: Page, quick: bool) -> None:
    epochs, accuracy = 1 if quick else 7, dict[str, float]()
    runs = {
        "plain loop": lambda: plain(epochs, fused=False),
        "plain loop, fused Adam": lambda: plain(epochs, fused=True),
        "Kernwerk": lambda: kernwerk(epochs),
    }
    kernwerk(1)  # For the imports.
    work = {name: lambda name=name: accuracy.update({name: runs[name]()}) for name in runs}
    seconds = median_seconds(work, budget=0, least=1 if quick else 3)
    agree("Kernwerk's accuracy", accuracy["Kernwerk"], accuracy["plain loop"], 0.1)
    rows = [
        [name, each, f"{seconds['Kernwerk'] / each:.2f}", accuracy[name]] for name, each in seconds.items()
    ]
    page.put("training", table(["Run", "Seconds", "Kernwerk's time over it", "Rotated accuracy"], rows))
