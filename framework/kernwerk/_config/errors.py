"""Turns errors of Hydra and OmegaConf into one line with the fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from kernwerk._config.overrides import first_job_overrides, key_of, path_of
from kernwerk._config.schemas import config_loader, load, unknown_key
from kernwerk._errors import KernwerkError, suggestion
from kernwerk._instantiate import TARGET
from kernwerk._registry.catalogue import KINDS
from kernwerk._registry.configs import flatten
from kernwerk._registry.discovery import components

#: The extra that provides each of Hydra's sweepers and launchers.
_EXTRAS = {"optuna": "optuna", "joblib": "launchers", "submitit": "launchers"}


@contextmanager
def short_config_errors(primary: str, overrides: list[str]) -> Iterator[None]:
    """Turns the errors of composing these overrides into a `KernwerkError`."""
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise KernwerkError(_explain(error, primary, overrides)) from error
    except YAMLError as error:
        raise KernwerkError(f"A config file is not valid YAML: {' '.join(str(error).split())}") from error


def _explain(error: Exception, primary: str, overrides: list[str]) -> str:
    line = _explain_option(error) if isinstance(error, MissingConfigException) else None
    if line:
        return line
    if "does not support sweep type" in str(error):
        return "interval(...) needs a sweeper that searches. Add hydra/sweeper=optuna, or list the values."
    unnamed = re.search(r"merging override \+*(callbacks|metrics)=", str(error))
    if unnamed:
        return f"Each of the {unnamed[1]} needs a name. Write {unnamed[1]}.NAME.{TARGET}=MODULE.CLASS."
    key = unknown_key(error)
    if key:
        overrides = first_job_overrides(overrides)
        config = _load_without(key, primary, overrides)
        if config is None:
            return f"Unknown key {key!r}. `kernwerk --help` shows the keys."
        plain = cast(dict[str, Any], OmegaConf.to_container(config))
        return explain_unknown_key(key, plain, list(config.hydra.runtime.choices), overrides)
    lines = [str(reason).strip().partition("\n")[0] for reason in (error, error.__cause__) if reason]
    return ": ".join(dict.fromkeys(lines))


def _explain_option(error: MissingConfigException) -> str | None:
    path = error.missing_cfg_file or ""
    group, _, name = path.rpartition("/") if path.startswith("hydra/") else path.partition("/")
    with config_loader() as loader:  # Hydra names no options for an item of a list.
        options = error.options or loader.get_group_options(group)
    options = [option for option in options if not option.startswith("_")]
    extra = _EXTRAS.get(name.partition("_")[0])
    if group.startswith("hydra/") and extra:
        return f'{group}={name} is not installed. Run: pip install "kernwerk[{extra}]"'
    return f"Unknown {group} {name!r}. {suggestion(name, options)}" if name and options else None


def _load_without(key: str, primary: str, overrides: list[str]) -> DictConfig | None:
    """The config without this key's override, and without any further ones that Hydra does not know."""
    rest = [text for text in overrides if key_of(text) != key]
    try:
        return load(primary, rest)
    except HydraException as error:
        further = unknown_key(error)
        return _load_without(further, primary, rest) if further and further in map(key_of, rest) else None


def explain_unknown_key(key: str, config: dict[str, Any], groups: list[str], overrides: list[str]) -> str:
    """The message for an override that neither the config nor its config groups have a place for."""
    flat = flatten(config)
    keys = [each for each in [*groups, *flat] if not each.startswith("recipe")]
    keys = [each for each in keys if each.startswith("hydra") == key.startswith("hydra")]
    if key in keys and any(text.startswith(f"{key}={{") for text in overrides):
        return f"{key}={{...}} has an unknown key. Write {key}=NAME, then {key}.KEY=VALUE."
    if key in keys:
        return f"Not every job of this sweep has the key {key!r}. Sweep those components separately."
    parent, owner = key.rpartition(".")[0], key.partition(".")[0]
    if "." in parent and parent in flat and parent not in map(path_of, groups):
        return f"{parent} is a single value. To give it arguments, add {parent}.{TARGET}=MODULE.CLASS."
    context = f" for {owner}={flat[owner]}" if parent and owner in flat else ""
    return f"Unknown key {key!r}{context}. {suggest_key(key, keys)}"


def suggest_key(key: str, keys: list[str]) -> str:
    """Name the components that have this setting, or else the key that was most likely meant."""
    parent, _, name = key.rpartition(".")
    if parent in KINDS and parent in keys:
        owners = [entry.name for entry in components(parent).values() if name in entry.settings]
        if owners:
            return f"It belongs to {' and '.join(f'{parent}={owner}' for owner in owners)}."
    siblings = [each.rpartition(".")[2] for each in keys if each.rpartition(".")[0] == parent]
    if not siblings:
        return suggestion(key, keys)
    # Only the last parts are compared, since a common prefix would make any two keys look alike.
    advice = suggestion(name, siblings)
    if advice.startswith("Did you mean"):
        return advice.replace("'", f"'{parent}.", 1) if parent else advice
    nested = [each for each in keys if each.endswith(f".{key}") and "@" not in each]
    return f"Did you mean {' or '.join(map(repr, nested))}?" if nested and not parent else advice
