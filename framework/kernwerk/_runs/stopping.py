"""How a job ends at SIGTERM, at Ctrl-C or without memory: with closed loggers and a true exit code."""

import errno
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from kernwerk._errors import KernwerkError

INTERRUPTED, TERMINATED = 128 + signal.SIGINT, 128 + signal.SIGTERM

# These have no type of their own. Under `ulimit -v`, loading a library or starting a thread can fail too.
_ALLOCATION_FAILURE = re.compile(
    r"can't allocate memory|not enough memory|std::bad_alloc|CUDA error: out of memory|\w+_ALLOC_FAILED"
    r"|failed to map segment|can't start new thread|Failed to launch worker thread"
)
_REQUESTED_SIZE = re.compile(r"(?:allocate|of size) (\d+\.?\d*) ?([KMGTPE]iB)?")


class SigtermHandler:
    """A handler that raises `SystemExit(143)`."""

    def __init__(self) -> None:
        self.received = self._deferred = False

    def __call__(self, *_: object) -> None:
        self.received = True
        if sys.platform != "win32":
            # A DataLoader's workers get the signal too, and torch would raise an error at each one's end.
            signal.signal(signal.SIGCHLD, lambda *_: None)
        if not self._deferred:
            sys.exit(TERMINATED)

    @contextmanager
    def defer_after_error(self) -> Iterator[None]:
        """After an error, delay SIGTERM: the launcher sends it while the ranks close their logs."""
        try:
            yield
        except BaseException:
            self._deferred = True
            if self.received:  # Code that it cut short may have failed in cleaning up, which is no failure.
                sys.exit(TERMINATED)
            raise


@contextmanager
def unwinding_on_sigterm() -> Iterator[SigtermHandler]:
    """After SIGTERM, the block ends in `SystemExit(143)`, even if code inside catches it."""
    handler = SigtermHandler()
    if threading.current_thread() is not threading.main_thread():
        yield handler
        return
    previous = signal.signal(signal.SIGTERM, handler)
    try:
        yield handler
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):  # A Trainer answers Ctrl-C with sys.exit(1).
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
        if handler.received:
            sys.exit(TERMINATED)


@contextmanager
def short_memory_errors() -> Iterator[None]:
    """Turn an allocation that failed in spite of the guards into a short error."""
    try:
        yield
    except Exception as error:
        # Also as the cause of another error, whose message would blame a file or a model.
        cause: BaseException | None = error
        while cause is not None and not _is_failed_allocation(cause):
            cause = cause.__cause__
        if cause is None:
            raise
        raise KernwerkError(_describe_failed_allocation(cause)) from error


def _is_failed_allocation(error: BaseException) -> bool:
    from torch import OutOfMemoryError

    return (
        isinstance(error, MemoryError | OutOfMemoryError)
        or (isinstance(error, OSError) and error.errno == errno.ENOMEM)
        or (not isinstance(error, KernwerkError) and _ALLOCATION_FAILURE.search(str(error)) is not None)
    )


def _describe_failed_allocation(error: BaseException) -> str:
    detail = ""
    size, reason = _REQUESTED_SIZE.search(str(error)), _ALLOCATION_FAILURE.search(str(error))
    if size:
        amount = f"{size[1]} {size[2]}" if size[2] else f"{float(size[1]) / 1e9:.3g} GB"
        detail = f" on a request for {amount}"
    elif reason:
        detail = f" ({reason[0]})"
    where, more = "The job", "allow it more (ulimit, SLURM's --mem, the container's limit)"
    if "CUDA" in str(error):
        where, more = "The GPU", "trainer.accelerator=cpu"
    return f"{where} ran out of memory{detail}. Use a smaller model, batch or data set, or {more}."
