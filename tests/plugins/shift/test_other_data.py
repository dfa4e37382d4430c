"""Comparisons of data that is no table: image folders, torch data sets and data modules."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from kernwerk import LazySplit, fit, load
from kernwerk.lightning import KernwerkModule
from kernwerk_plugins.solvers import Gradient
from reference.images import write_images

pytestmark = pytest.mark.usefixtures("undrawn")

QUICK = "compare trainer.devices=1 trainer.max_steps=3"
IMAGES = f"{QUICK} data=image_folder data.path=domains data.layout=domain/class data.size=8 model.width=8"


@pytest.fixture
def domains():
    for seed, name in enumerate(["art", "photo", "sketch"]):
        write_images(f"domains/{name}", 6, seed)


def sites(count=4, rows=30):
    """The first input is the site."""
    groups = torch.arange(count).repeat_interleave(rows)
    noise = torch.randn(2, len(groups), generator=torch.Generator().manual_seed(0))
    return TensorDataset(torch.stack([groups, noise[0]], 1), noise[0] + (1 + groups) * noise[1] / 9, groups)


class Texts(LightningDataModule):
    """The first token is the site, and the second the label. Items can be read only until the teardown."""

    def __init__(self, test_site=0):
        super().__init__()
        self.test_site, self.is_open = test_site, False

    def setup(self, stage):
        self.is_open = True

    def teardown(self, stage):
        self.is_open = False

    def collate(self, items):
        assert self.is_open
        ids = torch.tensor(items)
        return {"ids": ids, "mask": torch.ones(ids.shape), "label": ids[:, 1], "site": ids[:, 0]}

    def loader(self, sites, rows):
        items = [(site, row % 2) for site in sites for row in range(rows)]
        return DataLoader(items, 16, collate_fn=self.collate)

    def train_dataloader(self):
        return self.loader(range(3), 16)

    def val_dataloader(self):
        return self.loader([0, 1, 2, self.test_site], 4)

    def test_dataloader(self):
        return self.loader([self.test_site], 12)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(8, 4), nn.Linear(4, 2)

    def forward(self, ids, mask):
        return self.head(self.embedding(ids[:, 1]) * mask[:, 1:])


def test_images_are_compared_by_domain_and_stay_on_disk(kernwerk, domains, monkeypatch):
    def load_few(split, *arguments, load=LazySplit.load):
        assert len(split) <= 16
        return load(split, *arguments)

    monkeypatch.setattr("kernwerk._data.lazy._SUBSAMPLE_BYTES", 0)
    monkeypatch.setattr("kernwerk._data.lazy._SAMPLES_PER_CLASS", 0)
    monkeypatch.setattr(LazySplit, "load", load_few)
    finished = kernwerk(IMAGES, "losses=[irm] seeds=2 solver.lr=0.01")
    assert finished.code == 0, finished.err
    assert finished.err.count("before the loss's penalty gets its full weight") == 1
    table = pd.read_csv(finished.folder / "comparison.csv")
    assert table["method"].unique().tolist() == ["cross_entropy", "irm", "stack"]
    assert set(table["seeds"]) == {2}
    printed, report = " ".join(finished.out.split()), (finished.folder / "report.html").read_text()
    assert "method art photo sketch average worst" in printed
    own = table[table["method"] == "irm"].iloc[[2, 3, 4, 0, 1]]
    cells = [f"{100 - 100 * e:.1f} ± {100 * s / 2**0.5:.1f}" for e, s in own[["error", "seed_spread"]].values]
    assert f"irm {' '.join(cells)}" in printed.replace(" (recommended)", "")
    assert all(cell in report for cell in cells)
    predicted = kernwerk(f"predict run={finished.folder} data.path=domains/art interval=0.8")
    assert len(pd.read_csv(predicted.folder / "predictions.csv")) == 18


@pytest.mark.filterwarnings("ignore:.*full weight")
def test_a_group_is_predicted_by_a_fit_to_the_others_and_tunes_nothing(kernwerk):
    command = f"{QUICK} data._target_={__name__}.sites model=linear losses=[vrex] baselines=[ridge] seeds=1"
    command += " stack=false solver.warm_start=false solver.lr=0.1"
    table = pd.read_csv(kernwerk(command).folder / "comparison.csv").query("scope == 'group'")
    assert table["method"].unique().tolist() == ["mse", "vrex", "ridge"]
    (x, y, groups), found = sites().tensors, table[table["method"] == "vrex"].iloc[2]
    loss = {"_name_": "vrex", "weight": float(found["setting"].removeprefix("weight="))}
    others, solver = TensorDataset(*sites()[groups != 2]), Gradient(warm_start=False, lr=0.1)
    model = fit(others, "linear", loss, solver, trainer={"max_steps": 3})
    errors = model.predict(x[groups == 2]) - y[groups == 2].numpy()
    assert found["error"] == pytest.approx(np.mean(errors**2), rel=1e-5)


def test_a_penalty_is_weighted_on_the_training_groups_of_a_table(kernwerk):
    x, y, groups = (each.numpy() for each in sites().tensors)
    frame = pd.DataFrame({"x": x[:, 1], "site": groups})
    losses = (
        "losses=[{_name_:coral,weight:1000}] baselines=[] stack=false seeds=1 solver.lr=0.05 model.width=8"
    )
    chosen = []
    for factor in (1, -30):  # Only the held-out site changes.
        frame.assign(y=np.where(groups == 1, factor * y, y)).to_csv("t.csv", index=False)
        finished = kernwerk(
            QUICK, "data.path=t.csv data.target=y data.group=site data.fix_typos=false", losses
        )
        table = pd.read_csv(finished.folder / "comparison.csv").query(
            "scope == 'group' and method == 'coral'"
        )
        chosen.append(table["setting"].tolist())
    assert chosen[0][1] == chosen[1][1]
    assert chosen[0] != chosen[1]
    assert {*chosen[0], *chosen[1]} <= {"weight=100", "weight=1000", "weight=10000"}


@pytest.mark.parametrize(("test_site", "groups"), [(0, ["0", "1", "2"]), (5, ["test file"])])
def test_a_data_module_validates_on_no_held_out_group(kernwerk, monkeypatch, test_site, groups):
    fits, start, validate = [], Gradient.start, KernwerkModule.validation_step

    def note_training(solver, problem):
        fits.append((set(problem.train.groups.tolist()), set()))
        start(solver, problem)

    def note_validation(module, batch, index):
        fits[-1][1].update(batch[2].tolist())
        return validate(module, batch, index)

    monkeypatch.setattr(Gradient, "start", note_training)
    monkeypatch.setattr(KernwerkModule, "validation_step", note_validation)
    data = f"data._target_={__name__}.Texts data.test_site={test_site} data.group=site"
    finished = kernwerk(QUICK, data, f"model._target_={__name__}.Reader losses=[mmd] seeds=1")
    assert finished.code == 0, finished.err
    table = pd.read_csv(finished.folder / "comparison.csv", dtype=str).query("scope == 'group'")
    assert table["group"].unique().tolist() == groups
    assert all(trained == validated for trained, validated in fits)
    batch = {"ids": torch.tensor([[0, 1]]), "mask": torch.ones(1, 2)}
    assert load(finished.folder, trust=True).predict_set(batch, 0.5).shape == (1, 2)


def test_a_comparison_of_images_resumes_unless_they_are_read_otherwise(kernwerk, domains, count_fits):
    Path("domains/art").rename("art")
    command = f"{IMAGES} losses=[] stack=false seeds=1 data.test_path=art trainer.max_steps=1"
    with count_fits() as every:
        whole = kernwerk(command).metrics
    with count_fits(stop=len(every) - 1):
        assert kernwerk(command, out="same").code != 0
    shutil.copytree("same", "other")
    with count_fits() as made:
        assert kernwerk(command, "resume=true", out="same").metrics == whole
    assert len(made) == 2  # The first step's check, and the final model.
    with count_fits() as made:
        assert kernwerk(command, "data.augment=false resume=true", out="other").code == 0
    assert len(made) == len(every)


def test_what_cannot_be_compared_is_refused_or_left_out(kernwerk, domains):
    assert "data.layout=domain/class" in kernwerk(IMAGES, "data.path=domains/art data.layout=class").error
    Path("domains/art").rename("art")
    finished = kernwerk(IMAGES, "losses=[coral] seeds=1")
    assert "coral is left out: it needs two groups" in finished.err
    assert "coral/error" not in finished.metrics
