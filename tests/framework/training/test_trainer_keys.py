"""Each argument of Lightning's Trainer does in a run what its docs say, or is refused by name."""

import inspect
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import Callback, Trainer

from kernwerk import Data, KernwerkError, KernwerkWarning, Shape, Split, fit, load

TINY = "data=synthetic data.n=89 data.features=3 data.test_rows=16 model=linear loss=mae solver.batch_size=10"
MLP = {"_name_": "mlp", "width": 8, "dropout": 0}


class Watch(Callback):
    def __init__(self):
        self.batches, self.validations, self.validation_rows = [], [], 0

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.batches.append(batch[1].sum().item())
        self.trainer, self.deterministic = trainer, torch.are_deterministic_algorithms_enabled()
        self.benchmark, self.anomaly = torch.backends.cudnn.benchmark, torch.is_anomaly_enabled()

    def on_validation_start(self, trainer, module):
        self.validations.append(trainer.global_step)
        self.validation_rows = 0

    def on_validation_batch_end(self, trainer, module, outputs, batch, index):
        self.validation_rows += len(batch[0])


def data():
    x = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
    return Data(Shape((3,), ("y",)), Split(x, x[:, :1] + x[:, 1:2].abs()))


def fitted(solver=None, loss="mse", **keys):
    """80 training rows in eight batches, and 20 validation rows."""
    settings = {"_name_": "gradient", "batch_size": 10, "validation_fraction": 0.2, "patience": None}
    watch = Watch()
    keys = {"max_epochs": 2, "precision": 64, "callbacks": [watch], **keys}
    watch.predictor = fit(data(), MLP, loss, settings | (solver or {}), trainer=keys)
    watch.steps, watch.scores = watch.predictor.solver_figures["steps"], watch.predictor.scores(np.eye(3))
    return watch


@pytest.mark.parametrize(
    ("keys", "steps", "validations", "validation_rows"),
    [
        ({}, 16, [8, 16], 20),
        ({"max_steps": 11}, 11, [8, 11], 20),
        ({"accumulate_grad_batches": 3}, 6, [3, 6], 20),
        ({"limit_train_batches": 3}, 6, [3, 6], 20),
        ({"limit_train_batches": torch.tensor(3), "max_epochs": np.int64(2)}, 6, [3, 6], 20),
        ({"limit_train_batches": 0.5}, 8, [4, 8], 20),
        ({"limit_val_batches": 1}, 16, [8, 16], 10),
        ({"limit_val_batches": 0.5}, 16, [8, 16], 10),
        ({"limit_val_batches": 0}, 16, [], 0),
        ({"val_check_interval": 0.5}, 16, [4, 8, 12, 16], 20),
        ({"val_check_interval": 3}, 16, [3, 6, 11, 14, 16], 20),
        ({"val_check_interval": 5, "check_val_every_n_epoch": None}, 16, [5, 10, 15, 16], 20),
        ({"check_val_every_n_epoch": 2, "max_epochs": 4}, 32, [16, 32], 20),
        ({"num_sanity_val_steps": 1}, 16, [0, 8, 16], 20),
        ({"fast_dev_run": 2}, 2, [2], 20),
        ({"fast_dev_run": True}, 1, [1], 10),
        ({"max_time": {"seconds": 0}}, None, [], 0),
        ({"barebones": True}, 16, [8, 16], 20),
    ],
)
def test_limits_and_intervals(keys, steps, validations, validation_rows):
    if steps is None:
        with pytest.raises(KernwerkError, match="allowed no step"):
            fitted(**keys)
        return
    watch = fitted(**keys)
    assert (watch.steps, watch.trainer.global_step) == (steps, steps)
    assert (watch.validations, watch.validation_rows) == (validations, validation_rows)


def test_overfitting_repeats_the_same_batches():
    batches = fitted(overfit_batches=2).batches
    assert batches == batches[:2] * 2
    assert len(set(fitted(limit_train_batches=2).batches)) == 4


def test_accumulation_is_a_larger_batch_for_a_mean_over_rows():
    accumulated, large = fitted(accumulate_grad_batches=2), fitted({"batch_size": 20})
    np.testing.assert_allclose(accumulated.scores, large.scores, rtol=1e-9)


def test_the_least_length_holds_against_early_stopping():
    stuck = {"patience": 1, "lr": 1e-30}
    assert fitted(stuck, max_epochs=9).steps == 16
    assert fitted(stuck, max_epochs=9, min_epochs=4).steps == 32
    assert fitted(stuck, max_epochs=9, min_steps=29).steps == 29


