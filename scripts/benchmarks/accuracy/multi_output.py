"""The default regressor beside its peers on six public tables, and on the Canadian weather curves."""

import io
import time
import warnings
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import numpy as np
from sklearn.ensemble import ExtraTreesRegressor, GradientBoostingRegressor
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import KFold, train_test_split
from sklearn.multioutput import MultiOutputRegressor
from sklearn.preprocessing import StandardScaler

from kernwerk import read_table
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from pages import Page, table
from reproductions.public_data import data_file

TABLES, SEEDS = ("andro", "jura", "slump", "oes97", "atp7d", "scpf"), (3, 4)


class XRFM:
    """With its defaults, and a fifth of the rows for its validation."""

    def fit(self, x: np.ndarray, y: np.ndarray) -> "XRFM":
        from xrfm import xRFM

        x, x_held, y, y_held = train_test_split(x.astype("f"), y.astype("f"), test_size=0.2, random_state=0)
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            self._model = xRFM(random_state=0, verbose=False)
            self._model.fit(x, y, x_held, y_held)
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self._model.predict(x.astype("f")))


def ridge() -> RidgeCV:
    return RidgeCV(np.logspace(-3, 5, 33), alpha_per_target=True)


MODELS = {
    "ridge": ridge,
    "extra trees": lambda: ExtraTreesRegressor(150, max_features=0.5, random_state=0),
    "boosting": lambda: MultiOutputRegressor(GradientBoostingRegressor(random_state=0)),
    "xRFM": XRFM,
    "Kernwerk, `average=False`": lambda: MatrixKernelRegressor(average=False),
    "Kernwerk": MatrixKernelRegressor,
}


def trial(model: Any, name: str, seed: int) -> tuple[float, float, float]:
    """The relative RMSE, the seconds of the fit, and the coverage of 90% intervals if it has any."""
    frame = read_table(data_file(f"multi_output/{name}.csv.gz"))
    parts = (frame.filter(regex=f"^{letter}").to_numpy(float) for letter in "xy")
    x, x_test, y, y_test = train_test_split(*parts, test_size=0.3, random_state=seed)
    inputs, targets = StandardScaler().fit(x), StandardScaler().fit(y)
    x_test, y_test, started = inputs.transform(x_test), targets.transform(y_test), time.perf_counter()
    model.fit(inputs.transform(x), targets.transform(y))
    seconds, coverage = time.perf_counter() - started, np.nan
    if hasattr(model, "predict_interval"):
        lower, upper = model.predict_interval(x_test, level=0.9)
        coverage = np.mean((lower <= y_test) & (y_test <= upper))
    errors = np.mean((model.predict(x_test) - y_test) ** 2, 0) / np.mean(y_test**2, 0)
    return np.sqrt(errors).mean(), seconds, coverage


def weather(folds: int, step: int) -> str:
    """Each model sees every fifth day of the precipitation, and is judged on those and on the others."""
    frame = read_table(data_file("curves/canadian_weather.csv.gz"))
    x, y = (frame.filter(like=word).to_numpy(float) for word in ("temperature", "precipitation"))
    x, y, days = x[:, ::step], np.log10(np.maximum(y, 0.05)), np.arange(365)
    seen, found = days[::5], dict[str, list[np.ndarray]]()
    for train, test in [*KFold(7, shuffle=True, random_state=0).split(x)][:folds]:
        known, scaler = y[train][:, seen], StandardScaler().fit(x[train])
        plain = {
            "the mean": known.mean(0)[None],
            "ridge": ridge().fit(scaler.transform(x[train]), known).predict(scaler.transform(x[test])),
            "separable, `average=False`": MatrixKernelRegressor(average=False)
            .fit(x[train], known)
            .predict(x[test]),
            "the default": MatrixKernelRegressor().fit(x[train], known).predict(x[test]),
        }
        curves = {name: np.array([np.interp(days, seen, row) for row in own]) for name, own in plain.items()}
        model = MatrixKernelRegressor(output_coordinates=seen).fit(x[train], known)
        for name, own in (curves | {"`output_coordinates`": model.predict(x[test], at=days)}).items():
            found.setdefault(name, []).append(np.mean((own - y[test]) ** 2, 0))
    errors = {name: np.mean(own, 0) for name, own in found.items()}
    rows = [
        [name, f"{own[seen].mean():.4f}", f"{np.delete(own, seen).mean():.4f}"]
        for name, own in errors.items()
    ]
    return table(["Model", "MSE on the given days", "between them"], rows)


def run(page: Page, quick: bool) -> None:
    warnings.simplefilter("ignore")
    names, seeds = (TABLES[2:3], SEEDS[:1]) if quick else (TABLES, SEEDS)
    for make in () if quick else MODELS.values():
        trial(make(), "slump", 0)  # Imports are not timed.
    found = {
        label: np.array([np.mean([trial(make(), name, seed) for seed in seeds], 0) for name in names]).T
        for label, make in MODELS.items()
    }
    control = np.minimum(found["ridge"][0], found["extra trees"][0])
    rows = [
        [label, *(f"{e:.3f}" for e in errors), f"{np.exp(np.log(errors / control).mean()):.3f}"]
        for label, (errors, _, _) in found.items()
    ]
    page.put("multi-output", table(["", *names, "over the better of ridge and trees"], rows))
    rows = [
        [label, *(f"{s:.2f}" for s in seconds), f"{seconds.sum():.2f}"]
        for label, (_, seconds, _) in found.items()
    ]
    page.put("multi-output-seconds", table(["", *names, "in all"], rows))
    coverage = found["Kernwerk"][2]
    page.put(
        "multi-output-coverage", table([*names, "mean"], [[f"{c:.1%}" for c in (*coverage, coverage.mean())]])
    )
    page.put("weather-curves", weather(*((1, 120) if quick else (7, 5))))
