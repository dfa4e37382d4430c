"""Greenfeld and Shalit's Table 1: linear models of bike rentals, each tested on a season it never saw."""

from pathlib import Path

import numpy as np
import pandas as pd

import kernwerk
from kernwerk.report import Intervals
from kernwerk_plugins.datasets import Bike
from pages import Page, table
from reproductions.spread import with_spread
from reproductions.sweeps import sweep

#: Subsamples of the training rows. The paper has 100.
REPEATS = 2

_HOLDOUT = 0.2
_FOLD = ["data.year", "data.season"]
_SCORES = {"variance": "target/residual_variance", "MSE": "target/mse"}
_CONTROL = "Squared error, same schedule"
# Each method's folder, and its overrides.
_METHODS = {
    "OLS": ("ols", "solver=least_squares"),
    "Anchor, γ=0": ("anchor-0", "solver=anchor solver.gamma=0 data.grouped=true"),
    "Anchor, γ=4": ("anchor-4", "solver=anchor solver.gamma=4 data.grouped=true"),
    "HSIC": ("hsic", "loss=hsic"),
    _CONTROL: ("mse", "loss=mse"),
}
_ORDER = ["OLS", "Anchor, γ=0", "Anchor, γ=4", "Surgery", "HSIC", _CONTROL]
PAPER = pd.DataFrame(
    [
        [15.49, 15.49, 15.51, 16.02],
        [23.13, 23.14, 23.76, 22.97],
        [28.06, 28.01, 28.15, 27.91],
        [23.79, 23.79, 25.66, 23.66],
        [29.88, 29.87, 30.70, 30.70],
        [39.09, 39.14, 39.26, 38.93],
        [41.71, 41.59, 41.84, 40.86],
        [38.71, 38.69, 40.36, 38.60],
    ],
    index=pd.MultiIndex.from_product([[1, 2], [1, 2, 3, 4]], names=_FOLD),
    columns=["OLS", "Anchor", "Surgery", "HSIC"],
)


def run(page: Page, folder: Path, quick: bool) -> pd.DataFrame:
    scores = _measure(folder, quick)
    variance, mse = (scores[key].unstack("method")[_ORDER] for key in _SCORES.values())
    page.put("bike-paper", table(["Held out", *PAPER], _rows(PAPER)))
    page.put("bike-variance", table(["Held out", *_ORDER], _rows(variance)))
    page.put("bike-mse", table(["Held out", *_ORDER], _rows(mse)))
    page.put("bike-figure", page.figure("bike", _against_ols(variance)))
    return scores


def _measure(folder: Path, quick: bool) -> pd.DataFrame:
    """The target scores by method, year, season and seed."""
    repeats = 1 if quick else REPEATS
    size = "data.year=1 data.season=4" if quick else "data.year=1,2 data.season=1,2,3,4"
    shared = f"experiment=bike data.holdout={_HOLDOUT} seed=range({repeats}) {size}".split()
    if quick:
        shared.append("trainer.max_steps=1000")
    jobs = {
        method: sweep(folder / name, *shared, *overrides.split()).query(f"seed < {repeats}")
        for method, (name, overrides) in _METHODS.items()
    }
    jobs["Surgery"] = pd.DataFrame([_surgery(folder / "ols", job) for _, job in jobs["OLS"].iterrows()])
    indexed = {method: each.set_index([*_FOLD, "seed"])[[*_SCORES.values()]] for method, each in jobs.items()}
    return pd.concat(indexed, names=["method"])


def _surgery(folder: Path, job: pd.Series) -> dict[str, float]:
    """This OLS job's scores with temp, the first input, replaced by its regression on hum and windspeed."""
    data = Bike(job["data.year"], job["data.season"], _HOLDOUT).load(job["seed"])
    train, inputs = data.train.inputs.numpy(), data.target.inputs.numpy().copy()
    slopes = np.linalg.lstsq(np.c_[train[:, 2:], np.ones(len(train))], train[:, 0], rcond=None)[0]
    inputs[:, 0] = inputs[:, 2:] @ slopes[:-1] + slopes[-1]
    residuals = data.target.targets.numpy()[:, 0] - kernwerk.load(folder / str(job["job"])).predict(inputs)
    return {**job, _SCORES["variance"]: residuals.var(), _SCORES["MSE"]: np.square(residuals).mean()}


def _rows(scores: pd.DataFrame) -> list[list[str]]:
    """One for each fold, and one for the mean over the folds. The spread is over the seeds."""
    rows = {_label(*fold): each for fold, each in scores.groupby(_FOLD)}
    rows["Mean"] = (
        scores.groupby("seed").mean() if "seed" in scores.index.names else scores.mean().to_frame().T
    )
    return [[label, *(with_spread(each[method], 2) for method in each)] for label, each in rows.items()]


def _against_ols(variance: pd.DataFrame) -> Intervals:
    values = {}
    for fold, each in variance.groupby(_FOLD):
        for name, change in {
            "paper's HSIC": PAPER.loc[[fold], "HSIC"] - PAPER.loc[[fold], "OLS"],
            "HSIC": each["HSIC"] - each["OLS"],
            "squared error": each[_CONTROL] - each["OLS"],
        }.items():
            values[f"{_label(*fold)}: {name}"] = (change.mean(), change.min(), change.max())
    return Intervals("Residual variance against OLS", "target variance minus that of OLS", values)


def _label(year: int, season: int) -> str:
    return f"Year {year}, season {season}"
