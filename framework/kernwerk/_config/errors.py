"""Turns errors of Hydra and OmegaConf into one line with the fix."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from hydra.errors import HydraException, MissingConfigException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from kernwerk._config.loading import config_loader, load
from kernwerk._config.overrides import first_job_overrides, key_of, path_of
from kernwerk._errors import KernwerkError, suggestion
from kernwerk._instantiate import TARGET
from kernwerk._registry.components import flatten
from kernwerk._registry.discovery import components
from kernwerk._registry.hooks import KINDS
from kernwerk._registry.signatures import settings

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
    if isinstance(error, MissingConfigException) and (line := _explain_option(error)):
        return line
    if "does not support sweep type" in str(error):
        return "interval(...) needs a sweeper that searches. Add hydra/sweeper=optuna, or list the values."
    if match := re.search(r"merging override \+*(callbacks|metrics)=", str(error)):
        return f"Each of the {match[1]} needs a name. Write {match[1]}.NAME.{TARGET}=MODULE.CLASS."
    if key := _unknown_key(error):
        return _explain_key(key, primary, first_job_overrides(overrides))
    lines = [str(reason).strip().partition("\n")[0] for reason in (error, error.__cause__) if reason]
    return ": ".join(dict.fromkeys(lines))


def _explain_option(error: MissingConfigException) -> str | None:
    path = error.missing_cfg_file or ""
    group, _, name = path.rpartition("/") if path.startswith("hydra/") else path.partition("/")
    with config_loader() as loader:  # Hydra names no options for an item of a list.
        options = error.options or loader.get_group_options(group)
    options = [option for option in options if not option.startswith("_")]
    if group.startswith("hydra/") and (extra := _EXTRAS.get(name.partition("_")[0])):
        return f'{group}={name} is not installed. Run: pip install "kernwerk[{extra}]"'
    return f"Unknown {group} {name!r}. {suggestion(name, options)}" if name and options else None


def _unknown_key(error: Exception) -> str | None:
    match = re.search(r"Could not override '([^']+)'", str(error))
    return match[1] if match else None


def _explain_key(key: str, primary: str, overrides: list[str]) -> str:
    config, unknown = None, {key}
    while config is None:
        try:
            config = load(primary, [text for text in overrides if key_of(text) not in unknown], True)
        except HydraException as error:
            further = _unknown_key(error)
            if further is None or further in unknown:
                return f"Unknown key {key!r}. `kernwerk --help` shows the keys."
            unknown.add(further)
    groups = list(config.hydra.runtime.choices)
    flat = flatten(cast(dict[str, Any], OmegaConf.to_container(config)))
    keys = [k for k in [*groups, *flat] if k.startswith("hydra") == key.startswith("hydra")]
    keys = [k for k in keys if not k.startswith("recipe")]
    if key in keys and any(text.startswith(f"{key}={{") for text in overrides):
        return f"{key}={{...}} has a key that does not belong. Write {key}=NAME, then {key}.KEY=VALUE."
    if key in keys:
        return f"Not every job of this sweep has the key {key!r}. Sweep those components separately."
    parent, _, last = key.rpartition(".")
    if "." in parent and parent in flat and parent not in map(path_of, groups):
        return f"{parent} is a single value. To give it arguments, add {parent}.{TARGET}=MODULE.CLASS."
    siblings = [k for k in keys if k.rpartition(".")[0] == parent]
    advice = suggestion(last, [k.rpartition(".")[2] for k in siblings])
    if advice.startswith("Did"):
        advice = advice.replace("'", f"'{parent}." if parent else "'", 1)
    elif elsewhere := [k for k in keys if k.endswith(f".{last}") and "@" not in k and not parent]:
        advice = f"Did you mean {' or '.join(map(repr, elsewhere))}?"
    elif not siblings:
        advice = suggestion(key, keys)
    owner = key.partition(".")[0]
    if (
        parent in KINDS
        and parent in flat
        and (others := [n for n, e in components(parent).items() if last in settings(e.cls)])
    ):
        advice = f"It belongs to {' and '.join(f'{parent}={name}' for name in others)}."
    context = f" for {owner}={flat[owner]}" if parent and owner in flat else ""
    return f"Unknown key {key!r}{context}. {advice}"
