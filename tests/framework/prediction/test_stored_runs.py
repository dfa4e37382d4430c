"""Run folders that an earlier release wrote, with the scores that it gave. Never make them anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from kernwerk import load, read_table

FORMAT_1 = Path(__file__).parents[2] / "stored/format_1"


@pytest.mark.parametrize("name", ["mlp", "exact", "low_rank", "gradient"])
def test_format_1_still_predicts_the_same(name):
    scores = load(FORMAT_1 / name).scores(read_table(FORMAT_1 / "table.csv"))
    np.testing.assert_allclose(scores, np.loadtxt(FORMAT_1 / name / "scores.txt", ndmin=2), atol=1e-4)


FORMAT_2 = FORMAT_1.with_name("format_2")


@pytest.mark.parametrize("name", ["hsic", "classes", "trees"])
def test_format_2_still_predicts_the_same_from_raw_rows(name):
    model, rows = load(FORMAT_2 / name), read_table(FORMAT_2 / "table.csv")
    found = model.probabilities(rows) if model.shape.classification else model.scores(rows)
    np.testing.assert_allclose(
        found, np.loadtxt(FORMAT_2 / name / "scores.txt", ndmin=2), rtol=1e-4, atol=1e-5
    )
    assert model.outside_range(rows.assign(orders=1000))["orders"].all()


UNFINISHED = FORMAT_1.with_name("format_2_unfinished")
FORMAT_3 = FORMAT_1.with_name("format_3")


def test_format_3_still_predicts_the_same_from_image_files():
    found = load(FORMAT_3 / "images").probabilities(FORMAT_3 / "photos")
    np.testing.assert_allclose(found, np.loadtxt(FORMAT_3 / "images/scores.txt"), rtol=1e-4, atol=1e-5)


def test_format_3_still_predicts_the_same_with_an_adapted_stack():
    model, rows = load(FORMAT_3 / "adapted_stack"), read_table(FORMAT_3 / "table.csv")[-20:]
    # Its labelled rows are enough for the first level alone.
    found = np.c_[
        model.predict(rows), *model.predict_interval(rows, 0.9), *model.predict_interval(rows, 0.98)
    ]
    np.testing.assert_allclose(found, np.loadtxt(FORMAT_3 / "adapted_stack/scores.txt"), atol=1e-4)


@pytest.mark.parametrize("name", ["linear", "kernel"])
def test_format_3_still_gives_the_same_intervals_for_grouped_and_dated_rows(name):
    folder = FORMAT_1.with_name("format_3_patients")
    model, rows = load(folder / name), read_table(folder / "table.csv")[:20]
    found = np.c_[model.predict(rows), *model.predict_interval(rows, 0.9)]
    np.testing.assert_allclose(found, np.loadtxt(folder / name / "scores.txt"), rtol=1e-6)


def resumed(kernwerk, name, *more, stored=UNFINISHED):
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    return kernwerk(Path(name, "command.txt").read_text(), *more, out=name)


@pytest.mark.parametrize(
    "run",
    sorted(file.parent for file in FORMAT_1.parent.glob("*/*/solver.json")),
    ids=lambda run: f"{run.parent.name}/{run.name}",
)
def test_an_unfinished_run_ends_as_its_release_would_have_ended_it(run, kernwerk):
    name = run.name
    if torch.__version__ < "2.14" and name not in ("from_ridge", "low_rank"):
        pytest.skip("torch 2.14 began this run, and an older one does not continue it to the same numbers")
    metrics = resumed(kernwerk, name, "resume=true", stored=run.parent).metrics
    scores = load(name).scores(read_table("table.csv")[:20])
    np.testing.assert_allclose(scores, np.loadtxt(f"{name}/scores.txt", ndmin=2), atol=1e-6)
    if name != "low_rank":  # Its last steps are within rounding, so their number varies between machines.
        assert json.loads(Path(name, "solver.json").read_text()).items() <= metrics.items()
    if name in ("after_warm_start", "mistyped"):  # One of each format: its earlier defaults outlast its end.
        assert kernwerk(Path(name, "command.txt").read_text(), "resume=true", out=name).metrics == metrics


def test_an_unfinished_sweep_of_format_2_goes_on_in_its_own_folders(kernwerk):
    finished = resumed(kernwerk, "sweep")
    assert (finished.code, finished.out.count("; skipped")) == (0, 1)
    assert sorted(path.parent.name for path in Path("sweep").glob("*/metrics.json")) == ["0", "1"]
    assert "starts anew" not in finished.err
