"""How many of `granger`'s edges are links, where influence leaks; and textbook data beside statsmodels."""

import multiprocessing
import warnings
from collections.abc import Callable
from itertools import permutations

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control

from benchmarks.accuracy.hard_series import Random, matrices
from kernwerk import read_table
from kernwerk_plugins.granger import granger
from pages import Page, table
from reproductions.public_data import data_file

#: The series, and the weights that made them, by cause and effect.
Simulation = tuple[np.ndarray, np.ndarray]


def simulate(
    random: Random, weights: np.ndarray, steps: int = 2000, noise: float | list[float] = 0
) -> Simulation:
    x = random.normal(size=(steps + 100, len(weights)))
    for t in range(1, len(x)):
        x[t] += x[t - 1] @ weights
    return x[100:] + noise * random.normal(size=x[100:].shape), weights


def links(nodes: int, *edges: tuple[int, int, float], memory: float = 0.5) -> np.ndarray:
    weights = memory * np.eye(nodes)
    for cause, effect, weight in edges:
        weights[cause, effect] = weight
    return weights


def chain(weight: float) -> np.ndarray:
    return links(4, (0, 1, weight), (1, 2, weight))


def every_third(random: Random) -> Simulation:
    x, weights = simulate(random, chain(0.5), 6000)
    return x[::3], weights


def hidden_driver(random: Random, driven: int) -> Simulation:
    weights = links(11, (2, 3, 0.4), (4, 5, 0.4), (6, 7, 0.4), memory=0.4)
    weights[10, :driven], weights[10, 10] = random.uniform(0.4, 0.8, driven), 0.8
    return simulate(random, weights)[0][:, :10], weights[:10, :10]


def random_var(random: Random, nodes: int, causes: int, largest: float, steps: int) -> Simulation:
    while True:
        sizes = random.uniform(0.4 * largest, largest, (nodes, nodes)) * random.choice(
            [-1, 1], (nodes, nodes)
        )
        weights = sizes * (random.random((nodes, nodes)) < causes / nodes)
        np.fill_diagonal(weights, 0.4)
        if np.abs(np.linalg.eigvals(weights)).max() < 0.93:
            return simulate(random, weights, steps)


def shared_noise_feedback(random: Random) -> Simulation:
    weights, mixing = links(4, (0, 1, 0.25), (1, 0, 0.25)), links(4, (0, 1, 0.6), memory=1)
    return simulate(random, mixing @ weights @ np.linalg.inv(mixing), 1000)[0] @ mixing, weights


CASES: dict[str, Callable[[Random], Simulation]] = {
    "a chain whose middle has noise of size 1": lambda r: simulate(r, chain(0.6), noise=[0, 1, 0, 0]),
    "a stronger chain whose middle has noise of 2": lambda r: simulate(r, chain(0.9), noise=[0, 2, 0, 0]),
    "a chain at every third step": every_third,
    "a cause with noise of 2": lambda r: simulate(r, links(3, (0, 1, 0.8), memory=0.85), noise=[2, 0, 0]),
    "a hidden driver of ten nodes": lambda r: hidden_driver(r, 10),
    "a hidden driver of two nodes": lambda r: hidden_driver(r, 2),
    "a sparse VAR of 20 nodes, 500 steps": lambda r: random_var(r, 20, 2, 0.4, 500),
    "a dense VAR of 10 nodes": lambda r: random_var(r, 10, 5, 0.25, 2000),
    "a chain with a true, weak shortcut": lambda r: simulate(r, chain(0.5) + links(4, (0, 2, 0.2), memory=0)),
    "feedback, 1,000 steps": lambda r: simulate(r, links(4, (0, 1, 0.25), (1, 0, 0.25)), 1000),
    "the same with correlated noise": shared_noise_feedback,
}


def one_run(case: str, seed: int) -> list[float]:
    """The false share and the recall, of the significant edges and of the selected ones."""
    x, weights = CASES[case](np.random.default_rng([seed, [*CASES].index(case)]))
    true = (weights != 0) & ~np.eye(len(weights), dtype=bool)
    graphs = matrices(x, "significant", "selected")
    return [(found & ~true).sum() / max(found.sum(), 1) for found in graphs] + [
        found[true].mean() for found in graphs
    ]


def beside_statsmodels(name: str, frame: pd.DataFrame, lags: int) -> list[list[str | float | None]]:
    """The edges that either test finds. HC3 is the classical test with robust errors."""
    import statsmodels.api as sm

    frame = frame.dropna().reset_index(drop=True)
    past = pd.concat({lag: frame.shift(lag) for lag in range(1, lags + 1)}, axis=1)[lags:]
    pairs, p_values = [*permutations(frame, 2)], []
    for cause, effect in pairs:
        model = sm.OLS(frame[effect][lags:].to_numpy(), sm.add_constant(past.to_numpy(), prepend=False))
        tested = np.eye(past.shape[1] + 1)[:-1][past.columns.get_level_values(1) == cause]
        p_values.append(
            [float(model.fit(cov_type=kind).f_test(tested).pvalue) for kind in ("nonrobust", "HC3")]
        )
    ours = granger(frame, lags=lags).edges.set_index(["cause", "effect"]).loc[pairs]
    is_found = false_discovery_control(np.array(p_values)[:, 0]) <= 0.05
    return [
        [
            name,
            " → ".join(pair),
            *(f"{p:.2g}" for p in (*theirs, edge.p_value)),
            "yes" if edge.selected else "no",
        ]
        for pair, theirs, edge, found in zip(pairs, p_values, ours.itertuples(), is_found, strict=True)
        if found or edge.significant
    ]


def textbook() -> str:
    eggs, macro = (read_table(data_file(f"textbook/{name}.csv")) for name in ("chick_egg", "us_macro"))
    logs = np.log(macro[["gdp", "consumption", "invest", "government", "m1"]])
    changes = logs.join(macro[["tbill", "unemp", "inflation"]]).diff()
    rows = beside_statsmodels("chickens", eggs.drop(columns="year"), 3) + beside_statsmodels("US", changes, 2)
    return table(["Data", "Edge", "p: F test", "with HC3 errors", "Kernwerk", "Selected"], rows)


def run(page: Page, quick: bool) -> None:
    warnings.simplefilter("ignore")
    seeds, rows = range(1 if quick else 30), []
    with multiprocessing.get_context("spawn").Pool() as pool:
        for case in CASES:
            means = np.mean(pool.starmap(one_run, [(case, seed) for seed in seeds]), 0)
            rows.append([case, *(f"{mean:.2f}" for mean in means)])
    columns = ["Series", "False share: significant", "selected", "Recall: significant", "selected"]
    page.put("granger-leaks", table(columns, rows))
    page.put("granger-textbook", textbook())
