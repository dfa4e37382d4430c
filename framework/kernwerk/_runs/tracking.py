"""Sends a run to wandb, if the config asks for that."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kernwerk._config.components import NAME
from kernwerk._errors import KernwerkError, KernwerkWarning, check_choice
from kernwerk._interfaces.task import Result
from kernwerk._runs.wandb_run import content, identity
from kernwerk._runs.wandb_run.journal import Journal
from kernwerk._runs.wandb_run.options import Options


class Tracker:
    loggers = ()

    def __init__(self, journal: Journal | None = None, upload_from: Path | None = None) -> None:
        self._journal, self._upload_from = journal, upload_from

    def log(self, figures: Mapping[str, float], step: int) -> None:
        if self._journal is not None:
            # wandb drops rows whose own step goes back, as it does after a kill. A column may go back.
            self._journal.write("log", {"step": step, **figures})

    def summarise(self, result: Result) -> None:
        if self._journal is None:
            return
        self._journal.write("summary", result.metrics)
        try:
            self._journal.write("report", content.report(result))
            if self._upload_from is not None:
                self._journal.write("artifact", content.artifact(self._upload_from))
        except Exception as error:  # The run folder is complete, so the run has not failed.
            message = f"wandb has this run's metrics, but not all of its report and files ({error})."
            warnings.warn(message, KernwerkWarning, stacklevel=2)


@contextmanager
def tracking(config: dict[str, Any], folder: Path) -> Iterator[Tracker]:
    check_choice("logger", config["logger"][NAME], ["none", "wandb"])
    options = Options.checked(config["logger"]) if config["logger"][NAME] == "wandb" else None
    if options is None and os.environ.get("WANDB_SWEEP_ID"):
        message = "This job reports nothing to its wandb sweep. Add logger=wandb to the sweep's command."
        warnings.warn(message, KernwerkWarning, stacklevel=2)
    if options is None or options.mode == "disabled":
        with identity.recorded(None, folder, config["resume"]):
            yield Tracker()
        return
    run_id, resumed = identity.choose(folder, config["resume"])
    with identity.recorded(run_id, folder, config["resume"]):
        journal = Journal(folder, content.start(config, options, folder, run_id, resumed))
        if not resumed:
            journal.open()
        try:
            yield Tracker(journal, folder if options.checkpoint else None)
        except BaseException as error:
            # A refused resume=true must not mark the run that it did not touch as failed.
            if journal.is_open or not isinstance(error, KernwerkError):
                journal.close(_exit_code(error))
            raise
        journal.close(0)


def _exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return 130 if isinstance(error, KeyboardInterrupt) else 1
