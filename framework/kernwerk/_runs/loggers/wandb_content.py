"""A result as wandb's panels, and a run folder as its artifact."""

import math
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from io import BytesIO
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from kernwerk._interfaces.task import Result
from kernwerk._prediction.predictor import load
from kernwerk._runs.own_files import LOG_FILES
from kernwerk._runs.terminal import format_cell
from kernwerk._storage.folder import CHECKPOINT, CONFIG, METRICS, REPORT, WANDB_ID
from kernwerk.report import Block, Note, Parity, Table

_MAX_KEY_LENGTH = 60  # It becomes part of an artifact's name, which may have 128 characters.
_NEVER_UPLOADED = (".*", "wandb/*", REPORT, *LOG_FILES)


def build_panels(result: Result, with_rows: bool) -> dict[str, Any]:
    """The report as wandb's tables and images, under keys that are safe in file names."""
    import wandb
    from PIL import Image

    from kernwerk.report._plots import png

    shown = [block for block in (result.summary, *result.blocks) if with_rows or not _has_rows(block)]
    notes = [*result.notes, *(block.text for block in shown if isinstance(block, Note))]
    blocks = [block for block in shown if not isinstance(block, Note)]
    if notes:
        blocks.append(Table("Notes", ["note"], [[note] for note in notes]))
    media: dict[str, wandb.Table | wandb.Image] = {}
    for block in blocks:
        words = "_".join(re.findall("[a-z0-9]+", block.title.lower()))[:_MAX_KEY_LENGTH] or "untitled"
        key = _unique_name(f"report/{words}", list(media))
        if isinstance(block, Table):
            media[key] = _build_table(block)
        else:
            media[key] = wandb.Image(Image.open(BytesIO(png(block))), caption=block.title)
    return media


def _has_rows(block: Block) -> bool:
    return isinstance(block, Parity) or (isinstance(block, Note | Table) and block.has_rows)


def find_row_files(result: Result, folder: Path) -> list[str]:
    """The files that an artifact would hold, and that have single rows of the data in them."""
    if not (folder / CHECKPOINT).exists():
        return [*result.row_files]
    # The job has just made this checkpoint, from code that it has already run.
    parts = load(folder, trust=True).model.modules()
    return [CHECKPOINT] if any(getattr(part, "holds_rows", False) for part in parts) else []


def build_artifact(folder: Path, run_id: str, withheld: Sequence[str]) -> Any:
    """The checkpoint, or else all that the task wrote, with the config and metrics that describe it."""
    import wandb

    if (folder / CHECKPOINT).exists():
        kind, names = "model", [CHECKPOINT, CONFIG, METRICS]
    else:
        started = (folder / WANDB_ID).stat().st_mtime_ns  # With out=. the user's own files lie here too.
        files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_mtime_ns >= started]
        kind, names = "result", [path.relative_to(folder).as_posix() for path in files]
        names = [name for name in names if not any(fnmatch(name, pattern) for pattern in _NEVER_UPLOADED)]
    artifact = wandb.Artifact(f"{kind}-{run_id}", kind)
    for name in sorted({*names} - {*withheld}):
        artifact.add_file(str(folder / name), name=name)
    return artifact


def _build_table(block: Table) -> Any:
    import wandb

    names: list[str] = []
    for name in block.columns:
        names.append(_unique_name(str(name), names))
    padded = [[*row, *[None] * len(names)] for row in block.rows]
    columns = [_unify_types([row[index] for row in padded]) for index in range(len(names))]
    return wandb.Table(columns=[*names], data=list(zip(*columns, strict=True)))


def _unify_types(column: Sequence[Any]) -> list[Any]:
    """wandb refuses a column that mixes text and numbers."""
    if all(isinstance(value, Real | None) for value in column):
        numbers = [
            value if value is None else (int if isinstance(value, Integral) else float)(value)
            for value in column
        ]
        if all(value is None or math.isfinite(value) for value in numbers):
            return numbers
    return [None if value is None else format_cell(value) for value in column]


def _unique_name(name: str, taken: list[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)
