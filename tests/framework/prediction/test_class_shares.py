"""`set_target_mean` on classifiers."""

from pathlib import Path

import numpy as np
import pytest
import torch

from kernwerk import Calibration, Data, KernwerkError, KernwerkWarning, Shape, Split, fit, load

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
    shifted = rows[:50] + 1
    model = load("trained").set_target_mean([0.1, 0.1, 0.8]).set_target_mean(SHARES, shifted)
    model.save("moved")
    exported = model.to_module(probabilities=True)(shifted.double()).numpy()
    for probabilities in (model.probabilities(shifted), load("moved").probabilities(shifted), exported):
        np.testing.assert_allclose(probabilities.mean(0), SHARES, atol=1e-6)
    assert model.predict(shifted).tolist() == [["a", "b", "c"][best] for best in exported.argmax(1)]


@pytest.mark.parametrize("classes", [3, 10, 30])
@pytest.mark.parametrize(("loss", "solver"), [("cross_entropy", "gradient"), ("mse", "least_squares")])
def test_without_rows_the_shares_are_met_as_closely_as_the_training_rows_can_tell(classes, loss, solver):
    labels = torch.arange(600) % classes
    rows = torch.randn(600, classes) + 2 * torch.eye(classes)[labels]
    data = Data(Shape((classes,), (*map(str, range(classes)),), classification=True), Split(rows, labels))
    fit(data, "linear", loss, {"_name_": solver, "validation_fraction": 0}, trainer={"max_epochs": 3}).save(
        "a"
    )
    shares = np.r_[0.7, np.full(classes - 1, 0.3 / (classes - 1))]
    load("a").set_target_mean(shares).save("moved")
    found = load("moved").probabilities(rows)
    # Another sample of such rows would have a mean that differs by this standard error.
    assert abs(found.mean(0) - shares).max() < found.std(0).max() * (2 / len(rows)) ** 0.5


@pytest.mark.parametrize("scale", [0.01, 1, 1000])
@pytest.mark.parametrize("shares", [SHARES, [1, 0, 0], [0.33, 0.33, 0.33]])
def test_shares_are_met_however_confident_the_classifier(scale, shares):
    scores, shares = scale * torch.randn(101, 3).double(), torch.tensor(shares).double()
    moved = Calibration(torch.tensor([1.0, 0.5]), torch.zeros(3)).with_shares(scores, shares)
    np.testing.assert_allclose(moved.logits(scores).softmax(1).mean(0), shares / shares.sum(), atol=1e-6)


def linear_classifier(x, labels):
    data = Data(Shape((3,), (*"abc",), classification=True), Split(x, labels), cv="rows")
    return fit(data, "linear", "mse", "least_squares")


def test_the_stored_sample_stands_for_a_large_training_set():
    x = torch.randn(30_000, 3).double()
    model = linear_classifier(x, (3 * x).softmax(1).multinomial(1)[:, 0]).set_target_mean(SHARES)
    np.testing.assert_allclose(model.probabilities(x).mean(0), SHARES, atol=0.01)


def test_the_stored_sample_is_no_rows_outputs_even_of_a_patient_who_is_alone_in_a_class():
    patients = torch.randn(40, 3).double() - torch.tensor([0, 0, 9])
    patients[0, 2] = 5
    model = linear_classifier(patients.repeat(6, 1), patients.argmax(1).repeat(6))
    model.save("m.ckpt")
    scores = torch.from_numpy(model.scores(patients))
    assert (scores.argmax(1) == 2).sum() == 1
    assert torch.cdist(scores, torch.load("m.ckpt")["output_sample"].double()).min() > 1e-3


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
