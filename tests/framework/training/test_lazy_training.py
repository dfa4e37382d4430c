"""Training and predicting on data that is read on demand."""

import multiprocessing
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import Callback, LightningDataModule, Trainer
from pytorch_lightning.callbacks import LambdaCallback
from torch.utils.data import DataLoader, StackDataset, WeightedRandomSampler

from kernwerk import Data, KernwerkError, KernwerkWarning, LazySplit, Loss, Shape, Split, fit, load
from kernwerk.lightning import KernwerkDataModule, KernwerkModule
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.solvers import Gradient
from reference.circumstances import interrupted, limit_memory
from reference.images import write_images

pytestmark = pytest.mark.usefixtures("undrawn")

IMAGES = (
    "data=image_folder data.path=train data.test_path=test data.size=8 model=mlp model.width=16 "
    "solver.batch_size=8 trainer.max_epochs=3"
)
NO_VALIDATION = {"_name_": "gradient", "validation_fraction": 0}


@pytest.fixture
def images():
    write_images("train", 15)
    write_images("test", 4, seed=1)


def line(rows=100):
    inputs = 3 + torch.randn(rows, 2, dtype=torch.float64)
    return inputs, 50 + inputs[:, :1] - 2 * inputs[:, 1:] + 0.1 * torch.randn(rows, 1)


class Seen(Callback):
    """The first input of each row of each training batch."""

    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch[0][:, 0].tolist())


def batches_of(data, solver=NO_VALIDATION, epochs=2, loss="mse"):
    fit(data, "linear", loss, solver, trainer={"max_epochs": epochs, "callbacks": [seen := Seen()]})
    return seen.batches


def numbered(rows):
    return StackDataset(torch.arange(float(rows))[:, None], torch.randn(rows))


@pytest.mark.parametrize(
    ("model", "loss", "solver"),
    [
        ("mlp", "hsic", "gradient"),
        ("linear", "hsic", "gradient"),
        ("mlp", "group_dro", "gradient"),
        ("mlp", "cross_entropy", "gradient"),
        ("linear", "mse", "least_squares"),
        ("matrix_kernel", "mse", {"_name_": "block_descent", "lam": 0.1}),
    ],
)
def test_lazy_rows_give_the_model_that_rows_in_memory_do(model, loss, solver):
    (inputs, targets), shape = line(), Shape((2,), ("y",))
    if loss == "cross_entropy":
        targets, shape = (targets[:, 0] > 47).long(), Shape((2,), (0, 1), True)
    parts = inputs, targets, torch.arange(100) % 3
    found, wanted = (
        fit(Data(shape, rows), model, loss, solver, trainer={"max_epochs": 3, "precision": 64}).scores(inputs)
        for rows in (LazySplit(StackDataset(*parts)), Split(*parts))
    )
    np.testing.assert_allclose(found, wanted, rtol=1e-9)


class ResidualVariance(Loss):
    offset_free = spans_batch = True

    def forward(self, prediction, target, inputs):
        return (prediction - target).var()


def wide(rows):
    """Items of two megabytes, so that 16 fill a sample."""
    inputs, targets = line(rows)
    return inputs[:, :1, None].float().expand(-1, 1, 2**19), targets


def test_the_solver_gets_a_sample_while_batches_and_offset_take_all_rows():
    (inputs, targets), solver, seen = wide(20), Gradient(validation_fraction=0, batch_size=5), []
    model = torch.nn.Sequential(torch.nn.MaxPool1d(1, 2**19), torch.nn.Flatten(), torch.nn.Linear(1, 1))
    watch = LambdaCallback(on_train_batch_start=lambda *call: seen.extend(call[2][0][:, 0, 0].tolist()))
    rest = {"trainer": {"max_epochs": 1, "callbacks": watch}, "intervals": False}
    predictor = fit(StackDataset(inputs, targets), model, ResidualVariance(), solver, **rest)
    assert (len(solver.problem.train), solver.problem.steps_per_epoch) == (16, 4)
    assert sorted(seen) == sorted(inputs[:, 0, 0].tolist())
    assert predictor.predict(inputs).mean() == pytest.approx(targets.mean().item(), abs=1e-5)


