"""Writes a file wholly or not at all, names it if the disk is full, and makes CSV files safe to open."""

import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernwerk._arrays import as_plain
from kernwerk._errors import KernwerkError

if TYPE_CHECKING:
    import pandas as pd

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# In seconds, and about three in all: enough for a virus scanner, or for `predict` to read a checkpoint.
_PAUSES = (0.05, 0.1, 0.2, 0.4, 0.8, 1.6)

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMBER = re.compile(r"-[0-9]+([.,][0-9]+)?")


class FullDiskError(KernwerkError, OSError):
    """Also an `OSError`, which is what a program expects of a failed write."""


class FileInUseError(KernwerkError, PermissionError):
    """Another program keeps a file from being replaced or deleted."""


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` on success."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with explaining_full_disk(path):
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.
            when_closed(path, lambda: partial.replace(path))
    finally:
        with suppress(PermissionError):  # A scanner has it open. The next write replaces it.
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def write_csv(frame: "pd.DataFrame", path: str | Path) -> None:
    """Write a DataFrame as a UTF-8 CSV file without its index, atomically.

    Text that a spreadsheet would run as a formula, such as `=A1`, gets a `'` in front.
    """
    frame = as_plain(frame)
    safe = frame.rename(columns=_as_text)
    for position, dtype in enumerate(frame.dtypes):
        if dtype.kind == "O":
            cells = frame.iloc[:, position].astype(object)
            safe.isetitem(position, cells.mask(cells.map(_is_formula).astype(bool), "'" + cells.map(str)))
    with atomic_write(Path(path).expanduser()) as partial:
        # With another line end, a cell that holds a carriage return would not be quoted.
        safe.to_csv(partial, index=False, lineterminator="\r\n")


def _is_formula(cell: Any) -> bool:
    if not isinstance(cell, str) or _NUMBER.fullmatch(cell):
        return False
    return cell.startswith(_FORMULA_STARTS) or cell.lstrip().startswith("=")


def _as_text(cell: Any) -> Any:
    return f"'{cell}" if _is_formula(cell) else cell


def when_closed(path: Path, change: Callable[[], object]) -> None:
    """Replace, move or delete a file. Windows refuses while any program has it open, so this waits."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            change()
            return
        time.sleep(pause)
    try:
        change()
    except PermissionError as error:
        raise FileInUseError(
            f"Cannot replace {path}: {error.strerror}. Close any program that has it open, and try again."
        ) from error


@contextmanager
def explaining_full_disk(path: Path) -> Iterator[None]:
    """Turn a write that found no room into one line. The system's own error rarely has a path."""
    try:
        yield
    except KernwerkError:
        raise
    except Exception as error:
        cause = _find_full_disk_error(error)
        if cause is None:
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
    threading.excepthook = lambda failure: (
        None if _find_full_disk_error(failure.exc_value) else previous(failure)
    )
    try:
        yield
    finally:
        threading.excepthook = previous


def _find_full_disk_error(error: BaseException | None) -> OSError | None:
    """The system's error, which torch buries under one of its own."""
    while error is not None and not (isinstance(error, OSError) and error.errno in _NO_ROOM):
        error = error.__context__
    return error
