"""Hydra's flags, a run's config as the primary one, and tab completion."""

import io
import logging
import os
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType

import pytest
import yaml
from hydra.experimental.callback import Callback

from kernwerk.__main__ import main

pytestmark = pytest.mark.usefixtures("undrawn")

STORED = Path(__file__).parents[2] / "stored"
TABLE = "data=table data.path=train.csv data.target=y data.drop=kind"


@pytest.fixture
def printed(capsys):
    """What a command prints. Unlike the fixture `kernwerk`, it adds no out=."""

    def run(command):
        capsys.readouterr()
        code = main(command.split())
        out, err = capsys.readouterr()
        assert code == 0, err
        return out

    return run


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content if isinstance(content, str) else yaml.safe_dump(content))


@pytest.mark.slow
def test_a_runs_config_reruns_it_in_a_new_folder(kernwerk, printed, table):
    first = kernwerk(
        TABLE, "model.width=8 loss.input_kernel=laplacian trainer.max_epochs=2 seed=3 overwrite=true"
    )
    stamp = (first.folder / "metrics.json").stat().st_mtime_ns
    printed(f"--config-path {first.folder.name} --config-name config")
    (again,) = Path("runs").iterdir()
    assert (again / "metrics.json").read_text() == (first.folder / "metrics.json").read_text()
    assert (first.folder / "metrics.json").stat().st_mtime_ns == stamp
    other = yaml.safe_load(printed(f"-cd {first.folder} -cn config.yaml seed=4 --cfg job"))
    assert (other["seed"], other["model"]["width"]) == (4, 8)
    printed(f"-cp {first.folder} resume=true trainer.max_epochs=3")
    assert first.metrics["solver/steps"] == 24


