"""Batches as users' projects give them: dictionaries and long tuples, several inputs, tokens, extra items."""

from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from pytorch_lightning import LightningModule, Trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kernwerk import Data, Inputs, KernwerkError, LazySplit, Loss, Shape, Split, build, fit, load
from kernwerk.lightning import KernwerkDataModule, KernwerkModule
from kernwerk_plugins.hsic import HSICLoss
from reference.texts import WORDS, Net, Texts, pad, texts

BRIEF = {"max_epochs": 2}
TEXTS = "train data._target_=reference.texts.Texts model._target_=reference.texts.Net"
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
A, B, Y = torch.randn(64, 6, generator=torch.Generator().manual_seed(0)).split([3, 2, 1], 1)


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(5, 1)

    def forward(self, a, b, labels=False):
        assert labels is False
        return self.layer(torch.cat([a, b], 1))


def items(form):
    return [form(*row, number) for number, row in enumerate(zip(A, B, Y, strict=True))]


FORMS = {
    "dictionary": (lambda a, b, y, n: {"b": b, "labels": y, "a": a, "id": n, "name": f"row {n}"}, None),
    "named": (
        lambda a, b, y, n: {"a": a, "b": b, "t": y, "labels": n},
        {"inputs": ["a", "b"], "target": "t"},
    ),
    "usual first key": (lambda a, b, y, n: {"x": a, "b": b, "y": y, "id": n}, None),
    "tuple": (lambda a, b, y, n: (a, b, y), None),
    "long tuple": (lambda a, b, y, n: (a, b, y, n, f"row {n}"), None),
    "positions": (lambda a, b, y, n: (n, y, b, a), {"inputs": [3, 2], "target": 1}),
    "target first": (lambda a, b, y, n: (y, a, b), {"target": 0}),
    "target between": (lambda a, b, y, n: (a, y, b), {"target": 1}),
    "nested tuple": (lambda a, b, y, n: ((a, b), y), None),
    "nested dictionary": (lambda a, b, y, n: ({"a": a, "b": b, "id": n}, y, f"row {n}"), None),
}


