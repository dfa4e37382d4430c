"""The flags that print something and run nothing."""

import sys
from contextlib import suppress
from typing import Any

import hydra
from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf

from kernwerk._cli.arguments import Arguments
from kernwerk._cli.help import help_text
from kernwerk._config.composition import enter_first_job, resolve_config
from kernwerk._errors import check_choice
from kernwerk._registry.yaml_files import CONFIG_PACKAGE
from kernwerk._storage.stored_config import escaped


def show(task: str, primary: str, composed: DictConfig, overrides: list[str], arguments: Arguments) -> None:
    if arguments.hydra_help:
        run_hydra_flags(None, ["--hydra-help"])
    elif arguments.info:
        run_hydra_flags(primary, [*overrides, "--info", arguments.info])
    else:
        _show_config(task, composed, overrides, arguments)


def run_hydra_flags(primary: str | None, flags: list[str]) -> None:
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


def _show_config(task: str, composed: DictConfig, overrides: list[str], arguments: Arguments) -> None:
    """Print the resolved config. Hydra's --cfg would lack the recipe and the constructors' defaults."""
    job_config = enter_first_job(composed)
    shown: Any = {}
    if arguments.cfg in ("hydra", "all"):
        shown["hydra"] = OmegaConf.to_container(composed.hydra, resolve=arguments.resolve, enum_to_str=True)
    if arguments.cfg != "hydra":
        shown |= escaped(resolve_config(task, job_config, overrides))
    if arguments.help:
        print(help_text(task))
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
