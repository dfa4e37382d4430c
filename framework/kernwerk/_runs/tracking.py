"""Sends a run to wandb, if the config asks for that."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kernwerk._config.components import NAME, flatten
from kernwerk._errors import KernwerkWarning, check_choice
from kernwerk._interfaces.task import Result


class Tracker:
    def __init__(self, run: Any = None) -> None:
        self._run = run

    def log(self, figures: Mapping[str, float], step: int) -> None:
        if self._run is not None:
            self._run.log(dict(figures), step=step)

    def summarise(self, result: Result) -> None:
        if self._run is not None:
            self._run.summary.update(dict(result.metrics))


@contextmanager
def tracking(config: dict[str, Any], folder: Path) -> Iterator[Tracker]:
    options = dict(config["logger"])
    name = options.pop(NAME)
    check_choice("logger", name, ["none", "wandb"])
    if name == "none":
        yield Tracker()
        return
    # Flat keys, because under `wandb agent` a swept `loss` would displace a nested one.
    run = _start(options, flatten(config), folder)
    exit_code = 1
    try:
        yield Tracker(run)
        exit_code = 0
    finally:
        run.finish(exit_code=exit_code)  # Without this, the jobs of a sweep merge into one run.


def _start(options: dict[str, Any], config: dict[str, Any], folder: Path) -> Any:
    import wandb

    mode = options.pop("mode")
    check_choice("logger.mode", mode, ["auto", "online", "offline", "disabled"])
    tags = options.pop("tags") or []
    given = {key: str(value) for key, value in options.items() if value is not None}
    for key in given:
        check_choice("logger setting", key, ["project", "entity", "group", "name", "notes", "job_type"])
    tags = [str(tag) for tag in (tags if isinstance(tags, list) else [tags])]
    arguments: dict[str, Any] = {**given, "tags": tags or None, "config": config, "dir": folder}
    arguments["settings"] = wandb.Settings(console="off", quiet=True)
    if mode == "auto":
        mode = wandb.setup().settings.mode  # What WANDB_MODE or `wandb offline` asked for.
    if mode in ("offline", "dryrun", "disabled"):
        return wandb.init(mode=mode, **arguments)
    try:
        if wandb.login(prompt=False, verify=False):
            return wandb.init(mode=mode, **arguments)
        reason = "There is no wandb login"
    except wandb.Error as error:
        reason = f"wandb could not start online ({str(error).splitlines()[0]})"
    message = f"{reason}, so this run is logged offline. Upload it later with `wandb sync`."
    warnings.warn(message, KernwerkWarning, stacklevel=2)
    return wandb.init(mode="offline", **arguments)
