"""The Stop button of wandb's web page, as a KeyboardInterrupt in the main thread."""

import _thread
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stop_button() -> Iterator[Callable[[], None]]:
    """The function for wandb's thread. wandb's own fails where Ctrl-C is ignored, as in a background job."""
    pressed = threading.Event()

    def press() -> None:
        pressed.set()
        _thread.interrupt_main()

    is_main = threading.current_thread() is threading.main_thread()
    if ignored := is_main and signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *where: pressed.is_set() and signal.default_int_handler(*where))
    try:
        yield press
    except SystemExit as error:  # What a Trainer makes of an interrupt.
        if pressed.is_set():
            raise KeyboardInterrupt from error
        raise
    finally:
        if ignored:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
