"""Opens a job's loggers, and hands them its metrics and its result."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwerk._config.components import NAME
from kernwerk._config.targets import TARGET, is_target
from kernwerk._errors import KernwerkError, KernwerkWarning, check_choice
from kernwerk._interfaces.task import Result
from kernwerk._runs.loggers.replacing import replacing_earlier_logs
from kernwerk._runs.loggers.wandb_identity import choose
from kernwerk._runs.loggers.wandb_options import WandbOptions

if TYPE_CHECKING:
    from pytorch_lightning.loggers import Logger


class Tracker:
    """A job's open loggers. They outlive any `Trainer` that is given them."""

    def __init__(self) -> None:
        self.loggers: list[Logger] = []
        self._summarisers: list[Callable[[Result, int], None]] = []
        self._step = 0

    def add(self, logger: "Logger", summarise: Callable[[Result, int], None]) -> None:
        self.loggers.append(logger)
        self._summarisers.append(summarise)

    def log(self, figures: Mapping[str, float], step: int) -> None:
        self._step = step
        for logger in self.loggers:
            logger.log_metrics(dict(figures), step)
            logger.save()

    def summarise(self, result: Result) -> None:
        # A Trainer's steps do not pass through `log`.
        step = int(result.metrics.get("solver/steps", self._step))
        for summarise in self._summarisers:
            summarise(result, step)


@contextmanager
def tracking(config: dict[str, Any], folder: Path) -> Iterator[Tracker]:
    """The loggers of `config["logger"]`, which is one mapping or a list of them. For rank 0 only."""
    chosen, tracker = _chosen(config["logger"]), Tracker()
    wandb = [WandbOptions.checked(entry) for entry in chosen if entry.get(NAME) == "wandb"]
    if not wandb and os.environ.get("WANDB_SWEEP_ID"):
        message = "This job reports nothing to its wandb sweep. Add logger=wandb to the sweep's command."
        warnings.warn(message, KernwerkWarning, stacklevel=2)
    identity = choose(folder, config["resume"])  # Before the earlier run's id is put aside.
    with replacing_earlier_logs(folder, config["resume"]), ExitStack() as stack:
        if chosen:
            from pytorch_lightning.utilities import rank_zero_only

            from kernwerk._runs.loggers.generic import opened
            from kernwerk._runs.loggers.wandb_run import opened_wandb

            # Lightning guesses the rank from SLURM_PROCID, which also numbers jobs that work alone.
            rank_zero_only.rank = 0
        for entry in chosen:
            if entry.get(NAME) != "wandb":
                tracker.add(*stack.enter_context(opened(entry, config, folder)))
            elif logger := stack.enter_context(opened_wandb(wandb[0], identity, config, folder)):
                tracker.add(logger, logger.summarise)
        yield tracker


def _chosen(logger: Any) -> list[dict[str, Any]]:
    chosen: list[dict[str, Any]] = []
    for entry in logger if isinstance(logger, list) else [logger]:
        if not isinstance(entry, Mapping) or not entry.keys() & {NAME, TARGET}:
            raise KernwerkError(f"Each logger needs a name, as in logger=csv, or a {TARGET}. Got {entry!r}.")
        name = entry.get(NAME, "none")
        check_choice("logger", name, ["none", "wandb", "csv", "tensorboard"])
        if is_target(entry) and name != "none":
            raise KernwerkError(f"logger is both {name} and a {TARGET}. Leave out logger={name}.")
        if any(name == other.get(NAME) for other in chosen):
            raise KernwerkError(f"logger lists {name} twice. Name it once.")
        if is_target(entry):  # +logger._target_=... lands on the default, none.
            chosen.append({key: value for key, value in entry.items() if key != NAME})
        elif name != "none":
            chosen.append(dict(entry))
    return chosen
