"""overwrite=true, the folder's lock, and the files that no run may replace."""

import errno
import os
import shutil
import sys
from pathlib import Path

import pytest
from filelock import FileLock, Timeout
from pytorch_lightning import Callback

from kernwerk import load

pytestmark = pytest.mark.usefixtures("undrawn")

STORED = Path(__file__).parents[2] / "stored"
TABLE = "data=table data.path=train.csv data.target=y data.drop=kind"
RIDGE = f"{TABLE} model=linear solver=least_squares solver.validation_fraction=0.2"
FILES = {".kernwerk-run.json", "config.yaml", "metrics.json", "report.html"}
RUN = FILES | {"model.ckpt"}


def names(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*")}


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


def interrupt(*_):
    raise KeyboardInterrupt


def writing(*files, then=lambda run: None):
    """The body of a task that writes these files."""

    def body(run):
        for name in files:
            put(run.folder / name, f"seed {run.seed}")
        then(run)

    return body


class Interrupt(Callback):
    on_fit_end = interrupt


@pytest.mark.slow
def test_the_old_run_stays_until_the_new_one_finishes(kernwerk, table, monkeypatch):
    kernwerk(RIDGE, "logger=csv callbacks=[checkpoint]", out="a")
    old = contents("a")
    stop = f"+callbacks.stop._target_={__name__}.Interrupt"
    assert kernwerk(RIDGE, stop, "seed=1 overwrite=true", out="a").code == 130
    assert {path: path.read_bytes() for path in old} == old
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert kernwerk(RIDGE, "seed=1 overwrite=true", out="a").code == 0
    assert (load("a").config["seed"], load("a").config["resume"]) == (1, True)
    assert names("a") == RUN


def test_a_replacement_without_a_checkpoint_resumes_from_its_own_files(job):
    job(task="listed")
    assert job("seed=1 overwrite=true", body=writing("fits.csv", then=interrupt), task="listed").code == 130
    assert job("seed=1 resume=true", task="listed").code == 0
    assert (names("a"), Path("a/fits.csv").read_text()) == (FILES | {"fits.csv"}, "seed 1")


def test_a_move_that_was_cut_short_is_finished_by_the_next_job(job, monkeypatch):
    job()
    with monkeypatch.context() as patch:
        patch.setattr(
            shutil, "move", lambda old, new: interrupt() if "report" in old.name else old.rename(new)
        )
        assert job("seed=1 overwrite=true").code == 130
    assert not Path("a/metrics.json").exists()
    assert "had seed=1" in job("resume=true").error
    assert names("a") == FILES


@pytest.mark.slow
def test_another_task_leaves_nothing_of_the_old_run_but_keeps_the_users_files(kernwerk, tasks, table):
    for name in ("notes.txt", "checkpoints/mine.ckpt", "comparison.csv"):
        put(f"a/{name}")
    table[0][["a", "y"]][:60].to_csv("a/series.csv", index=False)
    own = names("a")
    kernwerk(RIDGE, "callbacks=[checkpoint]", out="a")
    shutil.copy("a/model.ckpt", "model.ckpt")
    assert kernwerk("granger data.path=a/series.csv lags=1 overwrite=true", out="a").code == 0
    graph = {"edges.csv", "nodes.csv", "same_step.csv", "shapes.csv", "graph.svg", "graph.graphml"}
    assert names("a") == own | graph | FILES

    predict = "predict run=model.ckpt data.path=train.csv overwrite=true"
    assert f"Predictions: {Path('a/predictions.csv').resolve()}" in kernwerk(predict, out="a").out
    assert names("a") == own | {"predictions.csv"} | FILES
    shutil.copytree("a", "b")
    kernwerk("attend overwrite=true", out="b")
    assert names("b") == own | FILES
    kernwerk(RIDGE.replace("train.csv", "a/predictions.csv"), "overwrite=true", out="a")
    assert names("a") == own | {"predictions.csv"} | RUN


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("graph.svg", "granger data.path=train.csv"),
        ("weights.csv", "compare data.path=train.csv data.target=y data.group=kind trainer.devices=1"),
        ("predictions.csv", "predict run=elsewhere data.path=train.csv overwrite=true"),
        ("config.yaml", "train"),
        ("config.yaml", "overwrite=true"),
        ("metrics.json", "train"),
        ("model.ckpt", "overwrite=true"),
        ("csv/metrics.csv", "logger=csv resume=true"),
        ("wandb/run-id.txt", "train"),
    ],
)
def test_no_task_replaces_a_file_of_the_user(name, command, kernwerk):
    put(f"a/{name}", "seed: 3")
    error = kernwerk(command, out="a").error
    assert f"{Path(name)}, which no run wrote" in error
    assert "overwrite" not in error.rpartition(name)[2]
    assert contents("a") == {Path("a", name): b"seed: 3"}


