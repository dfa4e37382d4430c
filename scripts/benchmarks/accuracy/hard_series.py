"""False edges of `granger` on series that mislead a plain test, and its power on short ones."""

import multiprocessing
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.signal import lfilter

from benchmarks.accuracy.known_graphs import var
from kernwerk_plugins.granger import granger
from pages import Page, table

Random = np.random.Generator


def slow(random: Random, steps: int, memory: float = 0.5) -> np.ndarray:
    return lfilter([1], [1, -memory], random.normal(size=(steps + 50, 5)), axis=0)[50:]


def sine(random: Random, steps: int, period: float, amplitude: float) -> np.ndarray:
    return amplitude * np.sin(2 * np.pi * (np.arange(steps)[:, None] / period + random.uniform(size=5)))


def shared_volatility(random: Random) -> np.ndarray:
    return lfilter(
        [1], [1, -0.5], slow(random, 300, 0) * np.exp(0.2 * slow(random, 300, 0.95)[:, :1]), axis=0
    )


NULLS: dict[str, Callable[[Random], np.ndarray]] = {
    "plain": lambda r: slow(r, 300),
    "50 steps": lambda r: slow(r, 50),
    "four white Poisson(0.02) series, 1,000 steps": lambda r: r.poisson(0.02, (1000, 4)),
    "four series of events at a rate of 3%, 500 steps": lambda r: r.uniform(size=(500, 4)) < 0.03,
    "a sine of period 12 and amplitude 0.9": lambda r: slow(r, 300) + sine(r, 300, 12, 0.9),
    "a sine of period 365 and amplitude 1.5, 730 steps": lambda r: slow(r, 730) + sine(r, 730, 365, 1.5),
    "a shared level shift of 2": lambda r: slow(r, 300) + 2 * (np.arange(300)[:, None] >= 150),
    "a shared trend of 3 in all": lambda r: slow(r, 300) + np.linspace(0, 3, 300)[:, None],
    "noise whose size all share": shared_volatility,
    "random walks": lambda r: slow(r, 300, 1),
    "running totals of random walks": lambda r: slow(r, 300, 1).cumsum(0),
}


#: The rows, and the weight and the lag of both links. The F test finds about two of three.
SHORT = [(50, 0.4, 1), (100, 0.28, 1), (200, 0.2, 1), (100, 0.35, 2)]


def short_chain(random: Random, steps: int, weight: float, lag: int) -> np.ndarray:
    x = random.normal(size=(steps + 50, 5))
    for t in range(lag, len(x)):
        x[t] += 0.5 * x[t - 1] + weight * np.r_[0, x[t - lag, :2], 0, 0]
    return x[50:]


def matrices(x: np.ndarray, *columns: str, **settings: Any) -> list[np.ndarray]:
    """These columns of Kernwerk's edges, each as (causes, effects)."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    result = granger(x, **settings)
    names = result.nodes["node"]
    wide = (result.edges.pivot(index="cause", columns="effect", values=column) for column in columns)
    return [each.loc[names, names].to_numpy(float, na_value=0) > 0 for each in wide]


def null_graphs(case: str, seed: int) -> list[np.ndarray]:
    x = np.asarray(NULLS[case](np.random.default_rng([seed, [*NULLS].index(case)])), float)
    return [*matrices(x, "selected", "significant"), var(x[None], 1)[1]]


def short_graphs(steps: int, weight: float, lag: int, seed: int) -> list[np.ndarray]:
    x = short_chain(np.random.default_rng([seed, steps]), steps, weight, lag)
    chosen = matrices(x, "selected")
    return [*chosen, *(matrices(x, "selected", lags=lag) if lag > 1 else chosen), var(x[None], lag)[1]]


def run(page: Page, quick: bool) -> None:
    seeds, nulls, powers = range(2 if quick else 200), [], []
    with multiprocessing.get_context("spawn").Pool() as pool:
        for case in NULLS:
            found = np.array(pool.starmap(null_graphs, [(case, seed) for seed in seeds]))
            nulls.append([case, *(f"{share:.1%}" for share in found.any((2, 3)).mean(0))])
        for case in SHORT:
            found = np.array(pool.starmap(short_graphs, [(*case, seed) for seed in seeds]))
            true, total = found[:, :, [0, 1], [1, 2]].sum(2), found.sum((2, 3))
            shares = *(true.mean(0) / 2), *((total - true) / np.maximum(total, 1)).mean(0)[::2]
            powers.append([*map(str, case), *(f"{share:.1%}" for share in shares)])
    page.put("granger-nulls", table(["Series", "Selected", "Significant", "VAR(1)"], nulls))
    columns = [
        "Steps",
        "Weight",
        "Lag",
        "Found: default",
        "given the lag",
        "F test",
        "False share: default",
        "F test",
    ]
    page.put("granger-short", table(columns, powers))
