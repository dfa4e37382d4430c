"""One job, from its resolved config to its stored result: in this process, or in one for each device.

On one device, `run_job` calls `execute`, and that `_run_on_rank_zero`, which calls the task's `run`. Only
several devices need launch.py.
"""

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
from hydra.core.hydra_config import HydraConfig

from kernwerk._config.composition import FRAMEWORK_KEYS
from kernwerk._config.overrides import keys_set_by
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._registry.components import build
from kernwerk._runs import GC_THRESHOLD, terminal
from kernwerk._runs.launch import GroupStartError, forgoes_gpu, requested_devices, run_on_ranks, was_restarted
from kernwerk._runs.run_folder import was_interrupted, working_folder
from kernwerk._runs.same_run import write_config
from kernwerk._runs.stopping import short_memory_errors, unwinding_on_sigterm
from kernwerk._runs.tracking import open_loggers
from kernwerk._storage.folder import METRICS, REPORT
from kernwerk._storage.writing import explaining_full_disk, write_text
from kernwerk.report import Note, to_html
from kernwerk.utils import warn

# The key under which the command line's keys travel to a job's ranks. It is never stored.
_OVERRIDDEN = "_overridden_"


def run_job(config: dict[str, Any], ranks: Ranks, requeued: bool = False) -> None:
    """Run a job to its end, alone or as one of the `ranks` of an external launcher.

    With `requeued`, the job is known to have been started before, even if no variable says so.
    """
    may_continue = ranks.index == 0 and (requeued or was_restarted())
    if ranks.first(may_continue and was_interrupted(Path(str(config["out"])).expanduser(), config)):
        config = config | {"resume": True, "overwrite": False}
    typed = HydraConfig.get().overrides.task if HydraConfig.initialized() else []
    config = config | {_OVERRIDDEN: [key for text in typed if text[0] != "~" for key in keys_set_by(text)]}
    devices = requested_devices(config)
    if ranks.index == 0 and forgoes_gpu(config):  # Here, since the workers of a job on the CPU see no GPU.
        print(
            "Running on the CPU, which suits this task. Set trainer.accelerator=gpu to use the GPU.",
            flush=True,
        )
    if devices.processes == ranks.count:
        execute(config, ranks)
        return
    if devices.nodes > 1:
        raise KernwerkError(
            f"trainer.num_nodes={devices.nodes} needs a launcher on each node: srun, or "
            f"`torchrun --nnodes={devices.nodes} ... -m kernwerk ...`."
        )
    try:
        run_on_ranks(config, devices)  # Each of them calls `execute`.
    except GroupStartError as error:
        if config["trainer"]["devices"] != "all":
            raise
        warn(f"This job falls back to one process. {error}")
        execute(config | {"trainer": config["trainer"] | {"devices": 1}}, ranks)


@short_memory_errors()
def execute(config: dict[str, Any], ranks: Ranks) -> None:
    """Run the task on this rank. Only rank 0 uses the folder, the loggers and the terminal."""
    config = {key: value for key, value in config.items() if key != "sweep"}
    overridden = config.pop(_OVERRIDDEN, [])
    gc.set_threshold(GC_THRESHOLD)
    _check_framework_keys(config)
    config["out"] = ranks.first(config["out"])
    random.seed(config["seed"])
    np.random.seed(config["seed"])
    torch.manual_seed(config["seed"])
    if ranks.index == 0:
        _run_on_rank_zero(config, overridden, ranks)
    else:
        _run_on_other_rank(config, overridden, ranks)


def _run_on_rank_zero(config: dict[str, Any], overridden: list[str], ranks: Ranks) -> None:
    """Build the task, take the folder, open the loggers, run the task, and store and show its result."""
    folder = Path(str(config["out"])).expanduser()
    with (
        unwinding_on_sigterm() as sigterm,
        terminal.record_warnings() as warning_texts,
        terminal.print_logs(),
    ):
        task = _build_task(config)
        with (
            explaining_full_disk(folder),
            working_folder(folder, config) as place,
            open_loggers(config, place) as tracker,
            sigterm.defer_after_error(),
        ):
            ranks.collect(str(place))  # The other ranks wait for this.
            with terminal.progress_bar() as progress:
                seed, resume = config["seed"], config["resume"]
                result = task.run(
                    Run(
                        place, seed, config, resume, tracker.log, progress, ranks, tracker.loggers, overridden
                    )
                )
            ranks.collect("done")  # A run counts as finished only if every rank got through.
            # A note may name a file, which is yet to move.
            result = replace(result, notes=[note.replace(str(place), str(folder)) for note in result.notes])
            _store(result, config, warning_texts, place)
            tracker.summarise(result)
    terminal.show(result.summary)
    for table in result.printed:
        print(f"{table.title}:", flush=True)
        terminal.show(table)
    print(*result.notes, f"Run folder: {folder}", f"Report:     {folder / REPORT}", sep="\n", flush=True)


def _run_on_other_rank(config: dict[str, Any], overridden: list[str], ranks: Ranks) -> None:
    with unwinding_on_sigterm(), warnings.catch_warnings(action="ignore"):
        task = _build_task(config)
        place = Path(ranks.collect("ready")[0])
        seed, resume = config["seed"], config["resume"]
        task.run(Run(place, seed, config, resume, lambda *_: None, lambda *_: None, ranks, (), overridden))
        ranks.collect("done")


def _build_task(config: dict[str, Any]) -> Task:
    """The registered task, whose `run` does the work. For `train`, that is `Train` in _training/task.py."""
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
    for name, value in result.metrics.items():
        if not math.isfinite(value):
            raise KernwerkError(
                f"The run gave no finite value for {name}. Check the data for extreme values."
            )
    config_text = write_config(folder, config)
    blocks = [*map(Note, result.notes), result.summary, *result.blocks]
    write_text(folder / REPORT, to_html(result.title, blocks, warning_texts, config_text))
    # Last, so that its presence marks a finished run.
    write_text(folder / METRICS, json.dumps(result.metrics, indent=2, ensure_ascii=False) + "\n")