def test_steps_since_the_last_validation_are_not_lost():
    solver = {"patience": 5, "lr": 0.003}
    assert fitted(solver, max_epochs=3, check_val_every_n_epoch=2).predictor.solver_figures["best_epoch"] == 3


@pytest.mark.parametrize("algorithm", ["norm", "value"])
def test_clipping_bounds_the_step(algorithm):
    def weights(lr):
        keys = {"max_steps": 1, "gradient_clip_val": 1e-3, "gradient_clip_algorithm": algorithm}
        watch = fitted({"optimizer": "sgd", "lr": lr, "schedule": "constant"}, **keys)
        return torch.nn.utils.parameters_to_vector(watch.predictor.model.parameters())

    step = weights(2.0) - weights(1.0)
    assert step.norm(2 if algorithm == "norm" else torch.inf).item() == pytest.approx(1e-3, rel=1e-4)


def test_torchs_switches_hold_during_the_fit_and_no_longer():
    watch = fitted(deterministic=True, detect_anomaly=True)
    assert (watch.deterministic, watch.anomaly, torch.are_deterministic_algorithms_enabled()) == (
        True,
        True,
        False,
    )
    assert (fitted(benchmark=True).benchmark, torch.backends.cudnn.benchmark) == (True, False)


def test_the_profiler_the_summary_and_lightnings_own_checkpoints_and_bar_can_be_switched_on(kernwerk, caplog):
    keys = "enable_model_summary=true enable_checkpointing=true enable_progress_bar=true profiler=simple"
    finished = kernwerk(TINY, "trainer.max_epochs=1", [f"trainer.{key}" for key in keys.split()])
    assert "run_training_batch" in finished.err + caplog.text
    assert "Trainable params" in finished.out + finished.err + caplog.text
    assert "GPU available" not in finished.err + caplog.text
    assert [file.name for file in finished.folder.glob("checkpoints/*")] == ["epoch=0-step=8.ckpt"]
    assert "Epoch 0" in finished.out + finished.err


def test_a_key_takes_a_target():
    profiler = {"_target_": "pytorch_lightning.profilers.SimpleProfiler", "filename": "p"}
    fitted(profiler=profiler)
    assert Path("fit-p.txt").exists()


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        (
            "trainer.max_epochs=3 trainer.max_steps=null trainer.accelerator=cpu trainer.devices=1 "
            "+trainer.limit_train_batches=1 +trainer.logger=false +trainer.callbacks=null ~trainer.precision "
            "+trainer.enable_checkpointing=false +trainer.enable_progress_bar=false logger=none",
            3,
        ),
        (
            "trainer.max_epochs=-1 trainer.max_steps=5 trainer.accelerator=auto trainer.num_nodes=1 "
            "trainer.precision=bf16-mixed trainer.gradient_clip_val=0.5 +trainer.enable_model_summary=false "
            "+trainer.accumulate_grad_batches=1",
            5,
        ),
        (
            "trainer.max_epochs=2 trainer.max_steps=-1 trainer.precision=32 +trainer.strategy=auto "
            "trainer.gradient_clip_val=0.5 +trainer.gradient_clip_algorithm=value",
            4,
        ),
        (
            "trainer.max_epochs=2 trainer.max_steps=3 trainer.precision=64 +trainer.strategy=ddp "
            "logger=wandb logger.mode=disabled logger.project=p logger.entity=e logger.tags=[a,b] "
            "logger.name=n logger.group=g +logger.notes=x +logger.job_type=j logger.checkpoint=true "
            "logger.timeout=5",
            3,
        ),
        ("trainer.max_epochs=1 trainer.precision=16-mixed +trainer.max_time=00:00:10:00", 2),
        ("solver=least_squares loss=mse trainer.gradient_clip_val=1 trainer.precision=bf16-mixed", 1),
    ],
)
def test_the_keys_work_as_each_release_has_spelt_them(keys, steps, kernwerk):
    finished = kernwerk(
        "data=synthetic data.n=64 data.features=3 data.test_rows=16 model=linear loss=mae", keys
    )
    assert finished.metrics["solver/steps"] == steps
    assert (finished.folder / "model.ckpt").exists()


def test_compile_true_calls_torch_with_its_defaults(monkeypatch):
    calls = []
    monkeypatch.setattr(torch, "compile", lambda forward, **named: calls.append(named) or forward)
    fitted(compile=True)
    assert calls == [{}]


