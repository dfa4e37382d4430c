"""Searching with Optuna's sweeper."""

import json
from pathlib import Path

import pandas as pd
import pytest
import yaml

from kernwerk import KernwerkError
from reference.rank_task import result_with

pytestmark = pytest.mark.usefixtures("undrawn")

RIDGE = (
    "-m data=table data.path=train.csv data.features=[a,b] data.target=y model=linear solver=least_squares"
)
OPTUNA = "hydra/sweeper=optuna hydra.sweeper.sampler.seed=0 hydra.sweeper.n_trials=2"
MAXIMIZE = "hydra.sweeper.direction=maximize"


def optuna_s_result():
    return yaml.safe_load(Path("a/optimization_results.yaml").read_text())


@pytest.mark.parametrize(
    ("keys", "metric", "pick", "sign"),
    [
        ("", "validation/accuracy", max, -1),
        ("", "validation/mse", min, 1),
        (MAXIMIZE, "validation/accuracy", max, 1),
        (MAXIMIZE, "validation/mse", min, -1),
        (f"{MAXIMIZE} sweep.objective=validation/r2", "validation/r2", max, 1),
        ("sweep.objective=validation/mse/weight_gain", "validation/mse/weight_gain", min, 1),
    ],
)
def test_optuna_searches_an_interval_in_the_right_direction(keys, metric, pick, sign, job):
    interval = "size=tag(log,interval(0.0001,100000))"
    finished = job("-m", OPTUNA, keys, interval, body=lambda run: result_with({metric: run.config["size"]}))
    assert finished.code == 0, finished.err
    values, found = pd.read_csv("a/sweep.csv")[metric], optuna_s_result()
    best = pytest.approx(pick(values))
    assert values.min() < values.max()
    assert [found["best_params"]["size"], sign * found["best_value"]] == [best, best]
    assert json.loads(Path("a/best.json").read_text())["value"] == best


def test_a_search_from_a_file_goes_on_after_a_failed_trial(job):
    def measure(run):
        if float(run.config["size"]) < 0:
            raise KernwerkError("size is negative.")
        return result_with({"validation/mse": run.config["size"]})

    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/search.yaml").write_text(
        "# @package _global_\n"
        "defaults: [override /hydra/sweeper: optuna, override /hydra/sweeper/sampler: grid]\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {size: '-1,1,1000'}}}"
    )
    assert "1 of 3 jobs failed" in job("-cd conf experiment=search", body=measure).error
    assert float(optuna_s_result()["best_params"]["size"]) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("solver.alpha=interval(0,1)", "Add hydra/sweeper=optuna"),
        (f"{OPTUNA} solver.alpha=interval(0,1)", "Set solver.validation_fraction"),
        (f"{OPTUNA} hydra.sweeper.direction=[minimize,maximize]", "one objective"),
        ("metrics.score._target_=my.Score sweep.objective=validation/score", "Add sweep.goal"),
        ("sweep.goal=maximise", "Did you mean 'maximize'"),
    ],
)
def test_a_search_that_cannot_work_is_refused(keys, message, kernwerk, table):
    assert message in kernwerk(RIDGE, keys).error
