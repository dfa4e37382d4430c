"""An experiment's `recipe`: settings listed under a component's name, which lapse with another choice."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from kernwerk._errors import check_choice
from kernwerk._instantiate import TARGET, is_target
from kernwerk._registry.components import NAME, join
from kernwerk._registry.discovery import components
from kernwerk._registry.hooks import KINDS


def with_recipe(config: Mapping[str, Any], typed: set[str]) -> dict[str, Any]:
    """The config with its recipe applied to all keys but those typed on the command line."""
    draft = deepcopy(dict(config))
    _apply(draft, draft.pop("recipe", None) or {}, "", typed)
    return draft


def is_typed(path: str, typed: set[str]) -> bool:
    """Whether the command line sets this key, or one below it."""
    return any(f"{key}.".startswith(f"{path}.") for key in typed)


def _apply(node: dict[str, Any], recipe: Mapping[str, Any], path: str, typed: set[str]) -> None:
    names = [name for kind in KINDS for name in components(kind)]
    if is_target(recipe) and NAME in node:
        if path in typed:
            return
        for key in [key for key in node if not is_typed(join(path, key), typed)]:
            del node[key]
    elif NAME in node:
        for name in recipe:
            check_choice(f"name in recipe.{path}:", name, names)
        recipe = recipe.get(node[NAME], {})
    elif is_target(node) and recipe.get(TARGET, node[TARGET]) != node[TARGET]:
        return
    elif is_target(node) and not is_target(recipe):
        recipe = {key: value for key, value in recipe.items() if key not in names}
    for key, value in recipe.items():
        where, present = join(path, key), node.get(key)
        if isinstance(value, Mapping) and isinstance(present, dict):
            if where not in typed or NAME in present:
                _apply(present, value, where, typed)
        elif not is_typed(where, typed):
            node[key] = value
