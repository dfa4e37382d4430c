"""CSV, TensorBoard and `_target_`: loggers that need no more than Lightning's `Logger` interface."""

import csv
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from pytorch_lightning.loggers.csv_logs import ExperimentWriter

from kernwerk._config.components import NAME, flatten
from kernwerk._config.targets import TARGET, instantiate, is_target
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Result
from kernwerk._runs.folder import holds_run
from kernwerk._runs.loggers.exit_codes import exit_code


@contextmanager
def opened(
    entry: dict[str, Any], config: dict[str, Any], folder: Path
) -> Iterator[tuple[Logger, Callable[[Result, int], None]]]:
    """The logger, and a function that gives it the result at a step."""
    logger, flat, code = _build(entry, folder.absolute()), flatten(config), 0
    continues = config["resume"] and holds_run(folder)  # Then the task may yet refuse this config.

    def summarise(result: Result, step: int) -> None:
        if isinstance(logger, TensorBoardLogger):  # Its HPARAMS page takes both in one call.
            logger.log_hyperparams(flat, result.metrics, step)
            return
        if continues:
            logger.log_hyperparams(flat)
        logger.log_metrics(result.metrics, step)

    try:
        if not continues:
            logger.log_hyperparams(flat)
        yield logger, summarise
    except BaseException as error:
        code = exit_code(error)
        raise
    finally:
        logger.finalize("failed" if code else "success")
        if isinstance(logger, WandbLogger):  # Or a sweep's next job would log to the same run.
            logger.experiment.finish(exit_code=code)


def _build(entry: dict[str, Any], folder: Path) -> Logger:
    if is_target(entry):
        return _from_target(entry, folder)
    for key in entry.keys() - {NAME}:
        raise KernwerkError(
            f"logger={entry[NAME]} has no setting {key!r}. To choose the arguments of a Lightning logger, "
            f"name its class with +logger.{TARGET}=... instead."
        )
    if entry[NAME] == "csv":
        return _AppendingCSVLogger(folder, name="csv", version="")
    try:
        return TensorBoardLogger(folder, "tensorboard", version="", default_hp_metric=False)
    except ModuleNotFoundError:
        raise KernwerkError(
            "logger=tensorboard needs TensorBoard. Install it with `pip install 'kernwerk[tensorboard]'`."
        ) from None


def _from_target(entry: dict[str, Any], folder: Path) -> Logger:
    factory = instantiate({TARGET: entry[TARGET]}, "logger", _partial_=True)
    defaults = {}
    with suppress(ValueError):  # A built-in may have no signature.
        defaults = {"save_dir": str(folder)} if "save_dir" in inspect.signature(factory).parameters else {}
    logger = instantiate(entry, "logger", **defaults)
    if not isinstance(logger, Logger):
        raise KernwerkError(
            f"logger.{TARGET}={entry[TARGET]} is no logger. Subclass pytorch_lightning.loggers.Logger."
        )
    return logger


class _AppendingCSVLogger(CSVLogger):
    """Lightning's own deletes the rows that it finds, or starts a new folder at each resume."""

    @property
    def experiment(self) -> Any:
        if self._experiment is None:
            self._experiment = _AppendingWriter(self.log_dir)
        return self._experiment


class _AppendingWriter(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        with suppress(FileNotFoundError), self._fs.open(self.metrics_file_path, "r", newline="") as file:
            self.metrics_keys = next(csv.reader(file), [])
