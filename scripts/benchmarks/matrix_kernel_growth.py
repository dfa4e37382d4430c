"""How a default matrix-kernel fit grows with its problem, and how far it is from its floor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.matrix_kernel import THIRTY_KERNELS, problem
from benchmarks.operations import floor_table
from benchmarks.timing import cost_of
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from pages import Page, table


def run(page: Page, quick: bool) -> None:
    page.put("matrix-kernel-growth", growth(quick))
    fits = {
        f"{name}, {rows:,} rows": partial(MatrixKernelRegressor(**settings).fit, *problem(rows, outputs)[:2])
        for name, settings, rows, outputs in (
            [("one penalty", {"lam": 0.1}, 60, 3)]
            if quick
            else [
                ("30 kernels", THIRTY_KERNELS, 600, 40),
                ("default", {}, 600, 40),
                ("default", {}, 3000, 40),
                ("default, low rank", {}, 30_000, 40),
            ]
        )
    }
    page.put("matrix-kernel-floor", floor_table(fits))


def prepared_fit(rows: int, outputs: int, columns: int, settings: dict[str, Any]) -> Callable[[], str]:
    x, y = problem(rows, outputs, columns)[:2]
    MatrixKernelRegressor(lam=1.0).fit(x[:400, :10], y[:400, :2])
    return lambda: MatrixKernelRegressor(**settings).fit(x, y).route_.replace("_", " ")


def growth(quick: bool) -> str:
    cases: dict[str, tuple[int, int, int, dict[str, Any]]] = {
        "600 rows, 20 outputs, 10 columns": (600, 20, 10, {}),
        "200 outputs": (600, 200, 10, {}),
        "100 columns": (600, 20, 100, {}),
        "ten times the kernels": (600, 20, 10, {"bandwidths": np.geomspace(0.5, 3, 33)}),
        "6,000 rows": (6000, 20, 10, {}),
    }
    cases = {"60 rows": (60, 2, 3, {"lam": 0.1})} if quick else cases
    return table(
        ["Default fit", "Route", "Seconds", "MB"],
        [[name, *cost_of(prepared_fit, *case)] for name, case in cases.items()],
    )
