"""Hydra's composition, and the steps from its result to the config that a task runs."""

from typing import Any, cast

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from kernwerk._config.logger_lists import resolve_loggers
from kernwerk._config.overrides import key_of, keys_set_by, path_of
from kernwerk._config.recipes import apply_recipe, is_overridden
from kernwerk._config.rewriting import compose_command, without_hydra
from kernwerk._errors import KernwerkError
from kernwerk._instantiate import TARGET, is_target
from kernwerk._registry.components import NAME, expand, join
from kernwerk._registry.discovery import installed, lookup
from kernwerk._registry.hooks import KINDS
from kernwerk._registry.signatures import settings

#: The keys of run.yaml, which belong to the framework. All others are the task's.
FRAMEWORK_KEYS = ("seed", "out", "resume", "overwrite", "logger", "sweep")


def compose(primary: str, overrides: list[str], with_hydra: bool = False) -> DictConfig:
    """The config of one job, from overrides as a user types them."""
    composed, _ = compose_command(primary, overrides)
    return composed if with_hydra else without_hydra(composed)


def enter_first_job(composed: DictConfig) -> DictConfig:
    """Let ${hydra:...} resolve as it would in the first job, and return the config that this job gets."""
    composed.hydra.job.num, composed.hydra.job.id = 0, "0"
    composed.hydra.runtime.output_dir = composed.hydra.runtime.cwd
    HydraConfig.instance().set_config(composed)
    return without_hydra(composed)


def resolve_config(task: str, composed: DictConfig, overrides: list[str]) -> dict[str, Any]:
    """The config that a task runs: plain data, with the experiment's recipe and every default applied."""
    draft = cast(dict[str, Any], OmegaConf.to_container(composed))
    overridden = {key for text in overrides for key in keys_set_by(text)}
    # A group that was deleted for a _target_ is not the user's override, so a recipe still applies to it.
    overridden -= {
        path_of(text) for text in overrides if text[0] == "~" and is_target(_select(draft, path_of(text)))
    }
    for text in overrides:
        _prefer_command_line(draft, text, overridden)
    draft = apply_recipe(draft, overridden)
    config = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(draft), resolve=True))
    for key in FRAMEWORK_KEYS:
        if key not in config:
            raise KernwerkError(f"Every run needs {key}. Set it instead of deleting it.")
    framework = {key: config.pop(key) for key in FRAMEWORK_KEYS}
    framework["logger"] = resolve_loggers(framework["logger"])
    if task == "train":
        config |= {key: _check_named_targets(key, config.get(key)) for key in ("callbacks", "metrics")}
    return {**expand("task", {**config, NAME: task}, ""), **framework}


def _select(node: Any, path: str) -> Any:
    for key in path.split("."):
        node = node.get(key) if isinstance(node, dict) else None
    return node


def _prefer_command_line(draft: dict[str, Any], override: str, overridden: set[str]) -> None:
    """model=linear on the command line wins over the `_target_` that an experiment gives the model."""
    group, path = key_of(override).partition("@")[0], path_of(override)
    node = _select(draft, path)
    if not is_target(node) or override.startswith("~") or join(path, TARGET) in overridden:
        return
    logger_file = installed().files.get(f"logger/{node.get(NAME)}")
    if group in KINDS and NAME in node:
        own = {NAME, *settings(lookup(group, node[NAME]).cls)}
    elif group == "logger" and logger_file:
        own = set(yaml.safe_load(logger_file.path.read_text("utf-8")))
    elif group == "logger":
        own = {key for key, value in node.items() if isinstance(value, dict) and NAME in value}
    else:
        return
    for key in list(node):
        if own and key not in own and not is_overridden(join(path, key), overridden):
            del node[key]


def _check_named_targets(key: str, node: Any) -> dict[str, Any]:
    """Check `callbacks` or `metrics`, and drop the entries that were set to null."""
    if node is not None and (not isinstance(node, dict) or is_target(node)):
        raise KernwerkError(f"Each of the {key} needs a name. Write {key}.NAME.{TARGET}=MODULE.CLASS.")
    entries = {name: entry for name, entry in (node or {}).items() if entry is not None}
    for name, entry in entries.items():
        if not is_target(entry):
            choice = f"+{key}={name}" if f"{key}/{name}" in installed().files else None
            advice = choice or f"{key}.{name}.{TARGET}=MODULE.CLASS"
            raise KernwerkError(f"{key}.{name} has no {TARGET}. Add {advice}.")
    return entries
