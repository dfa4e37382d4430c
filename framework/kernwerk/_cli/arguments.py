"""Hydra's flags, with a task in front of the overrides."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from kernwerk._config.errors import short_config_errors
from kernwerk._config.schemas import ConfigFile, primary_config, store_schemas
from kernwerk._errors import KernwerkError, check_choice, suggestion
from kernwerk._registry.discovery import components, lookup

_SWITCH = {"action": "store_true"}
_INFO = ["all", "config", "defaults", "defaults-tree", "plugins", "searchpath"]
_FLAGS: dict[str, dict[str, Any]] = {
    "-h --help": _SWITCH,
    "--hydra-help": _SWITCH,
    "--version": _SWITCH,
    "-m --multirun": _SWITCH,
    "-r --run": _SWITCH,
    "-c --cfg": {"choices": ["job", "hydra", "all"]},
    "--resolve": _SWITCH,
    "-p --package": {},
    "-i --info": {"nargs": "?", "const": "all", "choices": _INFO},
    "-sc --shell-completion": _SWITCH,
    "-cd --config-dir": {"type": Path},
    "-cp --config-path": {"type": Path},
    "-cn --config-name": {},
}
LONG_FLAGS = [aliases.split()[-1] for aliases in _FLAGS]


@dataclass(frozen=True)
class Arguments:
    #: None unless it was typed.
    task: str | None
    #: The overrides as they were typed.
    words: list[str]
    help: bool
    hydra_help: bool
    version: bool
    multirun: bool
    run: bool
    cfg: str | None
    resolve: bool
    package: str | None
    info: str | None
    shell_completion: bool
    config_dir: Path | None
    config_path: Path | None
    config_name: str | None

    def __post_init__(self) -> None:
        if self.task is not None:
            check_choice("task", self.task, [*components("task"), "plugins"])
        if self.run and self.multirun:
            raise KernwerkError("--run and --multirun cannot be combined. Give one of them.")
        if self.package and not (self.cfg or self.help):
            raise KernwerkError(f"--package chooses what --cfg prints. Add --cfg job -p {self.package}.")
        for flag, folder in (("--config-dir", self.config_dir), ("--config-path", self.config_path)):
            if folder and folder.is_file():
                raise KernwerkError(
                    f"{flag} needs a folder. Write {flag} {folder.parent} --config-name {folder.stem}."
                )
            if folder and not folder.is_dir():
                raise KernwerkError(f"{flag} needs a folder, but {folder} is not one.")

    @property
    def is_info_only(self) -> bool:
        return bool(self.help or self.hydra_help or self.cfg or self.info)


def parse_arguments(argv: Sequence[str] | None) -> Arguments:
    parser = _Parser(prog="kernwerk", add_help=False, allow_abbrev=False)
    parser.add_argument("words", nargs="*")
    for aliases, options in _FLAGS.items():
        parser.add_argument(*aliases.split(), **options)
    given = parser.parse_intermixed_args(argv)
    words = given.words
    task = words.pop(0) if words and "=" not in words[0] and not words[0].startswith("~") else None
    return Arguments(task=task, **vars(given))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        flag = message.removeprefix("unrecognized arguments: ").split()[0]
        if flag.startswith("-"):
            message = f"Unknown option {flag}. {suggestion(flag, LONG_FLAGS)} Settings are written KEY=VALUE."
        raise KernwerkError(message)


def find_primary(arguments: Arguments) -> tuple[str, str]:
    """Set up Hydra's search path and store, and return the names of the task and its primary config."""
    store_schemas(arguments.config_path, arguments.config_dir)
    task, name, folder = arguments.task, arguments.config_name, arguments.config_path
    if name is None and folder and (folder / "config.yaml").exists():
        name = "config"
    if name is None:
        return task or "train", primary_config(lookup("task", task or "train"))
    with short_config_errors(name, []):
        file = ConfigFile.find(name)
        task = file.find_task(task)
        return task, file.store_primary(task, arguments.words)
