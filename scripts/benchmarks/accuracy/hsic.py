"""Default HSIC beside default squared error and validated ridge, on shifted test sets."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from kernwerk import Data, Shape, Split, build, fit, read_table
from pages import Page, table
from reproductions.public_data import data_file

Case = tuple[str, Callable[[int], Data]]

LOSSES = ("mse", "hsic")
SENSORS = ["PT08.S1(CO)", "PT08.S2(NMHC)", "PT08.S3(NOx)", "PT08.S4(NO2)", "PT08.S5(O3)", "T", "RH", "AH"]


def paper() -> Iterator[Case]:
    """Against the noise-free target, so that the error is the excess over the noise."""

    def load(rows: str, seed: int) -> Data:
        data = build("data", "synthetic").load(seed)
        slopes = torch.from_numpy(np.random.default_rng(seed).normal(scale=0.1, size=(100, 1)))
        inputs = getattr(data, rows).inputs
        return Data(data.shape, data.train, target=Split(inputs, inputs @ slopes))

    for rows, name in (("source", "in-distribution"), ("target", "shifted")):
        yield f"`data=synthetic`, {name} (`{rows}/`)", partial(load, rows)


def synthetic() -> Iterator[Case]:
    """1,000 rows of 8 Gaussian inputs; the target's are shifted by 0.5, and have no noise."""

    def load(kind: str, seed: int) -> Data:
        random = np.random.default_rng(seed)
        x = np.vstack([random.normal(size=(1000, 8)), random.normal(0.5, size=(5000, 8))])
        y = x @ random.normal(size=8) / 8**0.5
        noise = random.normal(size=1000)
        if kind == "skewed noise":
            noise = random.exponential(size=1000) - 1
        elif kind == "outliers":
            noise = 0.3 * noise + (random.random(1000) < 0.05) * random.normal(0, 10, 1000)
        elif kind == "curved truth":
            y += np.sin(2 * x[:, 0]) + 0.7 * x[:, 1] * x[:, 2]
        elif kind == "mostly zeros":
            y = 4 * np.maximum(y / y[:1000].std() - 1, 0) ** 2
            noise *= 0.3 * y[:1000]
        y[:1000] += noise
        rows = Split(torch.from_numpy(x), torch.from_numpy(y[:, None]))
        return Data(Shape((8,), ("y",)), rows[:1000], target=rows[1000:])

    for kind in ("Gaussian noise", "skewed noise", "outliers", "curved truth", "mostly zeros"):
        yield kind, partial(load, kind)


def bike() -> Iterator[Case]:
    for year in (1, 2):
        for season in (1, 2, 3, 4):
            fold = build("data", {"_name_": "bike", "year": year, "season": season})
            yield f"bike, year {year}, season {season}", fold.load


def air() -> Iterator[Case]:
    frame = read_table(data_file("wild/AirQualityUCI.csv"), missing=[-200])
    frame = frame.dropna(subset=[*SENSORS, "CO(GT)"])
    rows = Split(*(torch.tensor(frame[names].to_numpy(float)) for names in (SENSORS, ["CO(GT)"])))
    seasons = torch.tensor(pd.DatetimeIndex(frame["Date"]).month.to_numpy() % 12 // 3)

    def load(season: int, seed: int) -> Data:
        shape = Shape((len(SENSORS),), ("CO(GT)",))
        return Data(shape, rows[seasons != season], target=rows[seasons == season])

    for season, name in enumerate(["winter", "spring", "summer", "autumn"]):
        yield f"air quality, {name}", partial(load, season)


def errors(data: Data, model: str, seed: int) -> list[float]:
    assert data.target is not None
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-4, 5, 37)))
    ridge.fit(data.train.inputs.numpy(), data.train.targets[:, 0].numpy())
    fitted = [ridge, *(fit(data, model, loss, seed=seed) for loss in LOSSES)]
    inputs, targets = data.target.inputs.numpy(), data.target.targets[:, 0].numpy()
    return [float(np.mean((each.predict(inputs) - targets) ** 2)) for each in fitted]


def compared(cases: Iterable[Case], model: str, seeds: int) -> str:
    rows = []
    for name, load in cases:
        found = np.array([errors(load(seed), model, seed) for seed in range(seeds)])
        cells = (
            f"{column.mean():.3g}" + (f" ± {column.std(ddof=1):.2g}" if np.ptp(column) else "")
            for column in found.T
        )
        rows.append([name, *cells])
    return table(["Data", "Ridge", *(f"`{model}`, `{loss}`" for loss in LOSSES)], rows)


def run(page: Page, quick: bool) -> None:
    studies = {
        "hsic-paper": (paper(), "linear", 8),
        "hsic-linear": (chain(synthetic(), bike(), air()), "linear", 3),
        "hsic-mlp": (synthetic(), "mlp", 3),
    }
    for name, (cases, model, seeds) in studies.items():
        page.put(name, compared(islice(cases, 1), model, 1) if quick else compared(cases, model, seeds))
