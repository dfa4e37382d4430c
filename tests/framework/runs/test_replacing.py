"""overwrite=true."""

import shutil
from pathlib import Path

import pytest

from kernwerk import load
from kernwerk._runs import execution

TABLE = "data=table data.path=train.csv data.target=y data.drop=kind"
RIDGE = f"{TABLE} model=linear solver=least_squares solver.validation_fraction=0.2"
RUN = {"config.yaml", "metrics.json", "model.ckpt", "report.html"}


def names(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")}


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("again", [pytest.param("resume=true", marks=pytest.mark.slow), "overwrite=true"])
def test_the_old_run_stays_until_the_new_one_is_whole(again, kernwerk, table, monkeypatch):
    kernwerk(RIDGE, "logger=csv callbacks=[checkpoint]", out="a")
    old = {path: path.read_bytes() for path in Path("a").rglob("*") if path.is_file()}
    with monkeypatch.context() as patch:
        patch.setattr(execution, "_store", interrupt)
        assert kernwerk(RIDGE, "seed=1 overwrite=true", out="a").code == 130
    assert {path: path.read_bytes() for path in old} == old
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert kernwerk(RIDGE, "seed=1", again, out="a").code == 0
    assert (load("a").config["seed"], load("a").config["resume"]) == (1, True)
    assert names("a") == RUN


@pytest.mark.slow
def test_a_move_that_was_cut_short_is_finished_by_the_next_job(kernwerk, table, monkeypatch):
    kernwerk(RIDGE, out="a")
    with monkeypatch.context() as patch:
        patch.setattr(
            shutil, "move", lambda old, new: interrupt() if "report" in old.name else old.rename(new)
        )
        assert kernwerk(RIDGE, "seed=1 overwrite=true", out="a").code == 130
    assert not Path("a/metrics.json").exists()
    assert "had seed=1" in kernwerk(RIDGE, "resume=true", out="a").error
    assert names("a") == RUN


@pytest.mark.slow
def test_another_task_leaves_nothing_of_the_old_run_but_keeps_the_users_files(kernwerk, table):
    Path("a/checkpoints").mkdir(parents=True)
    for name in ("notes.txt", "checkpoints/mine.ckpt", "comparison.csv"):
        Path("a", name).write_text("mine")
    table[0][["a", "y"]][:60].to_csv("a/series.csv", index=False)
    own = names("a")
    kernwerk(RIDGE, out="model")
    kernwerk(RIDGE, "callbacks=[checkpoint]", out="a")
    assert kernwerk("granger data.path=a/series.csv lags=1 overwrite=true", out="a").code == 0
    graph = {"edges.csv", "nodes.csv", "same_step.csv", "shapes.csv", "graph.svg", "graph.graphml"}
    assert names("a") == own | graph | RUN - {"model.ckpt"}

    predict = "predict run=model data.path=train.csv overwrite=true"
    assert f"Predictions: {Path('a/predictions.csv').resolve()}" in kernwerk(predict, out="a").out
    assert names("a") == own | {"predictions.csv"} | RUN - {"model.ckpt"}
    shutil.copytree("a", "b")
    kernwerk(RIDGE, "overwrite=true", out="b")
    assert names("b") == own | RUN
    kernwerk(RIDGE.replace("train.csv", "a/predictions.csv"), "overwrite=true", out="a")
    assert names("a") == own | {"predictions.csv"} | RUN


@pytest.mark.slow
def test_two_ranks_replace_a_run(kernwerk, table):
    kernwerk(RIDGE, "logger=csv", out="a")
    command = "model.width=8 trainer.max_epochs=1 trainer.devices=2 callbacks=[checkpoint] overwrite=true"
    assert kernwerk(TABLE, command, out="a").code == 0
    assert names("a") == RUN | {"checkpoints", "checkpoints/epoch=0-step=8.ckpt"}
