"""How a default matrix-kernel fit grows with its problem, and how far it is from its floor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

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
                ("default", {}, 30_000, 40),
            ]
        )
    }
    page.put("matrix-kernel-floor", floor_table(fits))


def prepared_fit(changes: dict[str, Any]) -> Callable[[], str]:
    settings: dict[str, Any] = {"rows": 600, "outputs": 20, "columns": 10} | changes
    x, y = problem(*(settings.pop(name) for name in ("rows", "outputs", "columns")))[:2]
    MatrixKernelRegressor(lam=1.0).fit(x[:400, :10], y[:400, :2])
    frame = pd.DataFrame(x)
    if levels := settings.pop("levels", 0):
        random = np.random.default_rng(0)
        codes = random.integers(levels, size=(len(x), 10))
        y = y + random.normal(size=levels)[codes[:, :1]]
        frame = pd.concat([frame, pd.DataFrame(codes).astype("category")], axis=1, ignore_index=True)
    return lambda: MatrixKernelRegressor(**settings).fit(frame, y).route_.replace("_", " ")


def growth(quick: bool) -> str:
    cases: dict[str, dict[str, Any]] = {
        "600 rows, 20 outputs, 10 columns": {},
        "200 outputs": {"outputs": 200},
        "100 columns": {"columns": 100},
        "ten times the kernels": {"bandwidths": np.geomspace(0.5, 3, 33)},
        "6,000 rows": {"rows": 6000},
        "6,000 rows, 10 categories of 10 levels": {"rows": 6000, "levels": 10},
        "6,000 rows, 10 categories of 100 levels": {"rows": 6000, "levels": 100},
        "100 rows, 1,000 outputs": {"rows": 100, "outputs": 1000},
        "100 rows, 10,000 outputs": {"rows": 100, "outputs": 10_000},
    }
    cases = {"60 rows": {"rows": 60, "outputs": 2, "columns": 3, "levels": 2, "lam": 0.1}} if quick else cases
    return table(
        ["Default fit", "Route", "Seconds", "MB"],
        [[name, *cost_of(prepared_fit, case)] for name, case in cases.items()],
    )
