import re
import subprocess
import sys

import pytest
import yaml

from kernwerk import build
from kernwerk_plugins.hsic import HSICLoss


def config_of(kernwerk, *overrides):
    finished = kernwerk(*overrides, "--cfg job")
    assert finished.code == 0, finished.err
    return yaml.safe_load(finished.out)


def test_answers_and_refusals_come_without_the_heavy_imports():
    script = """
import gc, sys
gc.disable()  # Collections cost much once torch is loaded.
import kernwerk_plugins.hsic, kernwerk_plugins.kernels, kernwerk_plugins.losses
assert not {"hydra", "pytorch_lightning", "wandb", "pandas", "narwhals"} & sys.modules.keys()
from kernwerk.testing import check
check(kernwerk_plugins.hsic.HSICLoss)
assert not {"pytest", "hydra", "pytorch_lightning", "wandb"} & sys.modules.keys()
from kernwerk.__main__ import main
assert main(["--help"]) == main(["plugins"]) == 0
assert main(["loss=hsci"]) == main(["solver=least_squares"]) == main(["data=synthetic", "model=cnn"]) == 1
assert not {"pytorch_lightning", "wandb", "torchvision"} & sys.modules.keys()
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "The Gaussian kernel" in finished.stdout
    assert "hsic, irm, mae" in finished.stdout


def test_help_and_mistyped_keys_come_from_a_cache_without_torch(tmp_path):
    script = """
import sys
from kernwerk.__main__ import main
for words in (["--help"], ["compare", "-h"], ["granger", "-h", "data.path=2024"], ["solver.lrr=1"]):
    main(words)
