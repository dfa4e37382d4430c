"""Opens a job's loggers, and hands them its config, its metrics and its result."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from kernwerk._errors import KernwerkError
from kernwerk._instantiate import TARGET, is_target
from kernwerk._interfaces.task import Result
from kernwerk._registry.configs import NAME, flatten
from kernwerk._runs.wandb_options import WandbOptions, parse_wandb_options
from kernwerk._storage.folder import WANDB_ID, has_run_files
from kernwerk._storage.writing import quiet_writer_threads
from kernwerk.utils import as_list, parse_setting, warn

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger


@dataclass
class Tracker:
    """A job's open loggers. They outlive any `Trainer` that is given them."""

    hyperparameters: dict[str, Any]
    loggers: list["Logger"] = field(default_factory=list)
    last_step: int = 0

    def log(self, metrics: Mapping[str, float], step: int) -> None:
        self.last_step = step
        for logger in self.loggers:
            logger.log_metrics(dict(metrics), step)
            logger.save()

    def summarise(self, result: Result) -> None:
        step = int(result.metrics.get("solver/steps", self.last_step))  # A Trainer does not call `log`.
        for logger in self.loggers:
            logger.log_hyperparams(self.hyperparameters)
            if hasattr(logger, "log_task_result"):
                logger.log_task_result(result, step)
            else:
                logger.log_metrics(dict(result.metrics), step)


@contextmanager
def open_loggers(config: dict[str, Any], folder: Path) -> Iterator[Tracker]:
    """The loggers of `config["logger"]`, which is one mapping or a list of them. For rank 0 only."""
    chosen, tracker = _parse_loggers(config, folder), Tracker(flatten(config))
    if os.environ.get("WANDB_SWEEP_ID") and not any(isinstance(each, WandbOptions) for each in chosen):
        warn("This job reports nothing to its wandb sweep. Add logger=wandb to the sweep's command.")
    if not config["resume"]:  # A job that failed here may have left one.
        (folder / WANDB_ID).unlink(missing_ok=True)
    with quiet_writer_threads(), ExitStack() as stack:
        for choice in chosen:
            from kernwerk._runs.lightning_loggers import open_logger  # Lightning takes seconds to import.

            logger = stack.enter_context(open_logger(choice, folder.absolute()))
            if logger is not None:
                tracker.loggers.append(logger)
                if not (config["resume"] and has_run_files(folder)):  # The task may still refuse to resume.
                    logger.log_hyperparams(tracker.hyperparameters)
        yield tracker


def _parse_loggers(config: dict[str, Any], folder: Path) -> list[WandbOptions | dict[str, Any]]:
    entries = as_list(config["logger"])
    chosen: list[WandbOptions | dict[str, Any]] = []
    for index, entry in enumerate(entries):
        name = entry.get(NAME, "none")
        parse_setting(Literal["none", "wandb", "csv", "tensorboard"], name, "logger")
        if name == "none":
            if is_target(entry):  # +logger._target_=... lands on the default, none.
                chosen.append({key: value for key, value in entry.items() if key != NAME})
        elif is_target(entry):
            raise KernwerkError(f"logger is both {name} and a {TARGET}. Leave out logger={name}.")
        elif any(name == other.get(NAME) for other in entries[:index]):
            raise KernwerkError(f"logger lists {name} twice. Name it once.")
        elif name == "wandb":
            chosen.append(parse_wandb_options(entry, config, folder))
        elif entry.keys() != {NAME}:
            raise KernwerkError(
                f"logger={name} has no setting {min(entry.keys() - {NAME})!r}. To choose the arguments of a "
                f"Lightning logger, name its class with +logger.{TARGET}=... instead."
            )
        else:
            chosen.append(entry)
    return chosen
