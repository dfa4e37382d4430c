"""Several 0/1 labels a row."""

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import Trainer
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import F1Score

from kernwerk import KernwerkError, Predictor, fit, load
from kernwerk.lightning import KernwerkModule
from reference.texts import Texts, texts

TAGS = (
    "train data._target_=reference.texts.Texts model._target_=reference.texts.Net model.outputs=3 "
    "data.inputs=[ids,mask] data.target=tags"
)
F1 = "metrics.own._target_=torchmetrics.F1Score metrics.own.task=multilabel metrics.own.num_labels=3"


def sample(rows, seed):
    """Inputs, labels, and the labels' true probabilities."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(rows, 3, generator=generator)
    chances = (2 * x[:, :2] - torch.tensor([0.0, 3.0])).sigmoid()
    return x, chances.bernoulli(generator=generator), chances


@pytest.mark.parametrize("loss", ["loss=binary_cross_entropy", "loss=hsic"])
def test_the_metrics_of_labels_are_those_of_scikit_learn(kernwerk, loss):
    run = kernwerk(TAGS, "data.task=multilabel trainer.max_epochs=2", loss, F1, "metrics.own.average=macro")
    predictor, true = load(run.folder, trust=True), np.stack([item["tags"] for item in texts(96, 2)])
    chances, predicted = (
        predictor.probabilities(Texts().predict_dataloader()),
        predictor.predict(Texts().test_dataloader()),
    )
    assert (predicted == (chances > 0.5)).all()
    expected = {
        "accuracy": 1 - metrics.hamming_loss(true, predicted),
        "exact_match": metrics.accuracy_score(true, predicted),
        "f1": metrics.f1_score(true, predicted, average="macro"),
        "own": metrics.f1_score(true, predicted, average="macro"),
        "auc": metrics.roc_auc_score(true, chances),
        "auc/tags2": metrics.roc_auc_score(true[:, 2], chances[:, 2]),
        "log_loss": metrics.log_loss(true.ravel(), chances.ravel()),
    }
    assert {key: run.metrics[f"target/{key}"] for key in expected} == pytest.approx(expected, abs=2e-3)
    assert "Each label" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("loss", ["binary_cross_entropy", nn.BCEWithLogitsLoss(), "hsic", "mse"])
def test_probabilities_approach_the_true_ones_under_any_loss(loss):
    (x, labels, _), (new, _, chances) = sample(3000, 0), sample(500, 1)
    batch = {"task": "multilabel"} if loss in ("hsic", "mse") else None
    solver = {"_name_": "gradient", "lr": 0.05, "batch_size": 128}
    predictor = fit(TensorDataset(x, labels), "linear", loss, solver, trainer={"max_epochs": 10}, batch=batch)
    assert np.abs(predictor.probabilities(new) - chances.numpy()).mean() < (0.05 if batch else 0.02)
    np.testing.assert_allclose(
        predictor.to_module(probabilities=True)(new), predictor.probabilities(new), atol=1e-6
    )


def test_labels_in_a_table(kernwerk, tmp_path):
    x, labels, _ = sample(600, 0)
    frame = pd.DataFrame(x.numpy(), columns=[*"abc"]).assign(red=labels[:, 0].bool(), big=labels[:, 1].int())
    frame.to_csv(path := tmp_path / "rows.csv", index=False)
    command = f"train data=table data.path={path} data.target=[red,big] data.task=multilabel model=linear"
    run = kernwerk(command, "loss=binary_cross_entropy trainer.max_epochs=20")
    assert run.metrics["source/auc"] > 0.8
    assert run.metrics["source/accuracy"] > run.metrics["source/baseline_accuracy"]
    written = pd.read_csv(kernwerk(f"predict run={run.folder} data.path={path}").folder / "predictions.csv")
    np.testing.assert_allclose(
        written[["probability_red", "probability_big"]], load(run.folder).probabilities(path)
    )
    assert (written["predicted_big"] == (written["probability_big"] > 0.5)).all()
    assert "no intervals or sets" in kernwerk(f"predict run={run.folder} data.path={path} interval=0.9").error
    assert "use loss=binary_cross_entropy" in kernwerk(command, "loss=cross_entropy").error
    assert "Labels must be 0 or 1" in kernwerk(command, "data.target=[red,a]").error


def test_one_logit_for_two_classes():
    x, labels, _ = sample(400, 0)
    data = TensorDataset(x, labels[:, 0].long())
    with pytest.raises(KernwerkError, match=r"for a single logit set data\.task=multilabel"):
        fit(data, nn.Linear(3, 1), "binary_cross_entropy")
    predictor = fit(
        data,
        nn.Linear(3, 1),
        "binary_cross_entropy",
        trainer={"max_epochs": 15},
        batch={"task": "multilabel"},
    )
    assert np.mean(predictor.predict(x) == (x[:, 0] > 0).numpy()) > 0.9
    for refused in (predictor.predict_interval, predictor.predict_set, predictor.adapt, predictor.sample):
        with pytest.raises(KernwerkError, match=r"[Mm]ulti-label"):
            refused(x)
    with pytest.raises(KernwerkError, match=r"[Mm]ulti-label"):
        Predictor.stack([predictor, predictor], [0.5, 0.5])


def test_a_trainer_of_ones_own_logs_the_error_rate_of_labels():
    x, labels, _ = sample(200, 0)
    module = KernwerkModule(
        nn.Linear(3, 2), nn.BCEWithLogitsLoss(), metrics={"f1": F1Score("multilabel", num_labels=2)}
    )
    (logged,) = Trainer(logger=False, enable_progress_bar=False).validate(
        module, DataLoader(TensorDataset(x, labels), 64), verbose=False
    )
    predicted = (module(x) > 0).numpy()
    assert logged["validation_error"] == pytest.approx(metrics.hamming_loss(labels, predicted))
    assert logged["validation_f1"] == pytest.approx(metrics.f1_score(labels, predicted, average="micro"))
