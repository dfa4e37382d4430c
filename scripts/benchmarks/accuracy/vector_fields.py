"""The vector-field regressor beside the separable learner and the mean, on simulated flows and drifters."""

from collections import Counter
from collections.abc import Callable, Iterator
from time import perf_counter
from typing import Any

import numpy as np
from sklearn.dummy import DummyRegressor
from sklearn.model_selection import GroupKFold

from kernwerk import read_table
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor, VectorFieldRegressor
from pages import Page, table
from reproductions.public_data import data_file

NOISE, MODES = 0.1, 8
# The amplitudes of the divergence-free and the curl-free part.
FLOWS = {"divergence-free": (1, 0), "curl-free": (0, 1), "both": (0.9, 0.45)}


def random_flow(random: np.random.Generator, amplitudes: tuple[float, float]) -> Callable[..., np.ndarray]:
    """A sum of plane waves. One that moves across its wave vector has no divergence, one along it no curl."""
    angles, phases = random.uniform(0, 2 * np.pi, (2, 2 * MODES))
    along = np.c_[np.cos(angles), np.sin(angles)]
    waves = along * random.uniform(0.5, 2, (2 * MODES, 1))
    directions = np.r_[amplitudes[0] * along[:MODES, ::-1] * [1, -1], amplitudes[1] * along[MODES:]]
    return lambda x: np.cos(x @ waves.T + phases) @ directions * 2 / MODES**0.5


def trials(flow: str, rows: int, seeds: int) -> Iterator[tuple[np.ndarray, ...]]:
    """Noisy training rows, and test rows without noise."""
    for seed in range(seeds):
        random = np.random.default_rng(seed)
        field = random_flow(random, FLOWS[flow])
        new, x = random.uniform(-3, 3, (2000, 2)), random.uniform(-3, 3, (rows, 2))
        yield x, field(x) + NOISE * random.normal(size=x.shape), new, field(new)


def timed_fit(model: Any, *data: Any, **named: Any) -> float:
    started = perf_counter()
    model.fit(*data, **named)
    return perf_counter() - started


def squared_error(model: Any, x: np.ndarray, y: np.ndarray) -> float:
    return float(np.mean((model.predict(x) - y) ** 2))


def simulated(flow: str, rows: int, seeds: int) -> list[Any]:
    errors, kinds = [], Counter[str]()
    for x, y, *test in trials(flow, rows, seeds):
        models = [
            each.fit(x, y) for each in (DummyRegressor(), MatrixKernelRegressor(), VectorFieldRegressor())
        ]
        errors.append([squared_error(model, *test) for model in models])
        kinds[models[-1].kind_] += 1
    mean, separable, ours = np.mean(errors, 0)
    chosen = ", ".join(f"`{kind}` {count}" for kind, count in kinds.most_common())
    return [flow, mean, separable, ours, ours / separable, chosen]


def growth(rows: int) -> list[Any]:
    ((x, y, *test),) = trials("both", rows, 1)
    seconds = timed_fit(model := VectorFieldRegressor(), x, y)
    return [rows, f"`{model.route_}`", squared_error(model, *test), seconds]


def drifters(folds: int) -> list[list[Any]]:
    frame = read_table(data_file("fields/drifters.csv"))
    x, y, tracks = (frame[names].to_numpy() for names in (["x", "y"], ["u", "v"], "track"))
    kinds = ("auto", "divergence_free", "curl_free", "helmholtz")
    models = {
        "the mean": DummyRegressor(),
        "separable": MatrixKernelRegressor(cv=GroupKFold(5)),
        **{f"`{kind}`": VectorFieldRegressor(kind, cv=GroupKFold(5)) for kind in kinds},
    }
    rows = []
    for name, model in models.items():
        errors, covered, seconds, sizes = [], [], [], []
        for train, test in list(GroupKFold(4).split(x, y, tracks))[:folds]:
            groups = {} if isinstance(model, DummyRegressor) else {"cv_groups": tracks[train]}
            seconds.append(timed_fit(model, x[train], y[train], **groups))
            errors.append(squared_error(model, x[test], y[test]))
            sizes.append(len(test))
            if hasattr(model, "predict_interval"):
                lower, upper = model.predict_interval(x[test])
                covered.append(np.mean((lower <= y[test]) & (y[test] <= upper)))
        coverage = np.average(covered, weights=sizes) if covered else None
        spread = f"{min(errors):.3f} to {max(errors):.3f}"
        rows.append([name, np.average(errors, weights=sizes), spread, coverage, round(np.mean(seconds), 1)])
    return rows


def run(page: Page, quick: bool) -> None:
    rows = [simulated(flow, 80, 1 if quick else 5) for flow in FLOWS]
    columns = ["Flow", "The mean", "Separable", "Vector field", "Over separable", "Kinds chosen"]
    page.put("simulated-flows", table(columns, rows))
    rows = [growth(count) for count in ([300] if quick else [1000, 10_000, 100_000])]
    page.put("flow-growth", table(["Rows", "Route", "MSE", "Seconds"], rows))
    columns = ["Model", "MSE", "Range over folds", "Coverage of 90% intervals", "Seconds a fit"]
    page.put("drifters", table(columns, drifters(1 if quick else 4)))
