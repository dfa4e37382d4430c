"""`KernwerkModule` and `KernwerkDataModule` under the user's own Trainer. test_ranks.py has two ranks."""

from functools import partial

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import R2Score

from kernwerk import KernwerkError, KernwerkWarning, Split, build
from kernwerk.lightning import KernwerkDataModule, KernwerkModule
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.losses import CrossEntropy, SquaredError
from reference.hsic import biased, gaussian

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|LeafSpec|no `?val_dataloader|logging interval|Be aware|nearly constant)"
)
SGD = partial(torch.optim.SGD, lr=0.1)


def trainer(**keys):
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    return Trainer(**{"accelerator": "cpu", "precision": "64-true", "max_epochs": 3, **quiet, **keys})


def rows(count=48, seed=0):
    x = torch.randn(count, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return x, 50 + x[:, :1] - x[:, 1:2].tanh()


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)).double()


def loader(*tensors, size=16):
    return DataLoader(TensorDataset(*tensors), batch_size=size)


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def test_it_takes_the_steps_of_a_plain_loop_and_adds_the_offset():
    (x, y), model, expected = rows(), network(), network()
    optimizer = SGD(expected.parameters())
    schedule = StepLR(optimizer, 1, 0.5)
    for _ in range(3):
        for inputs, targets in loader(x, y):
            optimizer.zero_grad()
            biased(gaussian(1)(inputs), gaussian(1)(targets - expected(inputs))).backward()
            optimizer.step()
        schedule.step()
    module = KernwerkModule(model, HSICLoss(RBF(1.0), RBF(1.0)), SGD, partial(StepLR, step_size=1, gamma=0.5))
    (fitting := trainer()).fit(module, loader(x, y))
    assert fitting.global_step == 9
    torch.testing.assert_close(flat(model), flat(expected), rtol=1e-9, atol=1e-10)
    torch.testing.assert_close(module(x), expected(x) + (y - expected(x)).mean(0))


def test_validation_and_test_log_what_a_direct_computation_gives():
    (x, y), held_out = rows(), rows(21, seed=1)
    module = KernwerkModule(network(), nn.L1Loss(), SGD, metrics={"r2": R2Score()})
    (fitting := trainer()).fit(module, loader(x, y), loader(*held_out))
    residuals = (held_out[1] - module(held_out[0])).detach()
    expected = {
        "loss": residuals.abs().mean().item(),
        "error": residuals.square().mean().item(),
        "r2": 1 - (residuals.square().mean() / held_out[1].var(correction=0)).item(),
    }
    assert {key: fitting.callback_metrics[f"validation_{key}"].item() for key in expected} == pytest.approx(
        expected
    )
    (tested,) = fitting.test(module, loader(*held_out), verbose=False)
    assert tested == pytest.approx({f"test_{key}": value for key, value in expected.items()})
    torch.testing.assert_close(torch.cat(fitting.predict(module, loader(x, y))), module(x))


def test_integer_labels_give_an_error_rate():
    x, _ = rows()
    labels, module = x.argmax(1), KernwerkModule(nn.Linear(3, 3), CrossEntropy(), SGD)
    (fitting := trainer()).fit(module, loader(x, labels), loader(x, labels))
    wrong = (module(x).argmax(1) != labels).double().mean()
    assert fitting.callback_metrics["validation_error"].item() == pytest.approx(wrong.item())


def test_the_sanity_check_fixes_no_bandwidth():
    (x, y), fitted = rows(), []
    for steps in (0, 2):
        module = KernwerkModule(network(), HSICLoss(), SGD)
        trainer(num_sanity_val_steps=steps).fit(module, loader(x, y), loader(x / 100, y))
        fitted.append(module.state_dict())
    torch.testing.assert_close(*fitted)


@pytest.mark.parametrize("callbacks", [[], [EMAWeightAveraging(decay=0.5)]])
def test_a_checkpoint_holds_the_offset_and_the_bandwidths(callbacks):
    (x, y), module, best = rows(), KernwerkModule(network(), HSICLoss(), SGD), ModelCheckpoint(".")
    trainer(callbacks=[*callbacks, best], enable_checkpointing=True).fit(module, loader(x, y), loader(x, y))
    again = KernwerkModule.load_from_checkpoint(best.best_model_path, model=network(), loss=HSICLoss())
    torch.testing.assert_close(again(x), module(x))
    torch.testing.assert_close(again.loss(again(x), y, x), module.loss(module(x), y, x))


def test_the_data_module_resumes_in_mid_epoch():
    def fitted(ckpt_path=None, **keys):
        module = KernwerkModule(network(), HSICLoss(), SGD)
        trainer(**keys).fit(module, KernwerkDataModule(Split(*rows()), batch_size=8), ckpt_path=ckpt_path)
        return flat(module)

    saving = ModelCheckpoint(".", "{step}", every_n_train_steps=8, save_top_k=-1)
    whole = fitted(callbacks=[saving], enable_checkpointing=True)
    torch.testing.assert_close(fitted("step=8.ckpt"), whole)


def test_a_plateau_lowers_the_rate():
    stubborn = partial(ReduceLROnPlateau, patience=0, factor=0.5, threshold=1.0)
    module = KernwerkModule(network(), SquaredError(), partial(torch.optim.SGD, lr=1e-3), stubborn)
    (fitting := trainer(max_epochs=4)).fit(module, loader(*rows()), loader(*rows()))
    assert fitting.optimizers[0].param_groups[0]["lr"] == 1e-3 / 2**4


def test_accumulation_under_a_loss_that_spans_the_batch_is_pointed_out():
    with pytest.warns(KernwerkWarning, match="not those of one large batch"):
        trainer(accumulate_grad_batches=2).fit(KernwerkModule(network(), HSICLoss()), loader(*rows()))


def test_mistakes_are_named():
    with pytest.raises(KernwerkError, match="interval is 'steps'"):
        KernwerkModule(network(), HSICLoss(), interval="steps")
    with pytest.raises(KernwerkError, match="batch_size is 0"):
        KernwerkDataModule(Split(*rows()), batch_size=0)
    with pytest.raises(KernwerkError, match="must make an optimiser"):
        KernwerkModule(network(), HSICLoss(), SGD(network().parameters()))
    with pytest.raises(KernwerkError, match="consists of one item"):
        trainer().fit(KernwerkModule(network(), HSICLoss()), DataLoader([{"x": torch.ones(3)}] * 4))
    with pytest.raises(KernwerkError, match=r"\(inputs, targets, groups\)"):
        trainer().fit(KernwerkModule(network(), build("loss", "group_dro")), loader(*rows()))


def test_each_validation_loader_has_its_own_metrics():
    module, fitted, parts = KernwerkModule(network(), SquaredError(), SGD), trainer(), [rows(), rows(16, 1)]
    fitted.fit(module, loader(*rows()), [loader(*part) for part in parts])
    for index, (x, y) in enumerate(parts):
        logged = fitted.callback_metrics[f"validation_error/dataloader_idx_{index}"]
        assert logged.item() == pytest.approx((module(x) - y).square().mean().item())


def test_a_scheduler_that_would_seek_the_worst_model_is_refused():
    parts = network(), SquaredError(), SGD, ReduceLROnPlateau
    module = KernwerkModule(*parts, monitor="validation_r2", metrics={"r2": R2Score()})
    with pytest.raises(KernwerkError, match="Give it mode=max"):
        trainer().fit(module, loader(*rows()), loader(*rows()))
