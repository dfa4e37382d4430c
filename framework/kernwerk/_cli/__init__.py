"""The command line: an optional task, then Hydra's overrides and flags. It runs a job or a sweep."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import psutil
from hydra._internal.callbacks import Callbacks
from hydra.core import utils as hydra_utils
from hydra.core.global_hydra import GlobalHydra
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException

from kernwerk._cli.arguments import Arguments, find_primary, parse_arguments
from kernwerk._cli.plugins import run_plugins_command
from kernwerk._cli.showing import run_completion, show
from kernwerk._config.composition import compose_command, enter_first_job, resolve_config
from kernwerk._config.errors import short_config_errors
from kernwerk._config.overrides import first_job_overrides, is_sweep, key_of, quote
from kernwerk._config.schemas import config_loader
from kernwerk._errors import KernwerkError
from kernwerk._runs import terminal
from kernwerk._runs.job import run_job
from kernwerk._runs.launch import launcher_group, rank_variables
from kernwerk._runs.stopping import INTERRUPTED, unwinding_on_sigterm
from kernwerk._runs.sweep import Objective, Sweep
from kernwerk._storage.writing import explaining_full_disk


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit code."""
    # Arrow's own allocator reserves a gigabyte at its first use, which `ulimit -v` counts as taken.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    terminal.escape_unprintable()
    with terminal.short_warnings(), unwinding_on_sigterm():
        try:
            _dispatch(parse_arguments(argv))
        except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (KernwerkError, OSError) as error:
            if os.environ.get("HYDRA_FULL_ERROR") == "1":
                raise
            print(f"error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return INTERRUPTED
    if argv is None:  # The process ends with the command.
        atexit.register(_skip_final_collections)
    return 0


def _skip_final_collections() -> None:
    """Spare Python's exit the garbage collections that free the objects of torch and Lightning one by one.

    They may also close a file that a plugin is still writing, so they stay if there is one. Only Linux tells.
    """
    if sys.platform == "linux":
        written = [file for file in psutil.Process().open_files() if file.mode != "r" and file.fd > 2]
        if not written:
            gc.freeze()


def _dispatch(arguments: Arguments) -> None:
    if arguments.version:
        print(f"kernwerk {version('kernwerk')}")
    elif arguments.shell_completion:
        run_completion(arguments.words)
    elif arguments.task == "plugins":
        run_plugins_command(["help"] if arguments.help else arguments.words)
    else:
        task, primary = find_primary(arguments)
        composed, overrides = compose_command(primary, arguments.words, arguments.multirun)
        with short_config_errors(primary, overrides):
            if arguments.is_info_only:
                show(task, primary, composed, first_job_overrides(overrides), arguments)
            else:
                _run_task(task, primary, composed, overrides, arguments.multirun)


def _run_task(task: str, primary: str, composed: DictConfig, overrides: list[str], multirun: bool) -> None:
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
    overrides += [f"hydra.sweep.dir={quote(str(sweep.folder))}", "hydra.mode=MULTIRUN"]
    try:
        with config_loader():
            cast(Any, GlobalHydra.instance().hydra).multirun(primary, sweep.job, overrides)
    except RuntimeError as error:  # How joblib and submitit report a process that died.
        sweep.conclude()
        raise KernwerkError(f"The launcher failed: {' '.join(str(error).split())}") from error
    sweep.conclude()
