"""Runs a composed config, as one job or as a sweep."""

import os
from pathlib import Path
from typing import Any, cast

from hydra._internal.callbacks import Callbacks
from hydra.core import utils as hydra_utils
from hydra.core.global_hydra import GlobalHydra
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from kernwerk._config.composition import enter_first_job, resolve_config
from kernwerk._config.overrides import choices_of, component_keys, is_sweep, key_of, quote
from kernwerk._config.schemas import config_loader
from kernwerk._errors import KernwerkError
from kernwerk._runs.job import run_job
from kernwerk._runs.launch import launcher_group, rank_variables
from kernwerk._runs.sweep import Objective, Sweep
from kernwerk._storage.writing import explaining_full_disk


def run_task(task: str, primary: str, composed: DictConfig, overrides: list[str], multirun: bool) -> None:
    if multirun or composed.hydra.mode == RunMode.MULTIRUN:
        config = resolve_config(task, enter_first_job(composed), overrides)
        sweep = _make_sweep(task, config, composed.hydra, overrides)
        with explaining_full_disk(sweep.folder), sweep.locked(config):
            _run_sweep(sweep, primary, overrides)
    else:
        _run_one(task, primary, composed, overrides)


def _run_one(task: str, primary: str, composed: DictConfig, overrides: list[str]) -> None:
    """Run the job as `hydra.main` would, but on the config that is composed already."""
    errors: list[Exception] = []

    def job(job_config: DictConfig) -> None:
        try:
            config = resolve_config(task, job_config, overrides)
            with launcher_group(config) as ranks:
                run_job(config, ranks)
        except (KernwerkError, OSError, OmegaConfBaseException) as error:
            errors.append(error)  # If raised here, Hydra would print a line of its own first.

    composed.hydra.mode = RunMode.RUN
    hydra_utils.configure_log(composed.hydra.hydra_logging, composed.hydra.verbose)
    with config_loader() as loader:
        callbacks = Callbacks(composed)
        callbacks.on_run_start(config=composed, config_name=primary)
        # Hydra's function calls `job` above, which leads to Kernwerk's of the same name.
        outcome = hydra_utils.run_job(job, composed, "hydra.run.dir", None, HydraContext(loader, callbacks))
        callbacks.on_run_end(config=composed, config_name=primary, job_return=outcome)
    _ = outcome.return_value  # This raises any other error of the job.
    if errors:
        raise errors[0]


def _make_sweep(task: str, config: dict[str, Any], hydra_config: DictConfig, overrides: list[str]) -> Sweep:
    """Build the sweep, and validate it as far as its first job's config allows."""
    if rank_variables():
        raise KernwerkError("Under torchrun every rank would run the whole sweep. Use -m trainer.devices=N.")
    if any(key_of(text) == "out" and is_sweep(text) for text in overrides):
        raise KernwerkError(
            "out cannot be swept, because it is the folder of the whole sweep. Give one name."
        )
    folder = hydra_config.sweep.dir if "hydra.sweep.dir" in map(key_of, overrides) else config["out"]
    objective = Objective.of(config, _direction(hydra_config.sweeper))
    is_grid = hydra_config.sweeper._target_.endswith(".BasicSweeper")
    later_values = [each for text in overrides for each in choices_of(text)[1:]] if is_grid else []
    return Sweep(task, Path(os.path.abspath(os.path.expanduser(str(folder)))), objective, later_values)


def _direction(sweeper: DictConfig) -> str | None:
    """Optuna's search direction. Its default is an enum member, while an override is a string."""
    direction = sweeper.get("direction")
    return None if direction is None else str(getattr(direction, "name", direction))


def _run_sweep(sweep: Sweep, primary: str, overrides: list[str]) -> None:
    # Resolved once, because its default holds the time, which each job would read again.
    overrides = [text for text in overrides if key_of(text) != "hydra.sweep.dir"]
    overrides += [f"hydra.sweep.dir={quote(str(sweep.folder))}", "hydra.mode=MULTIRUN"]
    try:
        with config_loader(component_keys(overrides)):
            cast(Any, GlobalHydra.instance().hydra).multirun(primary, sweep.job, overrides)
    except RuntimeError as error:  # How joblib and submitit report a process that died.
        sweep.conclude()
        raise KernwerkError(f"The launcher failed: {' '.join(str(error).split())}") from error
    sweep.conclude()
