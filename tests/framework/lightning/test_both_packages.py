"""`lightning` and `pytorch_lightning`: under the user's own Trainer, under a Tuner, and mixed in a run."""

import copy
import pickle
import subprocess
import sys
from functools import partial

import lightning.pytorch as optional
import pandas as pd
import pytest
import pytorch_lightning as required
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kernwerk import Data, Shape, Split, build, fit
from kernwerk.lightning import KernwerkDataModule, KernwerkModule
from kernwerk_plugins.hsic import HSICLoss
from reference.processes import output_of, started

pytestmark = pytest.mark.filterwarnings("ignore:.*(many workers|LeafSpec|no `?val_dataloader|Be aware)")
both = pytest.mark.parametrize("package", [required, optional], ids=lambda package: package.__name__)

X = torch.randn(64, 3, generator=torch.Generator().manual_seed(0))
ROWS = Split(X, 5 + X[:, :1] - X[:, 1:2].tanh(), torch.arange(64) % 2)
SHORT = "train data=synthetic model=linear loss=mse trainer.max_epochs=2"


def trainer(package, **keys):
    off = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return package.Trainer(**{"accelerator": "cpu", "max_epochs": 2, **off, **keys})


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))


def test_both_trainers_take_the_module_and_the_data_module_and_agree():
    found = []
    for package in required, optional:
        module, fitting = KernwerkModule(network(), HSICLoss()), trainer(package)
        fitting.fit(module, KernwerkDataModule(ROWS[:48], ROWS[48:], batch_size=16))
        fitting.save_checkpoint("last.ckpt")
        loader = DataLoader(TensorDataset(X, ROWS.targets), 32)
        loaded = KernwerkModule.load_from_checkpoint("last.ckpt", model=network(), loss=HSICLoss())
        for twin in module, loaded, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
            found.append(torch.cat(trainer(package).predict(twin, loader)))
        assert fitting.global_step == 6
        assert "validation_error" in fitting.callback_metrics
    assert all(each.equal(found[0]) for each in found)


@both
def test_a_hook_that_the_module_only_inherits_counts_as_absent(package, recwarn):
    """A Trainer would else ask the module for a val_dataloader, and trust it with any scheduler."""
    trainer(package).fit(
        KernwerkModule(network(), HSICLoss()), DataLoader(TensorDataset(X, ROWS.targets), 16)
    )
    assert any("no `val_dataloader`" in str(each.message) for each in recwarn)


@both
@pytest.mark.parametrize("loss", ["hsic", "group_dro"])
def test_after_lr_find_the_fit_is_a_fresh_one_at_the_found_rate(package, loss):
    data = partial(KernwerkDataModule, ROWS[:48], ROWS[48:], batch_size=6)
    tuned, fitting = KernwerkModule(network(), build("loss", loss)), trainer(package)
    untouched = copy.deepcopy(tuned.state_dict())
    rate = (
        package.tuner.Tuner(fitting)
        .lr_find(tuned, datamodule=data(), min_lr=1e-4, num_training=20)
        .suggestion()
    )
    torch.testing.assert_close(tuned.state_dict(), untouched, rtol=0, atol=0)
    fitting.fit(tuned, data())

    fresh = KernwerkModule(network(), build("loss", loss), partial(torch.optim.AdamW, lr=rate))
    (control := trainer(package)).fit(fresh, data())
    assert fitting.optimizers[0].param_groups[0]["lr"] == rate != 1e-3
    torch.testing.assert_close(tuned.state_dict(), fresh.state_dict(), rtol=0, atol=0)
    assert fitting.callback_metrics == control.callback_metrics


@both
def test_scale_batch_size_stops_at_the_size_of_the_data(package):
    module, data, fitting = (
        KernwerkModule(network(), HSICLoss()),
        KernwerkDataModule(ROWS, ROWS),
        trainer(package),
    )
    assert package.tuner.Tuner(fitting).scale_batch_size(module, datamodule=data, init_val=16) == 64
    fitting.fit(module, data)
    assert fitting.global_step == 2


