"""Builds Lightning's loggers in the run folder, and ends them with the job's true status."""

import csv
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import IO, Any

from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from pytorch_lightning.loggers.csv_logs import ExperimentWriter
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.exceptions import SIGTERMException

from kernwerk._errors import KernwerkError
from kernwerk._instantiate import TARGET, instantiate, is_target, locate, parameters_of
from kernwerk._interfaces.task import Result
from kernwerk._registry.configs import NAME
from kernwerk._runs.stopping import INTERRUPTED, TERMINATED
from kernwerk._runs.wandb_logger import RunWandbLogger, wandb_session
from kernwerk._runs.wandb_options import WandbOptions
from kernwerk._storage.writing import atomic_write
from kernwerk.lightning._packages import either
from kernwerk.utils import warn


@contextmanager
def open_logger(choice: WandbOptions | dict[str, Any], folder: Path) -> Iterator[Logger | None]:
    """Build a logger, and finalise it on exit. Yields None if wandb fails even offline."""
    # Lightning guesses the rank from SLURM_PROCID, which also numbers jobs that work alone.
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    session = (
        nullcontext(_build(choice, folder)) if isinstance(choice, dict) else wandb_session(choice, folder)
    )
    with session as logger:
        try:
            yield logger
        except BaseException as error:
            _finalise(logger, error)
            raise
        _finalise(logger, None)


def _build(choice: dict[str, Any], folder: Path) -> Logger:
    if not is_target(choice):
        return RunCSVLogger(folder) if choice[NAME] == "csv" else RunTensorBoardLogger(folder)
    takes_folder = "save_dir" in (parameters_of(locate(choice, "logger")) or ())
    defaults = {"save_dir": str(folder)} if takes_folder else {}
    logger = instantiate(choice, "logger", **defaults)
    if not isinstance(logger, either(Logger)):
        raise KernwerkError(
            f"logger.{TARGET}={choice[TARGET]} must subclass the Logger of lightning or of pytorch_lightning."
        )
    return logger


def _finalise(logger: Logger | None, error: BaseException | None) -> None:
    code = _exit_code(error)
    if logger is not None:
        logger.finalize("failed" if code else "success")
    # `finalize` leaves a wandb run open, and a sweep's next job would log to it.
    if isinstance(logger, RunWandbLogger):
        logger.finish(code, error)
    elif isinstance(logger, either(WandbLogger)):
        logger.experiment.finish(code)


def _exit_code(error: BaseException | None) -> int:
    # A Trainer turns Ctrl-C into sys.exit(1), and SIGTERM into an exit with code 0.
    if isinstance(error.__context__ if isinstance(error, SystemExit) else error, KeyboardInterrupt):
        return INTERRUPTED
    if isinstance(error, either(SIGTERMException)):
        return TERMINATED
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return int(error is not None)


class RunCSVLogger(CSVLogger):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="csv", version="")

    @property
    def experiment(self) -> Any:
        if self._experiment is None:
            self._experiment = _AppendingWriter(self.log_dir)
        return self._experiment


class _AppendingWriter(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        """Keep the existing rows, which Lightning's writer would delete here."""

    def save(self) -> None:
        """Write the new rows. Lightning would use the system's encoding, which may lack a name's letters."""
        if not self.metrics:
            return
        try:
            self._append(Path(self.metrics_file_path))
        except PermissionError:  # On Windows, a spreadsheet locks the file that it shows.
            warn(f"{self.metrics_file_path} is open in another program. New rows wait until it is closed.")
        else:
            self.metrics = []

    def _append(self, path: Path) -> None:
        with _open_csv(path, "a+") as file:
            file.seek(0)
            header = next(csv.reader(file), [])
            columns = sorted({*header}.union(*self.metrics))
            if len(columns) == len(header):
                file.seek(0, os.SEEK_END)
                csv.DictWriter(file, header).writerows(self.metrics)
                return
        # A full disk must not cost the old rows. Both files are closed before the replace, as Windows needs.
        with atomic_write(path) as partial, _open_csv(path, "r") as old, _open_csv(partial, "w") as new:
            writer = csv.DictWriter(new, columns)
            writer.writeheader()
            writer.writerows(chain(csv.DictReader(old), self.metrics))


def _open_csv(path: Path, mode: str) -> IO[str]:
    return path.open(mode, encoding="utf-8", newline="")


class RunTensorBoardLogger(TensorBoardLogger):
    def __init__(self, folder: Path) -> None:
        try:
            super().__init__(folder, name="tensorboard", version="", default_hp_metric=False)
        except ModuleNotFoundError:
            raise KernwerkError(
                "logger=tensorboard needs TensorBoard. Install it with `pip install tensorboard`."
            ) from None

    def log_task_result(self, result: Result, step: int) -> None:
        # TensorBoard's HPARAMS page needs them together.
        self.log_hyperparams(dict(self.hparams), result.metrics, step)
