"""Time limits on wandb's calls, and the warnings for those that fail."""

import shlex
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kernwerk._errors import KernwerkWarning

T = TypeVar("T")


def within(seconds: float | None, call: Callable[[], T]) -> T:
    """The call's result, or a TimeoutError. wandb's own time limits leave some of its waits out."""
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(call())
        except Exception as error:
            outcome.set_exception(error)
        except SystemExit as error:  # How wandb says that its service has crashed.
            outcome.set_exception(RuntimeError(f"its service ended with code {error.code}"))

    # An executor's threads would be waited for at exit.
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError(f"no answer from its server in {seconds:g} s")
    return outcome.result()


def reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__


def upload_advice(run: Any) -> str:
    words = [*([] if run.offline else ["--include-online"]), run.settings.sync_dir]
    return f"Upload it later with `wandb sync {shlex.join(words)}`."


def warn(message: str) -> None:
    warnings.warn(message, KernwerkWarning, stacklevel=2)
