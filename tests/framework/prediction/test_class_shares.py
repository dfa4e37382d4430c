"""`set_target_mean` on classifiers."""

from pathlib import Path

import numpy as np
import pytest
import torch

from kernwerk import Data, KernwerkError, KernwerkWarning, Shape, Split, fit, load
from kernwerk._prediction.calibration import Calibration, representative

SHARES = [0.9, 0.05, 0.05]


@pytest.mark.parametrize("loss", ["cross_entropy", "mse", "hsic"])
def test_the_mean_probabilities_are_the_shares(loss):
    labels = torch.arange(300) % 3
    rows = torch.randn(300, 3) + 2 * torch.eye(3)[labels]
    data = Data(Shape((3,), ("a", "b", "c"), classification=True), Split(rows, labels))
    model = fit(
        data, "linear", loss, {"_name_": "gradient", "validation_fraction": 0}, trainer={"max_epochs": 3}
    )
    model.save("trained")
    for given, checked in ((None, rows), (rows[:50] + 1, rows[:50] + 1)):
        model = load("trained").set_target_mean([0.1, 0.1, 0.8]).set_target_mean(SHARES, given)
        model.save("moved", overwrite=True)
        exported = model.to_module(probabilities=True)(checked.double()).numpy()
        for probabilities in (model.probabilities(checked), load("moved").probabilities(checked), exported):
            # Without rows, the checkpoint's centroids stand in for the training rows.
            np.testing.assert_allclose(probabilities.mean(0), SHARES, atol=5e-3 if given is None else 1e-6)
        assert model.predict(checked).tolist() == [["a", "b", "c"][best] for best in exported.argmax(1)]


@pytest.mark.parametrize("scale", [0.01, 1, 1000])
@pytest.mark.parametrize("shares", [SHARES, [1, 0, 0], [0.33, 0.33, 0.33]])
def test_shares_are_met_however_confident_the_classifier(scale, shares):
    scores, shares = scale * torch.randn(101, 3).double(), torch.tensor(shares).double()
    moved = Calibration(torch.tensor([1.0, 0.5]), torch.zeros(3)).with_shares(scores, shares)
    np.testing.assert_allclose(moved.logits(scores).softmax(1).mean(0), shares / shares.sum(), atol=1e-6)


def test_the_stored_sample_stands_for_a_large_training_set():
    scores = 3 * torch.randn(50_000, 3).double()
    moved = Calibration(torch.tensor([1.0, 0]), torch.zeros(3))
    moved = moved.with_shares(representative(scores), torch.tensor(SHARES).double())
    np.testing.assert_allclose(moved.logits(scores).softmax(1).mean(0), SHARES, atol=0.01)


def test_an_older_classifier_needs_rows_and_any_needs_fractions():
    model = load(Path(__file__).parents[2] / "stored/format_2/classes")
    even = np.ones(model.shape.n_outputs) / model.shape.n_outputs
    rows = np.random.default_rng(0).normal(size=(20, *model.shape.inputs))
    np.testing.assert_allclose(model.set_target_mean(even, rows).probabilities(rows).mean(0), even, atol=1e-6)
    with pytest.warns(KernwerkWarning, match="Pass rows"):
        model.set_target_mean(even)
    for wrong in (100 * even, np.nan * even):
        with pytest.raises(KernwerkError, match="add up to 1"):
            model.set_target_mean(wrong, rows)
