"""The best job's file, Optuna's sweeper, and how a sweep recognises its jobs."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import yaml

from kernwerk._registry import discovery
from kernwerk._registry.signatures import Setting, settings
from kernwerk._runs.sweeps.identity import identity_of
from kernwerk._runs.sweeps.overview import Objective
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.solvers import Gradient

RIDGE = (
    "-m data=table data.path=train.csv data.features=[a,b] model=linear solver=least_squares "
    "solver.validation_fraction=0.3"
)
OPTUNA = "hydra/sweeper=optuna hydra.sweeper.sampler.seed=0 hydra.sweeper.n_trials=4"
UNFINISHED = Path(__file__).parents[2] / "stored/format_2_unfinished"


@pytest.mark.slow
def test_the_best_job_is_written_to_a_file(kernwerk, table):
    kernwerk(RIDGE, "data.target=y solver.alpha=1000,0.01 seed=0,1", out="s")
    best, rows = json.loads(Path("s/best.json").read_text()), pd.read_csv("s/sweep.csv")
    assert (best["job"], best["other_seeds"], best["goal"]) == ("2", ["3"], "minimize")
    assert best["value"] == pytest.approx(rows[best["objective"]][2:].mean())
    assert kernwerk(best["overrides"]).metrics["validation/mse"] == pytest.approx(rows["validation/mse"][2])
    assert "No job is named" in kernwerk(RIDGE, "data.target=y data.holdout=0.1,0.2", out="s").out
    assert not Path("s/best.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "metric", "pick"),
    [
        ("data.target=kind", "validation/accuracy", max),
        ("data.target=y", "validation/mse", min),
        pytest.param(
            "data.target=kind hydra.sweeper.direction=maximize",
            "validation/accuracy",
            max,
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "data.target=y hydra.sweeper.direction=maximize", "validation/mse", min, marks=pytest.mark.slow
        ),
    ],
)
def test_optuna_searches_an_interval_in_the_right_direction(keys, metric, pick, kernwerk, table):
    a, b = table[0]["a"], table[0]["b"] - 1e6  # The class lies in a small difference, which a penalty hides.
    table[0].assign(b=a + 0.1 * b, kind=b > 0).to_csv("train.csv", index=False)
    finished = kernwerk(RIDGE, OPTUNA, keys, "solver.alpha=tag(log,interval(0.0001,100000))", out="s")
    assert finished.code == 0, finished.err
    rows = pd.read_csv("s/sweep.csv")
    found = yaml.safe_load(Path("s/optimization_results.yaml").read_text())
    chosen = (rows["solver.alpha"] - found["best_params"]["solver.alpha"]).abs().idxmin()
    best = pytest.approx(pick(rows[metric]))
    assert rows[metric].min() < rows[metric].max()
    assert [rows[metric][chosen], abs(found["best_value"])] == [best, best]
    assert json.loads(Path("s/best.json").read_text())["value"] == best


def test_a_search_from_a_file_goes_on_after_a_failed_trial(kernwerk, table):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/search.yaml").write_text(
        "# @package _global_\n"
        "defaults: [override /hydra/sweeper: optuna, override /hydra/sweeper/sampler: grid]\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {solver.alpha: '-1,1,1000'}}}"
    )
    finished = kernwerk(RIDGE.removeprefix("-m"), "data.target=y -cd conf experiment=search", out="s")
    assert "1 of 3 jobs failed" in finished.error
    assert (
        float(yaml.safe_load(Path("s/optimization_results.yaml").read_text())["best_params"]["solver.alpha"])
        == 1
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("solver.alpha=interval(0,1)", "Add hydra/sweeper=optuna"),
        (
            f"{OPTUNA} solver.alpha=interval(0,1) solver.validation_fraction=0",
            "Set solver.validation_fraction",
        ),
        (f"{OPTUNA} hydra.sweeper.direction=[minimize,maximize]", "one objective"),
        ("metrics.f1._target_=my.F1 sweep.objective=validation/f1", "Add sweep.goal"),
    ],
)
def test_a_search_that_cannot_work_is_refused(keys, message, kernwerk, table):
    assert message in kernwerk(RIDGE, "data.target=y", keys).error


def test_the_goal_follows_the_metric_or_the_user():
    def value(name, direction):
        return Objective.of({"_name_": "train", "sweep": {"objective": name}}, direction).value({name: 0.5})

    assert value("validation/r2", "maximize") == 0.5
    assert value("validation/mse/weight_gain", "minimize") == 0.5
    assert value("validation/accuracy", None) == 0.5


@pytest.fixture
def stored_sweep(kernwerk, add_site, monkeypatch, tmp_path):
    """Repeats the last release's sweep, under defaults that have gained keys in three kinds of place."""
    shutil.copytree(UNFINISHED, ".", dirs_exist_ok=True)
    for cls in (Gradient, HSICLoss):

        def constructor(self, *arguments, usual=cls.__init__, gained=1, **keywords):
            usual(self, *arguments, **keywords)

        monkeypatch.setitem(settings(cls), "gained", Setting(int, 1))
        monkeypatch.setattr(cls, "__init__", constructor)
    files = discovery.installed().files
    Path("conf/trainer").mkdir(parents=True)
    gained = yaml.safe_load(files["trainer/default"].path.read_text()) | {"enable_model_summary": False}
    Path("conf/trainer/default.yaml").write_text(yaml.safe_dump(gained))
    files["trainer/default"] = type(files["trainer/default"])(
        tmp_path / "conf/trainer/default.yaml", "kernwerk"
    )
    return lambda *more: kernwerk(Path("sweep/command.txt").read_text(), "-cp conf", *more, out="sweep")


def test_a_stored_sweep_goes_on_when_the_defaults_have_gained_keys(stored_sweep):
    finished = stored_sweep()
    assert (finished.code, finished.out.count("; skipped")) == (0, 1), finished.err
    assert "starts anew" not in finished.err
    assert stored_sweep().out.count("; skipped") == 2
    assert pd.read_csv("sweep/sweep.csv")["job"].tolist() == [0, 1]


def test_a_stored_sweep_can_be_trained_for_longer(stored_sweep):
    assert stored_sweep("trainer.max_epochs=4 resume=true").code == 0
    assert pd.read_csv("sweep/sweep.csv")["trainer.max_epochs"].tolist() == [4, 4]


@pytest.mark.parametrize("change", ["solver.gained=2", "trainer.gradient_clip_algorithm=value", "the file"])
def test_a_stored_job_is_not_taken_for_one_that_differs(change, stored_sweep):
    if change == "the file":
        pd.read_csv("table.csv")[1:].to_csv("table.csv", index=False)
    assert "; skipped" not in stored_sweep("seed=0", change if "=" in change else "").out
    assert pd.read_csv("sweep/sweep.csv")["job"].tolist() == [0, 1, 2]


def test_a_folder_of_images_is_known_by_their_names_and_sizes():
    def identity():
        return identity_of({"data": {"path": "images"}})

    Path("images/cat").mkdir(parents=True)
    Path("images/cat/1.png").write_bytes(b"1")
    seen = [identity()]
    Path("images/.DS_Store").touch()
    Path("images/cat/1.png").touch()
    assert identity() == seen[0]
    Path("images/cat/1.png").write_bytes(b"12")
    seen.append(identity())
    Path("images/cat").rename("images/dog")
    assert len({*seen, identity()}) == 3
