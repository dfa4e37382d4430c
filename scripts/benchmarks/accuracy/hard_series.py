"""False edges of `granger` on series that mislead a plain test, and its power on short ones."""

import multiprocessing
import warnings
from collections.abc import Callable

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
}


def short_chain(random: Random, steps: int) -> np.ndarray:
    x = random.normal(size=(steps + 50, 5))
    for t in range(1, len(x)):
        x[t] += 0.5 * x[t - 1] + 0.5 * np.r_[0, x[t - 1, :2], 0, 0]
    return x[50:]


def graphs(case: str | int, seed: int) -> np.ndarray:
    """Kernwerk's selected edges and those of a VAR(1), (2, causes, effects)."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    random = np.random.default_rng([seed, [*NULLS].index(case) if isinstance(case, str) else case])
    x = np.asarray(NULLS[case](random) if isinstance(case, str) else short_chain(random, case), float)
    ours = granger(x).edges.pivot(index="cause", columns="effect", values="selected")
    return np.array([ours.to_numpy(float, na_value=0) > 0, var(x[None], 1)[1]])


def run(page: Page, quick: bool) -> None:
    seeds, nulls, powers = range(2 if quick else 200), [], []
    with multiprocessing.get_context("spawn").Pool() as pool:
        for case in NULLS:
            found = np.array(pool.starmap(graphs, [(case, seed) for seed in seeds]))
            nulls.append([case, *(f"{share:.1%}" for share in found.any((2, 3)).mean(0))])
        for steps in (50, 100):
            found = np.array(pool.starmap(graphs, [(steps, seed) for seed in seeds]))
            true, total = found[:, :, [0, 1], [1, 2]].sum(2), found.sum((2, 3))
            shares = *(true.mean(0) / 2), *((total - true) / np.maximum(total, 1)).mean(0)
            powers.append([str(steps), *(f"{share:.1%}" for share in shares)])
    page.put("granger-nulls", table(["Series", "Kernwerk", "VAR(1)"], nulls))
    columns = ["Steps", "Found: Kernwerk", "VAR(1)", "False discovery rate: Kernwerk", "VAR(1)"]
    page.put("granger-short", table(columns, powers))
