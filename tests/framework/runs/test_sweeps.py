"""A sweep's table and best job, and how a repeated sweep finds its jobs again."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

from kernwerk import KernwerkError
from reference.rank_task import result_with

pytestmark = pytest.mark.usefixtures("undrawn")

TABLE = "-m data=table data.path=train.csv data.test_path=shifted.csv data.target=y data.drop=kind"
UNFINISHED = Path(__file__).parents[2] / "stored/format_2_unfinished"


def measure(run):
    """The error rises with size and seed on the validation rows, and falls on the target rows."""
    if run.config["size"] < 0:
        raise KernwerkError("size is negative.")
    error = run.config["size"] + run.seed
    return result_with({"validation/mse": error, "target/mse": -error})


@pytest.fixture
def sweep(job):
    return lambda *words, body=measure, out="s": job("-m", *words, body=body, out=out)


def stamps(folder):
    return {path.parent.name: path.stat().st_mtime_ns for path in Path(folder).glob("*/metrics.json")}


def column(name, folder="s"):
    return pd.read_csv(f"{folder}/sweep.csv")[name].tolist()


def test_a_failed_job_stops_no_other_and_the_table_has_them_all(sweep):
    finished = sweep("size=100,-1,0.5")
    assert "1 of 3 jobs failed" in finished.error
    assert finished.out.index("Job 1: size=-1") < finished.out.index("Job 2: size=0.5")
    assert finished.err.startswith("Job 1 failed: size is negative.\n")
    assert (column("size"), column("status")) == ([100, -1, 0.5], ["finished", "failed", "finished"])
    assert column("target/mse")[2] == json.loads(Path("s/2/metrics.json").read_text())["target/mse"]
    assert "Best by validation/mse: size=0.5" in finished.out
    before = stamps("s")
    assert sweep("size=100,1,0.5").code == 0
    assert stamps("s") == {**before, "1": stamps("s")["1"]}


def test_the_best_job_is_chosen_on_validation_rows_and_written_to_a_file(sweep, job):
    finished = sweep("size=1000,2 seed=0,1")
    assert "Best by validation/mse: size=2 (2.5, the mean of 2 jobs)" in finished.out
    best = json.loads(Path("s/best.json").read_text())
    assert (best["job"], best["other_seeds"], best["goal"]) == ("2", ["3"], "minimize")
    assert (best["objective"], best["value"]) == ("validation/mse", 2.5)
    assert job(best["overrides"], body=measure).metrics["validation/mse"] == column("validation/mse")[2]
    assert "different validation rows" in sweep("data={part:1},{part:2}").out
    assert not Path("s/best.json").exists()
    assert (
        "The jobs cannot be ranked"
        in sweep("size=1,2", body=lambda run: result_with({"other": 1}), out="t").out
    )


def test_the_summary_pools_seeds(sweep):
    finished = sweep("size=10,-1,2 seed=0,1,5")
    jobs, pooled = pd.read_csv("s/sweep.csv").dropna(subset="target/mse"), pd.read_csv("s/pooled.csv")
    expected = jobs.groupby("size", sort=False)["target/mse"].agg(["count", "mean", "sem"]).reset_index()
    found = pooled[["size", "seeds", "target/mse", "target/mse/standard_error"]]
    assert found.to_numpy() == pytest.approx(expected.to_numpy())
    assert "2 3 4.0 ± 1.5 -4.0 ± 1.5 10 3 12.0 ± 1.5" in " ".join(finished.out.split())  # The best is first.
    assert re.findall(r"^ +(\d) .* (?:finished|failed)", finished.out, re.MULTILINE) == [*"678012345"]
    assert "over seeds" not in sweep("size=10,2").out
    assert not Path("s/pooled.csv").exists()


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            "loss=mse,hsic loss.estimator=biased,unbiased",
            [{"_name_": "mse"}, {"estimator": "biased"}, {"estimator": "unbiased"}],
        ),
        (
            "loss=mae,hsic,vrex loss.weight=3 loss.input_kernel=laplacian loss.input_kernel.sigma=2",
            [{"_name_": "mae"}, {"input_kernel._name_": "laplacian", "input_kernel.sigma": 2}, {"weight": 3}],
        ),
        (
            "loss=mse,hsic loss.input_kernel=linear,matern loss.input_kernel.nu=0.5",
            [{"_name_": "mse"}, {"input_kernel._name_": "linear"}, {"input_kernel.nu": 0.5}],
        ),
    ],
)
def test_a_setting_applies_to_the_components_that_have_it(kernwerk, table, overrides, expected):
    small = "data.group=kind model=linear trainer.max_steps=1"
    finished = kernwerk(TABLE.removesuffix(" data.drop=kind"), small, overrides, out="s")
    assert finished.code == 0, finished.err
    folders = [Path("s", str(job)) for job in column("job")]
    for folder, settings in zip(folders, expected, strict=True):
        loss = pd.json_normalize(yaml.safe_load((folder / "config.yaml").read_text())["loss"]).iloc[0]
        assert loss[[*settings]].to_dict() == settings
    assert "loss." not in str(json.loads((folders[0] / "job.json").read_text())["overrides"])
    assert "skipped" not in finished.out


def test_a_lead_that_the_seeds_could_explain_is_called_so(sweep):
    def noisy(run):
        return result_with(
            {"validation/mse": {1: [5, 1, 9], 2: [4, 4, 8], 3: [6, 2, 10]}[run.config["size"]][run.seed]}
        )

    assert "lead over size=2 is within two standard errors" in sweep("size=1,2 seed=0,1,2", body=noisy).out
    assert "lead over" not in sweep("size=1,3 seed=0,1,2", body=noisy).out  # It leads with every seed.


def test_a_task_names_its_own_objective_and_headline_metrics(kernwerk, table):
    table[0][["a", "y"]][:60].to_csv("series.csv", index=False)
    finished = kernwerk("granger -m data.path=series.csv lags=1")
    assert "validation/error is" in finished.out
    assert ["job", "status", "validation/error", "graph/selected"] in map(
        str.split, finished.out.splitlines()
    )


def test_a_grown_sweep_runs_only_its_new_jobs(sweep):
    sweep("size=1,2")
    before = stamps("s")
    finished = sweep("size=0,1,2")
    assert (finished.code, finished.out.count("; skipped")) == (0, 2)
    assert stamps("s") == {**before, "2": stamps("s")["2"]}
    assert column("size") == [1, 2, 0]
    assert "; skipped" not in sweep("size=1,2 overwrite=true").out
    assert len(stamps("s")) == 3


def test_a_job_is_not_skipped_once_its_file_has_changed(sweep):
    for text, skipped in ("1", False), ("1", True), ("2", False):
        Path("rows.csv").write_text(text)
        assert ("; skipped" in sweep("data={path:rows.csv}").out) == skipped
    assert column("job") == [0, 1]


def test_a_folder_of_images_is_known_by_their_names_and_sizes(sweep):
    def is_skipped():
        return "; skipped" in sweep("data={path:images}").out

    Path("images/cat").mkdir(parents=True)
    Path("images/cat/1.png").write_bytes(b"1")
    assert not is_skipped()
    Path("images/.DS_Store").touch()
    Path("images/cat/1.png").touch()
    assert is_skipped()
    Path("images/cat/1.png").write_bytes(b"12")
    assert not is_skipped()
    Path("images/cat").rename("images/dog")
    assert not is_skipped()


@pytest.mark.slow
def test_a_repeated_sweep_resumes_the_job_that_was_cut_short(kernwerk, table, slow_steps):
    command = TABLE, "model.width=8 trainer.max_steps=8 seed=0,1"
    kernwerk(*command, out="whole")
    slow_steps.interrupt_at = 16 + 8 + 6  # The sixth step of the second job.
    assert kernwerk(*command, out="cut").code == 130
    assert kernwerk(*command, out="cut").code == 0
    assert slow_steps.count == 16 + 8 + 6 + 3
    assert Path("cut/sweep.csv").read_text() == Path("whole/sweep.csv").read_text()


def test_runs_without_a_record_are_left_alone(sweep):
    shutil.copytree(sweep().folder / "0", "old/0", ignore=shutil.ignore_patterns("job.json"))
    before = stamps("old")
    for taken in ("old", "old/0"):
        assert "already holds" in sweep(out=taken).error
    assert stamps("old") == before


def test_a_job_never_gets_the_results_of_the_one_that_had_its_folder(sweep, job):
    sweep("size=1,2")
    assert sweep("size=1000,1,2 resume=true").code == 0
    assert column("size") == [1, 2, 1000]
    for extra in ("overwrite=true", ""):
        assert "2 of 2 jobs failed" in sweep("size=-1,-2", extra).error
    assert "holds a sweep" in job(out="s").error


def test_with_other_trainer_keys_each_job_resumes_in_its_own_folder(sweep):
    seen = []
    sweep("trainer={max_epochs:1} seed=0,1")
    sweep(
        "trainer={max_epochs:2} seed=1,0 resume=true",
        body=lambda run: seen.append((run.folder.name, run.resume)),
    )
    assert seen == [("1", True), ("0", True)]


def flatten(config, path=""):
    flat = {}
    for key, value in config.items():
        name = f"{path}.{key}".strip(".")
        if isinstance(value, dict):
            flat |= flatten(value, name)
        else:
            flat[(path or "task") if key == "_name_" else name] = value
    return flat


def stored_hash(settings):
    """As every release has computed it."""
    digest = hashlib.sha256(json.dumps(flatten(settings), sort_keys=True).encode())
    digest.update(hashlib.sha256(Path(settings["data"]["path"]).read_bytes()).digest())
    return digest.hexdigest()


@pytest.mark.parametrize(
    "change", [None, "size=4", "trainer={accelerator:auto,max_steps:7}", "losses=[{_name_:hsic,rank:8}]"]
)
def test_a_job_is_found_after_an_upgrade_that_adds_keys_unless_one_is_not_at_its_default(change, sweep):
    Path("rows.csv").write_text("1")
    words = {"data": "{path:rows.csv}", "trainer": "{accelerator:auto,devices:1}", "losses": "[hsic]"}
    sweep([f"{key}={value}" for key, value in words.items()])
    record = json.loads(Path("s/0/job.json").read_text())
    settings = record["settings"]
    assert record["identity"] == stored_hash(settings)
    del settings["size"], settings["trainer"]["devices"], settings["losses"][0]["rank"]
    Path("s/0/job.json").write_text(json.dumps(record | {"identity": stored_hash(settings)}))
    words |= dict([change.split("=")] if change else [])
    finished = sweep([f"{key}={value}" for key, value in words.items()])
    assert (finished.code, "; skipped" in finished.out) == (0, change is None)


@pytest.fixture
def stored_sweep(kernwerk):
    """Repeats a sweep of format 2, whose records hold hashes but no settings."""
    shutil.copytree(UNFINISHED, ".", dirs_exist_ok=True)
    return lambda *more: kernwerk(Path("sweep/command.txt").read_text(), *more, out="sweep")


def test_a_stored_sweep_can_be_trained_for_longer(stored_sweep):
    finished = stored_sweep("trainer.max_epochs=4 resume=true")
    assert (finished.code, "starts anew" in finished.err) == (0, False)
    assert column("trainer.max_epochs", "sweep") == [4, 4]


@pytest.mark.parametrize("change", ["", "trainer.gradient_clip_algorithm=value", "the file"])
def test_a_stored_job_is_not_taken_for_one_that_differs(change, stored_sweep):
    if change == "the file":
        pd.read_csv("table.csv")[1:].to_csv("table.csv", index=False)
    assert ("; skipped" in stored_sweep("seed=0", change if "=" in change else "").out) == (not change)
    assert column("job", "sweep") == ([0, 1, 2] if change else [0, 1])
