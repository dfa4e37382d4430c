"""Several loggers at once, as in logger=[csv,wandb]."""

from collections.abc import Mapping
from typing import Any

import yaml
from hydra.core.config_store import ConfigStore

from kernwerk._errors import KernwerkError, suggestion
from kernwerk._instantiate import TARGET
from kernwerk._registry.components import NAME
from kernwerk._registry.discovery import installed

_STORED_LOGGER = "_stored_"


def store_logger_list(names: list[str]) -> str:
    """Store a `logger` option that nests each of these under its name, as Hydra would merge a list."""
    keys = {name.removeprefix(_STORED_LOGGER).replace("/", "_"): name for name in names if name != "none"}
    if len(keys) < 2:
        return next(iter(keys.values()), "none")
    option = "_" + "+".join(keys)
    defaults = [{f"/logger@{key}": name} for key, name in keys.items()]
    ConfigStore.instance().store(option, {"defaults": defaults}, group="logger")
    return option


def store_resolved_loggers(resolved: Any) -> str:
    """Store an option for the logger or loggers of a run's config. Missing keys get their defaults."""
    options: list[str] = []
    for logger in resolved if isinstance(resolved, list) else [resolved]:
        name = logger.get(NAME) or str(logger[TARGET]).rpartition(".")[2]
        file = installed().files.get(f"logger/{name}")
        defaults = yaml.safe_load(file.path.read_text("utf-8")) if file else {}
        option = f"{_STORED_LOGGER}{name}"
        if option in options:
            option += str(len(options))
        ConfigStore.instance().store(option, defaults | logger, group="logger")
        if name != "none":
            options.append(option)
    return store_logger_list(options)


def is_logger(node: Any) -> bool:
    return isinstance(node, Mapping) and (NAME in node or TARGET in node)


def are_loggers_resolved(node: Any) -> bool:
    """Whether this is one logger or a list of them, as in a run's config."""
    return is_logger(node) or (isinstance(node, list) and bool(node) and all(map(is_logger, node)))


def resolve_loggers(node: Any) -> Any:
    """Return one logger unchanged, and several as a list. A shared key goes to each logger that has it."""
    if are_loggers_resolved(node):
        return node
    loggers = {key: each for key, each in node.items() if is_logger(each)} if isinstance(node, dict) else {}
    if not loggers:
        raise KernwerkError(f"logger names no logger. Write logger=NAME, or logger.{TARGET}=MODULE.CLASS.")
    for key in (key for key in node if key not in loggers):
        owners = [logger for logger in loggers.values() if key in logger]
        if not owners:
            known = [name for logger in loggers.values() for name in logger if not name.startswith("_")]
            raise KernwerkError(
                f"None of the loggers {', '.join(loggers)} has the key {key!r}. {suggestion(key, known)} "
                f"To add it to one of them, write logger.{list(loggers)[-1]}.{key}=VALUE."
            )
        for logger in owners:
            logger[key] = node[key]
    return list(loggers.values())
