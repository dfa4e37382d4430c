"""Which files a job will write, and which of a folder's files an earlier job wrote."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from kernwerk._errors import KernwerkError
from kernwerk._registry.components import NAME
from kernwerk._runs.same_run import find_difference, task_class
from kernwerk._storage.checkpoint import read_checkpoint
from kernwerk._storage.folder import (
    CHECKPOINT,
    CHECKPOINTS,
    CONFIG,
    JOB_RECORD,
    LOCK,
    MANIFEST,
    METRICS,
    REPLACEMENT,
    REPORT,
    RUN_FILES,
    WANDB_ID,
    has_run_files,
    read_wandb_id,
)
from kernwerk._storage.manifest import Manifest, find_files, is_folder
from kernwerk.utils import as_list

_EPOCHS = f"{CHECKPOINTS}/*.ckpt"
_EVENTS = "tensorboard/events.out.*"
#: Where the built-in loggers write. Each starts with the name of its logger.
LOG_FILES = ("csv/metrics.csv", "csv/hparams.yaml", _EVENTS, "tensorboard/hparams.yaml")
#: Lightning and TensorBoard give these files names that are free, so they replace none.
NUMBERED = (_EPOCHS, _EVENTS)
#: What any task's run may leave.
COMMON_FILES = (*RUN_FILES, WANDB_ID, _EPOCHS, *LOG_FILES)


def files_to_write(config: dict[str, Any]) -> list[str]:
    """Glob patterns of the files that the job is known to write or delete."""
    names = [logger.get(NAME) for logger in as_list(config["logger"])]
    patterns = [*RUN_FILES, WANDB_ID, *task_class(config).written_files]
    patterns += [pattern for pattern in LOG_FILES if pattern.partition("/")[0] in names]
    trainer = config["trainer"] if isinstance(config.get("trainer"), dict) else {}
    if config.get("callbacks") or trainer.get("callbacks") or trainer.get("enable_checkpointing"):
        patterns.append(_EPOCHS)
    return patterns


def own_files(folder: Path, resumed_files: Sequence[str] = ()) -> set[str]:
    """The files that a run wrote. `resumed_files` are the patterns of a task that is resumed here."""
    manifest = Manifest.read(folder / MANIFEST)
    if manifest is None:
        # A run without a checkpoint names its task only when it ends, and hides its state until then.
        hidden = [pattern for pattern in resumed_files if pattern.startswith(".")]
        return _recognise_files(folder) | find_files(folder, hidden)
    own = manifest.find_unchanged(folder)
    # A config may be edited for resuming, and a model saved again or damaged. They stay the run's.
    changed = find_files(folder, manifest.files.keys() & {CONFIG, CHECKPOINT}) - own
    if changed:
        own |= changed & _recognise_files(folder)
    return own


def holds_run(folder: Path) -> bool:
    """Whether a run wrote its files here. Those of the user may have the same names."""
    return has_run_files(folder) and not own_files(folder).isdisjoint(RUN_FILES)


def find_foreign_file(folder: Path, own: set[str]) -> Path | None:
    """Any file below the folder that is not `own`, and that did not appear while a job worked there."""
    manifest = Manifest.read(folder / MANIFEST) or Manifest()
    known = {MANIFEST, LOCK, REPLACEMENT, JOB_RECORD, "wandb", *manifest.undeclared}
    for entry in sorted(folder.iterdir()):
        if entry.name not in known:
            for path in entry.rglob("*") if is_folder(entry) else [entry]:
                if not is_folder(path) and path.relative_to(folder).as_posix() not in own:
                    return path
    return None


def wandb_files(folder: Path, successor: Path) -> list[Path]:
    """What wandb keeps of the folder's run, unless the run in `successor` logs to the same one."""
    run_id = read_wandb_id(folder)
    if run_id in (None, read_wandb_id(successor)):
        return []
    found = []
    # Each attempt has a folder, and wandb keeps links into the last.
    for path in folder.glob("wandb/*"):
        name = (path.readlink() if path.is_symlink() else Path(path.name)).parts[0]
        if "run-" in name and name.endswith(f"-{run_id}"):
            found.append(path)
    return found


def _recognise_files(folder: Path) -> set[str]:
    """The files that are a run's by their content, or by the config beside them."""
    patterns = [each for each in LOG_FILES if _read_job_config((folder / each).with_name("hparams.yaml"))]
    with suppress(OSError):
        if re.fullmatch(rb"[0-9a-f]{12}\s*", (folder / WANDB_ID).read_bytes()):
            patterns.append(WANDB_ID)
    config = _read_job_config(folder / CONFIG)
    # A config on its own is a copy that the user keeps.
    if config and find_files(folder, [METRICS, REPORT, CHECKPOINT]):
        patterns += RUN_FILES
    else:
        try:
            config = read_checkpoint(folder)["config"]
        except KernwerkError:
            return find_files(folder, patterns)
        patterns.append(CHECKPOINT)
    with suppress(KernwerkError):  # Its plugin is gone.
        patterns += task_class(config).written_files
    found = find_files(folder, [*patterns, WANDB_ID])
    for name in find_files(folder, [_EPOCHS]):
        with suppress(KernwerkError):  # It is no checkpoint of Kernwerk's.
            if find_difference(read_checkpoint(folder / name)["config"], config) is None:
                found.add(name)
    return found


def _read_job_config(file: Path) -> dict[str, Any]:
    """The file's content if it is a job's whole config, nested or flat, and else nothing."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        config = yaml.safe_load(file.read_text("utf-8"))
        if isinstance(config, dict) and config.keys() >= {"seed", "out", "resume", "overwrite"}:
            return config
    return {}
