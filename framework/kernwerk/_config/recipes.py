"""An experiment's `recipe`: settings listed under a component's name, which apply only if it is chosen."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from kernwerk._errors import check_choice
from kernwerk._instantiate import TARGET, is_target
from kernwerk._registry.components import NAME, join
from kernwerk._registry.discovery import components
from kernwerk._registry.hooks import KINDS


def apply_recipe(config: Mapping[str, Any], overridden: set[str]) -> dict[str, Any]:
    """The config with its recipe applied to all keys except those set on the command line."""
    draft = deepcopy(dict(config))
    _apply_recipe_to(draft, draft.pop("recipe", None) or {}, "", overridden)
    return draft


def is_overridden(path: str, overridden: set[str]) -> bool:
    """Whether the command line sets this key, or one below it."""
    return any(f"{key}.".startswith(f"{path}.") for key in overridden)


def _apply_recipe_to(
    node: dict[str, Any], recipe: Mapping[str, Any], path: str, overridden: set[str]
) -> None:
    """Choose the part of the recipe that is meant for this node, and write it into the node."""
    names = [name for kind in KINDS for name in components(kind)]
    if is_target(recipe) and NAME in node:  # The recipe replaces the component.
        if path in overridden:
            return
        for key in [key for key in node if not is_overridden(join(path, key), overridden)]:
            del node[key]
    elif NAME in node:  # It lists settings by the names of components.
        for name in recipe:
            check_choice(f"name in recipe.{path}:", name, names)
        recipe = recipe.get(node[NAME], {})
    elif is_target(node) and recipe.get(TARGET, node[TARGET]) != node[TARGET]:  # It is for another class.
        return
    elif is_target(node) and not is_target(recipe):
        recipe = {key: value for key, value in recipe.items() if key not in names}
    for key, value in recipe.items():
        where, present = join(path, key), node.get(key)
        if isinstance(value, Mapping) and isinstance(present, dict):
            if where not in overridden or NAME in present:
                _apply_recipe_to(present, value, where, overridden)
        elif not is_overridden(where, overridden):
            node[key] = value
