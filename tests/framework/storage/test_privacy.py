"""A checkpoint and a logger give no training row away."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint

from kernwerk import fit
from kernwerk_plugins.datasets import Table
from reference.wandb_log import read_runs

NUMBERS = ["pulse", "salary", "sugar"]
TABLE = "data=table data.path=people.csv data.target=cost"
WANDB = "logger=wandb logger.mode=offline logger.checkpoint=true"


@pytest.fixture
def people():
    """Row 0 is the largest in every column, and the only one with a titre."""
    draw, n = np.random.default_rng(3), 120
    frame = pd.DataFrame(draw.normal([70, 40_000, 5], [9, 8000, 1], (n, 3)), columns=NUMBERS)
    frame.loc[0] *= 2
    frame["cost"] = frame["pulse"] + 4 * frame["sugar"] + draw.normal(size=n)
    frame["name"] = [f"Secret{i // 3}" for i in range(n)]
    frame["illness"] = [f"SecretPox{i // 2}" if i < 12 else ["flu", "gout"][i % 2] for i in range(n)]
    frame["titre"] = [7654.321, *[None] * (n - 1)]
    frame["ward"], frame["stays"] = np.arange(n) % 3, np.where(frame["cost"] > 90, "long", "short")
    frame.to_csv("people.csv", index=False)
    return frame


def leaves(content):
    if isinstance(content, dict):
        content = [*content.keys(), *content.values()]
    if not isinstance(content, list | tuple):
        return [content]
    return [leaf for part in content for leaf in leaves(part)]


def revealed(file, people):
    """The rare labels in a checkpoint, and the rows of which it has two numbers, on any of its scales."""
    stored = torch.load(file, weights_only=True)
    parts = leaves(stored)
    found = [part for part in parts if isinstance(part, str) and "Secret" in part]
    found += [part for part in parts if isinstance(part, float) and part == 7654.321]
    columns = [stored["shape"]["columns"].index(name) for name in NUMBERS]
    rows = people[NUMBERS].to_numpy()
    unit = (rows - stored["inputs"]["mean"][columns].numpy()) / stored["inputs"]["scale"][columns].numpy()
    tensors = [part for part in parts if isinstance(part, torch.Tensor) and part.is_floating_point()]
    for values in [*tensors, torch.tensor([part for part in parts if isinstance(part, float)])]:
        values = np.sort(values.detach().double().flatten().numpy())
        for form in rows, unit, np.arcsinh(unit):
            slack = 3e-7 * np.abs(form)  # Rounding to float32.
            is_there = values.searchsorted(form + slack) > values.searchsorted(form - slack)
            found += np.flatnonzero(is_there.sum(1) >= 2).tolist()
    return found


@pytest.mark.parametrize(
    ("model", "loss", "solver", "target"),
    [
        ("linear", "mse", "least_squares", "cost"),
        ("linear", "mse", "anchor", "cost"),
        ("trees", "mse", "boosting", "cost"),
        ("trees", "cross_entropy", "boosting", "stays"),
        ({"_name_": "matrix_kernel", "centroids": True}, "mse", "block_descent", "cost"),
        ("linear", "hsic", "gradient", "cost"),
        ("mlp", {"_name_": "hsic", "rank": 8}, "gradient", "cost"),
        ("mlp", {"_name_": "sum", "losses": ["feature_hsic", "mae"]}, "gradient", "cost"),
        ("mlp", "group_dro", "gradient", "cost"),
        ("mlp", "group_hsic", "gradient", "stays"),
        ("mlp", "cross_entropy", "gradient", "stays"),
    ],
    ids=str,
)
def test_no_checkpoint_of_a_run_holds_a_row_or_a_rare_label(people, model, loss, solver, target):
    data = Table("people.csv", target, holdout=0, group="ward", categorical="name").load(0)
    every_epoch = ModelCheckpoint("epochs", save_top_k=-1)
    trainer = {"max_epochs": 2, "callbacks": [every_epoch]}
    predictor = fit(data, model, loss, solver, trainer=trainer)
    predictor.save("run")
    assert not predictor.model.holds_rows
    files = [*Path().rglob("*.ckpt")]
    assert len(files) > 1
    assert [revealed(file, people) for file in files] == [[]] * len(files)


@pytest.mark.parametrize(("model", "solver"), [("linear", "least_squares"), ("trees", "boosting")])
@pytest.mark.parametrize("group", ["name", None])
def test_nor_do_the_models_of_patients_with_many_dated_visits(people, model, solver, group):
    draw, own = np.random.default_rng(0), np.repeat(np.arange(0, 120, 4), 10)
    visits = people.loc[own, [*NUMBERS, "cost", "name"]].assign(
        day=pd.date_range("2024", periods=300)[draw.permutation(300)]
    )
    visits["cost"] += 20 * draw.normal(size=120)[own] + draw.normal(size=300)
    visits.assign(dose=draw.normal(size=300)).to_csv("visits.csv", index=False)
    predictor = fit(
        Table("visits.csv", "cost", group=group, drop=[] if group else "name"), model, "mse", solver
    )
    predictor.save("run")
    assert (predictor.known is None) == (model == "linear")
    stored = torch.load("run/model.ckpt")
    torch.save(stored.get("known", {"member": stored})["member"], "known.ckpt")  # It has its own scales.
    assert revealed("run/model.ckpt", people) == revealed("known.ckpt", people) == []


class Inspect(Callback):
    def on_fit_end(self, trainer, module):
        Path("unfinished.ckpt").write_bytes(Path("run/model.ckpt").read_bytes())


def test_nor_does_the_training_state_of_a_run_folder(kernwerk, people):
    inspect = f"+callbacks.inspect._target_={__name__}.Inspect"
    words = "model=mlp loss=hsic loss.rank=8 solver.warm_start=false trainer.max_epochs=2 data.holdout=0"
    assert kernwerk(TABLE, words, inspect, out="run").code == 0
    assert not torch.load("unfinished.ckpt")["finished"]
    assert revealed("unfinished.ckpt", people) == revealed("run/model.ckpt", people) == []


def test_no_leaf_of_a_tiny_table_stands_for_fewer_than_five_rows(people):
    people[:18].to_csv("people.csv", index=False)
    data = Table("people.csv", "cost", holdout=0, features=NUMBERS).load(0)
    one_tree = fit(data, "trees", "mse", {"_name_": "boosting", "trees": 1}, intervals=False)
    counts = np.unique(one_tree.predict(people[:18]), return_counts=True)[1]
    assert len(counts) > 1
    assert counts.min() >= 5


def uploaded(finished):
    """The panels' names, the artifacts' files, and the text of all tables."""
    (run,) = read_runs(finished.folder)
    panels = {key.partition(".")[0] for row in run["history"] for key in row if key.startswith("report/")}
    files = {name for artifact in run["artifacts"].values() for name in artifact["files"]}
    tables = [json.loads(path.read_text()) for path in finished.folder.glob("wandb/*/files/**/*.table.json")]
    return panels, files, str(tables)


@pytest.mark.slow
@pytest.mark.parametrize("asked", [False, True])
def test_single_rows_reach_wandb_only_on_request(kernwerk, people, asked):
    with Path("people.csv").open("a") as file:
        file.write("Checked by Dr. Hush\n")
    words = f"{WANDB} logger.rows=true" if asked else WANDB
    trained = kernwerk(
        TABLE, "model=matrix_kernel solver=block_descent data.features=[pulse,salary,sugar]", words
    )
    assert len(revealed(trained.folder / "model.ckpt", people)) > 50  # The search does find rows.
    panels, files, text = uploaded(trained)
    assert {"report/results", "report/each_output"} <= panels
    assert ("report/predicted_against_observed" in panels, "Hush" in text, "model.ckpt" in files) == (
        asked,
    ) * 3
    assert ("report/residuals" in panels) == asked
    assert ("logger.rows=true allows it" in trained.err) != asked
    panels, files, _ = uploaded(kernwerk(f"predict run={trained.folder} data.path=people.csv", words))
    assert ("report/predictions" in panels, "predictions.csv" in files) == (asked, asked)
