"""Builds a Lightning logger, and ends it with the job's true status."""

import inspect
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import Logger, WandbLogger
from pytorch_lightning.utilities import rank_zero_only
from pytorch_lightning.utilities.exceptions import SIGTERMException

from kernwerk._errors import KernwerkError
from kernwerk._instantiate import TARGET, instantiate, is_target
from kernwerk._registry.components import NAME
from kernwerk._runs.loggers.files import RunCSVLogger, RunTensorBoardLogger
from kernwerk._runs.loggers.wandb_logger import RunWandbLogger, wandb_session
from kernwerk._runs.loggers.wandb_options import WandbOptions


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


def _finalise(logger: Logger | None, error: BaseException | None) -> None:
    code = _exit_code(error)
    if logger is not None:
        logger.finalize("failed" if code else "success")
    # `finalize` leaves a wandb run open, and a sweep's next job would log to it.
    if isinstance(logger, RunWandbLogger):
        logger.finish(code, error)
    elif isinstance(logger, WandbLogger):
        logger.experiment.finish(code)


def _build(choice: dict[str, Any], folder: Path) -> Logger:
    if not is_target(choice):
        return RunCSVLogger(folder) if choice[NAME] == "csv" else RunTensorBoardLogger(folder)
    factory, defaults = instantiate({TARGET: choice[TARGET]}, "logger", _partial_=True), {}
    with suppress(ValueError):  # A built-in may have no signature.
        if "save_dir" in inspect.signature(factory).parameters:
            defaults["save_dir"] = str(folder)
    logger = instantiate(choice, "logger", **defaults)
    if not isinstance(logger, Logger):
        raise KernwerkError(
            f"logger.{TARGET}={choice[TARGET]} is no logger. Subclass pytorch_lightning.loggers.Logger."
        )
    return logger


def _exit_code(error: BaseException | None) -> int:
    # A Trainer turns Ctrl-C into sys.exit(1), and SIGTERM into an exit with code 0.
    if isinstance(error.__context__ if isinstance(error, SystemExit) else error, KeyboardInterrupt):
        return 128 + signal.SIGINT
    if isinstance(error, SIGTERMException):
        return 128 + signal.SIGTERM
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return error.code or 0
    return int(error is not None)
