"""A calibrated Granger graph beside tigramite's PCMCI with a non-linear test, its growth and its floor."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.operations import floor_table
from benchmarks.timing import cost_of, median_seconds
from kernwerk_plugins.granger import granger
from pages import Page, table


def run(page: Page, quick: bool) -> None:
    nodes, rows = (3, 100) if quick else (20, 500)
    x = simulate(nodes, rows)
    ours = {
        "Kernwerk, given the lag": partial(granger, x, lags=1),
        "Kernwerk, choosing the lags": partial(granger, x),
    }
    true = {(f"x{j - 1}", f"x{j}") for j in range(nodes) if j % 4 in (1, 2)}
    lines: list[list[Any]] = []
    for name, seconds in (times := median_seconds(ours, 0, least=1 if quick else 3)).items():
        edges = ours[name]().edges.query("selected")
        found = set(zip(edges["cause"], edges["effect"], strict=True))
        if not quick and not true <= found:
            raise SystemExit(f"{name} missed the edges {sorted(true - found)}.")
        lines.append(
            [name, seconds, f"{len(found & true)} of {len(true)} edges, and {len(found - true)} false"]
        )
    given, choosing = times.values()
    with warnings.catch_warnings(action="ignore"):
        spent = pcmci_seconds(x)
    lines.append(["PCMCI with GPDC", spent, "finished", spent / given, spent / choosing])
    columns = [
        "Method",
        "Seconds",
        "Outcome",
        "Time over Kernwerk's, lag given",
        "Time over Kernwerk's, lag chosen",
    ]
    page.put("granger-peer", table(columns, [[*line, None, None][:5] for line in lines]))
    sizes = [(nodes, rows)] if quick else [(nodes, rows), (nodes, 10 * rows), (10 * nodes, rows)]
    costs = [[*size, *cost_of(prepared_graph, *size)[1:]] for size in sizes]
    page.put("granger-growth", table(["Nodes", "Rows", "Seconds", "MB"], costs))
    page.put("granger-floor", floor_table(ours))


def simulate(nodes: int, rows: int) -> np.ndarray:
    """In each four nodes, the first drives the second linearly, and the second the third by its square."""
    x, place = np.random.default_rng(0).normal(size=(rows + 50, nodes)), np.arange(nodes) % 4
    for t in range(1, len(x)):
        cause = np.roll(x[t - 1], 1)
        x[t] += 0.4 * x[t - 1] + (place == 1) * 0.5 * cause + (place == 2) * 0.4 * (cause**2 - 1.6)
    return x[50:]


def prepared_graph(nodes: int, rows: int) -> Callable[[], int]:
    x = simulate(nodes, rows)
    granger(x[:500, :3], lags=1)  # Imports are not timed.
    return lambda: len(granger(x).edges)


def pcmci_seconds(x: np.ndarray) -> float:
    """PCMCI is told the true lag."""
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.gpdc import GPDC
    from tigramite.pcmci import PCMCI

    test = GPDC(recycle_residuals=True)
    test.get_dependence_measure(x[:50, :3].T, np.arange(3))  # Compiling is not timed.
    method, started = PCMCI(DataFrame(x), test), time.perf_counter()
    parents = method.run_pc_stable(tau_min=1, tau_max=1, pc_alpha=0.05)
    method.run_mci(tau_min=1, tau_max=1, parents=parents)
    return time.perf_counter() - started
