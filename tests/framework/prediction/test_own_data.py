"""`predict` and `features` on a user's data module, loader or data set, against the same rows as arrays."""

import importlib
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
)

from kernwerk import Data, KernwerkError, Predictor, Shape, Split, fit, load
from kernwerk_plugins.datasets import Table
from reference.texts import Net, Texts, pad, texts

BRIEF = {"max_steps": 6}
X = torch.randn(23, 3, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True)
ITEMS = [{"x": row, "id": 100 + n, "meta": {"name": f"row {n}"}, "box": row[:2]} for n, row in enumerate(X)]
NET = {"_target_": "reference.texts.Net"}


@cache
def network():
    return fit(TensorDataset(X, Y), {"_name_": "mlp", "width": 5}, "mse", trainer=BRIEF)


@cache
def text_network():
    return fit(Texts(), NET, "cross_entropy", trainer=BRIEF)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(X)


class Indexed:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index].numpy()


class OwnBatches(BatchSampler):
    pass


SOURCES = {
    "tensors without labels": lambda: TensorDataset(X),
    "bare items": lambda: DataLoader(X),
    "no torch Dataset": Indexed,
    "list of tuples": lambda: [*zip(X, Y, strict=True)],
    "list of dictionaries": lambda: ITEMS,
    "shuffled": lambda: DataLoader(ITEMS, 5, shuffle=True, drop_last=True),
    "shuffled tensors": lambda: DataLoader(TensorDataset(X, Y), 5, shuffle=True, drop_last=True),
    "with replacement": lambda: DataLoader(ITEMS, 5, sampler=RandomSampler(X, True, 7)),
    "weighted": lambda: DataLoader(ITEMS, 5, sampler=WeightedRandomSampler((X[:, 0] > 0).float(), 50)),
    "distributed": lambda: DataLoader(ITEMS, 5, sampler=DistributedSampler(ITEMS, 2, 1)),
    "batch sampler": lambda: DataLoader(ITEMS, batch_sampler=OwnBatches(RandomSampler(X), 5, True)),
    "reversed by collate_fn": lambda: DataLoader(ITEMS, 5, collate_fn=lambda b: default_collate(b[::-1])),
    "stream": Stream,
    "loader of a stream": lambda: DataLoader(Stream(), 5, drop_last=True),
    "workers": lambda: DataLoader(ITEMS, 5, shuffle=True, num_workers=1),
}


@pytest.mark.filterwarnings("error::kernwerk.KernwerkWarning")
@pytest.mark.parametrize("source", SOURCES)
def test_each_row_comes_once_and_in_order(source):
    np.testing.assert_allclose(network().predict(SOURCES[source]()), network().predict(X), atol=1e-5)


@pytest.mark.parametrize("items", [ITEMS, TensorDataset(X)])
@pytest.mark.parametrize("sampler", [[9, 2, 2, 5], SubsetRandomSampler(torch.tensor([9, 2, 5]))])
def test_a_sampler_that_lists_items_keeps_to_those(items, sampler):
    found = network().predict(DataLoader(items, 2, sampler=sampler, drop_last=True))
    np.testing.assert_allclose(found, network().predict(X[[2, 5, 9]]), atol=1e-5)


def test_a_list_of_batches_keeps_to_their_items():
    found = network().predict(DataLoader(ITEMS, batch_sampler=[[9, 2], [5]]))
    np.testing.assert_allclose(found, network().predict(X[[2, 5, 9]]), atol=1e-5)


def test_a_collate_fn_that_sorts_by_length_does_not_move_the_rows():
    def by_length(items):
        return pad(sorted(items, key=lambda item: -len(item["ids"])))

    found = text_network().scores(DataLoader(texts(40, 3), 16, collate_fn=by_length))
    np.testing.assert_allclose(found, text_network().scores(pad(texts(40, 3))), atol=1e-5)


def only_predicting(package, fails=False):
    class Module(importlib.import_module(package).LightningDataModule):
        def __init__(self):
            super().__init__()
            self.calls = []

        def prepare_data(self):
            self.calls.append("prepare")

        def setup(self, stage):
            self.calls.append(f"setup {stage}")

        def predict_dataloader(self):
            return [DataLoader(ITEMS, 5, shuffle=True, drop_last=True)]

        def on_after_batch_transfer(self, batch, dataloader_idx):
            assert (self.trainer.predicting, self.trainer.validating, fails) == (True, False, False)
            return batch | {"x": 2 * batch["x"]}

        def teardown(self, stage):
            self.calls.append(f"teardown {stage}")

    return Module()


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_a_data_module_gets_the_calls_of_a_trainer(package):
    found = network().predict(module := only_predicting(package))
    np.testing.assert_allclose(found, network().predict(2 * X), atol=1e-5)
    with pytest.raises(KernwerkError, match="on_after_batch_transfer failed"):
        network().predict(failing := only_predicting(package, fails=True))
    assert module.calls == failing.calls == ["prepare", "setup predict", "teardown predict"]


