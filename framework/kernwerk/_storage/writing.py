"""Writes a file wholly or not at all, and names it if the disk is full."""

import errno
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kernwerk._errors import KernwerkError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class FullDiskError(KernwerkError, OSError):
    """Also an `OSError`, which is what a program expects of a failed write."""


@contextmanager
def explaining_full_disk(path: Path) -> Iterator[None]:
    """Turn a write that found no room into one line. The system's own error rarely has a path."""
    try:
        yield
    except KernwerkError:
        raise
    except Exception as error:
        if (cause := _lack_of_room(error)) is None:
            raise
        explained = FullDiskError(
            f"Cannot write to {cause.filename or path}: {cause.strerror}. "
            "Free some space, or write elsewhere."
        )
        explained.errno = cause.errno
        raise explained from error


@contextmanager
def quiet_writer_threads() -> Iterator[None]:
    """Hide the traceback of a thread that found no room. TensorBoard's hands the error to its caller too."""
    previous = threading.excepthook
    threading.excepthook = lambda failure: None if _lack_of_room(failure.exc_value) else previous(failure)
    try:
        yield
    finally:
        threading.excepthook = previous


def _lack_of_room(error: BaseException | None) -> OSError | None:
    """The system's error, which torch buries under one of its own."""
    while error is not None and not (isinstance(error, OSError) and error.errno in _NO_ROOM):
        error = error.__context__
    return error


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` on success."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with explaining_full_disk(path):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.
            partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")
