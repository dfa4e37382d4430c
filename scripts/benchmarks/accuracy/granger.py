"""Accuracy, speed and false edges of `granger`, always with its defaults. Run it on a quiet machine:

.venv/bin/python scripts/benchmark_granger.py [trials] [series] [lorenz96] [dream3] [--runs 200]

The last three read the folder that KERNWERK_DATA names. `trials` needs the extra `benchmark`.
"""

import argparse
import multiprocessing
import os
import time
import warnings
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.signal import lfilter
from scipy.stats import false_discovery_control
from sklearn.linear_model import lasso_path
from sklearn.metrics import roc_auc_score

from kernwerk import KernwerkWarning, read_table
from kernwerk_plugins.granger import granger
from kernwerk_plugins.hsic import hsic_test

VARIANTS = ("plain", "heavy tails", "changing noise", "offsets", "shared bump", "no edges")
GROUPS = {node: [2 * index, 2 * index + 1] for index, node in enumerate("ABCD")}
PAIRS = list(permutations(GROUPS, 2))


def row(*cells: object) -> None:
    print("| " + " | ".join(f"{c:.4g}" if isinstance(c, float) else str(c) for c in cells) + " |", flush=True)


def simulate(variant: str, seed: int, trials: int = 10, steps: int = 50) -> np.ndarray:
    """Four nodes of two channels. A drives B linearly, and B drives C by its square."""
    random, burn_in = np.random.default_rng([seed, VARIANTS.index(variant)]), 50
    shape = (trials, burn_in + steps, 8)
    noise = random.standard_t(4, shape) if variant == "heavy tails" else random.normal(size=shape)
    if variant == "no edges":
        return lfilter([1], [1, -0.9], noise, axis=1)[:, burn_in:]
    x = np.zeros(shape)
    for t in range(1, shape[1]):
        last = x[:, t - 1]
        x[:, t] = 0.4 * last + noise[:, t] * (
            np.sqrt(0.5 + 0.3 * last**2) if variant == "changing noise" else 1
        )
        x[:, t, 2:4] += 0.5 * last[:, 0:2]
        x[:, t, 4:6] += 0.4 * (last[:, 2:4] ** 2 - 1.6)
    x = x[:, burn_in:]
    if variant == "offsets":
        x = x + random.normal(size=(trials, 1, 8))
    if variant == "shared bump":
        x = x + 2 * np.exp(-((np.arange(steps)[:, None] - 20 - 2 * (np.arange(8) // 2)) ** 2) / 18)
    return x


def statsmodels_edges(x: np.ndarray) -> set[tuple[str, str]]:
    """The F-test of a VAR(1) on rows that stay within their trial."""
    import statsmodels.api as sm
    from statsmodels.multivariate.multivariate_ols import MultivariateLS

    past, now = sm.add_constant(x[:, :-1].reshape(-1, 8), prepend=False), x[:, 1:].reshape(-1, 8)
    hypotheses = [(f"{a}{b}", np.eye(9)[GROUPS[a]], np.eye(8)[:, GROUPS[b]]) for a, b in PAIRS]
    tests = MultivariateLS(now, past).fit().mv_test(hypotheses).results
    return selected([float(tests[a + b]["stat"].loc["Wilks' lambda", "Pr > F"]) for a, b in PAIRS])


def tigramite_edges(x: np.ndarray) -> set[tuple[str, str]]:
    """PCMCI with partial correlation on the channels; a pair of nodes gets its best of four, corrected."""
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.parcorr import ParCorr
    from tigramite.pcmci import PCMCI

    pcmci = PCMCI(DataFrame(x, analysis_mode="multiple"), ParCorr())
    p_values = pcmci.run_pcmci(tau_min=1, tau_max=1, pc_alpha=0.05)["p_matrix"][:, :, 1]
    return selected([min(1, 4 * p_values[np.ix_(GROUPS[a], GROUPS[b])].min()) for a, b in PAIRS])


def kernwerk_edges(x: np.ndarray) -> set[tuple[str, str]]:
    edges = granger(x, groups=GROUPS).edges
    return set(edges.loc[edges["selected"], ["cause", "effect"]].itertuples(index=False, name=None))


def selected(p_values: list[float]) -> set[tuple[str, str]]:
    return {pair for pair, q in zip(PAIRS, false_discovery_control(p_values), strict=True) if q <= 0.05}


METHODS = {"Kernwerk": kernwerk_edges, "statsmodels": statsmodels_edges, "tigramite": tigramite_edges}


def one_run(variant: str, seed: int) -> list[tuple[float, bool, bool, float]]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    x, true = simulate(variant, seed), set() if variant == "no edges" else {("A", "B"), ("B", "C")}
    results = []
    for method in METHODS.values():
        started = time.perf_counter()
        found = method(x)
        seconds = time.perf_counter() - started
        results.append(
            (len(found - true) / max(len(found), 1), ("A", "B") in found, ("B", "C") in found, seconds)
        )
    return results


def trials(runs: int) -> None:
    row("variant", "method", "false discovery rate", "A → B found", "B → C found", "seconds")
    os.environ["OMP_NUM_THREADS"] = "1"  # The runs share the cores instead.
    with multiprocessing.get_context("spawn").Pool() as pool:
        for variant in VARIANTS:
            means = np.mean(pool.starmap(one_run, [(variant, seed) for seed in range(runs)]), 0)
            for name, figures in zip(METHODS, means, strict=True):
                row(variant, name, *figures)


def series(runs: int) -> None:
    row("steps", "shift null rejects", "gamma null rejects", "shift null finds y = x² + noise")
    for steps in (100, 200, 500):
        random, outcomes = np.random.default_rng(steps), []
        for _ in range(5 * runs):
            x, y = lfilter([1], [1, -0.9], random.normal(size=(2, steps + 100)))[:, 100:]
            tests = (
                hsic_test(x, y, time_series=True),
                hsic_test(x, y),
                hsic_test(x, x**2 + y, time_series=True),
            )
            outcomes.append([test.p_value <= 0.05 for test in tests])
        row(steps, *np.mean(outcomes, 0))


def lasso_scores(values: np.ndarray, trial: np.ndarray) -> np.ndarray:
    """(effects, causes): the largest penalty at which a cause enters a lag-one lasso."""
    values, within = (values - values.mean(0)) / values.std(0), trial[1:] == trial[:-1]
    past, now = values[:-1][within], values[1:][within]
    paths = [lasso_path(past - past.mean(0), y - y.mean(), alphas=np.geomspace(1, 1e-3, 100)) for y in now.T]
    return np.array([((coefficients != 0) * penalties).max(1) for penalties, coefficients, _ in paths])


def graphs(name: str, files: dict[str, str], **columns: str) -> None:
    root, results = Path(os.environ["KERNWERK_DATA"]), []
    for file, truth_file in files.items():
        frame, truth = read_table(root / file), read_table(root / truth_file)
        started = time.perf_counter()
        found = granger(frame, **columns)
        seconds = time.perf_counter() - started
        names = list(found.nodes["node"])
        is_edge = pd.DataFrame(truth[names].to_numpy(), names, names).stack()  # By effect, then cause.
        trial = frame[columns["trial"]].to_numpy() if columns else np.zeros(len(frame))
        lasso = pd.DataFrame(lasso_scores(frame[names].to_numpy(), trial), names, names).stack()
        ours, linear = (edges.set_index(["effect", "cause"]) for edges in (found.edges, found.linear_edges))
        true = is_edge[ours.index]
        areas = [roc_auc_score(true, s[ours.index]) for s in (ours["score"], linear["score"], lasso)]
        results.append([*areas, ours["selected"].sum(), true[ours["selected"]].sum(), seconds])
    each = ", ".join(f"{result[0]:.4f}" for result in results)
    row(
        "data",
        "AUROC",
        "linear model",
        "lasso path",
        "selected",
        "of them true",
        "seconds",
        "slowest",
        "each",
    )
    row(name, *np.mean(results, 0), max(result[-1] for result in results), each)


def lorenz96(_: int) -> None:
    for force in (10, 40):
        graphs(f"F={force}", {f"lorenz96/F{force}_T500_seed{s}.csv": "lorenz96/truth.csv" for s in range(5)})


def dream3(_: int) -> None:
    networks = ("ecoli1", "ecoli2", "yeast1", "yeast2", "yeast3")
    graphs(
        "DREAM3",
        {f"dream3/{n}.csv": f"dream3/{n}_truth.csv" for n in networks},
        time="Time",
        trial="trajectory",
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore", KernwerkWarning)
    parts = {part.__name__: part for part in (trials, series, lorenz96, dream3)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; by default the first two")
    parser.add_argument("--runs", type=int, default=200)
    options = parser.parse_args()
    for chosen in options.parts or ["trials", "series"]:
        if chosen not in parts:
            parser.error(f"unknown part {chosen!r}")
        parts[chosen](options.runs)
        print()
