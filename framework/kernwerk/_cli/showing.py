"""What prints something and runs nothing: the config, the help, and tab completion."""

import io
import os
import re
import shlex
import sys
from contextlib import redirect_stdout, suppress
from typing import Any

import hydra
from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf

from kernwerk._cli.arguments import LONG_FLAGS, Arguments, find_primary, parse_arguments
from kernwerk._config.composition import compose_command, enter_first_job, resolve_config
from kernwerk._config.errors import short_config_errors
from kernwerk._config.overrides import component_kind, first_job_overrides
from kernwerk._errors import KernwerkError, check_choice
from kernwerk._registry.catalogue import KINDS
from kernwerk._registry.configs import escaped
from kernwerk._registry.discovery import CONFIG_PACKAGE, YamlFile, components, installed
from kernwerk.report import Table

_HELP = """\
Kernwerk: kernel methods on PyTorch.

usage: kernwerk [TASK] [KEY=VALUE ...] [OPTION ...]

Tasks (with none, it trains)
{tasks}

Choices
{choices}

Examples
  kernwerk train loss=cross_entropy model=cnn
  kernwerk train data=table data.path=FILE.csv data.target=COLUMN model=linear loss=hsic
  kernwerk train kernel@loss.input_kernel=polynomial trainer.max_epochs=3
  kernwerk train model._target_=my.Net callbacks=[lr_monitor,checkpoint] logger=csv
  kernwerk train -m loss=hsic,mse seed=0,1,2 out=runs/sweep

Options
  -m, --multirun           run every combination of comma-separated values
  -c, --cfg job|hydra|all  print the config and do nothing else; with -p KEY, only that part
  -cp, --config-path DIR   start from DIR/config.yaml, such as a run's
  -cn, --config-name NAME  start from NAME.yaml
  -cd, --config-dir DIR    look for YAML files, such as experiment/NAME.yaml, in DIR too
  -i, --info [PART]        print Hydra's search path, defaults and plugins
  -sc install=SHELL        print the script for tab completion in bash, zsh or fish
  --hydra-help             print Hydra's own flags and config groups
  --version

The settings of `{task}`, each of which can be overridden:
"""

# The key that holds a component's name, options stored for Kernwerk's own use, and an experiment's recipe.
_INTERNAL = re.compile(r"\._name_=|^[+~]?[\w/]+=_|^recipe\.")


def show(task: str, primary: str, composed: DictConfig, overrides: list[str], arguments: Arguments) -> None:
    if arguments.hydra_help:
        _run_hydra_flags(None, ["--hydra-help"])
    elif arguments.info:
        _run_hydra_flags(primary, [*overrides, "--info", arguments.info])
    else:
        _show_config(task, composed, overrides, arguments)


def _show_config(task: str, composed: DictConfig, overrides: list[str], arguments: Arguments) -> None:
    """Print the resolved config. Hydra's --cfg would lack the recipe and the constructors' defaults."""
    job_config = enter_first_job(composed)
    shown: Any = {}
    if arguments.cfg in ("hydra", "all"):
        shown["hydra"] = OmegaConf.to_container(composed.hydra, resolve=arguments.resolve, enum_to_str=True)
    if arguments.cfg != "hydra":
        shown |= escaped(resolve_config(task, job_config, overrides))
    if arguments.help:
        print(_help_text(task))
    if arguments.package not in (None, "_global_"):
        shown = _select_package(shown, str(arguments.package))
        if not isinstance(shown, dict | list):
            print(shown)
            return
        print(f"# @package {arguments.package}")
    print(OmegaConf.to_yaml(shown), end="")


def _select_package(node: Any, package: str) -> Any:
    for key in package.split("."):
        if isinstance(node, list):
            node = dict(enumerate(node))
        parts = {str(name): part for name, part in node.items()} if isinstance(node, dict) else {}
        check_choice(f"key in --package {package}:", key, parts)
        node = parts[key]
    return node


