"""`fit_many` against `fit`. In float64, since training amplifies rounding."""

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from torch import nn

from kernwerk import Data, KernwerkError, Shape, Solver, Split, fit, fit_many
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.losses import SquaredError
from kernwerk_plugins.models import LinearModel

MLP = {"_name_": "mlp", "width": 8, "dropout": 0.0}
BOTH = {"_name_": "sum", "losses": ["hsic", "mse"]}


class Plain(nn.Sequential):
    def __init__(self, shape):
        super().__init__(nn.Linear(shape.n_features, 5), nn.Tanh(), nn.Linear(5, shape.n_outputs))


class Normalised(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 1))


class Frozen(Plain):
    def __init__(self, shape):
        super().__init__(shape)
        self[0].requires_grad_(False)


class Hooked(Plain):
    def __init__(self, shape):
        super().__init__(shape)
        self[0].register_forward_hook(lambda layer, inputs, outputs: 2 * outputs)


class Squashing:
    def forward(self, inputs):
        return super().forward(inputs).tanh()


class Squashed(Squashing, LinearModel):
    pass


class Quartic(SquaredError):
    def forward(self, prediction, target, inputs=None):
        return (prediction - target).pow(4).mean()


class Unfitted(HSICLoss):
    def fit(self, *batch):
        pass


def own(cls):
    return {"_target_": f"{__name__}.{cls.__name__}"}


def table(rows, columns=3, outputs=1, groups=3, classes=False):
    random = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, columns, generator=random)
    y = x[:, :outputs] + x[:, 1:2].square() / 2 + torch.randn(rows, outputs, generator=random) ** 3 / 4
    shape = Shape((columns,), tuple("abc"[:outputs]), classes)
    return Data(shape, Split(x, y.argmax(1) if classes else y, torch.arange(rows) % groups), cv="rows")


def job(data, model, loss, seed=0, **solver):
    return {
        "data": data,
        "model": model,
        "loss": loss,
        "solver": {"_name_": "gradient", **solver},
        "seed": seed,
    }


def scores(predictor):
    return predictor.scores(np.random.default_rng(0).normal(size=(20, *predictor.shape.inputs)))


@pytest.fixture
def trainers(monkeypatch):
    """A list that gets an entry for each call of `Trainer.fit`."""
    made, fit = [], Trainer.fit
    monkeypatch.setattr(Trainer, "fit", lambda *given, **named: made.append(1) or fit(*given, **named))
    return made


def check_against_alone(jobs, trainers, stacks, **trainer):
    trainer |= {"precision": 64}
    together = list(fit_many(jobs, trainer=trainer, intervals=False))
    assert len(trainers) == stacks
    for each, stacked in zip(jobs, together, strict=True):
        alone = fit(**each, trainer=trainer, intervals=False)
        assert stacked.solver_figures == alone.solver_figures
        np.testing.assert_allclose(scores(stacked), scores(alone), atol=1e-7)
    return [each.solver_figures for each in together]


def test_linear_fits_with_other_rows_columns_and_losses_share_a_stack(trainers):
    # With 32 rows a batch, the last batches are full, short, and joined to the one before.
    jobs = [
        job(table(107), "linear", "mse"),
        job(table(130, columns=5), "linear", "hsic", seed=1),
        job(table(150), "linear", BOTH, weight_decay=0.1),
        job(table(150, groups=9), "linear", "group_dro", lr=0.1, patience=2),
        job(table(90, groups=2), "linear", "group_dro", schedule="linear", validation_fraction=0),
        job(table(90), "linear", "mae", weight_decay=1.0),
    ]
    figures = check_against_alone(jobs, trainers, 1, max_steps=62)
    assert figures[3]["steps"] < figures[0]["steps"] == 62


def test_networks_end_their_warm_starts_and_stop_each_in_its_own_time(trainers):
    jobs = [job(table(300), MLP, "hsic", patience=2), job(table(400), MLP, BOTH, seed=1, patience=1)]
    jobs += [job(table(330), MLP, "hsic", seed=2), job(table(300), MLP, "mse", patience=3)]
    figures = check_against_alone(jobs, trainers, 1, max_steps=510)
    assert len({each["steps"] for each in figures}) == 4
    assert figures[0]["best_epoch"] > 2
    assert "kept_warm_start" in figures[2]


def test_classes_several_targets_other_optimisers_and_a_users_sequential(trainers):
    classes, dro = table(120, outputs=3, classes=True), {"_name_": "group_dro", "base": "cross_entropy"}
    jobs = [job(classes, own(Plain), loss) for loss in ("cross_entropy", "hsic", dro)]
    jobs += [job(table(99, outputs=2), MLP, "hsic", optimizer=o, weight_decay=0.1) for o in ("adam", "sgd")]
    check_against_alone(jobs, trainers, 3, max_epochs=5)