def test_a_solver_of_all_rows_refuses_more_than_fit(monkeypatch):
    limit_memory(monkeypatch, 10**8)
    with pytest.raises(KernwerkError, match="all 20 rows at once"):
        fit(StackDataset(*wide(20)), "linear", "mse", "least_squares")


def test_only_training_batches_are_augmented_and_anew_in_each_epoch():
    class Jittered(StackDataset):
        def __getitem__(self, index):
            inputs, target = super().__getitem__(index)
            return inputs + 0.1 + torch.rand(()) / 2, target

    class Validated(Callback):
        def on_validation_batch_start(self, trainer, module, batch, index):
            validated.append(batch[0])

    plain, validated, seen = numbered(20), [], Seen()
    data = Data(Shape((1,), ("y",)), LazySplit(plain, augmented=Jittered(*plain.datasets)), normalised=True)
    fit(data, "mlp", "mse", trainer={"max_epochs": 2, "callbacks": [seen, Validated()]})
    first, second = np.sort(seen.batches)
    assert (first.astype(int) == second.astype(int)).all()
    assert len(set(np.r_[first, second] % 1)) == 36
    assert {*torch.cat(validated).flatten().tolist()} == {*range(20)} - {*first.astype(int)}
    with pytest.warns(KernwerkWarning, match="not augmented"):
        fit(data, "linear", "mse", "least_squares")


@pytest.mark.parametrize(
    "options",
    [{"batch_size": 4}, {"batch_size": 4, "drop_last": True}, {"batch_sampler": [[9, 1], [2, 0, 5]]}],
)
def test_a_loaders_batches_are_kept(options):
    loader = DataLoader(numbered(10), **options)
    assert batches_of(loader) == 2 * [inputs[:, 0].tolist() for inputs, _ in loader]


def test_a_weighted_sampler_keeps_its_weights_and_draws_no_validation_row():
    sampler = WeightedRandomSampler([9.0] * 20 + [1.0] * 20, 2000)
    drawn = Counter(np.concatenate(batches_of(DataLoader(numbered(40), 200, sampler=sampler), "gradient")))
    assert len(drawn) == 36
    heavy, light = ([count for row, count in drawn.items() if (row < 20) == side] for side in (True, False))
    assert np.mean(heavy) / np.mean(light) == pytest.approx(9, rel=0.2)  # The standard error is 5%.


def test_a_loaders_batch_size_is_checked():
    with pytest.raises(KernwerkError, match=r"batch_size=4, and solver\.batch_size is 8"):
        batches_of(DataLoader(numbered(10), 4), {"_name_": "gradient", "batch_size": 8})
    with pytest.raises(KernwerkError, match="batch_size=1, but the loss needs at least"):
        batches_of(DataLoader(numbered(10)), loss="hsic")


def test_a_data_modules_hook_may_mix_labels_in_training():
    inputs = torch.randn(60, 2)
    labels = (inputs[:, 0] > 0).long()

    class Mixing(LightningDataModule):
        def train_dataloader(self):
            return DataLoader(StackDataset(inputs, labels), 10, shuffle=True)

        def on_after_batch_transfer(self, batch, index):
            x, y = batch[0], torch.eye(2)[batch[1]]
            return (0.9 * x + 0.1 * x.flip(0), 0.9 * y + 0.1 * y.flip(0)) if self.trainer.training else batch

    with pytest.warns(KernwerkWarning, match="hooks are not stored"):
        predictor = fit(Mixing(), "mlp", "cross_entropy", trainer={"max_epochs": 10})
    assert (predictor.predict(inputs) == labels.numpy()).mean() > 0.9