def _help_text(task: str) -> str:
    tasks = {name: entry.description for name, entry in components("task").items()}
    tasks["plugins"] = "List the components, start a plugin, or check one."
    choices = {kind: list(components(kind)) for kind in KINDS if kind != "task"}
    for group in ("experiment", "callbacks", "logger"):
        choices[group] = list(group_options(group))
    return _HELP.format(
        task=task,
        tasks="\n".join(f"  {name:<11} {description}" for name, description in tasks.items()),
        choices="\n".join(f"  {group:<11} {', '.join(names)}" for group, names in choices.items()),
    )


def plugin_table() -> Table:
    rows = [[kind, e.name, e.package, e.description] for kind in KINDS for e in components(kind).values()]
    rows += [
        ["experiment", name, f.package, f.description] for name, f in group_options("experiment").items()
    ]
    return Table("Installed components", ["kind", "name", "package", "description"], rows)


def group_options(group: str) -> dict[str, YamlFile]:
    """The YAML files of a config group, by the name that chooses them."""
    files = sorted(installed().files.items())
    return {name.removeprefix(f"{group}/"): file for name, file in files if name.startswith(f"{group}/")}


def run_completion(words: list[str]) -> None:
    """`words` follow --shell-completion: install=SHELL, uninstall=SHELL or query=SHELL."""
    action, _, shell = "".join(words).partition("=")
    if len(words) != 1 or action not in ("install", "uninstall", "query"):
        raise KernwerkError('To install tab completion, run: eval "$(kernwerk -sc install=bash)"')
    check_choice("shell", shell, ["bash", "zsh", "fish"])
    if action != "query":
        _run_hydra_flags(None, ["-sc", *words])
        return
    with suppress(ValueError):  # A line with a mistake or an open quote has no completions.
        print(*_completions(os.environ.get("COMP_LINE", "")), sep="\n" if shell == "fish" else " ")


def _completions(line: str) -> list[str]:
    before, _, word = line.rpartition(" ")
    if word.startswith("-"):
        return [flag for flag in LONG_FLAGS if flag.startswith(word)]
    arguments = parse_arguments(shlex.split(before)[1:])
    if arguments.task == "plugins":
        return [name for name in ("check", "list", "new") if name.startswith(word) and not arguments.words]
    key, equals, value = word.partition("=")
    kind = component_kind(key.rpartition("@")[2])
    if equals and kind:
        return [f"{key}={name}" for name in components(kind) if name.startswith(value)]
    tasks = [] if arguments.task or arguments.words else [*components("task"), "plugins"]
    primary = find_primary(arguments)[1]
    overrides = first_job_overrides(compose_command(primary, arguments.words, sweeping=True)[1])
    # Hydra cuts the line at every space, in quotes too.
    line = " ".join(["kernwerk", *(text for text in overrides if len(text.split()) == 1), word])
    with (
        env_override({"COMP_LINE": line}),
        redirect_stdout(io.StringIO()) as answer,
        short_config_errors(primary, overrides),
    ):
        # The shells differ only in what separates the answers.
        _run_hydra_flags(primary, ["-sc", "query=fish"])
    matches = [match for match in answer.getvalue().splitlines() if match and not _INTERNAL.search(match)]
    return [name for name in tasks if name.startswith(word)] + matches


def _run_hydra_flags(primary: str | None, flags: list[str]) -> None:
    """Let Hydra's own command line answer these flags."""
    app = hydra.main(f"pkg://{CONFIG_PACKAGE}", primary, version_base="1.3")(lambda _: None)
    # Hydra reads the flags and the command's name from sys.argv, and exits after its help. It prints errors
    # at length, unless this variable tells it to raise them.
    argv, sys.argv = sys.argv, ["kernwerk", *flags]
    try:
        with env_override({"HYDRA_FULL_ERROR": "1"}), suppress(SystemExit):
            app()
    finally:
        sys.argv = argv
