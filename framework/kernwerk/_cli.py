"""The command line: an optional task, then Hydra overrides."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn
from unittest.mock import patch

import hydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from kernwerk._config.composition import settle
from kernwerk._config.explaining import explain
from kernwerk._config.loading import load
from kernwerk._config.overrides import first_job, key_of, quote
from kernwerk._config.rewriting import rewritten
from kernwerk._config.schemas import CONFIG_PACKAGE, primary_config, store_schemas
from kernwerk._errors import KernwerkError, check_choice, suggestion
from kernwerk._help import help_text
from kernwerk._launch.group import launcher_group, started_as_rank
from kernwerk._launch.job import run_job
from kernwerk._launch.overview import Objective
from kernwerk._launch.sweep import Sweep
from kernwerk._plugins import command as plugins
from kernwerk._registry import components, lookup
from kernwerk._runs import terminal
from kernwerk._runs.host import unwinding_on_sigterm

_FLAGS = ("--help", "--multirun", "--cfg", "--resolve", "--config-dir", "--version")


def main(argv: Sequence[str] | None = None) -> int:
    with terminal.short_warnings(), unwinding_on_sigterm():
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
        plugins.run(["help"] if options.help else words)
        return
    store_schemas()
    primary = primary_config(lookup("task", task))
    overrides = list(words)
    if options.config_dir:
        if not options.config_dir.is_dir():
            raise KernwerkError(f"--config-dir needs a folder, and {options.config_dir} is none.")
        overrides.append(f"hydra.searchpath=[{quote(f'file://{options.config_dir.resolve()}')}]")
    try:
        overrides = rewritten(primary, overrides, options.multirun)
        if options.help or options.cfg:
            _describe(task, primary, first_job(overrides), options)
        else:
            (_run_sweep if options.multirun else _run_one)(task, primary, overrides)
    except (HydraException, OmegaConfBaseException) as error:
        raise KernwerkError(explain(error, primary, overrides)) from error
    except YAMLError as error:
        raise KernwerkError(f"A config file is not valid YAML: {' '.join(str(error).split())}") from error


def _describe(task: str, primary: str, overrides: list[str], options: argparse.Namespace) -> None:
    if options.help:
        print(help_text(task))
    if options.cfg in ("hydra", "all"):
        print(OmegaConf.to_yaml({"hydra": load(primary, overrides, with_hydra=True).hydra}), end="")
    if options.cfg != "hydra":
        print(OmegaConf.to_yaml(settle(task, load(primary, overrides), overrides)), end="")


def _run_one(task: str, primary: str, overrides: list[str]) -> None:
    refusals: list[Exception] = []

    def job(composed: DictConfig) -> None:
        try:
            config = settle(task, composed, overrides)
            with launcher_group(config) as ranks:
                run_job(config, ranks)
        except (KernwerkError, OSError, OmegaConfBaseException) as error:
            refusals.append(error)  # Raised here, it would get a line of Hydra's in front of it.

    _run_hydra(primary, overrides, job)
    if refusals:
        raise refusals[0]


def _run_sweep(task: str, primary: str, overrides: list[str]) -> None:
    if started_as_rank():
        raise KernwerkError("Under torchrun every rank would run the whole sweep. Use -m trainer.devices=N.")
    if any(key_of(text) == "out" and [text] != first_job([text]) for text in overrides):
        raise KernwerkError("With -m, out is the sweep's one folder. Give a single name.")
    first = settle(task, load(primary, first_job(overrides)), overrides)
    folder = first["out"]
    if any(key_of(text) == "hydra.sweep.dir" for text in overrides):
        folder = load(primary, first_job(overrides), with_hydra=True).hydra.sweep.dir
    sweep = Sweep(task, Path(os.path.abspath(os.path.expanduser(str(folder)))), Objective.of(first["sweep"]))
    sweep.check_folder(first["resume"] or first["overwrite"])
    # Fixed here, because its default holds the time, and each job would read the clock anew.
    overrides = [text for text in overrides if key_of(text) != "hydra.sweep.dir"]
    try:
        _run_hydra(primary, ["-m", *overrides, f"hydra.sweep.dir={quote(str(sweep.folder))}"], sweep.job)
    except RuntimeError as error:  # How joblib and submitit report a process that died.
        sweep.conclude()
        raise KernwerkError(f"The launcher failed: {' '.join(str(error).split())}") from error
    sweep.conclude()


def _run_hydra(primary: str, arguments: list[str], job: Callable[[DictConfig], object]) -> None:
    asked = {"HYDRA_FULL_ERROR": os.environ.get("HYDRA_FULL_ERROR", "0")}

    @hydra.main(f"pkg://{CONFIG_PACKAGE}", primary, version_base="1.3")
    def app(composed: DictConfig) -> object:
        with patch.dict(os.environ, asked):
            return job(composed)

    # Hydra reads sys.argv, and prints errors at length unless this variable tells it to raise them.
    with patch.object(sys, "argv", [sys.argv[0], *arguments]), patch.dict(os.environ, HYDRA_FULL_ERROR="1"):
        app()
