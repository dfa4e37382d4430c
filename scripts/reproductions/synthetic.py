"""Greenfeld and Shalit's Figure 1: ridge and HSIC regression, from Gaussian inputs to uniform ones.

Thousands of small fits are needed, and a run folder costs more than one of them. So they go through
`kernwerk.fit` with the settings of `experiment=synthetic`, and only their scores are kept.
"""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Memory

from kernwerk import Data, KernwerkWarning, Predictor, Split, fit
from kernwerk._config.composition import compose, resolve_config
from kernwerk._config.schemas import store_schemas
from kernwerk.report import Lines
from kernwerk_plugins.datasets import Synthetic
from pages import Page, table
from reproductions.spread import with_spread
from reproductions.sweeps import sweep

#: Data sets for each noise and size. The paper has 20.
REPEATS = 2

_NOISES = ["gaussian", "laplace", "exponential"]
_SIZES = [2**power for power in range(5, 14)]
_PAPERS_GRID = [15, 12, 10, 5, 1, 0.1, 0.01, 1e-3, 1e-4, 1e-5, 1e-6, 0]
_NARROW, _WIDE = "Ridge, paper's grid", "Ridge, wide grid"
# Each method's overrides, the solver's name for the penalty, and its values.
_METHODS = {
    _NARROW: ("solver=least_squares", "alpha", _PAPERS_GRID),
    _WIDE: ("solver=least_squares", "alpha", [1000, 300, 100, 30, *_PAPERS_GRID]),
    # A falling rate that starts high, in place of the paper's low one, needs a tenth of the steps.
    "HSIC": ("solver.lr=0.003 solver.schedule=linear", "weight_decay", [1, 0.1, 0.01, 1e-3, 1e-4]),
}
_LEAST_STEPS, _LEAST_EPOCHS = 250, 4
_CHECKED_SIZE = 1024


def run(page: Page, folder: Path, quick: bool) -> pd.DataFrame:
    scores = _measure(folder, quick)
    errors = scores[["source", "target"]].unstack("method")
    errors = errors.reindex(scores.index.unique("noise"), level="noise")  # Not alphabetical.
    columns = [*product(["source", "target"], _METHODS)]
    rows = [
        [noise, str(n), *(with_spread(each[column], 3) for column in columns)]
        for noise in errors.index.unique("noise")
        for n, each in errors.loc[noise].groupby("n")
    ]
    page.put("synthetic-table", table(["Noise", "n", *(f"{m}: {split}" for split, m in columns)], rows))
    page.put("synthetic-changes", _changes(errors["target"]))
    page.put("synthetic-figures", _figures(page, errors))
    page.put("synthetic-rate", _at_the_papers_rate(folder, scores.xs(_CHECKED_SIZE, level="n"), quick))
    return scores


def _measure(folder: Path, quick: bool) -> pd.DataFrame:
    """The chosen penalty and the test errors, by noise, size, seed and method."""
    store_schemas()
    configs = {method: _config(overrides) for method, (overrides, *_) in _METHODS.items()}
    tuned = Memory(folder, verbose=0).cache(_tuned)
    cases = (
        product([0], ["exponential"], [_CHECKED_SIZE]) if quick else product(range(REPEATS), _NOISES, _SIZES)
    )
    rows = []
    for seed, noise, n in cases:
        print(f"seed={seed} data.noise={noise} data.n={n}", flush=True)
        for method, (_, key, grid) in _METHODS.items():
            steps = max(_LEAST_STEPS, _LEAST_EPOCHS * n // 32) if method == "HSIC" else None
            config = configs[method] | {"seed": seed, "trainer": {"max_steps": steps}}
            case = {"noise": noise, "n": n, "seed": seed, "method": method}
            rows.append(case | tuned(noise, n, config, key, grid))
    return pd.DataFrame(rows).set_index(["noise", "n", "seed", "method"])


def _config(overrides: str) -> dict[str, Any]:
    words = ["experiment=synthetic", *overrides.split()]
    config = resolve_config("train", compose("train", words), words)
    return {key: config[key] for key in ("model", "loss", "solver")}


def _tuned(noise: str, n: int, config: dict[str, Any], key: str, grid: Sequence[float]) -> dict[str, float]:
    """Choose the penalty on a tenth of the training rows, then train on all of them."""

    def trained(data: Data, penalty: float) -> Predictor:
        with warnings.catch_warnings(action="ignore", category=KernwerkWarning):  # K is the identity here.
            return fit(data, **config | {"solver": config["solver"] | {key: float(penalty)}})

    data = Synthetic(noise, n).load(config["seed"])
    train, validation = data.train.hold_out(0.1, config["seed"])
    without_tests = Data(data.shape, train)
    penalty = min(grid, key=lambda penalty: _mse(trained(without_tests, penalty), validation))
    model = trained(replace(without_tests, train=data.train), penalty)
    return {"penalty": penalty, "source": _mse(model, data.source), "target": _mse(model, data.target)}


def _mse(model: Predictor, rows: Split) -> float:
    return float(np.square(model.predict(rows.inputs) - rows.targets.numpy()[:, 0]).mean())


def _changes(target: pd.DataFrame) -> str:
    """HSIC against each ridge on the same data sets, for three sizes at a time."""
    rows = []
    for noise, start in product(target.index.unique("noise"), range(0, len(_SIZES), 3)):
        sizes = _SIZES[start : start + 3]
        each = target.query(f"noise == {noise!r} and n in {sizes}")
        if len(each):
            changes = [100 * (each["HSIC"] / each[ridge] - 1) for ridge in (_NARROW, _WIDE)]
            cells = [text for c in changes for text in (with_spread(c, 1), f"{(c < 0).sum()} of {len(c)}")]
            rows.append([noise, f"{sizes[0]} to {sizes[-1]}", *cells])
    return table(
        ["Noise", "n", "Against the paper's grid, %", "Wins", "Against the wide grid, %", "Wins"], rows
    )


def _figures(page: Page, errors: pd.DataFrame) -> str:
    rows = []
    for noise in errors.index.unique("noise"):
        means, cells = errors.loc[noise].groupby("n").mean(), []
        for split in ("source", "target"):
            curves = {method: ([*means.index], [*means[split, method]]) for method in _METHODS}
            title = f"{split.capitalize()} error under {noise} noise"
            lines = Lines(title, "training rows", f"{split} MSE, {noise} noise", curves, log_x=True)
            cells.append(page.figure(f"synthetic-{noise}-{split}", lines))
        rows.append(cells)
    return table(["Source", "Target"], rows)


def _at_the_papers_rate(folder: Path, scores: pd.DataFrame, quick: bool) -> str:
    """Whether the short schedule matters: `experiment=synthetic` as it stands, with the same penalties."""
    slow = {}
    for (noise, seed), penalty in scores.xs("HSIC", level="method")["penalty"].items():
        case = f"data.noise={noise} data.n={_CHECKED_SIZE} seed={seed} solver.weight_decay={penalty}".split()
        steps = ["trainer.max_steps=100"] if quick else []
        jobs = sweep(folder / f"{noise}-{seed}-{penalty}", "experiment=synthetic", *case, *steps)
        slow[noise, seed] = jobs["target/mse"].iloc[-1]
    target = scores["target"].unstack("method")[[*_METHODS]].assign(slow=pd.Series(slow))
    rows = [
        [noise, *(with_spread(values, 3) for _, values in target.loc[noise].items())]
        for noise in scores.index.unique("noise")
    ]
    return table(["Noise", *_METHODS, "HSIC at the paper's rate"], rows)
