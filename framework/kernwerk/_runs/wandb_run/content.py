"""What a wandb run holds, as plain data."""

import base64
import math
import os
import re
import sys
from collections.abc import Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from kernwerk._config.components import NAME, flatten
from kernwerk._interfaces.task import Result
from kernwerk._runs.folder import CHECKPOINT, CONFIG, METRICS, REPORT
from kernwerk._runs.terminal import cell
from kernwerk._runs.wandb_run.identity import ID_FILE, in_multirun, inherited
from kernwerk._runs.wandb_run.options import Options
from kernwerk.report import Note, Table

_LONGEST_KEY = 60  # It becomes part of an artifact's name, which may have 128 characters.


def start(
    config: dict[str, Any], options: Options, folder: Path, run_id: str, resumed: bool
) -> dict[str, Any]:
    # Flat keys, because under `wandb agent` a swept `loss` would displace a nested one.
    flat, place = flatten(config), folder.resolve()
    sweep = inherited("WANDB_SWEEP_ID", folder)
    parts = [flat[key] for key in ("data", "model", "loss") if isinstance(flat.get(key), str)]
    where = f"{place.parent.name}/{place.name}" if in_multirun(folder) else place.name
    labels = {
        "name": os.environ.get("WANDB_NAME") or f"{'-'.join(parts) or config[NAME]} {where}",
        "job_type": os.environ.get("WANDB_JOB_TYPE") or config[NAME],
        "group": os.environ.get("WANDB_RUN_GROUP") or sweep,
        **options.labels,
    }
    return {
        "init": {**labels, "id": run_id, "resume": "allow" if resumed else None, "dir": str(place)},
        "config": flat,
        "mode": options.mode,
        "timeout": options.timeout,
        "sweep": sweep,
        "swept": inherited("WANDB_SWEEP_PARAM_PATH", folder),
        "argv": sys.argv,
        "pid": os.getpid(),
    }


def report(result: Result) -> dict[str, dict[str, Any]]:
    """Tables, and figures as PNG in base 64, under keys that are safe in file names."""
    from kernwerk._runs.plots import png  # matplotlib takes a second to import

    notes = [*result.notes, *(block.text for block in result.blocks if isinstance(block, Note))]
    blocks = [result.summary, *(block for block in result.blocks if not isinstance(block, Note))]
    if notes:
        blocks.append(Table("Notes", ["note"], [[note] for note in notes]))
    panels: dict[str, dict[str, Any]] = {}
    for block in blocks:
        words = "_".join(re.findall("[a-z0-9]+", block.title.lower()))[:_LONGEST_KEY] or "untitled"
        key = _unused(f"report/{words}", list(panels))
        if isinstance(block, Table):
            panels[key] = _table(block)
        else:
            panels[key] = {"png": base64.b64encode(png(block)).decode(), "caption": block.title}
    return panels


def artifact(folder: Path) -> dict[str, Any]:
    """The checkpoint, or else all that the task wrote, with the config and metrics that describe it."""
    if (folder / CHECKPOINT).exists():
        kind, names = "model", [CHECKPOINT, CONFIG, METRICS]
    else:
        started = (folder / ID_FILE).stat().st_mtime_ns  # With out=. the user's own files lie here too.
        files = [path for path in folder.rglob("*") if path.is_file() and path.stat().st_mtime_ns >= started]
        kind, names = "result", [path.relative_to(folder).as_posix() for path in files]
        names = [name for name in names if name != REPORT and not name.startswith((".", "wandb/"))]
    return {"type": kind, "files": {name: str((folder / name).absolute()) for name in sorted(names)}}


def _table(block: Table) -> dict[str, Any]:
    names: list[str] = []
    for name in block.columns:
        names.append(_unused(str(name), names))
    padded = [[*row, *[None] * len(names)] for row in block.rows]
    columns = [_of_one_type([row[index] for row in padded]) for index in range(len(names))]
    return {"columns": names, "data": list(zip(*columns, strict=True))}


def _of_one_type(column: Sequence[Any]) -> list[Any]:
    """wandb refuses a column that mixes text and numbers."""
    if all(isinstance(value, Real | None) for value in column):
        numbers = [
            value if value is None else (int if isinstance(value, Integral) else float)(value)
            for value in column
        ]
        if all(value is None or math.isfinite(value) for value in numbers):
            return numbers
    return [None if value is None else cell(value) for value in column]


def _unused(name: str, taken: list[str]) -> str:
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)
