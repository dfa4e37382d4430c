"""Runs one task from its resolved config, and stores its result."""

import gc
import json
import math
import random
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from omegaconf import OmegaConf

from kernwerk._config.composition import FRAMEWORK_KEYS
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._registry.components import NAME, build
from kernwerk._registry.differences import first_difference
from kernwerk._runs import terminal
from kernwerk._runs.out_of_memory import short_memory_errors
from kernwerk._runs.signals import unwinding_on_sigterm
from kernwerk._runs.tracking import tracking
from kernwerk._storage.checkpoint import read_checkpoint
from kernwerk._storage.folder import CHECKPOINT, CONFIG, METRICS, REPORT, locked_run_folder, write_text

# At Python's default of 700, the garbage collector rescans torch's objects many times while Lightning loads.
_GC_THRESHOLD = 50_000
#: Runs that differ in one of these are different runs.
IDENTITY_KEYS = ("task", "data", "model", "loss", "losses", "solver", "seed", "run")


@short_memory_errors()
def execute(config: dict[str, Any], ranks: Ranks) -> None:
    """Run the task on this rank. Only rank 0 uses the folder, the loggers and the terminal."""
    config = {key: value for key, value in config.items() if key != "sweep"}
    gc.set_threshold(_GC_THRESHOLD)
    _check_framework_keys(config)
    config["out"] = ranks.first(config["out"])
    seed, folder = config["seed"], Path(str(config["out"])).expanduser()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    run = Run(folder, seed, config, config["resume"], lambda *_: None, lambda *_: None, ranks)
    if ranks.index == 0:
        _run_on_rank_zero(run)
        return
    with unwinding_on_sigterm(), warnings.catch_warnings(action="ignore"):
        task = _build_task(config)
        ranks.collect("ready")
        task.run(run)
        ranks.collect("done")


def _run_on_rank_zero(run: Run) -> None:
    config, folder = run.config, run.folder
    with (
        unwinding_on_sigterm() as sigterm,
        terminal.recorded_warnings() as warning_texts,
        terminal.printed_logs(),
    ):
        task = _build_task(config)
        _check_same_run(run)
        with (
            locked_run_folder(folder, config["resume"] or config["overwrite"]),
            tracking(config, folder) as tracker,
            sigterm.deferred_after_error(),
        ):
            run.ranks.collect("ready")
            with terminal.progress_bar() as progress:
                result = task.run(replace(run, log=tracker.log, progress=progress, loggers=tracker.loggers))
            run.ranks.collect("done")  # A run counts as finished only if every rank got through.
            _store(result, config, warning_texts, folder)
            tracker.summarise(result)
    terminal.show(result.summary)
    print(*result.notes, f"Run folder: {folder}", f"Report:     {folder / REPORT}", sep="\n", flush=True)


def _check_same_run(run: Run) -> None:
    """Keep resume=true from replacing a different run. `train` also checks its checkpoint."""
    stored, checkpoint = run.folder / CONFIG, run.folder / CHECKPOINT
    if not run.resume or run.config["overwrite"] or not (stored.exists() or checkpoint.exists()):
        return
    earlier = (
        yaml.safe_load(stored.read_text("utf-8"))
        if stored.exists()
        else read_checkpoint(checkpoint)["config"]
    )
    keys = ("task",) if checkpoint.exists() and run.config[NAME] == "train" else IDENTITY_KEYS
    if difference := first_difference(earlier, run.config, keys):
        key, before, now = difference
        raise KernwerkError(
            f"The run in {run.folder} had {key}={before}, not {now}. Choose another out=, or "
            "replace it with overwrite=true in place of resume=true."
        )


def _build_task(config: dict[str, Any]) -> Task:
    return build("task", {key: value for key, value in config.items() if key not in FRAMEWORK_KEYS})


def _check_framework_keys(config: dict[str, Any]) -> None:
    if type(config["seed"]) is not int or not 0 <= config["seed"] < 2**32:
        raise KernwerkError(f"seed is {config['seed']!r}, but must be a whole number from 0 to {2**32 - 1}.")
    if config["out"] in (None, ""):
        raise KernwerkError("out is empty. Name a folder, or leave the key out.")
    for key in ("resume", "overwrite"):
        if not isinstance(config[key], bool):
            raise KernwerkError(f"{key} is {config[key]!r}, but must be true or false.")


def _store(result: Result, config: dict[str, Any], warning_texts: list[str], folder: Path) -> None:
    from kernwerk._runs.page import render  # matplotlib takes a second to import

    if broken := [name for name, value in result.metrics.items() if not math.isfinite(value)]:
        raise KernwerkError(
            f"The run gave no finite value for {broken[0]}. Check the data for extreme values."
        )
    config_text = OmegaConf.to_yaml(config)
    write_text(folder / CONFIG, config_text)
    write_text(folder / REPORT, render(result, warning_texts, config_text))
    # Last, so that its presence marks a finished run.
    write_text(folder / METRICS, json.dumps(result.metrics, indent=2, ensure_ascii=False) + "\n")
