"""Hydra's `_target_`: a class or function that a config names by its import path."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from kernwerk._errors import KernwerkError, suggestion

TARGET = "_target_"
HYDRA_KEYS = frozenset({TARGET, "_args_", "_convert_", "_partial_", "_recursive_"})


def is_target(config: Any) -> bool:
    return isinstance(config, Mapping) and TARGET in config


def targets_in(config: Any) -> Iterator[str]:
    """Every import path that a config names, at any depth."""
    if is_target(config):
        yield str(config[TARGET])
    if isinstance(config, Mapping | list | tuple):
        for part in config.values() if isinstance(config, Mapping) else config:
            yield from targets_in(part)


def instantiate(config: Mapping[str, Any], path: str, **defaults: Any) -> Any:
    """Call `hydra.utils.instantiate`, with one-line errors that name the config key `path`."""
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate as hydra_instantiate

    # `python -m kernwerk` finds modules in the working folder, so the command must too.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return hydra_instantiate({"_convert_": "all", **defaults, **config})
    except InstantiationException as error:
        raise KernwerkError(f"{path}.{TARGET}={config[TARGET]} {_explain(error)}") from error


def locate(config: Mapping[str, Any], path: str) -> Callable[..., Any]:
    """The class or function that the config names, imported and not called."""
    return instantiate({TARGET: config[TARGET]}, path, _partial_=True).func


def keywords(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in HYDRA_KEYS}


def parameters_of(target: Callable[..., Any]) -> Mapping[str, inspect.Parameter] | None:
    """The target's parameters, or None if it has no signature, as with some C functions."""
    try:
        return inspect.signature(target).parameters
    except (TypeError, ValueError):
        return None


def missing_arguments(target: Callable[..., Any], config: Mapping[str, Any]) -> list[str]:
    """The target's required parameters that the config has no value for."""
    known = (parameters_of(target) or {}).values()
    named = [each for each in known if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    unfilled = named[len(config.get("_args_", ())) :]
    return [each.name for each in unfilled if each.default is each.empty and each.name not in config]


def check_keywords(target: Callable[..., Any], given: Iterable[str], path: str) -> None:
    """Reject unknown keyword arguments early, since the target may be called much later."""
    known = parameters_of(target)
    if known is None or any(each.kind is each.VAR_KEYWORD for each in known.values()):
        return
    for key in set(given) - known.keys():
        name = getattr(target, "__name__", type(target).__name__)
        raise KernwerkError(f"{path}: {name} has no argument {key!r}. {suggestion(key, known)}")


def _explain(error: BaseException) -> str:
    locating = str(error).startswith("Error locating")
    cause = error.__cause__ or error
    while locating and cause.__cause__:
        cause = cause.__cause__
    reason = " ".join(str(cause).split()).removesuffix(".")
    if locating:
        return f"cannot be imported: {reason}. Give MODULE.NAME, installed or in the working folder."
    return f"cannot be built: {type(cause).__name__}: {reason}."