print("torch" in sys.modules)
"""

    def answers():
        finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        text, loads_torch = finished.stdout.rstrip().rsplit("\n", 1)
        return re.sub(r"out: .*", "", text) + finished.stderr, loads_torch

    first, second = answers(), answers()
    assert "Did you mean 'solver.lr'" in first[0]
    assert (first[1], second) == ("True", (first[0], "False"))
    if sys.platform == "linux":  # Elsewhere the cache does not follow XDG_CACHE_HOME.
        (cache,) = (tmp_path / "cache/kernwerk").iterdir()
        cache.write_text(cache.read_text().replace('"lr"', '"rl"'))
        assert answers() == first


def test_a_user_without_a_home_folder_does_without_the_cache(kernwerk, add_site, monkeypatch, tmp_path):
    def no_home(*_):
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr("platformdirs.user_cache_path", no_home)
    add_site(tmp_path)
    assert config_of(kernwerk, "loss=mse")["loss"]["_name_"] == "mse"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train hsic", "KEY=VALUE"),
        ("--multirn", "Did you mean '--multirun'"),
        ("loss=hsci", "Unknown loss 'hsci'. Did you mean 'hsic'"),
        ("los=hsic", "Did you mean 'loss'"),
        ("experiment=bkie", "Did you mean 'bike'"),
        ("logger=wanb", "Did you mean 'wandb'"),
        ("kernel@loss.input_kernel=polynomal", "Did you mean 'polynomial'"),
        ("kernel@loss.input_kernl=linear", "Did you mean 'kernel@loss.input_kernel'"),
        ("model.widht=3 solver.lrr=1", "Did you mean 'model.width'"),
        ("trainer.max_epoch=3", "max_epochs'?"),
        ("lr=0.1", "Did you mean 'solver.lr'"),
        ("+model.widht=3", "Did you mean 'width'"),
        ("+trainer.max_tim=3", "Did you mean 'max_time'"),
        ("loss=mse loss.estimator=biased", "for loss=mse"),
        ("loss.estimator=unbiassed", "Did you mean 'unbiased'"),
        ("loss.input_kernel.sigma=wide", "a valid number"),
        ("loss.input_kernel.sigma=-1", "loss.input_kernel.sigma is -1"),
        ("loss=sum loss.losses=[hsic,mes]", "Did you mean 'mse'"),
        ("model.width=2.5", "model.width is 2.5"),
        ("logger=null", "cannot be null"),
        ("data.path=t.csv", "It belongs to data=image_folder and data=table"),
        ("loss.input_kernel={_name_:polynomial,degree:2}", "loss.input_kernel=NAME"),
        ("+trainer.limit_train_batches=0", "allowed no step"),
        ("seed=-1", "whole number"),
        ("seed=0,1", "Add -m"),
        ("loss=mse,hsic", "Add -m"),
        ("seed=${nowhere}", "nowhere"),
        ("data=table", "needs data.path=... and data.target=..."),
        ("data=bike data.season=5", "1, 2, 3 or 4"),
        ("data.holdout=1.5", "below 1"),
        ("solver=least_squares model=cnn", "cannot fit model=cnn under loss=mse: it fits linear"),
        ("solver=least_squares model=linear loss=hsic", "it minimises the squared error only"),
        ("solver.batch_size=1", "batch_size of at least 2"),
        ("data=synthetic model=cnn", "needs images"),
        ("data=synthetic loss=cross_entropy", "needs classes"),
        ("trainer.devices=0", "from 1 up"),
        ("trainer.devices=5000", "Ask for fewer"),
        ("trainer.num_nodes=2", "torchrun --nnodes=2"),
        ("+trainer.strategy=fsdp", "Add trainer.devices=2"),
        ("-m seed=0,1 sweep.objective=target/mse", "Use validation/mse"),
        ("trainer.max_epochs=0", "from 1 up"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_no_folder(command, message, kernwerk):
    finished = kernwerk(command)
    assert message in finished.error
    assert "Error executing" not in finished.err
    assert not finished.folder.exists()


def test_a_sweep_is_checked_before_its_first_job(kernwerk):
    finished = kernwerk("-m loss=mse,hsic loss.estimator=unbiased loss.step_size=1")
    assert "No job of this sweep has the key 'loss.step_size'. It belongs to loss=group_dro" in finished.error
    assert not (finished.folder / "0").exists()


@pytest.mark.parametrize("spelling", ["kernel@loss.input_kernel", "loss.input_kernel"])
def test_both_spellings_choose_a_kernel(spelling, kernwerk):
    config = config_of(kernwerk, f"{spelling}=polynomial loss.input_kernel.degree=2")
    assert config["loss"]["input_kernel"] == {"_name_": "polynomial", "degree": 2, "gamma": None, "coef0": 1}


def test_components_nest(kernwerk):
    loss = config_of(
        kernwerk,
        "loss.input_kernel=columns loss.input_kernel.columns=[0] loss.input_kernel.kernel=sum",
        "loss.input_kernel.kernel.kernels=[linear,{_name_:rbf,sigma:2}]",
    )["loss"]
    linear, rbf = loss["input_kernel"]["kernel"]["kernels"]
    assert (linear["_name_"], rbf["sigma"], rbf["learnable"]) == ("linear", 2, False)


def test_a_recipe_holds_for_its_component_and_yields_to_the_command_line(kernwerk):
    pinned = config_of(kernwerk, "experiment=bike loss=hsic loss.residual_kernel.sigma=median")
    assert pinned["loss"]["input_kernel"]["sigma"] == 2
    assert pinned["loss"]["residual_kernel"]["sigma"] == "median"
    other = config_of(kernwerk, "experiment=bike loss=mse model=mlp solver.lr=0.5")
    assert other["loss"] == {"_name_": "mse"}
    assert (other["solver"]["lr"], other["solver"]["patience"]) == (0.5, None)
    kernels = config_of(kernwerk, "experiment=bike loss.input_kernel=linear")["loss"]
    assert (kernels["input_kernel"], kernels["residual_kernel"]["sigma"]) == ({"_name_": "linear"}, 1)


def test_a_solver_brings_its_default_loss(kernwerk):
    assert config_of(kernwerk, "experiment=bike solver=least_squares")["loss"]["_name_"] == "mse"


@pytest.mark.parametrize("name", ["CO(GT)", "température", "data (1).csv", "a;b", "it's"])
def test_values_need_no_second_layer_of_quotes(name, kernwerk):
    data = config_of(kernwerk, ["data=table", f"data.path={name}", f"data.target=[{name},y]"])["data"]
    assert (data["path"], data["target"]) == (name, [name, "y"])


def test_an_experiment_of_ones_own(kernwerk, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    (tmp_path / "conf/experiment/mine.yaml").write_text("# @package _global_\nmodel: {width: 7}\n")
    assert config_of(kernwerk, "--config-dir conf experiment=mine")["model"]["width"] == 7


def test_text_that_looks_like_a_number_stays_as_typed(kernwerk):
    data = config_of(kernwerk, "data=table data.path=2024_01 data.target=1.50")["data"]
    assert (data["path"], data["target"]) == ("2024_01", "1.50")


def test_a_recipe_yields_to_a_dictionary_override(kernwerk):
    loss = config_of(kernwerk, "experiment=bike loss.input_kernel={sigma:5}")["loss"]
    assert (loss["input_kernel"]["sigma"], loss["residual_kernel"]["sigma"]) == (5, 1)


def test_a_default_with_settings_is_the_same_on_every_road(kernwerk):
    factor = HSICLoss().residual_kernel.median_factor
    alone, inside = config_of(kernwerk)["loss"], config_of(kernwerk, "loss=sum loss.losses=[hsic]")["loss"]
    assert alone["residual_kernel"]["median_factor"] == factor != 1
    assert inside["losses"] == [alone]
    assert build("loss", "hsic").residual_kernel.median_factor == factor
