"""Runs a job or a sweep as a Hydra application."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import hydra
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from kernwerk._config.composition import settle
from kernwerk._config.loading import load_as_job
from kernwerk._config.overrides import first_job, is_sweep, key_of, quote
from kernwerk._errors import KernwerkError
from kernwerk._registry.yaml_files import CONFIG_PACKAGE
from kernwerk._runs.launch.group import launcher_group, started_as_rank
from kernwerk._runs.launch.job import run_job
from kernwerk._runs.sweeps.overview import Objective
from kernwerk._runs.sweeps.sweep import Sweep


def run(task: str, primary: str, overrides: list[str], multirun: bool) -> None:
    first, hydra_config = load_as_job(primary, first_job(overrides))
    if multirun or hydra_config.mode == RunMode.MULTIRUN:
        _run_sweep(_sweep(task, first, hydra_config, overrides), primary, overrides)
    else:
        _run_one(task, primary, overrides)


def run_hydra(primary: str | None, arguments: list[str], job: Callable[[DictConfig], object]) -> None:
    asked = {"HYDRA_FULL_ERROR": os.environ.get("HYDRA_FULL_ERROR", "0")}

    @hydra.main(f"pkg://{CONFIG_PACKAGE}", primary, version_base="1.3")
    def app(composed: DictConfig) -> object:
        with patch.dict(os.environ, asked):
            return job(composed)

    # Hydra reads sys.argv, and prints errors at length unless this variable tells it to raise them.
    with patch.object(sys, "argv", [sys.argv[0], *arguments]), patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
        app()


def _run_one(task: str, primary: str, overrides: list[str]) -> None:
    refusals: list[Exception] = []

    def job(composed: DictConfig) -> None:
        try:
            config = settle(task, composed, overrides)
            with launcher_group(config) as ranks:
                run_job(config, ranks)
        except (KernwerkError, OSError, OmegaConfBaseException) as error:
            refusals.append(error)  # Raised here, it would get a line of Hydra's in front of it.

    run_hydra(primary, overrides, job)
    if refusals:
        raise refusals[0]


def _sweep(task: str, first: DictConfig, hydra_config: DictConfig, overrides: list[str]) -> Sweep:
    """The sweep, once it has passed the checks that its first job allows."""
    if started_as_rank():
        raise KernwerkError("Under torchrun every rank would run the whole sweep. Use -m trainer.devices=N.")
    if any(key_of(text) == "out" and is_sweep(text) for text in overrides):
        raise KernwerkError("With -m, out is the sweep's one folder. Give a single name.")
    config = settle(task, first, overrides)
    folder = hydra_config.sweep.dir if "hydra.sweep.dir" in map(key_of, overrides) else config["out"]
    objective = Objective.of(config, _direction(hydra_config.sweeper))
    sweep = Sweep(task, Path(os.path.abspath(os.path.expanduser(str(folder)))), objective)
    sweep.check_folder(config["resume"] or config["overwrite"])
    return sweep


def _direction(sweeper: DictConfig) -> str | None:
    """Which way Optuna searches. Its default is a member of an enum, and a typed value is text."""
    direction = sweeper.get("direction")
    return None if direction is None else str(getattr(direction, "name", direction))


def _run_sweep(sweep: Sweep, primary: str, overrides: list[str]) -> None:
    # Fixed here, because its default holds the time, and each job would read the clock anew.
    overrides = [text for text in overrides if key_of(text) != "hydra.sweep.dir"]
    try:
        run_hydra(primary, ["-m", *overrides, f"hydra.sweep.dir={quote(str(sweep.folder))}"], sweep.job)
    except RuntimeError as error:  # How joblib and submitit report a process that died.
        sweep.conclude()
        raise KernwerkError(f"The launcher failed: {' '.join(str(error).split())}") from error
    sweep.conclude()
