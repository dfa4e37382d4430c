"""The matrix-kernel learner's speed, scaling and accuracy. Run it on a quiet machine:

.venv/bin/python scripts/benchmark_matrix_kernel.py [solvers] [scaling] [atp1d] [leaves] [stocks]

The last three read the folder that KERNWERK_DATA names. `scaling` needs Linux, for peak memory.
"""

import argparse
import multiprocessing
import os
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LinearRegression, RidgeCV
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kernwerk import read_table
from kernwerk_plugins.datasets import Leaves, Stocks
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.matrix_kernel import MatrixKernelClassifier, MatrixKernelRegressor

GAMMAS = (0.1, 0.5, 2.5)
THIRTY_KERNELS = {"kernels": [RBF((2 * g) ** -0.5) for g in GAMMAS], "by": "column"}


def problem(rows: int, outputs: int, test_rows: int = 2000) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    mixing = random.normal(size=(4, outputs)) / 2
    x = random.normal(size=(rows + test_rows, 10))
    signals = np.c_[np.sin(2 * x[:, 0]), x[:, 1] ** 2 - 1, np.tanh(2 * x[:, 2]), np.abs(x[:, 0]) - 0.8]
    y = signals @ mixing + 0.7 * random.normal(size=(len(x), outputs))
    y -= y[:rows].mean(0)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def timed_fit(model: Any, x: Any, y: Any) -> float:
    started = time.perf_counter()
    model.fit(x, y)
    return time.perf_counter() - started


def row(*cells: object) -> None:
    print("| " + " | ".join(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)


def solvers() -> None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    x, y, x_test, y_test = problem(600, 40)
    grams, test_grams = (
        np.stack([np.exp(-g * (a[:, j, None] - x[:, j]) ** 2) for j in range(10) for g in GAMMAS])
        for a in (x, x_test)
    )
    common = {"kernels": "precomputed", "lam": 0.01, "tau": 40, "p": 1, "standardize": False}
    best = MatrixKernelRegressor(**common, tol=1e-5).fit(grams, y).objective_
    plain = {"accelerate": False, "prune": False, "tol": 1e-4, "max_iter": 250}
    candidates: dict[str, list[dict[str, Any]]] = {
        "default": [{}],
        "conjugate gradients, closed form": [{**plain, "ridge_step": "cg", "max_iter": 40}],
        # The slides leave the number of inner steps open, so theirs get the best of four.
        **{
            f"{name}, Hazan": [
                {**plain, "ridge_step": step, "output_step": "hazan", "hazan_steps": count}
                for count in (10, 20, 40, 80)
            ]
            for name, step in (("conjugate gradients", "cg"), ("eigensolver", "eigen"))
        },
    }
    row("solver", "seconds to 0.1%", "iterations", "test MSE", "weight on the three true inputs")
    for name, variants in candidates.items():
        results = []
        for settings in variants:
            model = MatrixKernelRegressor(**common, **settings)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Block descent did not converge")
                whole = timed_fit(model, grams, y)
            seconds = model.history_["seconds"] + whole - model.history_["seconds"][-1]  # Set-up counts.
            for first in np.flatnonzero(model.history_["objective"] <= 1.001 * best)[:1]:
                error = np.mean((model.predict(test_grams) - y_test) ** 2)
                results.append((seconds[first], first + 1, error, model.kernel_weights_[:9].sum()))
        row(name, *(min(results) if results else ["not reached"]))
    row("default, until it stops by itself", timed_fit(MatrixKernelRegressor(**common), grams, y))
    torch.set_num_threads(threads)


def fit_alone(rows: int, route: str, settings: dict[str, Any]) -> tuple[float, float, float]:
    x, y, x_test, y_test = problem(rows, 20)
    model = MatrixKernelRegressor(route=route, **settings)
    seconds = timed_fit(model, x, y)
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return seconds, peak, np.mean((model.predict(x_test) - y_test) ** 2)


def scaling() -> None:
    row("dictionary", "rows", "route", "seconds", "peak GB of the process", "test MSE")
    for name, settings in (("30 kernels", THIRTY_KERNELS), ("default", {})):
        for rows, route in ((3000, "exact"), (3000, "low_rank"), (10_000, "low_rank"), (100_000, "low_rank")):
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # A peak belongs to a process.
                row(name, rows, route, *pool.apply(fit_alone, (rows, route, settings)))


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


def stocks() -> None:
    data = Stocks().load(0)
    x, y, x_test, y_test = (t.numpy() for s in (data.train, data.target) for t in (s.inputs, s.targets))
    common = {"kernels": RBF(1.0), "by": "column", "bandwidths": np.geomspace(1, 64, 13)}
    models = {
        "least squares": LinearRegression(),
        "IKL": MatrixKernelRegressor(**common, output_kernel="identity"),
        "OKL": MatrixKernelRegressor(**common, learn_weights=False),
        "IOKL": MatrixKernelRegressor(**common),
    }
    row("stocks", "test MSE × 1000")
    row("training mean", 1000 * np.mean((y.mean(0) - y_test) ** 2))
    for name, model in models.items():
        row(name, 1000 * np.mean((model.fit(x, y).predict(x_test) - y_test) ** 2))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (solvers, scaling, atp1d, leaves, stocks)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default the first two")
    for chosen in parser.parse_args().parts or ["solvers", "scaling"]:
        if chosen not in parts:
            parser.error(f"unknown part {chosen!r}")
        parts[chosen]()
        print()