def test_compiling_changes_neither_the_result_nor_the_stored_names():
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    compiled, plain = fitted(loss="hsic", compile={"backend": "aot_eager"}), fitted(loss="hsic")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > graphs
    np.testing.assert_allclose(compiled.scores, plain.scores, rtol=1e-6)
    compiled.predictor.save("stored")
    np.testing.assert_array_equal(load("stored").scores(np.eye(3)), compiled.scores)


REFUSED = {
    "limit_test_batches": 1,
    "limit_predict_batches": 1,
    "reload_dataloaders_every_n_epochs": 1,
    "model_registry": "name",
    "inference_mode": False,
    "use_distributed_sampler": False,
    "strategy": "deepspeed",
    "precision": "bf16-true",
    "logger": True,
    "limit_train_batches": 1.5,
    "min_steps": "many",
    "accumulate_grad_batches": 0,
    "sync_batchnorm": "yes",
    "val_check_interval": 0,
    "check_val_every_n_epoch": 0,
    "max_time": 5,
    "max_steps": 2.0,
    "overfit_batches": True,
    "fast_dev_run": -1,
    "gradient_clip_val": float("nan"),
    "gradient_clip_algorithm": "sign",
    "compile": {"mode": "fast"},
}


@pytest.mark.parametrize("key", REFUSED)
def test_what_a_run_cannot_honour_is_refused_by_name(key):
    with pytest.raises(KernwerkError, match=f"trainer.{key}"):
        fitted(**{key: REFUSED[key]})


def test_mistakes_that_lightning_finds_late_get_one_line():
    with pytest.raises(KernwerkError, match=r"val_check_interval` \(1000\)"):
        fitted(val_check_interval=1000)
    with pytest.raises(KernwerkError, match="must hold the Trainer's arguments"):
        fit(data(), MLP, "mse", trainer=Trainer())
    assert fitted(limit_test_batches=1.0).steps == 16


def test_every_key_of_lightning_has_been_looked_at():
    """A key that a new Lightning adds must be tried, or refused."""
    tests = Path(__file__).parent
    text = "".join((tests / f"test_{name}.py").read_text() for name in ("trainer_keys", "callbacks"))
    assert [key for key in inspect.signature(Trainer).parameters if key not in text] == []


def test_the_remaining_keys_reach_the_trainer():
    plugin = {"_target_": "pytorch_lightning.plugins.TorchCheckpointIO"}
    trainer = fitted(default_root_dir="elsewhere", enable_autolog_hparams=False, plugins=[plugin]).trainer
    assert (trainer.default_root_dir, trainer.enable_autolog_hparams) == ("elsewhere", False)
    assert trainer.strategy._checkpoint_io is not None


def test_a_solver_without_gradients_says_what_does_not_apply():
    closed_form = data(), "linear", "mse", "least_squares"
    with pytest.raises(KernwerkError, match=r"trainer.accumulate_grad_batches"):
        fit(*closed_form, trainer={"accumulate_grad_batches": 2})
    with pytest.warns(KernwerkWarning, match=r"trainer.gradient_clip_val=1 has no effect"):
        fit(*closed_form, trainer={"gradient_clip_val": 1, "callbacks": [watch := Watch()]})
    assert watch.trainer.global_step == 1


def test_fsdp_is_refused_where_it_cannot_work(kernwerk):
    assert "needs several ranks" in kernwerk(TINY, "trainer.strategy=fsdp").error


def test_ctrl_c_reaches_the_caller_and_leaves_the_signals_as_they_were():
    class Interrupt(Callback):
        def on_train_batch_end(self, *_):
            signal.raise_signal(signal.SIGINT)

    before = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        fitted(callbacks=[Interrupt()])
    assert signal.signal(signal.SIGINT, before[0]) is signal.default_int_handler
    assert signal.getsignal(signal.SIGTERM) == before[1]


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_sigterm_ends_a_fit_as_it_ends_any_program():
    program = """
import signal, torch, kernwerk as k
from pytorch_lightning.callbacks import LambdaCallback
end = LambdaCallback(on_train_batch_end=lambda *_: signal.raise_signal(signal.SIGTERM))
rows = k.Split(torch.randn(40, 1), torch.randn(40, 1))
k.fit(k.Data(k.Shape((1,), ("y",)), rows), "linear", "mae", trainer={"callbacks": [end]})
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGTERM
