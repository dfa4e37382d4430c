"""Lazy splits, and torch's data sets, loaders and data modules as data. Training on them has its own file."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.callbacks import LambdaCallback
from sklearn.preprocessing import StandardScaler
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
    TensorDataset,
    random_split,
)

from kernwerk import Data, KernwerkError, KernwerkWarning, LazySplit, Shape, Split, build, fit
from kernwerk_plugins.solvers import LeastSquares
from reference.circumstances import limit_memory


class Items(Dataset):
    def __init__(self, item, count=20):
        self.item, self.count, self.read = item, count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.read.append(index)
        return self.item(index)


def plain(index):
    return torch.tensor([index, -index], dtype=torch.float32), index % 3


def noisy(index):
    return torch.tensor([torch.rand(()), random.random(), np.random.rand()]), index % 2


def data_of(source, seed=0):
    return build("data", source).load(seed)


def test_a_lazy_split_holds_out_the_rows_that_one_in_memory_does():
    inputs, targets = torch.randn(20, 2), torch.randn(20, 1)
    in_memory = Split(inputs, targets, torch.arange(20) % 4)
    parts = LazySplit(TensorDataset(inputs, targets, in_memory.groups)).hold_out(0.3, 5)
    for part, wanted in zip(parts, in_memory.hold_out(0.3, 5), strict=True):
        torch.testing.assert_close(vars(part.load()), vars(wanted), rtol=0, atol=0)
        assert torch.equal(part.targets, wanted.targets)
        assert torch.equal(part.groups, wanted.groups)


@pytest.mark.parametrize("kind", [Split, lambda *parts: LazySplit(TensorDataset(*parts))])
def test_both_kinds_of_split_give_all_their_samples_by_the_same_methods(kind):
    inputs, targets = torch.randn(300, 2), torch.randn(300, 1)
    rows = kind(inputs, targets)
    assert torch.equal(torch.cat([batch.inputs for batch in rows.batches()]), inputs)
    assert torch.equal(rows.load().inputs, inputs)
    assert torch.equal(rows.sample(0).targets, targets)
    assert torch.equal(rows[7:].map_inputs(torch.neg), -inputs[7:])


def test_with_targets_given_only_one_item_is_read():
    items = Items(plain, 1000)
    assert len(LazySplit(items, targets=torch.arange(1000) % 3)[10:500]) == 490
    assert items.read == [0]


def test_random_items_are_the_same_with_workers_and_leave_the_callers_streams_alone():
    def streams():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    before = streams()
    here, there = (LazySplit(Items(noisy), workers=workers).load().inputs for workers in (0, 2))
    assert streams() == before
    assert torch.equal(here, there)
    assert [len(column.unique()) for column in here.T] == [20] * 3


def test_workers_do_the_reading():
    rows = LazySplit(Items(lambda i: (torch.tensor([os.getpid()]), 0.0)), workers=1)
    assert os.getpid() not in rows.load().inputs


def large(count, classes):
    """Items that will take a megabyte each, as floats."""
    items = Items(lambda i: (torch.tensor(i, dtype=torch.int16).expand(2**18), i % classes), count)
    return LazySplit(items, targets=torch.arange(count) % classes)


def test_a_sample_is_bounded_and_what_does_not_fit_is_refused(monkeypatch):
    limit_memory(monkeypatch, 4 * 100 * 2**20)
    rows = large(500, 3)
    sample = rows.sample(0)
    assert len(sample.inputs[:, 0].unique()) == 32
    assert sample.inputs[:, 0].max() > 400
    assert torch.equal(sample.targets, sample.inputs[:, 0].long() % 3)
    with pytest.raises(KernwerkError, match=r"all 101 rows at once .* solver=gradient"):
        rows[:101].load()


@pytest.mark.parametrize(("classes", "size"), [(5, 40), (40, 256)])
def test_the_sample_grows_with_the_classes_up_to_a_limit(classes, size):
    assert len(large(500, classes).sample(0)) == size


def test_the_fingerprint_follows_inputs_targets_and_rows():
    rows = LazySplit(Items(plain))
    others = [
        rows[1:],
        LazySplit(Items(lambda i: (plain(i)[0] + 1, i % 3))),
        LazySplit(Items(lambda i: (plain(i)[0], i % 2))),
    ]
    assert rows.fingerprint() == LazySplit(Items(plain)).fingerprint()
    assert len({each.fingerprint() for each in [rows, *others]}) == 4


@pytest.mark.parametrize(
    ("item", "shape"),
    [
        (plain, Shape((2,), (0, 1, 2), True)),
        (lambda i: (np.ones((2, 3)), i / 2), Shape((2, 3), ("y",))),
        (lambda i: (float(i), torch.ones(2) * i), Shape((1,), ("y0", "y1"))),
        (lambda i: {"label": i % 2 == 0, "image": torch.ones(1, 2, 2)}, Shape((1, 2, 2), (0, 1), True)),
    ],
)
def test_the_shape_comes_from_the_items(item, shape):
    data = data_of(Items(item))
    assert (data.shape, data.normalised, type(data.train)) == (shape, True, LazySplit)


def test_tensors_stay_in_memory_and_class_names_are_kept():
    assert type(data_of(TensorDataset(torch.randn(5, 2), torch.randn(5))).train) is Split
    items = Items(plain)
    items.classes = ["ant", "bee", "cat"]
    assert data_of(random_split(items, [18, 2])[0]).shape.outputs == ("ant", "bee", "cat")


def test_a_loader_gives_only_its_samplers_items_through_its_collate_fn():
    def doubled(items):
        return 2 * torch.stack([x for x, _ in items]), torch.tensor([y for _, y in items])

    loader = DataLoader(Items(plain), 2, sampler=SubsetRandomSampler([7, 3, 5]), collate_fn=doubled)
    assert data_of(loader).train.load().inputs[:, 0].tolist() == [6, 10, 14]


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return map(plain, range(self.count))


def test_a_stream_is_stored_if_it_fits(monkeypatch):
    limit_memory(monkeypatch, 10**6)
    with pytest.warns(KernwerkWarning, match="read into memory once"):
        assert data_of(DataLoader(Stream(7), 4)).train.load().inputs[:, 0].tolist() == [*range(7)]
    with pytest.raises(KernwerkError, match="make it a torch Dataset"):
        data_of(Stream(10**12))


class Module(LightningDataModule):
    def __init__(self):
        super().__init__()
        self.calls = []

    def prepare_data(self):
        self.calls.append("prepare")

    def setup(self, stage):
        self.calls.append(stage)
        self.parts = random_split(Items(plain, 30), [20, 6, 4])

    def teardown(self, stage):
        self.calls.append(f"teardown {stage}")

    def train_dataloader(self):
        return DataLoader(self.parts[0], 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.parts[1], 4)

    def test_dataloader(self):
        return [DataLoader(self.parts[2], 4)]

    def on_after_batch_transfer(self, batch, index):
        return batch[0] + 100, batch[1]


def test_a_data_module_gives_three_splits_that_its_seed_decides():
    def rows(seed):
        data = data_of(module := Module(), seed)
        assert module.calls == ["prepare", "fit", "test", "teardown fit", "teardown test"]
        return [split.load().inputs[:, 0].tolist() for split in (data.train, data.validation, data.target)]

    train, validation, target = rows(0)
    assert sorted(train + validation + target) == [*range(100, 130)]
    assert rows(0) == [train, validation, target] != rows(1)


def test_a_constructor_draws_from_the_runs_seed(monkeypatch):
    made = "torch.utils.data.TensorDataset(torch.randn(5, 2), torch.randn(5))"
    Path("drawing.py").write_text(f"import torch\ndef make(): return {made}")
    monkeypatch.syspath_prepend(".")
    adapter = build("data", {"_target_": "drawing.make"})
    first, again, other = (adapter.load(seed).train.inputs for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.ones((3, 2)), "The data is a ndarray"),
        (Items, "Give an instance"),
        (Items(plain, 0), "Items is empty"),
        (Items(lambda i: torch.ones(2)), "one Tensor"),
        (Items(lambda i: (torch.ones(2), "cat")), "targets are text"),
        (Items(lambda i: (torch.ones(i + 1), 0.0)), "do not stack"),
        (Items(lambda i: (object(), 0.0)), "transform that returns tensors"),
        (Items(lambda i: (torch.ones(2) / (i - 7), 0.0)), "Item 7 of Items holds NaN or infinity"),
        (Items(lambda i: (torch.ones(2), 1 / (i - 7))), "item 7 of Items failed at test_lazy_data.py:.*Zero"),
        (DataLoader(Items(lambda i: (torch.ones(2), 1 / (i - 7))), num_workers=1), "item 7 of Items failed"),
        (Items(lambda i: (torch.ones(2), i - 1)), "run from -1 to 18"),
        (Items(lambda i: (torch.ones(2), 0.0, -1)), "group, .* must be one whole number"),
        (Items(lambda i: (torch.ones(2), 0.0, np.nan)), "or one finite float"),
        (Items(lambda i: {"x": 1.0, "y": 1.0, "label": 1}), "keys x, y, label"),
        (DataLoader(Items(plain), batch_size=None), "batch_size=None"),
        (DataLoader(Items(plain), sampler=DistributedSampler(range(20), 2, 0)), "DistributedSampler"),
        (
            DataLoader(Items(plain), 4, collate_fn=lambda _: (torch.ones(3), torch.ones(3))),
            "4 items .* 3 rows",
        ),
        (LightningDataModule(), "has no train_dataloader"),
    ],
)
def test_bad_data_gets_one_line(source, message):
    with pytest.raises(KernwerkError, match=message) as refusal:
        data_of(source)
    assert "\n" not in str(refusal.value)


def test_targets_that_contradict_the_items_are_refused():
    with pytest.raises(KernwerkError, match="differs from the targets of the items"):
        LazySplit(Items(plain), targets=torch.ones(20))


def fitted(data, fraction=0.0):
    """The inputs that the solver got, and the stored checkpoint."""
    solver = LeastSquares(validation_fraction=fraction)
    fit(data, "linear", "mse", solver, trainer={"precision": 64}, intervals=False).save("stored")
    checkpoint = torch.load("stored/model.ckpt")
    Path("stored").rename(f"stored{len([*Path().iterdir()])}")
    return solver.problem.train.inputs, checkpoint


def test_lazy_inputs_are_standardised_by_all_their_rows():
    inputs = 1e6 + torch.randn(700, 3, dtype=torch.float64).cumsum(0)
    inputs[:, 1], inputs[:, 2], inputs[699, 2] = 5, 0, 1  # A constant, and a column that varies once.
    shape, targets = Shape((3,), ("y",), columns=("a", "b", "c")), torch.randn(700, 1)
    standardised, checkpoint = fitted(Data(shape, LazySplit(TensorDataset(inputs, targets))))
    np.testing.assert_allclose(standardised, StandardScaler().fit_transform(inputs.numpy()), atol=1e-9)
    assert checkpoint["inputs"]["scale"][1] == torch.inf
    low, high = checkpoint["range"]
    assert torch.equal(checkpoint["range"], fitted(Data(shape, Split(inputs, targets)))[1]["range"])
    assert ((low <= inputs) & (inputs <= high)).all()


def test_normalised_inputs_and_given_validation_rows_stay_as_they_are():
    train, validation = (Split(5 + torch.randn(rows, 2), torch.randn(rows, 1)) for rows in (30, 7))
    data, seen = Data(Shape((2,), ("y",)), train, validation=validation, normalised=True), []
    watch = LambdaCallback(on_validation_batch_start=lambda *call: seen.append(call[2][0]))
    solver = LeastSquares(validation_fraction=0.5)
    fit(data, "linear", "mse", solver, trainer={"callbacks": watch}, intervals=False)
    assert torch.equal(solver.problem.train.inputs, train.inputs)
    assert torch.equal(torch.cat(seen), validation.inputs)


def test_holding_out_augmented_items_warns():
    with pytest.warns(KernwerkWarning, match="augmented too"):
        fitted(Items(noisy), 0.2)
