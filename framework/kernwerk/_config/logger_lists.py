"""Several loggers at once, as in logger=[csv,wandb]."""

from collections.abc import Mapping
from typing import Any

from hydra.core.config_store import ConfigStore

from kernwerk._config.components import NAME
from kernwerk._config.targets import TARGET
from kernwerk._errors import KernwerkError, suggestion


def joint_option(names: list[str]) -> str:
    """An option of the group `logger` that holds each of these under its name. Hydra would merge them."""
    names = [name for name in dict.fromkeys(names) if name != "none"] or ["none"]
    if len(names) > 1:
        defaults = [{f"/logger@{name.replace('/', '_')}": name} for name in names]
        ConfigStore.instance().store("+".join(names), {"defaults": defaults}, group="logger")
    return "+".join(names)


def is_logger(node: Any) -> bool:
    return isinstance(node, Mapping) and (NAME in node or TARGET in node)


def as_list(node: Any) -> Any:
    """One logger as it is. Several as a list, with each shared key handed to those that have it."""
    if is_logger(node) or (isinstance(node, list) and node and all(map(is_logger, node))):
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