def test_the_public_data_module_reads_a_data_set_with_workers_and_ends_them():
    inputs, targets = (part.float() for part in line())

    def trained(train, validation):
        torch.manual_seed(0)
        module = KernwerkModule(torch.nn.Linear(2, 1), HSICLoss())
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = Trainer(max_epochs=2, accelerator="cpu", **quiet)
        trainer.fit(module, KernwerkDataModule(train, validation, batch_size=20, workers=1))
        assert set(multiprocessing.active_children()) <= before
        return module(inputs), trainer.callback_metrics["validation_error"]

    before = set(multiprocessing.active_children())
    parts = [(inputs[:80], targets[:80]), (inputs[80:], targets[80:])]
    found, wanted = (trained(*(kind(*part) for part in parts)) for kind in (StackDataset, Split))
    torch.testing.assert_close(found, wanted)


@pytest.mark.slow
def test_an_image_run_resumes_with_other_workers_to_the_same_result(kernwerk, images):
    whole = kernwerk(IMAGES)
    with interrupted(7):
        assert kernwerk(IMAGES, out="cut").code == 130
    assert torch.load("cut/model.ckpt")["training"]["position"] == (1, 2)
    assert kernwerk(IMAGES, "data.workers=2 resume=true", out="cut").metrics == whole.metrics
    np.testing.assert_array_equal(load("cut").scores("test"), load(whole.folder).scores("test"))
    unaugmented = kernwerk(IMAGES, "data.augment=false").folder
    assert not np.array_equal(load(unaugmented).scores("test"), load("cut").scores("test"))


@pytest.mark.filterwarnings("ignore:The probabilities were calibrated on the training rows")
def test_the_metrics_of_the_training_images_are_those_of_the_stored_model(kernwerk, images):
    keys = "data.holdout=0 solver.validation_fraction=0 trainer.max_steps=2"
    run = kernwerk(IMAGES, keys, "metrics.entropy._target_=torch.nn.CrossEntropyLoss")
    found = load(run.folder).probabilities("train")
    own = found[np.arange(len(found)), np.arange(3).repeat(len(found) // 3)]
    assert run.metrics["train/entropy"] == pytest.approx(-np.log(own).mean(), rel=1e-4)


def test_predict_takes_a_folder_or_one_image(kernwerk, images):
    trained = kernwerk(IMAGES, out="model")
    assert trained.metrics["target/accuracy"] == 1
    assert torch.load("model/model.ckpt")["inputs"] == {"mean": 0, "scale": 1}
    found = kernwerk("predict run=model data.path=test device=cpu")
    assert found.metrics == {"predict/rows": 12}
    frame = pd.read_csv(found.folder / "predictions.csv")
    classes = ["blue", "green", "red"]
    assert [*frame] == ["file", *(f"probability_{name}" for name in classes), "predicted_class"]
    assert [*frame["file"]] == [f"{name}/{number}.png" for name in classes for number in range(4)]
    assert [*frame["predicted_class"]] == [*np.repeat(classes, 4)]
    one = pd.read_csv(kernwerk("predict run=model data.path=test/red/3.png").folder / "predictions.csv")
    assert [*one.iloc[0]] == pytest.approx(["3.png", *frame.iloc[-1, 1:]], abs=1e-5)

    Path("rows.csv").write_text("a,b\n1,2\n")
    assert "rows.csv cannot be read as an image" in kernwerk("predict run=model data.path=rows.csv").error
    assert "cannot be used" in kernwerk("predict run=model data.path=test device=abacus").error


def test_predict_imports_a_stored_transform_only_on_trust(kernwerk, images):
    transform = "data.transform={_target_:torchvision.transforms.v2.RandomInvert,p:1}"
    assert kernwerk(IMAGES, transform, out="model").metrics["target/accuracy"] == 1
    assert "trust" in kernwerk("predict run=model data.path=test").error
    frame = pd.read_csv(
        kernwerk("predict run=model data.path=test/red trust=true").folder / "predictions.csv"
    )
    assert [*frame["predicted_class"]] == ["red"] * 4


def test_a_training_transform_that_skips_the_normalisation_is_refused(kernwerk, images):
    transform = "data.train_transform._target_=torchvision.transforms.ToTensor"
    assert "end it with Normalize" in kernwerk(IMAGES, transform).error