@pytest.mark.parametrize(
    "command",
    [
        "loss=sum loss.losses=[hsic,mse] logger=wandb callbacks=[checkpoint] trainer.min_steps=2",
        "experiment=bike loss.input_kernel=columns loss.input_kernel.kernel=linear",
        "model._target_=my.Net model.a=1 loss.input_kernel._target_=my.K logger._target_=my.Logger",
        "solver=least_squares loss=hsic solver.alpha=3 metrics.f1._target_=my.F1",
        "logger=[wandb,sheet] logger.wandb.name=n",
        "granger data.path=2024_01 data.time=1e3",
        f"compare {TABLE}",
        "predict run=r data.path=p",
    ],
)
def test_every_config_survives_the_round_trip(command, printed):
    write("conf/logger/sheet.yaml", {"_name_": "sheet"})
    write("run/config.yaml", text := printed(f"{command} -cd conf out=o --cfg job"))
    assert yaml.safe_load(printed("-cp run out=o --cfg job")) == yaml.safe_load(text)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A folder with the config of a run, and the file of one of its loggers."""
    folder = tmp_path_factory.mktemp("run")
    write(folder / "logger/sheet.yaml", {"_name_": "sheet"})
    command = (
        "model.width=7 loss.input_kernel.sigma=2 logger=[wandb,sheet] logger.project=p callbacks=checkpoint"
    )
    with redirect_stdout(io.StringIO()) as config:
        assert main([*command.split(), "-cd", str(folder), "--cfg", "job"]) == 0
    write(folder / "config.yaml", config.getvalue())
    return folder


@pytest.mark.parametrize(
    ("override", "key", "expected"),
    [
        ("model=linear model.init=zeros", "model", {"_name_": "linear", "init": "zeros"}),
        ("model._target_=my.Net", "model", {"_target_": "my.Net"}),
        ("model.depth=3", "model.width", 7),
        ("loss.input_kernel=linear", "loss.input_kernel", {"_name_": "linear"}),
        ("loss=mse", "loss", {"_name_": "mse"}),
        ("logger=none", "logger", {"_name_": "none"}),
        ("logger.project=q", "logger.0.project", "q"),
        ("+logger=sheet logger.wandb.name=n", "logger.0.project", "p"),
        ("callbacks=null", "callbacks", {}),
        ("+callbacks=lr_monitor", "callbacks.checkpoint.mode", "min"),
    ],
)
def test_overrides_apply_to_a_runs_config(override, key, expected, printed, stored):
    assert yaml.safe_load(printed(f"-cp {stored} {override} --cfg job -p {key}")) == expected


@pytest.mark.slow
def test_a_config_of_the_last_release_reruns_and_sweeps(kernwerk):
    shutil.copytree(STORED / "format_2_unfinished", ".", dirs_exist_ok=True)
    finished = kernwerk("-cp sweep/0 -m seed=0,1")
    assert finished.code == 0, finished.err
    stored, again = (
        yaml.safe_load((path / "0/config.yaml").read_text()) for path in (Path("sweep"), finished.folder)
    )
    for key in ("data", "model", "solver", "trainer"):
        assert stored[key].items() <= again[key].items()


@pytest.mark.parametrize(
    "content",
    [
        "model: {_name_: linear}\nseed: 5",
        "defaults: [override /model: linear]\nseed: 5",
        "defaults: [train, _self_, override model: linear]\nseed: 5",
        "defaults: [run, data: digits, model: linear, loss: mse, solver: gradient, trainer: default, "
        "_self_]\nseed: 5",
    ],
)
def test_a_primary_config_of_ones_own(content, printed):
    write("conf/mine.yaml", content)
    config = yaml.safe_load(printed("-cd conf -cn mine trainer.max_epochs=2 --cfg job"))
    assert (config["model"]["_name_"], config["seed"], config["trainer"]["max_epochs"]) == ("linear", 5, 2)


def test_the_config_path_comes_before_kernwerks_files_and_the_config_dir_after(printed):
    write("conf/trainer/default.yaml", {"max_epochs": 9})
    assert printed("-cp conf --cfg job -p trainer.max_epochs") == "9\n"
    assert printed("-cd conf --cfg job -p trainer.max_epochs") == "None\n"


def test_hydras_search_path_brings_config_groups(printed):
    write("more/site/north.yaml", "# @package _global_\nseed: 7")
    assert printed("hydra.searchpath=[file://more] +site=north --cfg job -p seed") == "7\n"


def test_cfg_prints_a_package_and_resolves_hydras_keys(printed):
    assert printed("loss=mse --cfg job -p loss") == "# @package loss\n_name_: mse\n"
    assert printed("out=o --cfg hydra -p hydra.sweep.dir") == "${out}\n"
    assert printed("out=o --cfg all --resolve -p hydra.sweep.dir") == "o\n"
    assert printed("out=${hydra:runtime.cwd}/o -c job -p out") == f"{Path.cwd()}/o\n"


def test_plain_values_give_the_config_that_hydra_composes(printed):
    command = (
        "model=linear seed=3 trainer.min_steps=2 loss.input_kernel={sigma:5} loss.residual_kernel=linear "
        "hydra/launcher=basic out=o --cfg all"
    )
    # A key of Hydra's own leaves all values to Hydra.
    ours, hydras = (yaml.safe_load(printed(each)) for each in (command, f"hydra.verbose=false {command}"))
    hydras["hydra"]["overrides"]["hydra"].remove("hydra.verbose=false")
    assert ours == hydras
    assert "model=linear" in ours["hydra"]["job"]["override_dirname"]


def test_a_single_run_is_a_job_of_hydras(kernwerk, table, monkeypatch):
    seen = []

    class Watch(Callback):
        def on_run_start(self, config, **_):
            seen.append("start")

        def on_job_start(self, config, **_):
            seen.append((Path.cwd().name, os.environ["GREETING"]))

        def on_run_end(self, config, **_):
            seen.append("end")

    monkeypatch.setitem(sys.modules, "watching", module := ModuleType("watching"))
    module.Watch = Watch
    finished = kernwerk(
        TABLE.replace("train.csv", "../train.csv"),
        "model=linear solver=least_squares +hydra.callbacks.watch._target_=watching.Watch",
        "hydra.job.chdir=true hydra.run.dir=inside +hydra.job.env_set.GREETING=hello",
    )
    assert finished.code == 0, finished.err
    assert seen == ["start", ("inside", "hello"), "end"]


@pytest.mark.slow
def test_hydra_answers_for_itself(printed, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])  # --info prints through the root logger.
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    assert "hydra/sweeper: basic" in printed("--hydra-help")
    assert "model: linear" in printed("model=linear trainer.min_steps=1 --info defaults-tree")
    assert "pkg://kernwerk_conf" in printed("granger --info")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("-cp run/config.yaml", "Write --config-path run --config-name config"),
        ("-cp nowhere", "needs a folder"),
        ("-cp run -cn other", "Found no other.yaml"),
        ("granger -cp run", "is a config for train"),
        ("-cp run experiment=bike", "Leave it out"),
        ("-cp run model.widht=3", "Did you mean 'model.width'"),
        ("-cd run -cn broken", "not valid YAML"),
        ("-cd run -cn list", "holds a list"),
        ("-cd run -cn bare", "Start its defaults list with the task"),
        ("-cd run -cn unknown", "Did you mean 'linear'"),
        ("-p model", "Add --cfg job"),
        ("--cfg job -p model.widht", "Did you mean 'width'"),
        ("-m --run", "cannot be combined"),
        ("-sc", "install=bash"),
    ],
)
def test_a_mistake_with_a_flag_gets_one_line(command, message, kernwerk):
    write("run/config.yaml", {"_name_": "train"})
    write("run/broken.yaml", "a: [")
    write("run/list.yaml", [1])
    write("run/bare.yaml", "defaults: [model: linear]")
    write("run/unknown.yaml", "model: {_name_: lineer}")
    assert message in kernwerk(command).error
    assert {*os.listdir()} - {"cache"} == {"run"}  # The first command of a process writes the cache.


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gr", ["granger"]),
        ("train loss=hsic model=li", ["model=linear"]),
        ("model=linear model.in", ["model.init="]),
        ("model=linear model._", []),
        ("kernel@loss.input_kernel=pol", ["kernel@loss.input_kernel=polynomial"]),
        ("loss.input_kernel=polynomial loss.input_kernel.d", ["loss.input_kernel.degree="]),
        ("granger fd", ["fdr="]),
        ("-m seed=0,1 'data.holdout=0.1' trainer.min_steps=1 trainer.min_s", ["trainer.min_steps="]),
        ("callbacks=lr", ["callbacks=lr_monitor"]),
        ("-cd conf experiment=m", ["experiment=mine"]),
        ("data=table data.path=./co", ["data.path=./conf"]),
        ("--hy", ["--hydra-help"]),
        ("plugins ch", ["check"]),
        ("loss=nonsense model.", []),
    ],
)
def test_tab_completes(line, expected, printed, monkeypatch):
    write("conf/experiment/mine.yaml", "# @package _global_\n")
    monkeypatch.setenv("COMP_LINE", f"kernwerk {line}")
    assert printed("-sc query=bash").split() == expected


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
def test_the_installed_script_completes_in_bash():
    write("bin/kernwerk", f'#!/bin/sh\nexec "{sys.executable}" -m kernwerk "$@"\n')
    Path("bin/kernwerk").chmod(0o755)
    script = """PATH=$PWD/bin:$PATH; eval "$(kernwerk -sc install=bash)"; complete -p kernwerk >&2
COMP_LINE="kernwerk train loss=hs" COMP_CWORD=2 hydra_bash_completion; echo "${COMPREPLY[0]}"
"""
    finished = subprocess.run(["bash", "-c", script], capture_output=True, text=True)
    assert finished.stdout == "loss=hsic\n"
    assert "-F hydra_bash_completion kernwerk" in finished.stderr
