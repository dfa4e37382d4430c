"""The model that `compare` recommends, on groups that it has never seen, beside its own members and ridge."""

import multiprocessing
import warnings
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kernwerk import Predictor, fit, load, read_table
from kernwerk._cli import main
from kernwerk_plugins.datasets import Table
from pages import Page, table
from reproductions.public_data import data_file

TABLES = {
    "beijing_ozone": "ozone",
    "computer_prices": "computers",
    "flight_delays": "flights",
    "house_prices": "houses",
    "parkinsons": "Parkinson's",
    "salaries": "salaries",
    "seoul_temperature": "Seoul",
}
TRAINING_ROWS, LABELLED_ROWS, DRAWS = 1200, (5, 20, 100), 20
NETWORK = {"_name_": "mlp", "width": 64, "dropout": 0.0}
#: For each method of `compare`: its model, its solver, and the type of the setting that is tuned.
MEMBERS = {
    "mse": (NETWORK, "mse", "gradient", float),
    "hsic": (NETWORK, "hsic", "gradient", float),
    "boosting": ("trees", "mse", "boosting", int),
}
COMMAND = "compare data.path=t.csv data.target=target data.group=group seeds=1 trainer.devices=1 out=run"


def rows_of(name: str) -> pd.DataFrame:
    return read_table(data_file(f"shifts/{name}.csv.gz"))


def one_group(name: str, place: int, overrides: str = "") -> dict[str, float]:
    """Hide the group at this place in sorted order, compare on the others, and predict it."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    frame = rows_of(name)
    is_hidden = frame["group"] == sorted(frame["group"].unique())[place]
    known, hidden = frame[~is_hidden].sample(TRAINING_ROWS, random_state=0).sort_index(), frame[is_hidden]
    with (
        TemporaryDirectory() as folder,
        chdir(folder),
        redirect_stdout(StringIO()),
        redirect_stderr(StringIO()) as errors,
    ):
        known.to_csv("t.csv", index=False)
        if main([*COMMAND.split(), *overrides.split()]):
            raise RuntimeError(errors.getvalue())
        model = load("run")
        found = {"recommended": error(model, hidden), "coverage": coverage(model, hidden)}
        settings = pd.read_csv("run/comparison.csv").query("scope == 'mean'").set_index("method")["setting"]
        for method, (network, loss, solver, kind) in MEMBERS.items():
            key, value = settings[method].split("=")
            given = {"_name_": solver, key: value if value == "auto" else kind(value)}
            data = Table("t.csv", "target", group="group", holdout=0, cv="rows")  # As in compare.
            found[method] = error(fit(data, network, loss, given, intervals=False), hidden)
        found |= adapted("run", hidden)
    assert model.encoding is not None
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 4, 25)))
    ridge.fit(model.encoding.apply(known), known["target"])
    found["ridge"] = np.mean((ridge.predict(model.encoding.apply(hidden)) - hidden["target"]) ** 2)
    print(name, place, {key: float(f"{value:.5g}") for key, value in found.items()}, flush=True)
    return found


def error(model: Predictor, rows: pd.DataFrame) -> float:
    return float(np.mean((model.predict(rows) - rows["target"]) ** 2))


def coverage(model: Predictor, rows: pd.DataFrame) -> float:
    lower, upper = model.predict_interval(rows, 0.9)
    return float(np.mean((lower <= rows["target"]) & (rows["target"] <= upper)))


def adapted(run: str, hidden: pd.DataFrame) -> dict[str, float]:
    """The error after `adapt` over that before, and the coverage, on the rows that were not labelled."""
    found, plain = {}, load(run)
    for count in LABELLED_ROWS:
        draws = []
        for rows in (hidden.sample(frac=1, random_state=seed)[: count + 500] for seed in range(DRAWS)):
            model, rest = load(run).adapt(rows[:count]), rows[count:]
            draws.append([error(plain, rest), error(model, rest), coverage(model, rest)])
        before, after, found[f"coverage {count}"] = np.mean(draws, 0)
        found[f"labelled {count}"] = after / before
    return found


def run(page: Page, quick: bool) -> None:
    names = [*TABLES][: 1 if quick else None]
    cases = [
        (name, place) for name in names for place in range(1 if quick else rows_of(name)["group"].nunique())
    ]
    overrides = "trainer.max_steps=5 baselines=[boosting]" * quick
    with multiprocessing.get_context("spawn").Pool() as pool:
        found = pd.DataFrame(pool.starmap(one_group, [(*case, overrides) for case in cases], 1))
    found.index = pd.Index([TABLES[name] for name, _ in cases])

    def ratios(title: str, values: pd.Series) -> list[str]:
        logs = np.log(values).groupby(level=0, sort=False).mean()
        return [title, *(f"{value:.2f}" for value in np.exp([*logs, logs.mean()]))]

    def shares(title: str, values: pd.Series) -> list[str]:
        means = values.groupby(level=0, sort=False).mean()
        return [title, *(f"{value:.0%}" for value in [*means, means.mean()])]

    methods = {
        "recommended": "the recommended model",
        "mse": "network, squared error",
        "hsic": "network, HSIC",
    }
    header = ["", *(TABLES[name] for name in names), "mean"]
    errors = [
        ratios(title, found[key] / found["ridge"])
        for key, title in (methods | {"boosting": "boosting"}).items()
    ]
    page.put("shifts", table(header, errors))
    rows = [
        ratios(f"error with {count} labelled rows", found[f"labelled {count}"]) for count in LABELLED_ROWS
    ]
    rows += [shares("coverage", found["coverage"]), shares("coverage with 20", found["coverage 20"])]
    page.put("shifts-adapted", table(header, rows))
