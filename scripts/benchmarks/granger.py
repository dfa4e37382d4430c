"""A calibrated Granger graph beside tigramite's PCMCI with a non-linear test, its growth and its floor."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from benchmarks.operations import floor_table
from benchmarks.timing import cost_of, median_seconds
from kernwerk_plugins.granger import granger
from pages import Page, table


class _OutOfTime(Exception):
    pass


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
        spent, tests, projected = pcmci(x, 0.1 if quick else 110 * given)
    outcome = "finished" if projected is None else f"stopped after {tests} tests"
    lines.append(["PCMCI with GPDC", spent, outcome, spent / given, spent / choosing])
    if projected:
        lines.append(["PCMCI with GPDC", projected, "projected", projected / given, projected / choosing])
    columns = ["Method", "Seconds", "Outcome", "Times Kernwerk's, given the lag", "and choosing"]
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
    granger(x[:100, :3], lags=1)  # Imports are not timed.
    return lambda: len(granger(x).edges)


def pcmci(x: np.ndarray, cap: float) -> tuple[float, int, float | None]:
    """Seconds and tests until the cap; and, unless it finished, the seconds that its least work would take.

    PCMCI is told the true lag. After choosing conditions, it tests each ordered pair of nodes once more.
    The projection adds only what is left of that last round, at the mean time of the tests so far.
    """
    from tigramite.data_processing import DataFrame
    from tigramite.independence_tests.gpdc import GPDC
    from tigramite.pcmci import PCMCI

    test = GPDC(recycle_residuals=True)
    test.get_dependence_measure(x[:50, :3].T, np.arange(3))  # Compiling is not timed.
    method, run_test = PCMCI(DataFrame(x), test), test.run_test
    conditional: list[float] = []
    count = last_round = 0

    def timed_test(*nodes: Any, **settings: Any) -> Any:
        nonlocal count
        if (before := time.perf_counter()) - started > cap:
            raise _OutOfTime
        result = run_test(*nodes, **settings)
        count += 1
        if settings.get("Z"):  # Without conditions, GPDC has nothing to fit.
            conditional.append(time.perf_counter() - before)
        return result

    test.run_test, started, parents = timed_test, time.perf_counter(), None
    with suppress(_OutOfTime):
        parents = method.run_pc_stable(tau_min=1, tau_max=1, pc_alpha=0.05)
        last_round = count
        method.run_mci(tau_min=1, tau_max=1, parents=parents)
        return time.perf_counter() - started, count, None
    spent, left = time.perf_counter() - started, x.shape[1] ** 2 - (count - last_round if parents else 0)
    return spent, count, spent + left * sum(conditional) / max(len(conditional), 1)
