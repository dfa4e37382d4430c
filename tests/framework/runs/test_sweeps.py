import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernwerk import write_csv
from kernwerk._training.callbacks import checkpoint
from kernwerk_plugins.solvers import Gradient

TABLE = "-m data=table data.path=train.csv data.test_path=shifted.csv data.target=y data.drop=kind"
RIDGE = f"{TABLE} model=linear solver=least_squares solver.validation_fraction=0.2"


def stamps(folder):
    return {path.parent.name: path.stat().st_mtime_ns for path in Path(folder).glob("*/metrics.json")}


@pytest.mark.slow
def test_a_failed_job_stops_no_other_and_the_table_has_them_all(kernwerk, table):
    finished = kernwerk(RIDGE, "solver.alpha=100,-1,0.1", out="s")
    assert "1 of 3 jobs failed" in finished.error
    assert finished.err.index("Job 1 failed: solver=least_squares: alpha") < finished.err.rindex("━")
    rows = pd.read_csv("s/sweep.csv")
    assert rows["solver.alpha"].tolist() == [100, -1, 0.1]
    assert rows["status"].tolist() == ["finished", "failed", "finished"]
    assert rows["target/mse"][2] == pytest.approx(
        json.loads(Path("s/2/metrics.json").read_text())["target/mse"]
    )
    assert "Best by validation/mse: solver.alpha=0.1" in finished.out
    before = stamps("s")
    assert kernwerk(RIDGE, "solver.alpha=100,1,0.1", out="s").code == 0
    assert stamps("s") == {**before, "1": stamps("s")["1"]}


@pytest.mark.slow
def test_the_best_job_is_not_chosen_on_target_rows(kernwerk, table):
    table[1].assign(y=100.0).to_csv("shifted.csv", index=False)
    finished = kernwerk(RIDGE, "solver.alpha=0,100000 seed=0,1", out="s")
    assert pd.read_csv("s/sweep.csv").groupby("solver.alpha")["target/mse"].mean().idxmin() == 100000
    assert "Best by validation/mse: solver.alpha=0 (" in finished.out
    assert "the mean of 2 jobs" in finished.out
    assert "No job is named" in kernwerk(RIDGE, "solver.validation_fraction=0 solver.alpha=0,1").out


@pytest.mark.slow
def test_a_grown_sweep_runs_only_its_new_jobs(kernwerk, table):
    kernwerk(RIDGE, "solver.alpha=1,2", out="s")
    before = stamps("s")
    finished = kernwerk(RIDGE, "solver.alpha=0,1,2", out="s")
    assert (finished.code, finished.out.count("; skipped")) == (0, 2)
    assert stamps("s") == {**before, "2": stamps("s")["2"]}
    assert pd.read_csv("s/sweep.csv")["solver.alpha"].tolist() == [1, 2, 0]
    assert "; skipped" not in kernwerk(RIDGE, "solver.alpha=1,2 overwrite=true", out="s").out
    assert len(stamps("s")) == 3


def test_a_job_is_not_skipped_once_its_file_has_changed(kernwerk, table):
    kernwerk(RIDGE, out="s")
    table[0][:200].to_csv("train.csv", index=False)
    assert "; skipped" not in kernwerk(RIDGE, out="s").out
    assert pd.read_csv("s/sweep.csv")["train/rows"].tolist() == [216, 144]


@pytest.mark.slow
def test_a_repeated_sweep_resumes_the_job_that_was_cut_short(kernwerk, table, monkeypatch):
    sweep = TABLE, "model.width=8 trainer.max_epochs=3 seed=0,1"
    kernwerk(*sweep, out="whole")
    taken, step = [], Gradient.step

    def counted(self, batch):
        taken.append(batch)
        if len(taken) == 24 + 12:
            raise KeyboardInterrupt
        return step(self, batch)

    monkeypatch.setattr(checkpoint, "_SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(checkpoint, "_SHARE_FOR_CHECKPOINTS", 1e9)
    monkeypatch.setattr(Gradient, "step", counted)
    assert kernwerk(*sweep, out="cut").code == 130
    assert kernwerk(*sweep, out="cut").code == 0
    assert len(taken) == 24 + 12 + 13
    assert Path("cut/sweep.csv").read_text() == Path("whole/sweep.csv").read_text()


def test_runs_without_a_record_are_left_alone(kernwerk, table):
    shutil.copytree(kernwerk(RIDGE).folder / "0", "old/0", ignore=shutil.ignore_patterns("job.json"))
    before = stamps("old")
    for taken in ("old", "old/0"):
        assert "already holds" in kernwerk(RIDGE, out=taken).error
    assert stamps("old") == before


@given(st.text('=+-@ \t\r\na1,"', min_size=1))
def test_no_cell_or_heading_of_a_csv_file_starts_a_formula(text):
    write_csv(pd.DataFrame({text: [text], "number": [-1.5]}), "safe.csv")
    rows = pd.read_csv("safe.csv", header=None, dtype=str, keep_default_na=False).to_numpy().tolist()
    assert [row[1] for row in rows] == ["number", "-1.5"]
    for cell, _ in rows:
        assert cell.removeprefix("'") == text
        assert not cell.startswith(("=", "+", "-", "@", "\t", "\r")) or float(cell.replace(",", ".")) < 0


@pytest.mark.slow
def test_a_job_never_gets_the_results_of_the_one_that_had_its_folder(kernwerk, table):
    kernwerk(RIDGE, "solver.alpha=1,2", out="s")
    assert kernwerk(RIDGE, "solver.alpha=1000,1,2 resume=true", out="s").code == 0
    assert pd.read_csv("s/sweep.csv")["solver.alpha"].tolist() == [1, 2, 1000]
    for extra in ("overwrite=true", ""):
        assert (
            "2 of 2 jobs failed" in kernwerk(RIDGE, "solver.alpha=1,2 data.drop=nope", extra, out="s").error
        )
    assert "holds a sweep" in kernwerk(RIDGE.removeprefix("-m"), out="s").error


@pytest.mark.slow
def test_a_sweep_can_be_trained_for_longer(kernwerk, table):
    sweep = TABLE, "model.width=8 seed=0,1 solver.patience=null"
    kernwerk(*sweep, "trainer.max_epochs=1", out="s")
    assert kernwerk(*sweep, "trainer.max_epochs=2 resume=true", out="s").code == 0
    assert pd.read_csv("s/sweep.csv")["solver/steps"].tolist() == [16, 16]