def written(kernwerk, predictor, words):
    predictor.save("trained", overwrite=True)
    finished = kernwerk("predict run=trained", words)
    assert finished.code == 0, finished.err
    return pd.read_csv(finished.folder / "predictions.csv"), finished.folder


def test_the_command_carries_ids_and_writes_features(kernwerk):
    words = f"data._target_={__name__}.only_predicting data.package=pytorch_lightning features=true"
    found, folder = written(kernwerk, network(), words)
    assert [*found] == ["index", "id", "meta.name", "predicted_y"]
    assert found.iloc[:, :3].to_numpy().tolist() == [[n, 100 + n, f"row {n}"] for n in range(23)]
    np.testing.assert_allclose(found["predicted_y"], network().predict(2 * X), atol=1e-5)
    np.testing.assert_allclose(np.load(folder / "features.npy"), network().features(2 * X), atol=1e-5)


def with_ids(path):
    return TensorDataset(torch.arange(23) + int(path), X)


def test_the_command_passes_keys_on_and_takes_other_inputs(kernwerk):
    words = f"data._target_={__name__}.with_ids data.path=7 data.inputs=[1] interval=0.5"
    found, _ = written(kernwerk, network(), words)
    assert found["part_0"].tolist() == [*range(7, 30)]
    np.testing.assert_allclose(found["lower_y"], network().predict_interval(X, 0.5)[0], atol=1e-5)


def test_the_command_predicts_padded_tokens(kernwerk):
    found, _ = written(kernwerk, text_network(), "data._target_=reference.texts.Texts trust=true")
    assert [*found] == ["index", "probability_0", "probability_1", "predicted_class"]
    expected = text_network().probabilities(pad(texts(96, 2)))
    np.testing.assert_allclose(found["probability_1"], expected[:, 1], atol=1e-5)


def whole_batches():
    return DataLoader([X, X], batch_size=None)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("pytorch_lightning.LightningDataModule", "has no predict_dataloader"),
        (f"{__name__}.whole_batches", "batch_size=None"),
        (f"{__name__}.Stream data.sep=x", "no argument 'sep'"),
        ("builtins.list", "list is empty"),
        ("builtins.dict", "makes a dict"),
        ("kernwerk_plugins.datasets.Digits", "makes a Digits"),
        ("reference.texts.Texts", "The model takes one tensor"),
    ],
)
def test_what_cannot_be_predicted_is_refused_in_a_line(kernwerk, target, message):
    network().save("trained")
    assert message in kernwerk(f"predict run=trained data._target_={target}").error


def test_features_are_what_the_last_layer_gets(table, kernwerk):
    predictor = fit(Table("train.csv", "y"), {"_name_": "mlp", "width": 5}, "mse", trainer=BRIEF)
    inputs = predictor.encoding.apply(table[1])
    features, scores = predictor.features("shifted.csv"), predictor.scores(table[1])
    assert features.shape == (100, 5)
    with torch.no_grad():  # The scores are these in the target's units.
        outputs = predictor.model.layers[-1](torch.from_numpy(features))
    assert np.corrcoef(outputs[:, 0], scores[:, 0])[0, 1] == pytest.approx(1, abs=1e-9)
    for rows in (table[1], inputs.numpy(), DataLoader(inputs, 7, shuffle=True)):
        np.testing.assert_allclose(predictor.features(rows), features, atol=1e-5)
    _, folder = written(kernwerk, predictor, "data.path=shifted.csv features=true quantiles=[0.5]")
    np.testing.assert_allclose(np.load(folder / "features.npy"), features, atol=1e-5)


def test_features_of_tokens_and_of_a_named_layer():
    predictor, batch = text_network(), pad(texts(96, 2))
    with torch.no_grad():
        words = predictor.model.module.words(batch["ids"])
    pooled = (words * batch["mask"][..., None]).sum(1).div(3).tanh()
    np.testing.assert_allclose(predictor.features(Texts()), pooled, atol=1e-6)
    predictor.save("trained")
    (net := Net()).feature_layer = "words"
    np.testing.assert_allclose(load("trained", model=net).features(batch), words.flatten(1))
    with pytest.raises(KernwerkError, match="no vector of one size for each row"):
        load("trained", model=net).features(Texts())
    assert not net.words._forward_hooks  # The caller's module is left as it was.


def test_a_model_without_features_says_so():
    data = Data(Shape((3,), ("y",)), Split(X, Y))
    with pytest.raises(KernwerkError, match="Trees has no linear layer"):
        fit(data, "trees", "mse", {"_name_": "boosting", "trees": 2}, intervals=False).features(X)
    with pytest.raises(KernwerkError, match="stack of several models"):
        Predictor.stack([network(), network()], [0.5, 0.5]).features(X)


def test_a_stack_takes_several_inputs():
    stack = Predictor.stack([text_network(), text_network()], [0.25, 0.75])
    np.testing.assert_allclose(stack.probabilities(Texts()), text_network().probabilities(Texts()), atol=1e-6)
