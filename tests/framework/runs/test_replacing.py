"""overwrite=true, and the files that no run may replace."""

import os
import shutil
from pathlib import Path

import pytest

from kernwerk import Result, Task, load
from kernwerk._runs import execution
from kernwerk._storage.folder import locked_run_folder
from kernwerk.report import Table

STORED = Path(__file__).parents[2] / "stored"
TABLE = "data=table data.path=train.csv data.target=y data.drop=kind"
RIDGE = f"{TABLE} model=linear solver=least_squares solver.validation_fraction=0.2"
RUN = {".kernwerk-run.json", "config.yaml", "metrics.json", "model.ckpt", "report.html"}


def names(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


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


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("graph.svg", "granger data.path=train.csv"),
        ("weights.csv", "compare data.path=train.csv data.target=y data.group=kind trainer.devices=1"),
        ("predictions.csv", "predict run=elsewhere data.path=train.csv overwrite=true"),
        ("config.yaml", "overwrite=true"),
        ("model.ckpt", "overwrite=true"),
        ("csv/metrics.csv", "logger=csv resume=true"),
        ("wandb/run-id.txt", "train"),
    ],
)
def test_no_task_replaces_a_file_of_the_user(name, command, kernwerk):
    put(f"a/{name}", "seed: 3")
    assert f"{Path(name)}, which no run wrote" in kernwerk(command, out="a").error
    assert contents("a") == {Path("a", name): b"seed: 3"}


@pytest.fixture
def writes(monkeypatch):
    """A list of the files that the next run writes in place of training. Its task declares the CSV files."""

    class Writer(Task):
        written_files = ("*.csv",)

        def run(self, run):
            for name in wanted:
                put(run.folder / name, f"seed {run.seed}")
            return Result("Files", {"validation/error": 1}, Table("Files", ["count"], [[len(wanted)]]))

    wanted = ["result.csv"]
    monkeypatch.setattr(execution, "_build_task", lambda _: Writer())
    return wanted


def test_a_run_keeps_its_own_file_if_it_reads_it_or_the_user_has_changed_it(kernwerk, writes):
    kernwerk(out="a")
    os.symlink("a/result.csv", "link.csv")
    reading = "data=table data.target=y data.path=link.csv overwrite=true"
    assert "result.csv is an input" in kernwerk(reading, out="a").error
    put("a/result.csv", "seed 9")
    assert "has changed since" in kernwerk("resume=true", out="a").error
    assert Path("a/result.csv").read_text() == "seed 9"


def test_a_run_keeps_the_weights_that_it_starts_from(kernwerk):
    shutil.copytree(STORED / "format_3/images", "a")
    assert (
        "model.ckpt is an input"
        in kernwerk("model=torchvision model.weights=a overwrite=true", out="a").error
    )


@pytest.mark.slow
def test_overwriting_deletes_no_file_that_only_has_the_name_of_a_runs(kernwerk, writes):
    put("a/tensorboard/events.out.tfevents.1")
    kernwerk("logger=tensorboard", out="a")
    for name in ("csv/metrics.csv", "checkpoints/epoch=3.ckpt"):
        put(f"a/{name}")
    with Path("a/config.yaml").open("a") as config:
        config.write("# The first try\n")
    assert kernwerk("overwrite=true", out="a").code == 0
    mine = {"tensorboard/events.out.tfevents.1", "csv/metrics.csv", "checkpoints/epoch=3.ckpt"}
    assert {path.relative_to("a").as_posix() for path in contents("a")} - RUN == mine | {"result.csv"}


@pytest.mark.slow
def test_an_undeclared_file_is_replaced_only_if_a_run_made_it(kernwerk, writes):
    writes.append("plots/fit.txt")
    kernwerk(out="a")
    assert kernwerk("seed=1 overwrite=true", out="a").code == 0
    put("a/notes.txt")
    writes.append("notes.txt")
    assert "notes.txt. Move that away" in kernwerk("seed=2 overwrite=true", out="a").error
    found = [Path("a", name).read_text() for name in (*writes, ".replacement/notes.txt")]
    assert found == ["seed 1", "seed 1", "mine", "seed 2"]


@pytest.mark.slow
def test_what_a_failed_or_killed_job_left_is_no_obstacle(kernwerk, writes, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(execution, "_store", lambda *_: interrupt(shutil.copytree("failed", "killed")))
        assert kernwerk("logger=csv", out="failed").code == 130
    assert [kernwerk("logger=csv", out=folder).code for folder in ("failed", "killed")] == [0, 0]


@pytest.mark.parametrize("stored", ["format_1/mlp", "format_2_unfinished/classes"])
def test_a_run_of_an_earlier_release_can_be_overwritten(stored, kernwerk, writes):
    shutil.copytree(STORED / stored, "a")
    others = names("a") - RUN
    assert kernwerk("overwrite=true", out="a").code == 0
    assert names("a") == others | {"result.csv"} | RUN - {"model.ckpt"}


@pytest.mark.parametrize("name", ["best.json", "multirun.yaml"])
def test_a_sweep_replaces_no_file_of_the_user(name, kernwerk):
    put(f"s/{name}")
    assert f"{name}, which no run wrote" in kernwerk("-m seed=0,1 overwrite=true", out="s").error
    assert contents("s") == {Path("s", name): b"mine"}


def test_a_sweep_leaves_alone_its_input_an_empty_folder_and_a_job_at_work(kernwerk, writes):
    Path("s/2024").mkdir(parents=True)
    assert kernwerk("-m seed=0", out="s").code == 0
    before = contents("s")
    command = "-m data=table data.path=s/sweep.csv data.target=job"
    assert "sweep.csv is an input" in kernwerk(command, out="s").error
    for busy in ("s", "s/0"):
        with locked_run_folder(Path(busy), reuse=True):
            assert "Another run is writing" in kernwerk("-m seed=0 overwrite=true", out="s").error
    assert (contents("s"), Path("s/2024").exists()) == (before, True)