def test_a_run_keeps_its_own_file_if_it_reads_it_or_the_user_has_changed_it(job):
    job(body=writing("result.csv"))
    assert "already holds a run" in job().error
    os.symlink("a/result.csv", "link.csv")
    assert "result.csv is an input" in job("data={path:link.csv} overwrite=true").error
    put("a/result.csv", "seed 9")
    assert "has been edited" in job("resume=true").error
    assert Path("a/result.csv").read_text() == "seed 9"


def test_a_run_keeps_the_weights_that_it_starts_from(kernwerk):
    shutil.copytree(STORED / "format_3/images", "a")
    error = kernwerk("model=torchvision model.weights=a overwrite=true", out="a").error
    assert "model.ckpt is an input" in error


def test_overwriting_deletes_no_file_that_only_has_the_name_of_a_runs(job):
    put("a/tensorboard/events.out.tfevents.1")
    job("logger=tensorboard", task="listed")
    assert Path("a/tensorboard/events.out.tfevents.1").read_text() == "mine"
    for name in ("csv/metrics.csv", "checkpoints/epoch=3.ckpt"):
        put(f"a/{name}")
    with Path("a/config.yaml").open("a") as config:
        config.write("# The first try\n")
    assert job("overwrite=true", task="listed").code == 0
    mine = {"tensorboard/events.out.tfevents.1", "csv/metrics.csv", "checkpoints/epoch=3.ckpt"}
    assert {path.relative_to("a").as_posix() for path in contents("a")} - FILES == mine


@pytest.mark.parametrize(("name", "more"), [("notes.txt", ""), ("plots/fit.txt", "overwrite=true")])
def test_an_undeclared_file_replaces_none_of_the_users_by_default(name, more, job):
    put(f"a/{name}")
    put("a/other.txt")
    assert f"{Path(name)}. Move that away, and add resume=true" in job(more, body=writing(name)).error
    assert Path("a", name).read_text() == "mine"
    assert "already holds a run" in job().error
    Path("a", name).rename("moved.txt")
    assert job("resume=true").code == 0
    assert (Path("a", name).read_text(), Path("a/other.txt").read_text()) == ("seed 0", "mine")
    assert not Path("a/.replacement").exists()


def test_an_undeclared_file_is_replaced_only_if_a_run_made_it(job):
    files = "result.csv", "plots/fit.txt"
    job(body=writing(*files))
    assert job("resume=true", body=writing(*files)).code == 0
    assert job("seed=1 overwrite=true", body=writing(*files)).code == 0
    put("a/notes.txt")
    body = writing(*files, "notes.txt")
    assert "notes.txt. Move that away" in job("seed=1 resume=true", body=body).error
    assert "notes.txt. Move that away" in job("seed=2 overwrite=true", body=body).error
    found = [Path("a", name).read_text() for name in (*files, "notes.txt", ".replacement/notes.txt")]
    assert found == ["seed 1", "seed 1", "mine", "seed 2"]


@pytest.mark.parametrize("name", ["plots/mine.txt", "plots/fit.txt"], ids=["added", "changed"])
def test_a_file_of_the_user_is_safe_in_a_subfolder_that_a_run_made(name, job):
    job(body=writing("plots/fit.txt"))
    put(f"a/{name}")
    for words in ("resume=true", "overwrite=true"):
        assert f"{Path(name)}. Move that away" in job(words, body=writing(name)).error
    assert Path("a", name).read_text() == "mine"


@pytest.mark.parametrize("has_manifest", [True, False], ids=["today", "earlier release"])
def test_a_task_that_lists_no_files_resumes_again_and_again_beside_the_users(has_manifest, job):
    def add_a_step(run, then=lambda: None):
        for name in ("state/steps.txt", "steps.csv"):
            put(run.folder / name, (run.folder / name).read_text() + "+")
        then()

    job(body=writing("state/steps.txt", "steps.csv"))
    if not has_manifest:
        Path("a/.kernwerk-run.json").unlink()
    put("a/notes.txt")
    before = names("a")
    assert job("resume=true", body=lambda run: add_a_step(run, interrupt)).code == 130
    assert [job("resume=true", body=add_a_step).code for _ in range(2)] == [0, 0]
    found = [Path("a", name).read_text() for name in ("state/steps.txt", "steps.csv", "notes.txt")]
    assert (found, names("a")) == (["seed 0+++", "seed 0+++", "mine"], before)


