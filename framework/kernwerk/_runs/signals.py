"""SIGTERM and Ctrl-C as exceptions, so that a stopped job closes its loggers and has a true exit code."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

INTERRUPTED, TERMINATED = 128 + signal.SIGINT, 128 + signal.SIGTERM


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
