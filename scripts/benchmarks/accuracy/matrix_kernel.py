"""The matrix-kernel learner's accuracy on public data, from the folder that KERNWERK_DATA names:

.venv/bin/python scripts/benchmark_matrix_kernel.py [atp1d] [leaves]
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kernwerk import read_table
from kernwerk_plugins.datasets import Leaves
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor


def timed_fit(model: Any, x: Any, y: Any) -> float:
    started = time.perf_counter()
    model.fit(x, y)
    return time.perf_counter() - started


def row(*cells: object) -> None:
    print("| " + " | ".join(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)


def ridge() -> Any:
    return make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 5, 33), alpha_per_target=True))


def atp1d() -> None:
    table = read_table(Path(os.environ["KERNWERK_DATA"], "atp1d/atp1d.csv")).to_numpy()
    x, y = table[:, :-6], table[:, -6:]
    row("atp1d", "relative RMSE", "seconds a fit")
    for name, model in (("ridge", ridge()), ("default", MatrixKernelRegressor())):
        errors, seconds = [], []
        for train, test in KFold(10, shuffle=True, random_state=0).split(x):
            seconds.append(timed_fit(model, x[train], y[train]))
            ours, mean = (np.mean((p - y[test]) ** 2, 0) for p in (model.predict(x[test]), y[train].mean(0)))
            errors.append(np.sqrt(ours / mean))
        row(name, np.mean(errors), np.mean(seconds))


def leaves() -> None:
    views = {f"view {v}": range(64 * v, 64 * v + 64) for v in range(3)}
    average = {"kernels": "rbf", "learn_weights": False, "output_kernel": "identity"}
    row("leaves100", "accuracy", "by seed", "seconds a fit")
    for name, settings in (("average of three RBF views", average), ("default", {})):
        accuracies, seconds = [], []
        for data in (Leaves().load(seed) for seed in range(5)):
            model = MatrixKernelClassifier(groups=views, **settings)
            seconds.append(timed_fit(model, data.train.inputs, data.train.targets))
            accuracies.append(model.score(data.source.inputs, data.source.targets))
        row(name, np.mean(accuracies), ", ".join(f"{a:.3f}" for a in accuracies), np.mean(seconds))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (atp1d, leaves)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default all")
    for chosen in parser.parse_args().parts or parts:
        if chosen not in parts:
            parser.error(f"unknown part {chosen!r}")
        parts[chosen]()
        print()
