"""Reported errors and intervals where rows depend on each other, beside those of a random split."""

import json
import warnings
from collections.abc import Callable
from contextlib import chdir, redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from kernwerk import load, read_table
from kernwerk._cli import main
from pages import Page, table
from reproductions.public_data import data_file

#: The training rows, further rows of their subjects or period, and new ones.
Rows = tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]
MODELS = {"kernel": ("model=matrix_kernel solver=block_descent", 8), "network": ("", 4)}


def subjects(seed: int) -> Rows:
    random, own = np.random.default_rng(seed), np.repeat(np.arange(230), 14)
    frame = pd.DataFrame(random.normal(size=(230, 3))[own], columns=[*"abc"]).assign(subject=own)
    frame["d"] = random.normal(size=len(own))
    noise = random.normal(size=230)[own] + 0.3 * random.normal(size=len(own))
    frame["target"] = frame.a + np.sin(2 * frame.d) + noise
    is_early = np.arange(len(own)) % 14 < 10
    return frame[(own < 30) & is_early], frame[(own < 30) & ~is_early], frame[own >= 30]


def series(seed: int) -> Rows:
    random = np.random.default_rng(seed)
    values = lfilter([0.243], [1, -0.97], random.normal(size=(850, 5)), axis=0)[200:]
    frame = pd.DataFrame(values[:, :4], columns=[*"abcd"]).assign(target=values[:, 0] + values[:, 4])
    is_kept = random.random(350) < 6 / 7
    return frame[:350][is_kept], frame[:350][~is_kept], frame[350:]


def parkinsons(seed: int) -> Rows:
    frame = read_table(data_file("shifts/parkinsons.csv.gz"))
    # The file has each patient's rows together.
    patients = frame[["age", "sex", "group"]].diff().ne(0).any(axis=1).cumsum() - 1
    frame = frame.drop(columns="group").assign(subject=patients)
    is_new = np.random.default_rng(seed // 4).permutation(patients.max() + 1)[patients] % 4 == seed % 4
    train = frame[~is_new].sample(300, random_state=seed).sort_index()
    return train, frame[~is_new].drop(train.index), frame[is_new]


CASES: dict[str, tuple[Callable[[int], Rows], str]] = {
    "subjects, named": (subjects, "data.group=subject"),
    "subjects, unnamed": (subjects, "data.drop=subject"),
    "series": (series, ""),
    "Parkinson's, named": (parkinsons, "data.group=subject"),
    "Parkinson's, unnamed": (parkinsons, "data.drop=subject"),
}


def measured(rows: Rows, words: str) -> dict[str, float]:
    with TemporaryDirectory() as folder, chdir(folder), redirect_stdout(StringIO()):
        rows[0].to_csv("t.csv", index=False)
        with redirect_stderr(StringIO()) as errors:
            if main(f"train data=table data.path=t.csv data.target=target {words} out=run".split()):
                raise RuntimeError(errors.getvalue())
        model, metrics = load("run"), json.loads(Path("run/metrics.json").read_text())
    found = {"reported": metrics.get("expected/mse", metrics["source/mse"])}
    source = metrics["source/mse"]
    for kind, frame in (("known", rows[1]), ("new", rows[2])):
        lower, upper = model.predict_interval(frame)
        found[kind] = np.mean((model.predict(frame) - frame.target) ** 2)
        found[f"{kind} coverage"] = np.mean((lower <= frame.target) & (frame.target <= upper))
        found[f"{kind} width"] = np.mean(upper - lower)
    return found | {
        key: 0.5 < value / found["new"] < 2
        for key, value in (("close", found["reported"]), ("source", source))
    }


def run(page: Page, quick: bool) -> None:
    warnings.simplefilter("ignore")
    columns = {
        "new": ("new: MSE", ".3g"),
        "reported": ("reported", ".3g"),
        "close": ("within 2×", ".0%"),
        "source": ("`source` alone", ".0%"),
        "new coverage": ("new: coverage", ".0%"),
        "known": ("known: MSE", ".3g"),
        "known coverage": ("known: coverage", ".0%"),
        "known width": ("known: width", ".3g"),
    }
    lines = []
    for case, (make, words) in CASES.items():
        for name, (model, samples) in [*MODELS.items()][: 1 if quick else None]:
            samples *= 4 if make is series else 1  # One series says far less than one sample of subjects.
            every = [make(100 + seed) for seed in range(1 if quick else samples)]
            ours, control = (
                pd.DataFrame([measured(rows, f"{words} {model} {cv}") for rows in every]).mean()
                for cv in ("", "data.cv=rows")
            )
            cells = [f"{ours[key]:{form}} ({control[key]:{form}})" for key, (_, form) in columns.items()]
            lines.append([f"{case}; {name}", *cells])
            print(*lines[-1], flush=True)
    page.put("dependent-rows", table(["", *(title for title, _ in columns.values())], lines))
