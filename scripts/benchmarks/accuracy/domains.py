"""The losses for domain generalisation under `compare`, on MNIST in six rotations."""

from contextlib import chdir
from tempfile import TemporaryDirectory
from typing import cast

import pandas as pd
import torch
from torch import nn
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2.functional import rotate

from kernwerk import Data, Split
from kernwerk._cli import main
from kernwerk_plugins.datasets import RotatedMNIST
from pages import Page, table

ANGLES = (0, 15, 30, 45, 60, 75)
COMMAND = (
    f"compare data._target_={__name__}.rotations model._target_={__name__}.network stack=false seeds=3 "
    "losses=[group_hsic,coral,mmd,irm,vrex] solver.batch_size=128 solver.lr=0.005 trainer.devices=1 out=run"
)


def rotations(images: int) -> Data:
    """Each domain has so many images of its own, from MNIST's training set."""
    upright = RotatedMNIST(images * len(ANGLES)).load(0)
    digits = cast(Split, upright.train)
    parts = zip(digits.inputs.float().split(images), ANGLES, strict=True)
    inputs = torch.cat([rotate(part, angle, InterpolationMode.BILINEAR) for part, angle in parts])
    train = Split(inputs, digits.targets, torch.arange(len(inputs)) // images)
    names = tuple(f"{angle}°" for angle in ANGLES)
    return Data(upright.shape, train, group_names=("angle", names), continuous_groups=False)


def network() -> nn.Module:
    convolutions = nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()
    return nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(800, 64), nn.ReLU(), nn.Linear(64, 10))


def run(page: Page, quick: bool) -> None:
    size = "data.images=40 trainer.max_steps=2 seeds=2" if quick else "data.images=2000 trainer.max_steps=400"
    with TemporaryDirectory() as folder, chdir(folder):
        if main([*COMMAND.split(), *size.split()]):
            raise SystemExit(1)
        found = pd.read_csv("run/comparison.csv")
    margins = 100 * found["seed_spread"] / found["seeds"] ** 0.5
    found["cell"] = [f"{a:.1f} ± {b:.1f}" for a, b in zip(100 * (1 - found["error"]), margins, strict=True)]
    rows = []
    for method, own in found.groupby("method", sort=False):
        mean, worst, groups = own.iloc[0], own.iloc[1], own.iloc[2:]
        value, high, low = -100 * mean[["difference", "difference_low", "difference_high"]]
        gain = f"{value:+.1f} ({low:+.1f} to {high:+.1f})" if rows else "the control"
        rows.append([f"`{method}`", *groups["cell"], mean["cell"], worst["cell"], gain])
    page.put("domains", table(["loss", *groups["group"], "average", "worst", "gain (95% interval)"], rows))
    chosen = found[found["scope"] == "group"].groupby("method", sort=False)["setting"]
    values = chosen.agg(lambda own: ", ".join(each.partition("=")[2] for each in own))
    rows = [
        [f"`{method}`", chosen.first()[method].partition("=")[0], each] for method, each in values.items()
    ]
    page.put("domains-settings", table(["loss", "setting", "values chosen, from 0° to 75°"], rows))
