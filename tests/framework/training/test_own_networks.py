"""Networks, losses and data sets as users bring them."""

import warnings

import pytest
import torch
from pytorch_lightning import LightningDataModule, Trainer
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from kernwerk import Data, KernwerkError, LazySplit, Loss, Shape, build, fit
from kernwerk.lightning import KernwerkDataModule, KernwerkModule

TREES = ["ash", "elm", "fir", "oak"]
BRIEF = {"max_epochs": 2}


def network():
    return nn.Sequential(
        nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)
    )


def line():
    x = torch.randn(64, 2)
    return TensorDataset(x, x.sum(1, keepdim=True))


def by_fit(model):
    fit(line(), model, "mse", trainer=BRIEF)


def by_trainer(model):
    trainer = Trainer(accelerator="cpu", barebones=True, **BRIEF)
    trainer.fit(KernwerkModule(model, nn.MSELoss()), DataLoader(line(), 16))


@pytest.mark.parametrize("train", [by_fit, by_trainer])
def test_a_network_in_eval_mode_is_trained_and_a_part_in_eval_mode_stays_so(train):
    whole, partly = network().eval(), network()
    partly[:2].eval()
    with warnings.catch_warnings(record=True, action="always") as caught:
        train(whole)
    assert whole[1].num_batches_tracked > 0
    assert not [each for each in caught if "eval mode" in str(each.message)]
    with pytest.warns(UserWarning, match="in eval mode"):
        train(partly)
    assert partly[1].num_batches_tracked == 0 < partly[3].num_batches_tracked


class SmallFeatures(Loss):
    needs_features = True

    def forward(self, prediction, target, inputs, features):
        return (prediction - target).square().mean() + 10 * features.square().mean()


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_loss_of_features_needs_no_fit_of_its_own(wrapped):
    model, data = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1)), line()
    before = model[0](data.tensors[0]).square().mean()
    loss = build("loss", {"_name_": "sum", "losses": [SmallFeatures()]}) if wrapped else SmallFeatures()
    fit(data, model, loss, {"_name_": "gradient", "lr": 0.05}, trainer={"max_epochs": 8})
    assert model[0](data.tensors[0]).square().mean() < before / 2


class Leaves(TensorDataset):
    """Each tree's leaves lie along an axis of their own."""

    def __init__(self, classes):
        self.classes, labels = classes, torch.arange(12 * len(classes)) % len(classes)
        axes = torch.tensor([TREES.index(name) if name in TREES else 0 for name in classes])[labels]
        super().__init__(6 * torch.eye(4)[axes] + torch.randn(len(labels), 4), labels)


class Forest(LightningDataModule):
    def __init__(self, validation, test=TREES):
        super().__init__()
        self.sets = Leaves(TREES), Leaves(validation), Subset(Leaves(test), range(10))

    def train_dataloader(self):
        return DataLoader(self.sets[0], 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.sets[1], 16)

    def test_dataloader(self):
        return DataLoader(self.sets[2], 16)


def test_each_split_is_matched_to_the_training_classes_by_name():
    module = Forest(["elm", "oak"], TREES[::-1])
    data = build("data", module).load(0)
    for split in (data.validation, data.target):
        rows = split.load()
        assert rows.targets.tolist() == split.targets.tolist() == rows.inputs.argmax(1).tolist()
    x, labels = Leaves(TREES).tensors
    own = Data(
        Shape((4,), tuple(TREES), True), LazySplit(module.sets[0]), validation=LazySplit(module.sets[1])
    )
    for given in (module, data, own):
        found = fit(given, "linear", "mse", "least_squares").probabilities(x)
        assert found[range(len(x)), labels].mean() > 0.9


def test_classes_that_cannot_be_matched_are_named():
    with pytest.raises(KernwerkError, match="validation data has the class 'Oak'"):
        fit(Forest(["elm", "Oak"]), "linear", "cross_entropy")
    with pytest.raises(KernwerkError, match="ConcatDataset list different classes"):
        fit(ConcatDataset([Leaves(TREES), Leaves(TREES[1:])]), "linear", "cross_entropy")


def test_the_data_module_matches_them_too():
    rows = KernwerkDataModule(Leaves(TREES), Leaves(TREES[2:])).validation.load()
    assert rows.targets.tolist() == rows.inputs.argmax(1).tolist()


class Words(nn.Module):
    def __init__(self, order):
        super().__init__()
        self.order, self.vectors = order, nn.Embedding(20, 1)

    def forward(self, tokens):
        return self.vectors(self.order[tokens.long()]).sum(1)


def test_the_numbering_of_tokens_has_no_effect_on_a_run():
    tokens, y, found = torch.randint(20, (64, 2)), torch.randn(64, 1), []
    for numbers in (torch.arange(20), torch.randperm(20)):
        torch.manual_seed(0)
        model, solver = Words(numbers.argsort()), {"_name_": "gradient", "warm_start": False}
        fit(TensorDataset(numbers[tokens], y), model, "hsic", solver, trainer=BRIEF)
        found.append(model.vectors.weight)
    torch.testing.assert_close(*found)