@pytest.mark.parametrize("loss", ["mse", "hsic"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_batch_trains_as_the_joined_tensor_does(form, loss):
    joined = [*zip(torch.cat([A, B], 1), Y, strict=True)]
    expected = fit(joined, Two().layer, loss, trainer=BRIEF).predict(torch.cat([A, B], 1))
    rows, batch = items(FORMS[form][0]), FORMS[form][1]
    predictor = fit(rows, Two(), loss, trainer=BRIEF, batch=batch)
    np.testing.assert_allclose(predictor.predict(DataLoader(rows, 5)), expected, atol=1e-5)
    np.testing.assert_allclose(predictor.predict({"a": A.numpy(), "b": B}), expected, atol=1e-5)
    np.testing.assert_allclose(predictor.predict((A, B)), expected, atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_batch_under_a_trainer_of_ones_own(form):
    plain = KernwerkModule(Two().layer, HSICLoss())
    Trainer(**BRIEF, **QUIET).fit(plain, DataLoader(TensorDataset(torch.cat([A, B], 1), Y), 16))
    module, loader = (
        KernwerkModule(Two(), HSICLoss(), batch=FORMS[form][1]),
        DataLoader(items(FORMS[form][0]), 16),
    )
    (trainer := Trainer(**BRIEF, **QUIET)).fit(module, loader)
    torch.testing.assert_close(module(A, b=B), expected := plain(torch.cat([A, B], 1)))
    torch.testing.assert_close(torch.cat(trainer.predict(module, loader)), expected)


class Optional(Two):
    def forward(self, a, b=None):
        return super().forward(a, b)


def test_a_part_that_may_be_an_optional_input_must_be_named(caplog):
    with pytest.raises(KernwerkError, match="may be the target or forward's b"):
        fit(TensorDataset(A, B, Y), Optional(), "mse")
    caplog.set_level("INFO", "kernwerk")
    found = fit(items(FORMS["long tuple"][0]), Optional(), "mse", trainer=BRIEF, batch={"target": 2}).predict(
        (A, B)
    )
    assert "Inputs: 0, 1; target: 2; left out: 3, 4." in caplog.text
    np.testing.assert_allclose(
        found,
        fit(TensorDataset(A, B, Y), Two(), "mse", trainer=BRIEF, batch={"target": 2}).predict((A, B)),
        atol=1e-6,
    )


def test_a_third_part_need_not_be_a_group():
    expected = fit(TensorDataset(A, Y), "linear", "mse", trainer=BRIEF).predict(A)
    for third, batch in (torch.arange(64), None), (-torch.ones(64).long(), {"group": None}):
        assert (
            fit(TensorDataset(A, Y, third), "linear", "mse", trainer=BRIEF, batch=batch).predict(A)
            == expected
        ).all()


def test_the_features_are_those_of_the_last_layer_that_runs():
    class HeadFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.body = nn.Linear(7, 1), nn.Linear(3, 7)

        def forward(self, x):
            return self.head(self.body(x))

    features = fit(TensorDataset(A, Y), network := HeadFirst(), "mse", trainer=BRIEF).features(A)
    np.testing.assert_allclose(features, network.body(A).detach(), atol=1e-6)


class OwnOrder(LightningModule, Two):
    forward = Two.forward

    def training_step(self, batch):
        a, y, b = batch
        return (self(a, b) - y).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.2)


def with_target_between():
    return DataLoader(TensorDataset(A, A[:, :1] + B[:, :1], B), 16)


def make_net():
    return Net()


def test_own_steps_show_which_parts_are_the_inputs(kernwerk, undrawn):
    words = f"train data._target_={__name__}.with_target_between model._target_={__name__}.OwnOrder"
    assert kernwerk(words, "trainer.max_epochs=10").metrics["train/mse"] < 1e-3


def test_a_model_from_a_function_gets_only_the_items_that_it_takes(kernwerk, undrawn):
    run = kernwerk(TEXTS.replace("reference.texts.Net", f"{__name__}.make_net"), "trainer.max_epochs=1")
    assert "Inputs: ids, mask; target: label; left out: tags, site, age, text." in run.out + run.err


def test_several_inputs_in_a_split_and_in_the_data_module():
    rows, lazy = Split(Inputs({"a": A, "b": B}), Y), LazySplit(items(FORMS["dictionary"][0]))
    found = [
        fit(Data(Shape((3,), ("y",)), each, normalised=True), Two(), "hsic", trainer=BRIEF).predict((A, B))
        for each in (rows, lazy)
    ]
    np.testing.assert_allclose(*found, atol=1e-6)
    modules = [KernwerkModule(Two(), HSICLoss()) for _ in range(2)]
    for module, each in zip(modules, (rows, lazy), strict=True):
        Trainer(**BRIEF, **QUIET).fit(module, KernwerkDataModule(each))
    torch.testing.assert_close(modules[0](A, B), modules[1](A, B))
    with pytest.raises(KernwerkError, match="normalised=True"):
        fit(Data(Shape((3,), ("y",)), rows), Two(), "hsic")


@pytest.mark.parametrize("loss", ["cross_entropy", "hsic", "group_hsic data.group=site loss.weight=1"])
def test_padded_tokens_train_and_predict(kernwerk, undrawn, loss):
    run = kernwerk(TEXTS, f"loss={loss} trainer.max_epochs=25")
    assert run.metrics["target/accuracy"] > 0.9
    predictor, labels = load(run.folder, trust=True), [item["label"] for item in texts(96, 2)]
    predicted = predictor.predict(Texts().predict_dataloader())
    assert np.mean(predicted == labels) == pytest.approx(run.metrics["target/accuracy"])
    assert predictor.predict(pad(texts(96, 2))).tolist() == predicted.tolist()
    with pytest.raises(KernwerkError, match="values that are not int64"):
        predictor.predict({"ids": torch.full((2, 3), 1.5), "mask": torch.ones(2, 3)})
    with pytest.raises(KernwerkError, match="takes ids, mask"):
        predictor.predict({"ids": torch.ones(2, 3)})


def sorting_loader():
    items = [texts(96, 0)[place] for place in np.random.default_rng(0).permutation(96)]
    return DataLoader(
        items, 32, collate_fn=lambda items: pad(sorted(items, key=lambda item: -len(item["ids"])))
    )


def test_a_collate_fn_that_sorts_by_length_keeps_each_row_with_its_target(kernwerk, undrawn):
    command = f"train data._target_={__name__}.sorting_loader model._target_=reference.texts.Net"
    run = kernwerk(command, "loss=cross_entropy solver.validation_fraction=0.25 trainer.max_epochs=8")
    right = load(run.folder, trust=True).predict(pad(texts(96, 0))) == [
        item["label"] for item in texts(96, 0)
    ]
    assert 72 * run.metrics["train/accuracy"] + 24 * run.metrics["validation/accuracy"] == pytest.approx(
        right.sum()
    )


def test_a_run_on_tokens_resumes_exactly(kernwerk, undrawn):
    command = f"{TEXTS} data.inputs=[ids,mask] data.target=label solver.schedule=constant loss=hsic"
    whole = kernwerk(command, "trainer.max_epochs=4")
    kernwerk(command, "trainer.max_epochs=2", out="cut")
    resumed = kernwerk(command, "trainer.max_epochs=4 resume=true", out="cut")
    assert resumed.metrics == whole.metrics
    batch = pad(texts(9, 5))
    assert (
        load(whole.folder, trust=True).scores(batch) == load(resumed.folder, trust=True).scores(batch)
    ).all()


@pytest.mark.slow
def test_two_ranks_train_on_tokens_as_one_does(kernwerk):
    runs = [
        kernwerk(TEXTS, f"loss=hsic trainer.max_epochs=2 trainer.devices={n} trainer.precision=64")
        for n in (1, 2)
    ]
    np.testing.assert_allclose(
        *(load(run.folder, trust=True).scores(pad(texts(9, 5))) for run in runs), atol=1e-7
    )


class Spy(Loss):
    spans_batch = True

    def forward(self, prediction, target, inputs):
        self.seen = inputs, prediction.detach()
        return prediction.square().mean()


def test_a_loss_that_spans_the_batch_gets_the_features_of_tokens():
    fit(Texts(), network := Net(), loss := Spy(), {"_name_": "gradient", "patience": None}, trainer=BRIEF)
    assert not loss.seen[0].requires_grad
    torch.testing.assert_close(network.head(loss.seen[0]), loss.seen[1])  # From the last validation.
    module = KernwerkModule(network, loss := Spy(), partial(torch.optim.SGD, lr=0.0))
    Trainer(max_steps=1, limit_val_batches=0, **QUIET).fit(module, Texts())
    torch.testing.assert_close(network.head(loss.seen[0]), loss.seen[1])


@pytest.mark.parametrize("column", [..., (slice(None), 0)])
def test_indices_beyond_the_digits_of_float32_arrive_whole(column):
    class Hashed(nn.Module):
        def __init__(self):
            super().__init__()
            self.vectors = nn.Embedding(2, 2)

        def forward(self, ids):
            return {"logits": self.vectors(ids[column] % 2)}

    ids = 2**40 + torch.arange(64)
    predictor = fit(
        TensorDataset(ids, ids % 2),
        Hashed(),
        "cross_entropy",
        {"_name_": "gradient", "lr": 0.3},
        trainer={"max_epochs": 20},
    )
    assert predictor.predict(ids.numpy()).tolist() == (ids % 2).tolist()


@pytest.mark.parametrize("dtype", [torch.long, torch.uint8])
def test_integers_still_reach_a_linear_layer_as_floats(dtype):
    counts, layer = torch.randint(WORDS, (64, 3)), nn.Linear(3, 1)
    found = [
        fit(TensorDataset(x, Y), deepcopy(layer), "hsic", trainer=BRIEF).predict(x)
        for x in (counts.to(dtype), counts.float())
    ]
    np.testing.assert_allclose(*found, atol=1e-6)


class Prepares(nn.Linear):
    def __init__(self, how):
        torch.manual_seed(0)
        super().__init__(3, 1)
        self.how = how

    def forward(self, x):
        return super().forward(PREPARATIONS[self.how](x))


PREPARATIONS = {
    "asks": lambda x: x / 255 if x.dtype == torch.uint8 else x,
    "asks for floats": lambda x: x if x.is_floating_point() else x / 255,
    "would wrap": lambda x: (x - torch.tensor(128, dtype=x.dtype)) / 128,
    "needs booleans": lambda x: (~x).float(),
    "nothing": lambda x: x,
}


@pytest.mark.parametrize("how", [*PREPARATIONS][:-1])
def test_bytes_and_booleans_stay_so_for_a_module_that_wants_them(how):
    x = torch.randint(256, (64, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    x = x > 99 if "booleans" in how else x
    ready = PREPARATIONS[how](x.float() if "wrap" in how else x)
    expected = fit(TensorDataset(ready, Y), Prepares("nothing"), "mse", trainer=BRIEF).predict(ready)
    fit([*zip(x, Y, strict=True)], Prepares(how), "mse", trainer=BRIEF).save("trained")
    np.testing.assert_allclose(load("trained", model=Prepares(how)).predict(x.numpy()), expected, atol=1e-5)


def test_an_id_in_a_tuple_is_not_taken_for_an_input_of_floats():
    class Adds(Two):
        def forward(self, a, b):
            return super().forward(a, b[:, None].expand(-1, 2))

    predictor, numbers = fit(TensorDataset(A, B[:, 0], Y), Adds(), "mse", trainer=BRIEF), torch.arange(64)
    for rows in (A, numbers), TensorDataset(A, numbers):
        with pytest.raises(KernwerkError, match="input b had floats in training"):
            predictor.predict(rows)
    assert (predictor.predict({"a": A, "b": numbers}) == predictor.predict((A, numbers.float()))).all()


def test_one_input_of_floats_may_be_padded_to_any_length():
    class Pooled(nn.Linear):
        def forward(self, series):
            return super().forward(series.sum(1, keepdim=True))

    def padded(rows):
        return nn.utils.rnn.pad_sequence(rows, batch_first=True), torch.stack([row.sum() for row in rows])

    loader = DataLoader([torch.randn(2 + n // 10) for n in range(90)], 8, collate_fn=padded)
    predictor = fit(
        loader, Pooled(1, 1), "mse", {"_name_": "gradient", "lr": 0.1}, trainer={"max_epochs": 15}
    )
    assert predictor.predict(np.ones((1, 3))) == pytest.approx(3, abs=0.1)
    with pytest.raises(KernwerkError, match="Give all inputs one shape"):
        fit(loader, "linear", "mse")


def test_sensitive_attributes_reach_the_loss_by_their_numbers():
    class Keeper(Loss):
        needs_groups = True

        def forward(self, prediction, target, inputs, groups):
            torch.testing.assert_close(self.attributes[groups], inputs[:, :2].double())
            return (prediction - target).square().mean()

    rows = [
        {"x": torch.stack([(b[0] > 0).float(), *a]), "y": y, "sex": int(b[0] > 0), "age": a[0]}
        for a, b, y in zip(A, B, Y, strict=True)
    ]
    fit(rows, nn.Linear(4, 1), loss := Keeper(), trainer=BRIEF, batch={"sensitive": ["sex", "age"]})
    assert loss.continuous_groups == (False, True)


def test_a_data_module_keeps_a_setting_that_it_takes_itself():
    data = build("data", {"_target_": f"{__name__}.of_target", "target": 2.0, "task": "regression"}).load(0)
    assert data.train.targets.unique().tolist() == [2]


def of_target(target):
    return [(a, int(target)) for a in A]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.target=tag", "data.target names 'tag', but a batch's items are ids, mask, label"),
        ("data.inputs=[ids,label] data.target=label", "'label' is both an input and the target"),
        ("data.inputs=[ids,text]", "inputs are text"),
        ("data.inputs=[ids,age]", "unexpected keyword argument 'age'. data.inputs chooses"),
        ("data.group=text", "groups are text"),
        ("data.group=[site,age]", "several attributes in data.sensitive"),
        ("data.task=classes", "task is 'classes'"),
        ("data.target=tags data.task=classification", "use data.task=multilabel"),
        ("data.input=ids", "no argument 'input'"),
        ("model.outputs=3", "one output for each class"),
    ],
)
def test_what_cannot_work_is_refused_in_a_line(kernwerk, words, message):
    assert message in kernwerk(TEXTS, words).error


def test_a_registered_model_takes_one_tensor(kernwerk):
    command = "train data._target_=reference.texts.Texts model=mlp"
    assert "The model takes one tensor, but a batch's inputs are among ids, mask" in kernwerk(command).error
    assert "this model takes one tensor" in kernwerk(command, "data.inputs=[ids,mask]").error
