"""Keeps a `Trainer` from changing the process's output, signal handlers and torch flags."""

import logging
import os
import re
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.utilities.exceptions import MisconfigurationException

from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError

_BANNER = re.compile(
    r"\s*(\w+ available: |💡 Tip|`Trainer\.fit` stopped|`Trainer\(.*was configured so|Restor\w+ (all )?states"
    r"|LOCAL_RANK|Using .*Mixed Precision|Detected KeyboardInterrupt|You are using a CUDA device"
    r"|Trainer was signaled to stop)"
)
# Lightning sets it. Until CUDA is in use, torch's optimisers then load the driver's library in every step.
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
# Mistakes in the settings, for which Lightning has no exception of its own.
_CONFIG_ERROR = re.compile(r"\s*(Early stopping conditioned|`val_check_interval`)")
_LOGGER_NAMES = (
    "pytorch_lightning.utilities.rank_zero",
    "pytorch_lightning.accelerators.cuda",
    "lightning_fabric.utilities.rank_zero",
)
# Lightning's advice on what is deliberate here.
_IGNORED_WARNINGS = (
    "configure_optimizers` returned `None",
    "LeafSpec",
    "`broadcast_buffers` is deprecated",  # Older versions of torch lack its successor.
    "`srun` command is available",
    "smaller than the logging interval",
    "GPU available but not used",
    "exists and is not empty",
    "but have no `val_dataloader`",
)


class KeepSigterm(Callback):
    """Restores the previous SIGTERM handler, since Lightning's would exit with code 0."""

    def __init__(self) -> None:
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self._handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)
            if trainer.received_sigterm and not callable(self._handler):  # It came during the sanity check.
                signal.raise_signal(signal.SIGTERM)


@contextmanager
def isolated_trainer(ranks: Ranks) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        for pattern in _IGNORED_WARNINGS:
            warnings.filterwarnings("ignore", f".*{pattern}")
        if ranks.count == 1:  # Lightning takes any process group, as that of `compare`, for its own.
            warnings.filterwarnings("ignore", ".*sync_dist=True")
        for logger in map(logging.getLogger, _LOGGER_NAMES):
            logger.addFilter(_is_not_banner)
            stack.callback(logger.removeFilter, _is_not_banner)
        _restore_global_flags(stack)
        if not torch.cuda.is_initialized() and _NVML_CHECK in os.environ:
            stack.callback(os.environ.__setitem__, _NVML_CHECK, os.environ.pop(_NVML_CHECK))
        try:
            yield
        except SystemExit as stop:  # Lightning turns Ctrl-C into an exit, and hides it from the caller.
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            raise
        except (MisconfigurationException, RuntimeError, ValueError) as error:
            if not (isinstance(error, MisconfigurationException) or _CONFIG_ERROR.match(str(error))):
                raise
            raise KernwerkError(f"Invalid Trainer setting: {' '.join(str(error).split())}") from error


def _is_not_banner(record: logging.LogRecord) -> bool:
    return not _BANNER.match(record.getMessage())


def _restore_global_flags(stack: ExitStack) -> None:
    """Restore global flags on exit, so that later sweep jobs or notebook cells do not inherit them."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()

    def restore_determinism() -> None:
        if torch.are_deterministic_algorithms_enabled() != deterministic:  # Setting it imports the compiler.
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)

    stack.callback(restore_determinism)
    stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
    handler = signal.getsignal(signal.SIGINT)
    if handler is not None and threading.current_thread() is threading.main_thread():
        stack.callback(signal.signal, signal.SIGINT, handler)
