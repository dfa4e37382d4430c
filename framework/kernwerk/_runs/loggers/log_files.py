"""Where the built-in loggers write in a run folder."""

from pathlib import Path

from kernwerk._runs.loggers.wandb_options import stored_id

EVENTS = "tensorboard/events.out.*"
#: Each starts with the name of its logger.
LOG_FILES = ("csv/metrics.csv", "csv/hparams.yaml", EVENTS, "tensorboard/hparams.yaml")


def wandb_files(folder: Path, successor: Path) -> list[Path]:
    """What wandb keeps of the folder's run, unless the run in `successor` logs to the same one."""
    found = []
    if (run_id := stored_id(folder)) not in (None, stored_id(successor)):
        # Each attempt has a folder, and wandb keeps links into the last.
        for path in folder.glob("wandb/*"):
            name = (path.readlink() if path.is_symlink() else Path(path.name)).parts[0]
            if "run-" in name and name.endswith(f"-{run_id}"):
                found.append(path)
    return found
