"""Runs a job or a sweep as a Hydra application."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import hydra
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from kernwerk._config.composition import resolve_config
from kernwerk._config.loading import load_as_job
from kernwerk._config.overrides import first_job_overrides, is_sweep, key_of, quote
from kernwerk._errors import KernwerkError
from kernwerk._registry.yaml_files import CONFIG_PACKAGE
from kernwerk._runs.launch.group import launcher_group, started_as_rank
from kernwerk._runs.launch.job import run_job
from kernwerk._runs.sweeps.overview import Objective
from kernwerk._runs.sweeps.sweep import Sweep
from kernwerk._storage.writing import explaining_full_disk


def run(task: str, primary: str, overrides: list[str], multirun: bool) -> None:
    first, hydra_config = load_as_job(primary, first_job_overrides(overrides))
    if multirun or hydra_config.mode == RunMode.MULTIRUN:
        config = resolve_config(task, first, overrides)
        sweep = _make_sweep(task, config, hydra_config, overrides)
        with explaining_full_disk(sweep.folder), sweep.locked(config):
            _run_sweep(sweep, primary, overrides)
    else:
        _run_one(task, primary, overrides)


def run_hydra(primary: str | None, arguments: list[str], job: Callable[[DictConfig], object]) -> None:
    user_environment = {"HYDRA_FULL_ERROR": os.environ.get("HYDRA_FULL_ERROR", "0")}

    @hydra.main(f"pkg://{CONFIG_PACKAGE}", primary, version_base="1.3")
    def app(composed: DictConfig) -> object:
        with patch.dict(os.environ, user_environment):
            return job(composed)

    # Hydra reads sys.argv, and prints errors at length unless this variable tells it to raise them.
    with patch.object(sys, "argv", [sys.argv[0], *arguments]), patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
        app()


def _run_one(task: str, primary: str, overrides: list[str]) -> None:
    errors: list[Exception] = []

    def job(composed: DictConfig) -> None:
        try:
            config = resolve_config(task, composed, overrides)
            with launcher_group(config) as ranks:
                run_job(config, ranks)
        except (KernwerkError, OSError, OmegaConfBaseException) as error:
            errors.append(error)  # If raised here, Hydra would print a line of its own first.

    run_hydra(primary, overrides, job)
    if errors:
        raise errors[0]


def _make_sweep(task: str, config: dict[str, Any], hydra_config: DictConfig, overrides: list[str]) -> Sweep:
    """Build the sweep, and validate it as far as its first job's config allows."""
    if started_as_rank():
        raise KernwerkError("Under torchrun every rank would run the whole sweep. Use -m trainer.devices=N.")
    if any(key_of(text) == "out" and is_sweep(text) for text in overrides):
        raise KernwerkError("With -m, out is the sweep's one folder. Give a single name.")
    folder = hydra_config.sweep.dir if "hydra.sweep.dir" in map(key_of, overrides) else config["out"]
    objective = Objective.of(config, _direction(hydra_config.sweeper))
    return Sweep(task, Path(os.path.abspath(os.path.expanduser(str(folder)))), objective)


def _direction(sweeper: DictConfig) -> str | None:
    """Optuna's search direction. Its default is an enum member, while an override is a string."""
    direction = sweeper.get("direction")
    return None if direction is None else str(getattr(direction, "name", direction))


def _run_sweep(sweep: Sweep, primary: str, overrides: list[str]) -> None:
    # Resolved once, because its default holds the time, which each job would read again.
    overrides = [text for text in overrides if key_of(text) != "hydra.sweep.dir"]
    try:
        run_hydra(primary, ["-m", *overrides, f"hydra.sweep.dir={quote(str(sweep.folder))}"], sweep.job)
    except RuntimeError as error:  # How joblib and submitit report a process that died.
        sweep.conclude()
        raise KernwerkError(f"The launcher failed: {' '.join(str(error).split())}") from error
    sweep.conclude()
