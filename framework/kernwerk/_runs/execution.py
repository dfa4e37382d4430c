"""Runs one task from its settled config, and stores what it returns."""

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

from kernwerk._config.composition import HOST_KEYS
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._registry.components import NAME, build
from kernwerk._registry.differences import first_difference
from kernwerk._runs import terminal
from kernwerk._runs.signals import unwinding_on_sigterm
from kernwerk._runs.tracking import tracking
from kernwerk._storage.checkpoint import read_checkpoint
from kernwerk._storage.folder import CHECKPOINT, CONFIG, METRICS, REPORT, claimed, write_text

# At Python's 700, the collector goes through all of torch's objects again and again while Lightning loads.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000
#: Runs that differ in one of these are different runs.
DECISIVE = ("task", "data", "model", "loss", "losses", "solver", "seed", "run")


def execute(config: dict[str, Any], ranks: Ranks) -> None:
    """On every rank. The first alone has the folder, the logger and the terminal."""
    config = {key: value for key, value in config.items() if key != "sweep"}
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    _check_host_keys(config)
    config["out"] = ranks.first(config["out"])
    seed, folder = config["seed"], Path(str(config["out"])).expanduser()
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    run = Run(folder, seed, config, config["resume"], lambda *_: None, lambda *_: None, ranks)
    if ranks.index == 0:
        _lead(run)
        return
    with unwinding_on_sigterm(), warnings.catch_warnings(action="ignore"):
        task = _task(config)
        ranks.collect("ready")
        task.run(run)
        ranks.collect("done")


def _lead(run: Run) -> None:
    config, folder = run.config, run.folder
    with unwinding_on_sigterm() as sigterm, terminal.noted_warnings() as cautions, terminal.printed_notes():
        task = _task(config)
        _refuse_another_runs_folder(run)
        with (
            claimed(folder, config["resume"] or config["overwrite"]),
            tracking(config, folder) as tracker,
            sigterm.deferred_after_error(),
        ):
            run.ranks.collect("ready")
            with terminal.progress_bar() as progress:
                result = task.run(replace(run, log=tracker.log, progress=progress, loggers=tracker.loggers))
            run.ranks.collect("done")  # A run counts as finished only if every rank got through.
            _store(result, config, cautions, folder)
            tracker.summarise(result)
    terminal.show(result.summary)
    print(*result.notes, f"Run folder: {folder}", f"Report:     {folder / REPORT}", sep="\n", flush=True)


def _refuse_another_runs_folder(run: Run) -> None:
    """resume=true is no licence to replace a different run. `train` looks closer, in its checkpoint."""
    stored, checkpoint = run.folder / CONFIG, run.folder / CHECKPOINT
    if not run.resume or run.config["overwrite"] or not (stored.exists() or checkpoint.exists()):
        return
    earlier = (
        yaml.safe_load(stored.read_text("utf-8"))
        if stored.exists()
        else read_checkpoint(checkpoint)["config"]
    )
    decisive = ("task",) if checkpoint.exists() and run.config[NAME] == "train" else DECISIVE
    if difference := first_difference(earlier, run.config, decisive):
        key, before, now = difference
        raise KernwerkError(
            f"The run in {run.folder} had {key}={before}, not {now}. Choose another out=, or "
            "replace it with overwrite=true in place of resume=true."
        )


def _task(config: dict[str, Any]) -> Task:
    return build("task", {key: value for key, value in config.items() if key not in HOST_KEYS})


def _check_host_keys(config: dict[str, Any]) -> None:
    if type(config["seed"]) is not int or not 0 <= config["seed"] < 2**32:
        raise KernwerkError(f"seed is {config['seed']!r}, but must be a whole number from 0 to {2**32 - 1}.")
    if config["out"] in (None, ""):
        raise KernwerkError("out is empty. Name a folder, or leave the key out.")
    for key in ("resume", "overwrite"):
        if not isinstance(config[key], bool):
            raise KernwerkError(f"{key} is {config[key]!r}, but must be true or false.")


def _store(result: Result, config: dict[str, Any], cautions: list[str], folder: Path) -> None:
    from kernwerk._runs.page import render  # matplotlib takes a second to import

    if broken := [name for name, value in result.metrics.items() if not math.isfinite(value)]:
        raise KernwerkError(
            f"The run gave no finite value for {broken[0]}. Check the data for extreme values."
        )
    config_text = OmegaConf.to_yaml(config)
    write_text(folder / CONFIG, config_text)
    write_text(folder / REPORT, render(result, cautions, config_text))
    # Last, so that its presence marks a finished run.
    write_text(folder / METRICS, json.dumps(result.metrics, indent=2, ensure_ascii=False) + "\n")
