"""How well `granger` ranks and selects the edges of known graphs, with its defaults and beside its peers."""

import time
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.stats import f, false_discovery_control
from sklearn.linear_model import lasso_path
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks.accuracy.pcmci import pcmci_plus
from kernwerk import read_table
from kernwerk_plugins.granger import granger
from pages import Page, table
from reproductions.public_data import data_file

SERIES = ("danube", "web_server", "ingestion", "netsim", "finance", "traffic")
PEER_LAGS = 3
WITH_LINKS = ("Kernwerk, with same-step links", "PCMCI+, with same-step links")

#: Scores and the selected edges, each (causes, effects).
Found = tuple[np.ndarray, np.ndarray]


def run(page: Page, quick: bool) -> None:
    warnings.simplefilter("ignore")
    count, rows = 1 if quick else 5, []
    for force in (10, 40):
        files = [(f"lorenz96/F{force}_T500_seed{seed}.csv", "lorenz96/truth.csv") for seed in range(count)]
        rows.append([f"Lorenz-96, F={force}", *simulators(files)])
    networks = ("ecoli1", "ecoli2", "yeast1", "yeast2", "yeast3")[:count]
    files = [(f"dream3/{name}.csv", f"dream3/{name}_truth.csv") for name in networks]
    rows.append(["DREAM3", *simulators(files, time="Time", trial="trajectory")])
    columns = [
        "Data",
        "Kernwerk",
        "Its linear model",
        "Lag-one lasso path",
        "Significant",
        "True",
        "Selected",
        "True",
    ]
    page.put("granger-known", table([*columns, "Seconds a graph"], rows))
    for name, text in beside_peers(SERIES[2:4] if quick else SERIES).items():
        page.put(f"granger-{name}", text)


def lasso_scores(values: np.ndarray, trial: np.ndarray) -> np.ndarray:
    """(effects, causes): the largest penalty at which a cause enters a lag-one lasso."""
    values, within = (values - values.mean(0)) / values.std(0), trial[1:] == trial[:-1]
    past, now = values[:-1][within], values[1:][within]
    paths = [lasso_path(past - past.mean(0), y - y.mean(), alphas=np.geomspace(1, 1e-3, 100)) for y in now.T]
    return np.array([((coefficients != 0) * penalties).max(1) for penalties, coefficients, _ in paths])


def simulators(files: list[tuple[str, str]], **columns: str) -> list[str]:
    results = []
    for file, truth_file in files:
        frame, truth = read_table(data_file(file)), read_table(data_file(truth_file))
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
        counts = [
            each
            for name in ("significant", "selected")
            for each in (ours[name].sum(), true[ours[name]].sum())
        ]
        results.append([*areas, *counts, seconds])
    means = np.mean(results, 0)
    return [
        *(f"{area:.3f}" for area in means[:3]),
        *(f"{count:.1f}" for count in means[3:-1]),
        f"{means[-1]:.2g}",
    ]


def var(trials: np.ndarray, lags: int) -> Found:
    """Each cause's largest coefficient, and its F test at a false discovery rate of 5%."""
    nodes, steps = trials.shape[2], trials.shape[1]
    lagged = [trials[:, lags - lag : steps - lag].reshape(-1, nodes) for lag in range(lags + 1)]
    y, x = lagged[0] - lagged[0].mean(0), np.stack(lagged[1:], 2).reshape(len(lagged[0]), -1)
    x = x - x.mean(0)
    inverse, spare = np.linalg.pinv(x.T @ x), len(x) - x.shape[1] - 1
    weights = inverse @ x.T @ y
    noise, weights = np.square(y - x @ weights).sum(0) / spare, weights.reshape(nodes, lags, nodes)
    blocks = np.einsum("cacb->cab", inverse.reshape(nodes, lags, nodes, lags))
    ratios = (weights * np.linalg.solve(blocks, weights)).sum(1) / lags / noise
    selected, pairs = np.zeros((nodes, nodes), bool), ~np.eye(nodes, dtype=bool)
    selected[pairs] = false_discovery_control(f.sf(ratios, lags, spare)[pairs]) <= 0.05
    return np.abs(weights).max(1), selected


def on_series(name: str) -> tuple[np.ndarray, dict[str, Found]]:
    frame = read_table(data_file(f"graphs/{name}.csv.gz"))
    result = granger(frame, trial="trial" if "trial" in frame else None)
    names = list(result.nodes["node"])

    def matrix(edges: pd.DataFrame, column: str) -> np.ndarray:
        wide = edges.pivot(index="cause", columns="effect", values=column).reindex(index=names, columns=names)
        return wide.to_numpy(float, na_value=0)

    values = frame[names].to_numpy(float)
    count = frame["trial"].nunique() if "trial" in frame else 1
    trials = ((values - values.mean(0)) / values.std(0)).reshape(count, -1, len(names))
    links = result.same_step.rename(columns={"a": "cause", "b": "effect"})
    lagged, both = pcmci_plus(trials, PEER_LAGS)
    return matrix(read_table(data_file(f"graphs/{name}_truth.csv")).assign(edge=1), "edge") > 0, {
        "Kernwerk": (matrix(result.edges, "score"), matrix(result.edges, "selected") > 0),
        "Kernwerk, `significant`": (np.empty(0), matrix(result.edges, "significant") > 0),
        f"VAR({PEER_LAGS})": var(trials, PEER_LAGS),
        "PCMCI+, lagged": lagged,
        WITH_LINKS[0]: (
            matrix(result.edges, "combined_score"),
            matrix(result.edges, "selected") + matrix(links, "selected") > 0,
        ),
        WITH_LINKS[1]: both,
    }


def beside_peers(names: tuple[str, ...]) -> dict[str, str]:
    results = [on_series(name) for name in names]
    methods, pairs = results[0][1], [~np.eye(len(truth), dtype=bool) for truth, _ in results]
    chance = [truth[off].mean() for (truth, _), off in zip(results, pairs, strict=True)]

    def areas(metric: Callable[..., float], *more: tuple[str, list[float]]) -> str:
        rows = [
            (
                method,
                [
                    metric(t[off], found[method][0][off])
                    for (t, found), off in zip(results, pairs, strict=True)
                ],
            )
            for method, (scores, _) in methods.items()
            if scores.size
        ]
        cells = [
            [name, *(f"{v:.2f}" for v in values), f"{np.mean(values):.3f}"] for name, values in (*rows, *more)
        ]
        return table(["", *names, "mean"], cells)

    def true_share(method: str) -> list[str]:
        chosen = [t[off & found[method][1]] for (t, found), off in zip(results, pairs, strict=True)]
        return [f"{each.sum()} of {len(each)}" for each in chosen] + [f"{np.concatenate(chosen).mean():.0%}"]

    def f1(method: str) -> list[str]:
        values = []
        for (truth, found), off in zip(results, pairs, strict=True):
            true, chosen = ((m | m.T if method in WITH_LINKS else m)[off] for m in (truth, found[method][1]))
            values.append(2 * (true & chosen).sum() / (true.sum() + chosen.sum()))
        return [method, *(f"{value:.2f}" for value in (*values, np.mean(values)))]

    shares = [[method, *true_share(method)] for method in methods if method not in WITH_LINKS]
    counts = [
        "edges in the known graph",
        *(str(truth[off].sum()) for (truth, _), off in zip(results, pairs, strict=True)),
        "",
    ]
    return {
        "auroc": areas(roc_auc_score),
        "aupr": areas(average_precision_score, ("chance", chance)),
        "f1": table(["", *names, "mean"], [*map(f1, methods)]),
        "true-share": table(["", *names, "in all"], [*shares, counts]),
    }
