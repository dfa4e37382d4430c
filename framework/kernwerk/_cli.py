"""The command line: an optional task, then Hydra overrides."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn
from unittest.mock import patch

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from kernwerk._config.composition import compose, explain, settle
from kernwerk._config.overrides import as_hydra_reads, first_job, quote
from kernwerk._config.schemas import CONFIG_PACKAGE, primary_config, store_schemas
from kernwerk._errors import KernwerkError, check_choice, suggestion
from kernwerk._help import help_text
from kernwerk._plugins import command as plugins
from kernwerk._registry import components, lookup
from kernwerk._runs import terminal
from kernwerk._runs.folder import refuse_if_taken
from kernwerk._runs.host import execute

_FLAGS = ("--help", "--multirun", "--cfg", "--resolve", "--config-dir", "--version")


def main(argv: Sequence[str] | None = None) -> int:
    with terminal.short_warnings():
        try:
            _dispatch(_Parser().parse_intermixed_args(argv))
        except BrokenPipeError:  # The reader, such as `head`, has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (KernwerkError, OSError) as error:
            if os.environ.get("HYDRA_FULL_ERROR") == "1":
                raise
            print(f"error: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return 130
    return 0


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(prog="kernwerk", add_help=False, allow_abbrev=False)
        self.add_argument("words", nargs="*")
        self.add_argument("-h", "--help", action="store_true")
        self.add_argument("-m", "--multirun", action="store_true")
        self.add_argument("-c", "--cfg", choices=["job", "hydra", "all"])
        self.add_argument("--resolve", action="store_true")  # Hydra's flag; --cfg job always resolves.
        self.add_argument("-cd", "--config-dir", type=Path)
        self.add_argument("--version", action="store_true")

    def error(self, message: str) -> NoReturn:
        flag = message.removeprefix("unrecognized arguments: ").split()[0]
        if flag.startswith("-"):
            message = f"Unknown option {flag}. {suggestion(flag, _FLAGS)} Settings are written KEY=VALUE."
        raise KernwerkError(message)


def _dispatch(options: argparse.Namespace) -> None:
    words = options.words
    task = words.pop(0) if words and "=" not in words[0] and not words[0].startswith("~") else "train"
    if options.version:
        print(f"kernwerk {version('kernwerk')}")
        return
    check_choice("task", task, [*components("task"), "plugins"])
    if task == "plugins":
        plugins.run(words)
        return
    store_schemas()
    primary = primary_config(lookup("task", task))
    overrides = [as_hydra_reads(word, options.multirun) for word in words]
    if options.config_dir:
        if not options.config_dir.is_dir():
            raise KernwerkError(f"--config-dir needs a folder, and {options.config_dir} is none.")
        overrides.append(f"hydra.searchpath=[{quote(f'file://{options.config_dir.resolve()}')}]")
    try:
        if options.help or options.cfg:
            _describe(task, primary, first_job(overrides), options)
        else:
            _launch(task, primary, overrides, options.multirun)
    except (HydraException, OmegaConfBaseException) as error:
        raise KernwerkError(explain(error, primary, overrides)) from error
    except YAMLError as error:
        raise KernwerkError(f"A config file is not valid YAML: {' '.join(str(error).split())}") from error


def _describe(task: str, primary: str, overrides: list[str], options: argparse.Namespace) -> None:
    if options.help:
        print(help_text(task))
    if options.cfg in ("hydra", "all"):
        print(OmegaConf.to_yaml({"hydra": compose(primary, overrides, with_hydra=True).hydra}), end="")
    if options.cfg != "hydra":
        print(OmegaConf.to_yaml(settle(task, compose(primary, overrides), overrides)), end="")


def _launch(task: str, primary: str, overrides: list[str], multirun: bool) -> None:
    if multirun:  # Hydra would replace an earlier sweep's record before the first job could refuse.
        first = settle(task, compose(primary, first_job(overrides)), overrides)
        refuse_if_taken(Path(str(first["out"])), ["multirun.yaml"], first["resume"] or first["overwrite"])
    argv = [sys.argv[0], *(["--multirun"] if multirun else []), *overrides]
    refusals: list[Exception] = []

    @hydra.main(f"pkg://{CONFIG_PACKAGE}", primary, version_base="1.3")
    def app(composed: DictConfig) -> None:
        try:
            _job(task, composed)
        except (KernwerkError, OSError, OmegaConfBaseException) as error:
            if multirun:
                raise
            refusals.append(error)  # Raised here, it would get a line of Hydra's in front of it.

    # Hydra reads sys.argv, and prints errors at length unless this variable tells it to raise them.
    with patch.object(sys, "argv", argv), patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
        app()
    if refusals:
        raise refusals[0]


def _job(task: str, composed: DictConfig) -> None:
    state = HydraConfig.get()
    config = settle(task, composed, list(state.overrides.task))
    if state.mode == RunMode.MULTIRUN:
        config["out"] = state.runtime.output_dir
        print(f"Job {state.job.num}: {' '.join(state.overrides.task)}", flush=True)
    execute(config)
