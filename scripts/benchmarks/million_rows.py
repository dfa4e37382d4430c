"""A default matrix-kernel fit to many rows, beside scikit-learn's Nyström ridge and boosting."""

from collections.abc import Callable

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import make_pipeline

from benchmarks.matrix_kernel import problem
from benchmarks.timing import cost_of
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from pages import Page, table

MODELS = {
    "Kernwerk": MatrixKernelRegressor,
    "Nyström ridge, 512 features": lambda: make_pipeline(
        Nystroem(n_components=512, random_state=0), Ridge(copy_X=False)
    ),
    "boosting, a model for each output": lambda: MultiOutputRegressor(
        HistGradientBoostingRegressor(random_state=0)
    ),
}


def prepared_fit(name: str, rows: int) -> Callable[[], str]:
    x, y, x_test, y_test = problem(rows, 10, 20, test_rows=5000)
    return lambda: f"{np.mean((MODELS[name]().fit(x, y).predict(x_test) - y_test) ** 2):.4f}"


def run(page: Page, quick: bool) -> None:
    sizes = [30] if quick else [100_000, 1_000_000]
    rows = [[name, size, *cost_of(prepared_fit, name, size)] for name in MODELS for size in sizes]
    page.put("million-rows", table(["Fit", "Rows", "Test MSE", "Seconds", "MB"], rows))