class CountsEpochs(optional.Callback):
    epochs = 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1


class CountsAndStops(optional.callbacks.EarlyStopping, CountsEpochs):
    """Its own hook comes after one of Lightning's classes."""


def fitted(**keys):
    data = Data(Shape((3,), ("y",)), Split(X, ROWS.targets))
    return fit(data, "mlp", "mse", trainer={"max_epochs": 4, **keys}, intervals=False).predict(X)


def test_a_callback_of_the_other_package_keeps_its_hooks_its_state_and_its_class():
    callback = CountsAndStops("objective", min_delta=1e9, patience=1, check_on_train_epoch_end=True)
    fitted(callbacks=[callback, required.callbacks.Timer()])
    assert (callback.epochs, callback.stopped_epoch) == (2, 1)
    assert type(callback) is CountsAndStops


@pytest.mark.parametrize(
    "keys",
    [
        lambda package: {"callbacks": package.callbacks.EMAWeightAveraging(decay=0.5)},
        lambda package: {"callbacks": package.callbacks.GradientAccumulationScheduler({1: 2})},
        lambda package: {"plugins": package.plugins.Precision(), "gradient_clip_val": 1e-9},
    ],
)
def test_namesakes_do_the_same_in_a_run(keys):
    assert (fitted(**keys(optional)) == fitted(**keys(required))).all()
    assert (fitted(**keys(optional)) != fitted()).any()


def test_a_run_mixes_callbacks_loggers_and_profilers(kernwerk, undrawn):
    run = kernwerk(
        SHORT,
        "callbacks=lr_monitor callbacks.best._target_=lightning.pytorch.callbacks.ModelCheckpoint",
        "+logger._target_=lightning.pytorch.loggers.CSVLogger +logger.name=mine",
        "trainer.profiler._target_=lightning.pytorch.profilers.SimpleProfiler",
        "trainer.profiler.filename=times",
    )
    assert run.metrics
    assert "lr-AdamW/pg1" in pd.read_csv(run.folder / "mine/version_0/metrics.csv")
    assert len([*run.folder.glob("checkpoints/*.ckpt")]) == 1
    assert "training_step" in (run.folder / "mine/version_0/fit-times.txt").read_text()
    assert "available" not in run.out + run.err


@pytest.mark.slow
def test_two_ranks_take_the_other_packages_strategy(forked, kernwerk, tmp_path):
    strategy = "trainer.strategy._target_=lightning.pytorch.strategies.DDPStrategy"
    with started(f"kernwerk {SHORT} trainer.devices=2 {strategy} out=two") as job:
        output_of(job)
    one, two = (
        torch.load(folder / "model.ckpt")["model"] for folder in (kernwerk(SHORT).folder, tmp_path / "two")
    )
    torch.testing.assert_close(two, one)


@pytest.mark.parametrize(
    ("before", "package"),
    [
        ("sys.modules['lightning'] = None", "pytorch_lightning"),
        pytest.param("", "lightning", marks=pytest.mark.slow),
        pytest.param("import lightning", "lightning", marks=pytest.mark.slow),
    ],
)
def test_lightning_may_be_absent_or_imported_at_any_time(forked, before, package):
    program = f"""
import sys, torch
{before}
from kernwerk import Split, fit
from kernwerk.lightning import KernwerkDataModule, KernwerkModule
module = KernwerkModule(torch.nn.Linear(2, 1), torch.nn.MSELoss())
data = KernwerkDataModule(Split(torch.randn(8, 2), torch.randn(8, 1)))
import {package} as package, pytorch_lightning
trainer = package.Trainer(max_epochs=1, logger=False, accelerator="cpu")
trainer.fit(module, data)
assert trainer.global_step == 1
fit("synthetic", "linear", "mse", trainer={{"max_steps": 1, "callbacks": package.Callback()}})
assert pytorch_lightning.Trainer.__module__.startswith("pytorch_lightning")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