def test_a_task_resumes_from_the_bare_state_that_an_earlier_release_left_and_no_file_is_lost(job):
    def add_a_step(run, then=lambda: None):
        for name in state:
            put(run.folder / name, (run.folder / name).read_text() + "+")
        put("a/job.log", "grown")
        then()

    state = "state/steps.txt", "steps.csv"
    for name in (*state, "job.log"):
        put(f"a/{name}", "+")
    assert job("resume=true", body=lambda run: add_a_step(run, interrupt)).code == 130
    assert "Its previous content is in steps.csv.before-resume" in job("resume=true", body=add_a_step).err
    assert job("resume=true", body=add_a_step).code == 0
    found = {name: Path("a", name).read_text() for name in names("a") - FILES - {"state"}}
    kept = {f"{name}.before-resume": "+" for name in state}
    assert found == dict.fromkeys(state, "++++") | kept | {"job.log": "grown"}
    assert "job.log. Move that away" in job("resume=true", body=writing("job.log")).error


def test_no_file_of_the_working_directory_is_taken_for_a_tasks_state(job, monkeypatch):
    put("a/notes.txt")
    monkeypatch.chdir("a")
    assert "notes.txt. Move that away" in job("resume=true", body=writing("notes.txt")).error
    assert Path("notes.txt").read_text() == "mine"


def test_resuming_with_other_settings_deletes_no_unfinished_run_beside_the_users_files(job):
    put("a/notes.txt")
    assert job(body=writing("state.txt", then=interrupt)).code == 130
    before = contents("a")
    assert "had seed=0, not 1" in job("seed=1 resume=true").error
    assert contents("a") == before


def test_resuming_with_other_settings_never_replaces_a_trained_model(kernwerk, job, table):
    shutil.copytree(STORED / "format_2/hsic", "trained")
    before = contents("trained")
    assert "in place of resume=true" in kernwerk(RIDGE, "resume=true overwrite=true", out="trained").error
    assert contents("trained") == before
    job()  # It has no model to lose.
    assert job("seed=1 resume=true overwrite=true").code == 0


def test_what_a_failed_or_killed_job_left_is_no_obstacle_and_is_there_for_resuming(job):
    def stop(run):
        for copy in ("killed", "resumed"):
            shutil.copytree("failed", copy)
        interrupt()

    files = "result.csv", "state.txt"
    assert job("logger=csv", body=writing(*files, then=stop), out="failed").code == 130
    assert [job("logger=csv", body=writing(*files), out=each).code for each in ("failed", "killed")] == [0, 0]
    seen = []
    job("resume=true", body=lambda run: seen.extend(os.listdir(run.folder)), out="resumed")
    assert "state.txt" in seen


@pytest.mark.parametrize("stored", ["format_1/mlp", "format_2_unfinished/classes"])
def test_a_run_of_an_earlier_release_can_be_overwritten(stored, job):
    shutil.copytree(STORED / stored, "a")
    others = names("a") - RUN
    assert "already holds a run" in job().error
    assert job("overwrite=true", body=writing("result.csv")).code == 0
    assert names("a") == others | {"result.csv"} | FILES


@pytest.mark.parametrize("name", ["best.json", "multirun.yaml"])
def test_a_sweep_replaces_no_file_of_the_user(name, kernwerk):
    put(f"s/{name}")
    assert f"{name}, which no run wrote" in kernwerk("-m seed=0,1 overwrite=true", out="s").error
    assert contents("s") == {Path("s", name): b"mine"}


def test_a_sweep_leaves_alone_its_input_the_users_config_an_empty_folder_and_a_job_at_work(job):
    fcntl = pytest.importorskip("fcntl")
    Path("a/2024").mkdir(parents=True)
    put("a/config.yaml")
    assert job("-m seed=0").code == 0
    before = contents("a")
    assert "sweep.csv is an input" in job("-m data={path:a/sweep.csv}").error
    for busy in ("a", "a/0"):
        descriptor = os.open(busy, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        assert "Another run is writing" in job("-m seed=0 overwrite=true").error
        os.close(descriptor)
    assert (contents("a"), Path("a/2024").exists()) == (before, True)


def test_a_running_job_holds_its_lock_with_a_file_as_windows_needs(job, monkeypatch):
    def open_no_folder(path, *arguments, **keywords):
        if os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Permission denied")
        return usual(path, *arguments, **keywords)

    def try_to_lock(run):
        with pytest.raises(Timeout):
            FileLock(run.folder / ".kernwerk.lock").acquire(timeout=0)

    usual = os.open
    monkeypatch.setattr(os, "open", open_no_folder)
    monkeypatch.setitem(sys.modules, "fcntl", None)
    assert job(body=try_to_lock).code == 0
    with FileLock("a/.kernwerk.lock"):
        assert "Another run is writing" in job("overwrite=true").error


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_is_no_obstacle(number, job, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", flock)
    assert job().code == 0
    assert names("a") == FILES


def test_a_new_run_leaves_nothing_of_an_abandoned_one_to_resume(job):
    put("a/notes.txt")
    assert job(body=writing("state.txt", then=interrupt)).code == 130
    Path("a/notes.txt").unlink()
    assert job().code == 0
    assert names("a") == FILES
