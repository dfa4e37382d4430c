"""What a run shows in the terminal."""

import io
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from omegaconf.errors import OmegaConfBaseException
from rich import box, progress, table
from rich.console import Console
from rich.text import Text

from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk.report import Table
from kernwerk.report._blocks import format_cell

# Piped output has no width, and rich's 80 columns would fold the tables.
_PIPED_WIDTH = 200


def escape_unprintable() -> None:
    """Print what stdout's encoding lacks as an escape, as stderr does. Windows redirects it in cp1252."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def one_line(error: BaseException) -> str:
    """The error as one line. Unexpected errors, which are bugs, also print their traceback."""
    expected = isinstance(error, KernwerkError | OSError | OmegaConfBaseException)
    if not expected or os.environ.get("HYDRA_FULL_ERROR") == "1":
        traceback.print_exception(error)
    return " ".join((str(error) if expected else f"{type(error).__name__}: {error}").split())


def show(block: Table) -> None:
    drawn = table.Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(block.columns):
        is_text = any(isinstance(row[index], str) for row in block.rows)
        drawn.add_column(Text(name), justify="left" if is_text else "right", overflow="fold")
    for row in block.rows:
        drawn.add_row(*(Text(format_cell(value)) for value in row))
    Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH).print(drawn)


@contextmanager
def progress_bar() -> Iterator[Callable[[int, int | None, str], None]]:
    """Yield a function (done, total, text). The bar appears at its first call."""
    text_column = progress.TextColumn("{task.description}", markup=False)
    columns = progress.BarColumn(16), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    bar = progress.Progress(*columns, text_column, console=Console(stderr=True), refresh_per_second=4)

    def update(done: int, total: int | None, text: str) -> None:
        if not bar.task_ids:
            bar.start()
            bar.add_task(text, total=total)
        bar.update(bar.task_ids[0], completed=done, total=total, description=text)

    try:
        yield update
    finally:
        if bar.task_ids:
            bar.stop()


@contextmanager
def short_warnings() -> Iterator[None]:
    """Print each of Kernwerk's warnings once, as one line."""
    seen: set[str] = set()
    previous = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if not issubclass(category, KernwerkWarning):
            previous(message, category, *where, **more)
        elif str(message) not in seen:
            seen.add(str(message))
            print(f"warning: {message}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        yield


@contextmanager
def print_logs() -> Iterator[None]:
    """Print what Kernwerk logs, such as what it inferred of a table."""
    logger, handler = logging.getLogger("kernwerk"), logging.StreamHandler(sys.stdout)
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


@contextmanager
def record_warnings() -> Iterator[list[str]]:
    """Collect the text of Kernwerk's warnings, and show them as before."""
    recorded: list[str] = []
    previous = warnings.showwarning

    def record(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if issubclass(category, KernwerkWarning) and str(message) not in recorded:
            recorded.append(str(message))
        previous(message, category, *where, **more)

    with warnings.catch_warnings():
        warnings.showwarning = record
        yield recorded
