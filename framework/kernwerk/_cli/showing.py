"""The flags that print something and run nothing."""

import sys
from contextlib import suppress
from typing import Any
from unittest.mock import patch

from omegaconf import OmegaConf

from kernwerk._cli.arguments import Arguments
from kernwerk._cli.help import help_text
from kernwerk._cli.running import run_hydra
from kernwerk._config.composition import resolve_config
from kernwerk._config.loading import load_as_job
from kernwerk._errors import check_choice
from kernwerk._storage.stored_config import escaped


def show(task: str, primary: str, overrides: list[str], arguments: Arguments) -> None:
    if arguments.hydra_help:
        run_hydra_flags(None, ["--hydra-help"])
    elif arguments.info:
        run_hydra_flags(primary, [*overrides, "--info", arguments.info])
    else:
        _show_config(task, primary, overrides, arguments)


def run_hydra_flags(primary: str | None, flags: list[str]) -> None:
    """Let Hydra handle these flags. It takes the command's name from sys.argv, and exits after its help."""
    with patch.object(sys, "argv", ["kernwerk"]), suppress(SystemExit):
        run_hydra(primary, flags, lambda _: None)


def _show_config(task: str, primary: str, overrides: list[str], arguments: Arguments) -> None:
    """Print the resolved config. Hydra's --cfg would lack the recipe and the constructors' defaults."""
    composed, hydra_config = load_as_job(primary, overrides)
    shown: Any = {}
    if arguments.cfg in ("hydra", "all"):
        shown["hydra"] = OmegaConf.to_container(hydra_config, resolve=arguments.resolve, enum_to_str=True)
    if arguments.cfg != "hydra":
        shown |= escaped(resolve_config(task, composed, overrides))
    if arguments.help:
        print(help_text(task))
    if arguments.package not in (None, "_global_"):
        for key in str(arguments.package).split("."):
            parts = dict(enumerate(shown)) if isinstance(shown, list) else shown
            parts = {str(name): part for name, part in parts.items()} if isinstance(parts, dict) else {}
            check_choice(f"key in --package {arguments.package}:", key, parts)
            shown = parts[key]
        if not isinstance(shown, dict | list):
            print(shown)
            return
        print(f"# @package {arguments.package}")
    print(OmegaConf.to_yaml(shown), end="")
