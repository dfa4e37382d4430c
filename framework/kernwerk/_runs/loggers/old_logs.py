"""Finds the logs that an earlier run has left in a folder."""

from pathlib import Path

from kernwerk._runs.loggers.wandb_options import ID_FILE, stored_id

# By name, because with out=. the user's own files lie here too.
LOG_FILES = ("csv/metrics.csv", "csv/hparams.yaml", "tensorboard/events.out.*", "tensorboard/hparams.yaml")


def logs_in(folder: Path, successor: Path) -> list[Path]:
    """The files and folders of its loggers, but for a wandb run that the run in `successor` logs to."""
    logs = [path for pattern in (*LOG_FILES, ID_FILE) for path in folder.glob(pattern)]
    if (run_id := stored_id(folder)) not in (None, stored_id(successor)):
        # Each attempt has a folder, and wandb keeps links into the last.
        for path in folder.glob("wandb/*"):
            name = (path.readlink() if path.is_symlink() else Path(path.name)).parts[0]
            if "run-" in name and name.endswith(f"-{run_id}"):
                logs.append(path)
    return logs
