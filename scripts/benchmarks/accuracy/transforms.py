"""Transformable kernels beside the default regressor, on simulated delayed curves and on real series."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from kernwerk import read_table
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from pages import Page, table
from reproductions.public_data import data_file

Curve = Callable[[np.ndarray], np.ndarray]
Random = np.random.Generator

ROWS, NOISE, DELAYS, SEEDS = 35, 0.3, np.array([0, 0.37, 0.81, 1.3]), range(1000, 1016)
GRID = np.linspace(0, 6, 300)[:, None]
# Down the main stem of the Danube. A flood's window runs from 20 days before its peak at the last gauge.
GAUGES, FLOOD_DAYS, DAYS_BEFORE_PEAK = ["s10", "s9", "s7", "s5", "s3", "s2"], 60, 20


def sines(_: Random) -> Curve:
    """The method was developed on this curve, with other seeds. It has seen none of the others."""
    return lambda t: np.sin(3 * t) + 0.6 * np.sin(7 * t + 1)


def smooth(random: Random) -> Curve:
    """About a draw from a Gaussian process with a bandwidth of 0.2."""
    rates, phases = random.normal(0, 5, 40), random.uniform(0, 2 * np.pi, 40)
    return lambda t: np.cos(t[..., None] * rates + phases).sum(-1) / 20**0.5


def pulses(random: Random) -> Curve:
    centres, heights = random.uniform(-1, 6, 8), random.uniform(1, 2.5, 8)
    return lambda t: np.exp(-(((t[..., None] - centres) / 0.2) ** 2)) @ heights


def chirp(random: Random) -> Curve:
    phase = random.uniform(0, 2 * np.pi)
    return lambda t: np.sin(0.6 * (t + 2) ** 2 + phase)


#: For each case its curve, whether delays and gains are drawn, and whether each output has its own curve.
CASES = {
    "two sines": (sines, False, False, False),
    "a random smooth curve": (smooth, False, False, False),
    "a chirp, random delays": (chirp, True, False, False),
    "pulses, random delays": (pulses, True, False, False),
    "smooth, random delays and gains": (smooth, True, True, False),
    "unrelated smooth curves": (smooth, False, False, True),
    "unrelated pulses": (pulses, False, False, True),
}


def delay(x: np.ndarray, by: float) -> np.ndarray:
    return x - by


def simulate(case: tuple[Any, ...], seed: int) -> list[float]:
    """The true errors of the default, of known delays and of learned ones; and the worst delay's miss."""
    (make, draws_delays, draws_gains, is_unrelated), random = case, np.random.default_rng(seed)
    delays = np.r_[0, random.uniform(-1.3, 1.3, 3)] if draws_delays else DELAYS
    gains = random.uniform(0.5, 3, 4) if draws_gains else np.ones(4)
    curves = [make(random) for _ in delays] if is_unrelated else [make(random)] * 4
    x = random.uniform(0, 6, (ROWS, 1))
    y, truth = (np.hstack([f(t - by) for f, by in zip(curves, delays, strict=True)]) for t in (x, GRID))
    y = gains * (y + NOISE * random.normal(size=y.shape))
    known = [partial(delay, by=by) for by in delays]
    models = [MatrixKernelRegressor(transforms=each).fit(x, y) for each in (None, known, "shift")]
    errors = [np.mean((model.predict(GRID) / gains - truth) ** 2) for model in models]
    return [*errors, np.abs(models[2].shifts_[:, 0] - delays * (not is_unrelated)).max()]


def simulations(names: list[str], seeds: range) -> str:
    rows = []
    for name in names:
        *errors, misses = np.array([simulate(CASES[name], seed) for seed in seeds]).T
        default, known, learned = np.mean(errors, 1)
        right = f"{np.sum(misses <= 0.05)} of {len(seeds)}"
        ratios = f"{known / default:.2f}", f"{learned / default:.2f}"
        rows.append([name, f"{default:.3f}", *ratios, f"{np.median(misses):.3f}", right])
    columns = [
        "known delays, over that",
        "`shift`, over that",
        "worst delay's miss, median",
        "all within 0.05",
    ]
    return table(["Outputs", "the default's MSE", *columns], rows)


def hide_and_predict(y: np.ndarray, share: float, is_staggered: bool, seed: int) -> list[float]:
    """The errors on the hidden values of (days, series), over each series' variance.

    The identity as each transform is the control that has all of the method but its shifts.
    """
    days, random = np.arange(len(y), dtype=float)[:, None], np.random.default_rng(seed)
    is_seen = np.broadcast_to(random.random((len(y), y.shape[1] if is_staggered else 1)) < share, y.shape)
    rows, seen = is_seen.any(1), np.where(is_seen, y, np.nan)
    found = [pd.DataFrame(seen).interpolate(limit_direction="both").to_numpy()]
    for transforms in (None, [np.copy] * y.shape[1], "shift"):
        model = MatrixKernelRegressor(transforms=transforms, cv=5).fit(days[rows], seen[rows])
        found.append(model.predict(days))
    return [((each - y) ** 2 / y.var(0))[~is_seen].mean() for each in found]


def floods() -> list[np.ndarray]:
    """The logarithm of the flow about each year's highest peak."""
    frame = read_table(data_file("graphs/danube.csv.gz"))
    flow, years = np.log(frame[GAUGES].to_numpy(float)), frame["date"].astype(str).str[:4]
    peaks = frame[GAUGES[-1]].groupby(years).idxmax()
    starts = np.clip(peaks - DAYS_BEFORE_PEAK, 0, len(flow) - FLOOD_DAYS)
    return [flow[start : start + FLOOD_DAYS] for start in starts]


def temperatures() -> list[np.ndarray]:
    """A year at each of seven sets of five stations, in the file's order."""
    frame = read_table(data_file("curves/canadian_weather.csv.gz"))
    return np.split(frame.filter(like="temperature").to_numpy(float).T, 7, 1)


def real_series(waves: list[np.ndarray], years: list[np.ndarray]) -> str:
    rows = []
    for name, series, share in (("Danube floods", waves, 0.4), ("temperatures", years, 0.05)):
        for days, is_staggered in (("the same days", False), ("each its own days", True)):
            errors = np.array([hide_and_predict(y, share, is_staggered, k) for k, y in enumerate(series)])
            wins = f"{np.sum(errors[:, 3] < errors[:, 1])} of {len(series)}"
            rows.append([f"{name}, {days}", *(f"{e:.4f}" for e in errors.mean(0)), wins])
    models = ["straight lines", "the default", "identity transforms", "`shift`"]
    return table(["Series", *models, "`shift` beats the default in"], rows)


def travel_times(waves: list[np.ndarray]) -> str:
    days = np.arange(FLOOD_DAYS, dtype=float)[:, None]
    shifts = [MatrixKernelRegressor(transforms="shift", cv=5).fit(days, y).shifts_[:, 0] for y in waves]
    levels = {"lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75}
    rows = [[name, *(f"{s:.2f}" for s in np.quantile(shifts, level, 0))] for name, level in levels.items()]
    return table(["Delay in days", *GAUGES], rows)


def run(page: Page, quick: bool) -> None:
    warnings.simplefilter("ignore")
    count = 1 if quick else None
    page.put("transforms", simulations([*CASES][:count], SEEDS[:count]))
    waves, years = floods()[:count], temperatures()[:count]
    page.put("transforms-real", real_series(waves, years))
    page.put("transforms-danube", travel_times(waves))
