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

from kernwerk._config.composition import FRAMEWORK_KEYS
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._registry.components import build
from kernwerk._runs import terminal
from kernwerk._runs.out_of_memory import short_memory_errors
from kernwerk._runs.replacing import working_folder
from kernwerk._runs.signals import unwinding_on_sigterm
from kernwerk._runs.tracking import tracking
from kernwerk._storage.folder import METRICS, REPORT
from kernwerk._storage.stored_config import write_config
from kernwerk._storage.writing import explaining_full_disk, write_text

# At Python's default of 700, the garbage collector rescans torch's objects many times while Lightning loads.
_GC_THRESHOLD = 50_000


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
        task.run(replace(run, folder=Path(ranks.collect("ready")[0])))
        ranks.collect("done")


def _run_on_rank_zero(run: Run) -> None:
    config, folder = run.config, run.folder
    with (
        unwinding_on_sigterm() as sigterm,
        terminal.recorded_warnings() as warning_texts,
        terminal.printed_logs(),
    ):
        task = _build_task(config)
        with (
            explaining_full_disk(folder),
            working_folder(folder, config) as place,
            tracking(config, place) as tracker,
            sigterm.deferred_after_error(),
        ):
            run.ranks.collect(str(place))  # The other ranks wait for this.
            with terminal.progress_bar() as progress:
                result = task.run(
                    replace(run, folder=place, log=tracker.log, progress=progress, loggers=tracker.loggers)
                )
            run.ranks.collect("done")  # A run counts as finished only if every rank got through.
            # A note may name a file, which is yet to move.
            result = replace(result, notes=[note.replace(str(place), str(folder)) for note in result.notes])
            _store(result, config, warning_texts, place)
            tracker.summarise(result)
    terminal.show(result.summary)
    print(*result.notes, f"Run folder: {folder}", f"Report:     {folder / REPORT}", sep="\n", flush=True)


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
    config_text = write_config(folder, config)
    write_text(folder / REPORT, render(result, warning_texts, config_text))
    # Last, so that its presence marks a finished run.
    write_text(folder / METRICS, json.dumps(result.metrics, indent=2, ensure_ascii=False) + "\n")
