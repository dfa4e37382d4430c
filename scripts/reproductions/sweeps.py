"""Kernwerk's own sweeps, from Python."""

from pathlib import Path

import pandas as pd

from kernwerk._cli import main


def sweep(folder: Path, *overrides: str, task: str = "train") -> pd.DataFrame:
    """`kernwerk TASK -m OVERRIDES out=FOLDER`, which skips finished jobs. Returns its sweep.csv."""
    if code := main([task, "-m", *overrides, f"out={folder}"]):
        raise SystemExit(code)
    return pd.read_csv(folder / "sweep.csv")