@pytest.mark.parametrize("model", ["linear", MLP | {"width": 64}])
def test_the_other_fits_of_a_stack_do_not_change_even_the_rounding(model):
    losses = "mse", "hsic", BOTH, "group_dro", "group_dro"
    jobs = [job(table(100 + 11 * k, 3 + k, groups=2 + 3 * k), model, loss) for k, loss in enumerate(losses)]
    together = list(fit_many(jobs, trainer={"max_steps": 40}, intervals=False))
    for each, stacked in zip(jobs, together, strict=True):
        (single,) = fit_many([each], trainer={"max_steps": 40}, intervals=False)
        np.testing.assert_array_equal(scores(stacked), scores(single))


def test_what_cannot_be_stacked_is_fitted_alone_and_in_order():
    data, laplacian = table(80), {"_name_": "hsic", "input_kernel": "laplacian"}
    models = MLP | {"dropout": 0.5}, *map(own, (Normalised, Frozen, Hooked, Squashed))
    losses = laplacian, {"_name_": "hsic", "estimator": "unbiased"}, "group_hsic", own(Quartic)
    jobs = [job(data, model, "mse") for model in models] + [job(data, MLP, loss) for loss in losses]
    jobs += [job(data, MLP, "mse", optimizer={"_target_": "torch.optim.RMSprop"})]
    stacked = job(data, MLP, "mse")
    found = list(fit_many([stacked, *jobs, stacked], trainer={"max_steps": 4}))
    for each, predictor in zip(jobs, found[1:-1], strict=True):
        np.testing.assert_array_equal(scores(predictor), scores(fit(**each, trainer={"max_steps": 4})))
    np.testing.assert_array_equal(
        *(each.predict_interval(np.ones((1, 3)), 0.5) for each in (found[0], found[-1]))
    )


def test_more_fits_than_one_stack_takes_keep_their_order(trainers):
    jobs = [job(table(40), MLP, "mse", seed) for seed in range(66)]
    found = list(fit_many(jobs, trainer={"max_steps": 1}, intervals=False))
    assert len(trainers) == 2
    assert [each.config["seed"] for each in found] == list(range(66))


def test_a_trainer_key_that_a_stack_would_ignore_is_obeyed():
    each, trainer = job(table(80), MLP, "mse", optimizer="sgd"), {"max_steps": 4, "gradient_clip_val": 0.01}
    (found,) = fit_many([each], trainer=trainer, intervals=False)
    np.testing.assert_array_equal(scores(found), scores(fit(**each, trainer=trainer, intervals=False)))


def test_a_fit_that_fails_gives_its_error_and_harms_no_other():
    good, wild = (
        job(table(90), MLP, "hsic", optimizer="sgd"),
        job(table(80), MLP, "mse", optimizer="sgd", lr=1e9),
    )
    found = list(fit_many([wild, good, job(table(80), "cnn", "mse")], trainer={"max_steps": 12}))
    with pytest.raises(KernwerkError, match="diverged") as alone:
        fit(**wild, trainer={"max_steps": 12})
    assert str(found[0]) == str(alone.value)
    np.testing.assert_array_equal(scores(found[1]), scores(*fit_many([good], trainer={"max_steps": 12})))
    assert "needs images" in str(found[2])


def test_a_subclass_that_changes_the_behaviour_does_not_inherit_a_stack():
    class Stacking(Solver):
        @classmethod
        def stack(cls, solvers):
            return print

    class Stepping(Stacking):
        def step(self, batch):
            raise NotImplementedError

    assert (Stacking.stack([]), Stepping.stack([])) == (print, None)
    jobs = [job(table(60), "linear", own(Unfitted), seed, warm_start=0) for seed in range(2)]
    for together, alone in zip(fit_many(jobs, trainer={"max_steps": 9}), jobs, strict=True):
        np.testing.assert_array_equal(scores(together), scores(fit(**alone, trainer={"max_steps": 9})))


def test_an_error_in_a_shared_step_is_given_for_the_fit_that_caused_it():
    data = table(60)
    data.train.groups.sub_(1)
    bad, good = (job(each, "linear", "group_dro", warm_start=0) for each in (data, table(70)))
    with pytest.raises(KernwerkError, match="Number the groups from 0") as alone:
        fit(**bad)
    error, other = fit_many([bad, good], trainer={"max_steps": 5})
    assert str(error) == str(alone.value)
    np.testing.assert_array_equal(scores(other), scores(*fit_many([good], trainer={"max_steps": 5})))
