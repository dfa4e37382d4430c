"""The matrix-kernel learner beside himalaya and beside the slides' algorithm."""

import time
import warnings
from typing import Any

import numpy as np
import torch

from benchmarks.timing import agree
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from pages import Page, table

GAMMAS = (0.1, 0.5, 2.5)
THIRTY_KERNELS = {"kernels": [RBF((2 * g) ** -0.5) for g in GAMMAS], "by": "column"}
CANDIDATES, FEW_CANDIDATES = 100, 2
SEARCH = {"alphas": np.logspace(-2, 3, 11), "progress_bar": False}


def run(page: Page, quick: bool) -> None:
    MatrixKernelRegressor(lam=1.0).fit(*problem(400, 2)[:2])  # Imports are not timed.
    sizes = [(60, 3, 3)] if quick else [(600, 40, CANDIDATES), (1500, 40, CANDIDATES)]
    columns = ["Fit", "Rows", "Seconds", "Times as fast", "Test MSE"]
    page.put("matrix-kernel-peer", table(columns, [row for size in sizes for row in beside_himalaya(*size)]))
    page.put("matrix-kernel-solvers", solvers(*((40, 3) if quick else (600, 40))))


def problem(rows: int, outputs: int, columns: int = 10, test_rows: int = 1000) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    mixing = random.normal(size=(4, outputs)) / 2
    x = random.normal(size=(rows + test_rows, columns))
    signals = np.c_[np.sin(2 * x[:, 0]), x[:, 1] ** 2 - 1, np.tanh(2 * x[:, 2]), np.abs(x[:, 0]) - 0.8]
    y = signals @ mixing + 0.7 * random.normal(size=(len(x), outputs))
    y -= y[:rows].mean(0)
    return x[:rows], y[:rows], x[rows:], y[rows:]


def timed_fit(model: Any, x: Any, y: Any) -> float:
    started = time.perf_counter()
    model.fit(x, y)
    return time.perf_counter() - started


def thirty_grams(a: np.ndarray, x: np.ndarray, dtype: type) -> np.ndarray:
    grams: np.ndarray = np.empty((10, len(GAMMAS), len(a), len(x)), dtype)
    for j, own in enumerate(grams):
        own[:] = np.exp(-np.multiply.outer(GAMMAS, (a[:, j, None] - x[:, j]) ** 2).astype(dtype))
    return grams.reshape(-1, len(a), len(x))


def beside_himalaya(rows: int, outputs: int, candidates: int) -> list[list[Any]]:
    """himalaya is handed the Gram matrices, and the faster of its backends and of its ways to choose."""
    from himalaya.backend import set_backend
    from himalaya.kernel_ridge import MultipleKernelRidgeCV, solve_multiple_kernel_ridge_random_search

    x, y, x_test, y_test = problem(rows, outputs)
    grams, test_grams, y32 = (
        thirty_grams(x, x, np.float32),
        thirty_grams(x_test, x, np.float32),
        y.astype("f"),
    )

    def search_seconds(backend: str) -> float:
        convert = set_backend(backend).asarray
        started = time.perf_counter()
        solve_multiple_kernel_ridge_random_search(
            convert(grams), convert(y32), FEW_CANDIDATES, random_state=0, **SEARCH
        )
        return time.perf_counter() - started

    def scored(model: Any, train: np.ndarray, targets: np.ndarray, test: np.ndarray) -> tuple[float, Any]:
        return timed_fit(model, train, targets), np.asarray(model.predict(test))

    set_backend(backend := min(("numpy", "torch"), key=search_seconds))
    peers: dict[str, tuple[float, Any]] = {}
    for name, local in (("for each output", True), ("for all outputs", False)):
        search = {**SEARCH, "n_iter": candidates, "local_alpha": local}
        peer = MultipleKernelRidgeCV("precomputed", solver_params=search, cv=5, random_state=0)
        peers[f"himalaya ({backend}), choosing {name}"] = scored(peer, grams, y32, test_grams)
    ours = {
        "30 kernels, precomputed": scored(MatrixKernelRegressor(kernels="precomputed"), grams, y, test_grams),
        "30 kernels, as a dictionary": scored(MatrixKernelRegressor(**THIRTY_KERNELS), x, y, x_test),
        "default dictionary, `average=False`": scored(MatrixKernelRegressor(average=False), x, y, x_test),
        "the default": scored(MatrixKernelRegressor(), x, y, x_test),
    }
    fastest, found = min(seconds for seconds, _ in peers.values()), []
    for name, (seconds, predictions) in (peers | ours).items():
        if rows >= 600:  # Different models of the same signal, which fewer rows leave open.
            agree(name, predictions, ours["30 kernels, precomputed"][1], 0.4)
        found.append([name, rows, seconds, fastest / seconds, f"{np.mean((predictions - y_test) ** 2):.4f}"])
    return found


def solvers(rows: int, outputs: int) -> str:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    x, y, x_test, y_test = problem(rows, outputs)
    grams, test_grams = thirty_grams(x, x, np.float64), thirty_grams(x_test, x, np.float64)
    common = {"kernels": "precomputed", "lam": 0.01, "tau": outputs, "p": 1, "standardize": False}
    best = MatrixKernelRegressor(**common, tol=1e-5).fit(grams, y).objective_
    plain = {"accelerate": False, "prune": False, "tol": 1e-4, "max_iter": 250}
    candidates: dict[str, list[dict[str, Any]]] = {
        "default": [{}],
        "conjugate gradients, closed form": [{**plain, "ridge_step": "cg", "max_iter": 40}],
        # The slides leave the number of inner steps open, so theirs get the best of four.
        **{
            f"{name}, Hazan": [
                {**plain, "ridge_step": step, "output_step": "hazan", "hazan_steps": count}
                for count in ((10, 20, 40, 80) if rows > 100 else (5,))
            ]
            for name, step in (("conjugate gradients", "cg"), ("eigensolver", "eigen"))
        },
    }

    def reach(settings: dict[str, Any]) -> tuple[float, int, str]:
        model = MatrixKernelRegressor(**common, **settings)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Block descent did not converge")
            whole = timed_fit(model, grams, y)
        seconds = model.history_["seconds"] + whole - model.history_["seconds"][-1]  # Set-up counts.
        for first in np.flatnonzero(model.history_["objective"] <= 1.001 * best):
            return seconds[first], int(first) + 1, f"{np.mean((model.predict(test_grams) - y_test) ** 2):.4f}"
        return np.inf, model.n_iter_, "not reached"

    reached = {name: min(map(reach, variants)) for name, variants in candidates.items()}
    torch.set_num_threads(threads)
    return table(
        ["Solver", "Seconds to 0.1%", "Times the default's", "Outer iterations", "Test MSE"],
        [
            [name, seconds, seconds / reached["default"][0], *rest]
            for name, (seconds, *rest) in reached.items()
        ],
    )
