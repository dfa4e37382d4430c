"""What a run logs for tuning: each term, each group, the automatic settings, and a classifier's metrics."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from pytorch_lightning import Trainer
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kernwerk import build, load
from kernwerk.lightning import KernwerkModule
from reference.images import write_images
from reference.texts import Texts, texts


def write_sites(path, rows, seed, sites=("north", "south", "west")):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"a": random.normal(size=rows), "b": random.normal(size=rows), "site": random.choice(sites, rows)}
    )
    frame["y"] = frame["a"] + random.normal(size=rows) * np.where(frame["site"] == "south", 2, 0.5)
    frame["kind"] = pd.cut(frame["y"], [-99, -0.5, 0.5, 99], labels=["low", "middle", "top"])
    frame["is_high"] = frame["y"] > 0
    frame.to_csv(path, index=False)
    return frame


@pytest.fixture
def sites(tmp_path):
    """A command, and the rows of its test file."""
    write_sites(tmp_path / "train.csv", 600, 0)
    test = write_sites(tmp_path / "test.csv", 400, 1, ("south", "west"))
    files = f"data.path={tmp_path / 'train.csv'} data.test_path={tmp_path / 'test.csv'}"
    return (
        f"train data=table {files} data.features=[a,b] data.group=site trainer.max_epochs=3 logger=csv",
        test,
    )


def logged(run):
    return pd.read_csv(run.folder / "csv" / "metrics.csv")


def test_each_group_has_its_metric_and_the_gap_is_logged(kernwerk, sites):
    run = kernwerk(sites[0], "data.target=y loss=mse")
    errors = ((sites[1]["y"] - load(run.folder).predict(sites[1])) ** 2).groupby(sites[1]["site"]).mean()
    assert {site: run.metrics[f"target/mse/site={site}"] for site in errors.index} == pytest.approx(
        dict(errors)
    )
    assert run.metrics["target/mse_gap/site"] == pytest.approx(errors["south"] - errors["west"])
    assert run.metrics["source/mse/site=south"] > 3 * run.metrics["source/mse/site=north"]
    epochs = logged(run).filter(like="validation_error/site=").dropna()
    assert epochs.shape == (3, 3)
    np.testing.assert_allclose(
        logged(run)["validation_error_gap/site"].dropna(), np.ptp(epochs, axis=1), rtol=1e-5
    )


def test_each_sensitive_attribute_has_its_groups(kernwerk):
    command = (
        "train data._target_=reference.texts.Texts model._target_=reference.texts.Net loss=cross_entropy"
    )
    run = kernwerk(command, "data.sensitive=[site,age] trainer.max_epochs=1")
    rows = pd.DataFrame(texts(96, 2))
    is_right = rows["label"] == load(run.folder, trust=True).predict(Texts().test_dataloader())
    assert run.metrics["target/accuracy/site=2"] == pytest.approx(is_right[rows["site"] == 2].mean())
    assert run.metrics["target/accuracy/age=lowest quarter"] == pytest.approx(
        is_right[rows["age"] < sorted(item["age"] for item in texts(192, 0))[48]].mean()
    )


@pytest.mark.parametrize("target", ["kind", "is_high"])
def test_a_classifier_has_auc_log_loss_and_a_confusion_matrix(kernwerk, sites, target):
    run, test = kernwerk(sites[0], f"data.target={target} loss=cross_entropy"), sites[1]
    chances = load(run.folder).probabilities(test)
    scores = chances if target == "kind" else chances[:, 1]
    assert run.metrics["target/auc"] == pytest.approx(
        metrics.roc_auc_score(test[target], scores, multi_class="ovr")
    )
    assert run.metrics["target/log_loss"] == pytest.approx(metrics.log_loss(test[target], chances))
    draws = np.random.default_rng(0).integers(400, size=(200, 400))
    resampled = [
        metrics.roc_auc_score(test[target].to_numpy()[d], scores[d], multi_class="ovr") for d in draws
    ]
    assert run.metrics["target/auc_se"] == pytest.approx(np.std(resampled), rel=0.15)
    page = (run.folder / "report.html").read_text()
    assert "Confusion matrix of the target rows" in page
    assert "Calibration of the probabilities" in page


def test_the_terms_of_a_sum_add_up_under_the_weights_that_were_chosen(kernwerk, sites, undrawn):
    run = kernwerk(sites[0], "data.target=y loss=sum loss.losses=[mae,hsic]")
    chosen, rows = yaml.safe_load((run.folder / "csv" / "hparams.yaml").read_text()), logged(run)
    weight = chosen["auto.loss.weights.1"]
    for whole, prefix in (("objective", "objective/"), ("validation_loss", "validation_loss/")):
        terms = rows[f"{prefix}mae"] + weight * rows[f"{prefix}hsic"]
        np.testing.assert_allclose(terms.dropna(), rows[whole].dropna(), rtol=1e-5)
    assert {
        key: chosen[f"auto.{key}"] for key in ("solver.batch_size", "data.task", "data.cv", "solver.monitor")
    } == {
        "solver.batch_size": 32,
        "data.task": "regression",
        "data.cv": "rows",
        "solver.monitor": "validation_error",
    }
    # A run with the chosen values in place of the automatic ones is the same run.
    keys = ["solver.lr", "solver.batch_size", "solver.patience"]
    again = kernwerk(
        sites[0],
        "data.target=y loss=sum loss.losses=[mae,hsic]",
        [f"{k}={chosen[f'auto.{k}']}" for k in keys],
    )
    assert again.metrics == run.metrics
    assert (
        1 < chosen["auto.loss.losses.1.input_kernel.sigma"] < 1.4
    )  # The median rule on two standardised columns.


def test_the_matrix_kernel_says_what_it_chose(kernwerk, sites, undrawn):
    command = sites[0].replace(
        "trainer.max_epochs=3", "data.target=y model=matrix_kernel solver=block_descent"
    )
    run = kernwerk(command, "solver.average=false")
    chosen = yaml.safe_load((run.folder / "csv" / "hparams.yaml").read_text())
    assert chosen["auto.solver.lam"] == run.metrics["solver/lam"]
    assert (chosen["auto.solver.route"] == "low_rank") == run.metrics["solver/low_rank"]
    assert "auto.solver.average" not in chosen
    assert chosen["auto.solver.ridge_step"] in ("eigen", "preconditioned_cg")
    assert (chosen["auto.model.by.0"], chosen["auto.model.by.1"]) == ("input", "column")


def test_an_image_folder_says_what_it_chose(kernwerk, undrawn):
    write_images("images", 4)
    run = kernwerk("train data=image_folder data.path=images data.size=8 trainer.max_steps=1 logger=csv")
    chosen = yaml.safe_load((run.folder / "csv" / "hparams.yaml").read_text())
    assert (chosen["auto.data.workers"], chosen["auto.data.layout"]) == (0, "class")


def test_a_trainer_of_ones_own_logs_terms_and_groups():
    x, groups = torch.randn(64, 2), torch.arange(64) % 2
    loader = DataLoader(TensorDataset(x, x[:, :1] * groups[:, None], groups), 32)
    module = KernwerkModule(
        nn.Linear(2, 1), build("loss", {"_name_": "sum", "losses": ["mse", "mse"], "weights": [1, 2]})
    )
    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, loader, loader)
    found = {name: value.item() for name, value in trainer.callback_metrics.items()}
    assert found["objective"] == pytest.approx(3 * found["objective/mse"]) == 3 * found["objective/mse_2"]
    assert found["validation_error/group=0"] == pytest.approx(module(x[::2]).square().mean().item())
    assert module.loss.terms is None


@pytest.mark.parametrize(("metric", "best"), [("auc", max), ("accuracy/site=south", max), ("log_loss", min)])
def test_a_sweep_knows_which_way_each_metric_improves(kernwerk, sites, undrawn, metric, best):
    words = "-m data.target=is_high loss=cross_entropy model=linear solver.lr=1e-9,0.1"
    sweep = kernwerk(sites[0], words, [f"sweep.objective='validation/{metric}'"])
    assert json.loads((sweep.folder / "best.json").read_text())["goal"] == f"{best.__name__}imize"
