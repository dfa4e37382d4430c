"""The default matrix-kernel learner beside its controls, on public data."""

import time
import warnings
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kernwerk import read_table
from kernwerk_plugins.datasets import Leaves
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor
from pages import Page, table
from reproductions.public_data import data_file


def timed_fit(model: Any, x: Any, y: Any) -> float:
    started = time.perf_counter()
    model.fit(x, y)
    return time.perf_counter() - started


def atp1d(model: Any, folds: int) -> tuple[float, float]:
    """The relative RMSE over the first of ten folds, and the seconds of a fit."""
    values = read_table(data_file("atp1d/atp1d.csv")).to_numpy()
    x, y = values[:, :-6], values[:, -6:]
    errors, seconds = [], []
    for train, test in list(KFold(10, shuffle=True, random_state=0).split(x))[:folds]:
        seconds.append(timed_fit(model, x[train], y[train]))
        ours, mean = (np.mean((p - y[test]) ** 2, 0) for p in (model.predict(x[test]), y[train].mean(0)))
        errors.append(np.sqrt(ours / mean))
    return np.mean(errors), np.mean(seconds)


def leaves(settings: dict[str, Any], seeds: int) -> tuple[float, float]:
    """The accuracy, and the seconds of a fit."""
    views = {f"view {v}": range(64 * v, 64 * v + 64) for v in range(3)}
    accuracies, seconds = [], []
    for data in (Leaves().load(seed) for seed in range(seeds)):
        model = MatrixKernelClassifier(groups=views, **settings)
        seconds.append(timed_fit(model, data.train.inputs, data.train.targets))
        accuracies.append(model.score(data.source.inputs, data.source.targets))
    return np.mean(accuracies), np.mean(seconds)


def run(page: Page, quick: bool) -> None:
    warnings.filterwarnings("ignore", "Some targets lie far")
    folds, seeds = (1, 1) if quick else (10, 5)
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-3, 5, 33), alpha_per_target=True))
    average = {"kernels": "rbf", "learn_weights": False, "output_kernel": "identity"}
    rows = [
        ["atp1d", "relative RMSE", atp1d(ridge, folds)[0], *atp1d(MatrixKernelRegressor(), folds)],
        ["leaves", "accuracy", leaves(average, seeds)[0], *leaves({}, seeds)],
    ]
    page.put("matrix-kernel", table(["Data", "Metric", "Control", "Default", "Seconds a fit"], rows))
