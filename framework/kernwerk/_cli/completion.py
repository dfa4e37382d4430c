"""Hydra's tab completion, extended to the task and to Kernwerk's override syntax."""

import io
import os
import re
import shlex
from contextlib import redirect_stdout, suppress

from hydra.core.utils import env_override

from kernwerk._cli.arguments import LONG_FLAGS, find_primary, parse_arguments
from kernwerk._cli.showing import run_hydra_flags
from kernwerk._config.errors import short_config_errors
from kernwerk._config.overrides import component_kind, first_job_overrides
from kernwerk._config.rewriting import compose_command
from kernwerk._errors import KernwerkError, check_choice
from kernwerk._registry.discovery import components

# The key that holds a component's name, options stored for Kernwerk's own use, and an experiment's recipe.
_INTERNAL = re.compile(r"\._name_=|^[+~]?[\w/]+=_|^recipe\.")


def run_completion(words: list[str]) -> None:
    """`words` follow --shell-completion: install=SHELL, uninstall=SHELL or query=SHELL."""
    action, _, shell = "".join(words).partition("=")
    if len(words) != 1 or action not in ("install", "uninstall", "query"):
        raise KernwerkError('To install tab completion, run: eval "$(kernwerk -sc install=bash)"')
    check_choice("shell", shell, ["bash", "zsh", "fish"])
    if action != "query":
        run_hydra_flags(None, ["-sc", *words])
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
        run_hydra_flags(primary, ["-sc", "query=fish"])
    matches = [match for match in answer.getvalue().splitlines() if match and not _INTERNAL.search(match)]
    return [name for name in tasks if name.startswith(word)] + matches
