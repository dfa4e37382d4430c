import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from kernwerk import KernwerkError, load

TABLE = "data=table data.path=train.csv data.test_path=shifted.csv model.width=16 trainer.max_epochs=10"


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    return tmp_path_factory.mktemp("shared") / "run"


@pytest.fixture
def run(kernwerk, table, first_run):
    """A copy of the folder of one training run."""
    if not first_run.exists():
        assert kernwerk(TABLE, "data.target=y data.drop=kind", out=first_run).code == 0
    return shutil.copytree(first_run, Path("run"))


def test_a_checkpoint_on_its_own_repeats_the_runs_metrics(run, table):
    shifted, expected = table[1], json.loads((run / "metrics.json").read_text())["target/mse"]
    shutil.move(run / "model.ckpt", "alone.ckpt")
    shutil.rmtree(run)
    Path("train.csv").unlink()
    model = load("alone.ckpt")
    predictions = model.predict(shifted[["kind", "b", "a"]])
    assert np.mean((predictions - shifted["y"]) ** 2) == pytest.approx(expected)
    np.testing.assert_array_equal(model.predict(shifted[["a", "b"]].to_numpy()), predictions)
    assert model.predict(shifted[:0]).shape == (0,)


def test_a_classifier_answers_in_labels(kernwerk, table):
    finished = kernwerk(TABLE, "data.target=kind solver.lr=0.01")
    accuracy = np.mean(load(finished.folder).predict(table[1]) == table[1]["kind"])
    assert accuracy == finished.metrics["target/accuracy"] > 0.85


def test_the_offset_moves_to_a_known_mean_and_is_saved(run, table):
    model = load(run)
    before = model.predict(table[1])
    model.set_target_mean(120, table[1]).save("moved")
    with pytest.raises(KernwerkError, match="overwrite=True"):
        model.save(run)
    after = load("moved").predict(table[1])
    assert after.mean() == pytest.approx(120)
    assert np.ptp(after - before) < 1e-9
    assert model.set_target_mean(50).predict(table[0]).mean() == pytest.approx(50, abs=0.2)


def test_bad_rows(run, table):
    model = load(run)
    for rows, message in [
        (table[1].drop(columns="b"), "no column 'b'"),
        (np.ones((3, 1)), r"must have \(rows, 2\)"),
        (np.ones(2), r"must have \(rows, 2\)"),
        ([[1, np.nan]], "NaN"),
        ([["a", "b"]], "array of numbers"),
    ]:
        with pytest.raises(KernwerkError, match=message):
            model.predict(rows)


def test_bad_checkpoints(run):
    content = torch.load(run / "model.ckpt", weights_only=True)
    config = {**content["config"], "model": {"_name_": "forest"}}
    for changed, message in [
        ({**content, "format_version": 99}, "Upgrade"),
        ({**content, "config": config, "packages": ["kernwerk-forest"]}, "installed: kernwerk-forest"),
        ({**content, "object": Path("would need unpickling")}, "not a Kernwerk checkpoint"),
        ([1], "not a Kernwerk checkpoint"),
    ]:
        torch.save(changed, "changed.ckpt")
        with pytest.raises(KernwerkError, match=message):
            load("changed.ckpt")
    with pytest.raises(KernwerkError, match="no checkpoint at"):
        load("absent")
