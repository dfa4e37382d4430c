"""A pretrained ResNet-18 on ten Caltech101 classes, from the command line: accuracy, and peak memory."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from pages import Page, table
from reproductions.public_data import data_file
from reproductions.spread import with_spread

_COMMAND = (
    "train data=image_folder data.classes=10 model=torchvision model.name=resnet18 "
    "model.weights=timm/resnet18.a1_in1k trainer.accelerator=cpu"
)
_RUNS = {
    "linear probe alone": "loss=mse model.freeze=true solver.lr=1e-30 trainer.max_steps=1",
    "`cross_entropy`": "loss=cross_entropy",
    "`hsic`": "loss=hsic",
    "`hsic`, two ranks": "loss=hsic trainer.devices=2",
}


def train(folder: str, overrides: str) -> tuple[dict[str, float], float]:
    """The run's metrics, and its peak resident memory in megabytes. Linux only."""
    command = [sys.executable, "-m", "kernwerk", *f"{_COMMAND} {overrides} out=run overwrite=true".split()]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    return json.loads(Path(folder, "run/metrics.json").read_text()), usage.ru_maxrss * 1024 / 1e6


def run(page: Page, quick: bool) -> None:
    size, epochs, seeds = (32, 1, 1) if quick else (128, 5, 3)
    with TemporaryDirectory() as folder, zipfile.ZipFile(data_file("caltech101/caltech101.zip")) as archive:
        archive.extractall(folder)
        shared = f"data.path=train data.test_path=test data.size={size} trainer.max_epochs={epochs}"
        rows = []
        for name, overrides in _RUNS.items():
            found = [train(folder, f"{shared} {overrides} seed={seed}")[0] for seed in range(seeds)]
            rows.append([name, with_spread(pd.DataFrame(found)["target/accuracy"], 3)])
            print(*rows[-1], flush=True)
        page.put("fine-tuning", table(["Loss", "Accuracy"], rows))

        peaks = {}
        for copies in (1, 10):
            for source in sorted(Path(folder, "train").iterdir())[:10]:
                for copy in range(copies):
                    shutil.copytree(source, Path(folder, f"x{copies}", source.name, str(copy)))
            metrics, peak = train(folder, f"data.path=x{copies} data.size={size} trainer.max_epochs=1")
            peaks[metrics["train/rows"] + metrics["validation/rows"]] = peak
        least = next(iter(peaks.values()))
        rows = [[f"{count:,}", peak, f"{peak / least:.2f}"] for count, peak in peaks.items()]
        page.put("image-memory", table(["Images", "MB", "Ratio"], rows))
