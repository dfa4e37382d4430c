"""Hydra's composition: running it, finishing its result, and explaining its failures."""

import re
from collections.abc import Mapping
from typing import Any, cast

import hydra
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf

from kernwerk._config.components import NAME, expand, flatten, join
from kernwerk._config.overrides import first_job, key_of, keys_set_by
from kernwerk._config.schemas import CONFIG_PACKAGE
from kernwerk._config.signatures import settings
from kernwerk._errors import KernwerkError, check_choice, suggestion
from kernwerk._registry import KINDS, components

#: The keys of run.yaml. They belong to the host; all others are the task's.
HOST_KEYS = ("seed", "out", "resume", "overwrite", "logger", "sweep")


def compose(primary: str, overrides: list[str], with_hydra: bool = False) -> DictConfig:
    with hydra.initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
        return hydra.compose(primary, overrides, return_hydra_config=with_hydra)


def settle(task: str, composed: DictConfig, overrides: list[str]) -> dict[str, Any]:
    """The config as a task runs it: plain data, with the experiment's recipe and every default applied."""
    draft = cast(dict[str, Any], OmegaConf.to_container(composed))
    _apply_recipe(
        draft, draft.pop("recipe", None) or {}, "", {key for text in overrides for key in keys_set_by(text)}
    )
    config = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(draft), resolve=True))
    for key in HOST_KEYS:
        if key not in config:
            raise KernwerkError(f"Every run needs {key}. Set it instead of deleting it.")
    host = {key: config.pop(key) for key in HOST_KEYS}
    return {**expand("task", {**config, NAME: task}, ""), **host}


def _apply_recipe(node: dict[str, Any], recipe: Mapping[str, Any], path: str, typed: set[str]) -> None:
    """A recipe lists settings under a component's name, so that they lapse when another one is chosen."""
    if NAME in node:
        for name in recipe:
            check_choice(f"name in recipe.{path}:", name, [n for kind in KINDS for n in components(kind)])
        recipe = recipe.get(node[NAME], {})
    for key, value in recipe.items():
        where = join(path, key)
        if where in typed and not (isinstance(node.get(key), dict) and NAME in node[key]):
            continue
        if isinstance(value, Mapping) and isinstance(node.get(key), dict):
            _apply_recipe(node[key], value, where, typed)
        else:
            node[key] = value


def explain(error: Exception, primary: str, overrides: list[str]) -> str:
    """One line for an error of Hydra or OmegaConf."""
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, name = error.missing_cfg_file.partition("/")
        if group == "hydra":
            group, _, name = error.missing_cfg_file.rpartition("/")
        options = [option for option in error.options if not option.startswith("_")]
        return f"Unknown {group} {name!r}. {suggestion(name, options)}"
    if key := _unknown_key(error):
        return _explain_key(key, primary, first_job(overrides))
    lines = [str(reason).strip().partition("\n")[0] for reason in (error, error.__cause__) if reason]
    return ": ".join(dict.fromkeys(lines))


def _unknown_key(error: Exception) -> str | None:
    match = re.search(r"Could not override '([^']+)'", str(error))
    return match[1] if match else None


def _explain_key(key: str, primary: str, overrides: list[str]) -> str:
    config, unknown = None, {key}
    while config is None:
        try:
            config = compose(primary, [text for text in overrides if key_of(text) not in unknown], True)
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
