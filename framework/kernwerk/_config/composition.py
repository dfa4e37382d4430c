"""From the command line's words to the config that a task runs: `compose_command`, then `resolve_config`.

Hydra merges where a `_target_` should replace, and wants a plus before each key that a config lacks. So
`model._target_=my.Net model.width=3` becomes `~model ++model._target_=my.Net ++model.width=3`.

An experiment's `recipe` lists settings under a component's name, which apply only if it is chosen.
"""

import re
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, cast

import yaml
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString, ValueType
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from kernwerk._config.errors import explain_unknown_key, short_config_errors, suggest_key
from kernwerk._config.overrides import (
    choices_of,
    component_keys,
    first_job_overrides,
    is_sweep,
    key_of,
    keys_set_by,
    parse_value,
    path_of,
    skipped_by,
    to_hydra_override,
)
from kernwerk._config.schemas import (
    TASK_PREFIX,
    chosen_options,
    config_loader,
    is_logger,
    load,
    resolve_loggers,
    store_logger_list,
)
from kernwerk._errors import KernwerkError, check_choice
from kernwerk._instantiate import TARGET, is_target
from kernwerk._registry.catalogue import KINDS
from kernwerk._registry.configs import NAME, expand, flatten, join
from kernwerk._registry.discovery import components, installed, lookup

#: The keys of run.yaml, which belong to the framework. All others are the task's.
FRAMEWORK_KEYS = ("seed", "out", "resume", "overwrite", "logger", "sweep")
# The config groups of which several options can be chosen.
_LIST_GROUPS = ("logger", "callbacks")


def compose_command(primary: str, words: list[str], sweeping: bool = False) -> tuple[DictConfig, list[str]]:
    """Compose the config that the command line's words describe.

    Returns:
        The config, with Hydra's own keys under `hydra`; of a sweep, that of its first job. And the words as
        overrides that have the intended effect in Hydra.
    """
    typed = [to_hydra_override(word, sweeping) for word in words]
    with short_config_errors(primary, []), config_loader() as loader:
        typed = [_expand_glob(text, loader) for text in typed]
        typed_choices = _find_choices(typed, loader, primary)
    given_targets = _command_line_targets(typed, typed_choices)

    # The choices of config groups decide which files are composed, and those decide what a value means.
    choices, bases = _compose_choices(primary, typed_choices, given_targets)
    targets = given_targets.union(*(base.targets for base in bases))
    open_paths = targets.union(*(base.open for base in bases))
    present = set.intersection(*({*flatten(base.config)} for base in bases))

    overrides = _deletions(bases, given_targets, choices)
    for word, text in zip(words, typed, strict=True):
        path, keys = path_of(text), keys_set_by(text)
        if text in typed_choices and path in _LIST_GROUPS:
            overrides += [each for each in choices if key_of(each) == path and each not in overrides]
        elif text in choices or text.startswith("~"):
            overrides.append(text)
        elif any(_is_below(key, targets) for key in keys):
            value = word.partition("=")[2]
            overrides.append("++" + to_hydra_override(f"{path}={value}", sweeping, untyped=True))
        elif any(_is_below(key, open_paths) for key in keys) and (path not in present or text[0] == "+"):
            overrides.append("++" + text.lstrip("+"))
        else:
            overrides.append(text)
    overrides += [text for text in choices if text not in overrides]

    with short_config_errors(primary, overrides):
        for_others = _for_later_jobs(primary, overrides, choices, present)
    own = [text for text in overrides if key_of(text) not in for_others]
    with short_config_errors(primary, own):
        return _set_values(primary, bases[0], own, choices), overrides


def compose(primary: str, overrides: list[str]) -> DictConfig:
    """The config of one job, from overrides as a user types them."""
    composed, _ = compose_command(primary, overrides)
    return _without_hydra(composed)


def enter_first_job(composed: DictConfig) -> DictConfig:
    """Let ${hydra:...} resolve as it would in the first job, and return the config that this job gets."""
    composed.hydra.job.num, composed.hydra.job.id = 0, "0"
    composed.hydra.runtime.output_dir = composed.hydra.runtime.cwd
    HydraConfig.instance().set_config(composed)
    return _without_hydra(composed)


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
    draft = _apply_recipe(draft, overridden)
    config = cast(dict[str, Any], OmegaConf.to_container(OmegaConf.create(draft), resolve=True))
    for key in FRAMEWORK_KEYS:
        if key not in config:
            raise KernwerkError(f"Every run needs {key}. Set it instead of deleting it.")
    framework = {key: config.pop(key) for key in FRAMEWORK_KEYS}
    framework["logger"] = resolve_loggers(framework["logger"])
    if task == "train":
        config |= {key: _check_named_targets(key, config.get(key)) for key in ("callbacks", "metrics")}
    return {**expand("task", {**config, NAME: task}, ""), **framework}


# The steps of `compose_command`


@dataclass(frozen=True)
class _BaseConfig:
    """The config as the YAML files and group choices give it, before any value is overridden."""

    composed: DictConfig
    #: The same as plain data, without Hydra's own keys.
    config: dict[str, Any]
    chosen_by_user: set[str]

    @cached_property
    def groups(self) -> dict[str, str]:
        """For each chosen option, its place in the config and the key that chooses it."""
        chosen = self.composed.hydra.runtime.choices
        return {path_of(key): key for key in chosen if chosen[key] is not None}

    @cached_property
    def targets(self) -> set[str]:
        """The paths of `_target_` mappings, except where the command line chooses a named component."""
        configs = (self.config, _apply_recipe(self.config, self.chosen_by_user))
        found = {path for config in configs for path, node in _nodes(config) if is_target(node)}
        return found - (self.named & self.chosen_by_user)

    @property
    def named(self) -> set[str]:
        """The paths of named components and of loggers."""
        named = {path for path, node in _nodes(self.config) if NAME in node}
        loggers = self.config.get("logger")
        if isinstance(loggers, dict) and any(
            NAME in node for node in loggers.values() if isinstance(node, dict)
        ):
            named.add("logger")
        return named & self.groups.keys()

    @property
    def open(self) -> set[str]:
        """The paths that accept any key. Their keys are checked when they are built."""
        paths = {key for key in ("callbacks", "metrics") if isinstance(self.config.get(key), dict)}
        if not is_logger(self.config.get("logger")):
            paths.add("logger")
        if "trainer" in self.groups:
            paths.add("trainer")
        return paths | self.targets


def _expand_glob(text: str, loader: ConfigLoader) -> str:
    """Expand glob(...), leaving out the options that Kernwerk stores for its own use."""
    parsed = OverridesParser.create(loader).parse_override(text)
    if parsed.value_type != ValueType.GLOB_CHOICE_SWEEP:
        return text
    names = [name for name in parsed.sweep_string_iterator() if not name.startswith("_")]
    if not names:
        raise KernwerkError(f"{text} matches no option. `kernwerk --help` lists the choices.")
    return f"{text.partition('=')[0]}={','.join(names)}"


def _find_choices(overrides: list[str], loader: ConfigLoader, primary: str) -> list[str]:
    """The overrides that decide which files are composed: options of config groups, and the search path."""
    search_path = [text for text in overrides if key_of(text) == "hydra.searchpath"]
    names = {key_of(text).partition("@")[0] for text in overrides}
    groups = {name for name in names if "." not in name and _is_group(name, loader, primary, search_path)}
    choices = [text for text in overrides if key_of(text).partition("@")[0] in groups and "={" not in text]
    for text in choices:
        if not text.startswith("~"):
            _check_options(text)
    return choices + search_path


def _is_group(name: str, loader: ConfigLoader, primary: str, search_path: list[str]) -> bool:
    # This call copies Hydra's whole store, so it is kept for commands that may extend the search path.
    if search_path or not primary.startswith(TASK_PREFIX):
        return bool(loader.get_group_options(name, None, primary, search_path))
    return any(source.is_group(name) and source.list(name, None) for source in loader.get_sources())


def _check_options(choice: str) -> None:
    group = key_of(choice).partition("@")[0]
    for text in choices_of(choice):
        value = parse_value(text)
        if isinstance(value, list) and len(value) > 1 and group in KINDS:
            raise KernwerkError(f"{key_of(text)} takes one name. To try several, use -m and no brackets.")
        if not isinstance(value, str | list) and not (value is None and group in _LIST_GROUPS):
            raise KernwerkError(
                f"Unknown {group} {text.partition('=')[2]!r}. `kernwerk --help` lists the choices."
            )


def _command_line_targets(overrides: list[str], choices: list[str]) -> set[str]:
    """The paths to which the command line gives a `_target_`."""
    keys = {key for text in overrides if not text.startswith("~") for key in keys_set_by(text)}
    paths = {key.removesuffix(f".{TARGET}") for key in keys if key.endswith(f".{TARGET}")}
    for text in choices:
        if path_of(text) in paths and not text.startswith("~"):
            raise KernwerkError(f"{text} and {path_of(text)}.{TARGET} cannot be combined. Give one of them.")
    return paths


def _compose_choices(
    primary: str, typed: list[str], given_targets: set[str]
) -> tuple[list[str], list[_BaseConfig]]:
    """The choices as Hydra must get them, and the configs that they give."""
    nested = [text for text in typed if "." in path_of(text) and not text.startswith(("+", "hydra"))]
    choices = _merge_list_choices(primary, [text for text in typed if text not in nested])
    bases = _compose_bases(primary, choices)
    # A nested choice, such as loss.input_kernel=rbf, is a plain value if its owner turns out to be a target.
    targets = given_targets.union(*(base.targets for base in bases))
    further = [text for text in nested if not _is_below(path_of(text), targets)]
    if "logger" not in {*bases[0].groups, *map(key_of, choices)}:
        listed = chosen_options("logger", primary, first_job_overrides(choices))
        if listed:  # A YAML file has listed several, which Hydra would merge.
            further.append(
                "logger=[]" if "logger" in given_targets else f"logger={store_logger_list(listed)}"
            )
    if further:
        return choices + further, _compose_bases(primary, choices + further)
    return choices, bases


def _merge_list_choices(primary: str, choices: list[str]) -> list[str]:
    """One override for each group that takes a list. With a plus, options add to those already chosen."""
    given = {
        group: [text for text in choices if key_of(text) == group and not text.startswith("~")]
        for group in _LIST_GROUPS
    }
    others = [text for text in choices if text not in given.get(key_of(text), [])]
    joined = []
    for group, texts in given.items():
        lists: list[list[str]] = []
        for text in texts:
            selections = [_chosen_names(each) for each in choices_of(text)]
            if text.startswith("+"):
                with short_config_errors(primary, others):
                    lists = lists or [chosen_options(group, primary, first_job_overrides(others))]
                selections = [list(dict.fromkeys(before + added)) for before in lists for added in selections]
            lists = selections
        if lists:
            joined.append(f"{group}={','.join(_as_choice(group, names) for names in lists)}")
    return others + joined


def _as_choice(group: str, names: list[str]) -> str:
    if group == "logger":
        return store_logger_list(names)
    return names[0] if len(names) == 1 else f"[{','.join(names)}]"


def _chosen_names(choice: str) -> list[str]:
    value = parse_value(choice)
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [item.text if isinstance(item, QuotedString) else str(item) for item in items]


def _compose_bases(primary: str, choices: list[str]) -> list[_BaseConfig]:
    """The base config of the first job, and one for each further option that a sweep tries."""
    first = first_job_overrides(choices)
    others = [
        [*first[:index], other, *first[index + 1 :]]
        for index, text in enumerate(choices)
        for other in choices_of(text)[1:]
    ]
    bases = []
    for job in [first, *others]:
        with short_config_errors(primary, job):
            composed = load(primary, job, component_keys(choices) if others else ())
        if "out" not in composed:  # Without run.yaml, Hydra would make folders and log files of its own.
            raise KernwerkError(
                "The config lacks keys that every run needs. Start its defaults list with the task."
            )
        plain = cast(dict[str, Any], OmegaConf.to_container(_without_hydra(composed)))
        bases.append(_BaseConfig(composed, plain, {path_of(text) for text in job}))
    return bases


def _deletions(bases: list[_BaseConfig], given_targets: set[str], choices: list[str]) -> list[str]:
    """Take the named components out of the defaults list wherever a `_target_` stands in their place."""
    replaced = [
        base.named & (given_targets | {path for path, node in _nodes(base.config) if is_target(node)})
        for base in bases
    ]
    # All jobs share these overrides, so a component stays if any job needs it.
    paths = set.intersection(*replaced) - {path_of(text) for text in choices}
    return [f"~{bases[0].groups[path]}" for path in sorted(paths) if not _is_below(path, paths)]


def _for_later_jobs(primary: str, overrides: list[str], choices: list[str], present: set[str]) -> set[str]:
    """The keys that a sweep's first job lacks, and a later one has. A key that no job has is an error."""
    optional, swept = component_keys(overrides), [text for text in choices if is_sweep(text)]
    if not swept or all(path_of(key) in present for key in optional):
        return set()
    lacking, known = list[set[str]](), dict.fromkeys(KINDS)
    for chosen in product(*map(choices_of, swept)):
        picked = dict(zip(swept, chosen, strict=True))
        job = first_job_overrides([picked.get(text, text) for text in overrides])
        config = _without_hydra(load(primary, job, optional))
        lacking.append({*map(key_of, skipped_by(config, job))})
        if not set.intersection(*lacking):
            return lacking[0]
        known |= flatten(cast(dict[str, Any], OmegaConf.to_container(config)))
    path = path_of(min(set.intersection(*lacking)))
    raise KernwerkError(f"No job of this sweep has the key {path!r}. {suggest_key(path, [*known])}")


def _set_values(primary: str, base: _BaseConfig, overrides: list[str], choices: list[str]) -> DictConfig:
    """Apply the first job's values to the base, in place. Anything but KEY=VALUE needs a new composition."""
    values = first_job_overrides([text for text in overrides if text not in choices])
    overrides = first_job_overrides(overrides)
    if not all(re.match(r"(\+\+)?(?!hydra)[\w.]+=", text) for text in values):
        return load(primary, overrides)
    config = base.composed
    for text in values:
        try:
            OmegaConf.update(config, key_of(text), parse_value(text), force_add=text.startswith("++"))
        except (ConfigAttributeError, ConfigKeyError) as error:
            groups = list(config.hydra.runtime.choices)
            raise KernwerkError(explain_unknown_key(key_of(text), base.config, groups, values)) from error
        except OmegaConfBaseException:  # Hydra meets the same fault, and names the override.
            return load(primary, overrides)
    # Hydra's record of the overrides, for interpolations such as ${hydra:job.override_dirname}.
    own = [text for text in overrides if not key_of(text).startswith(("hydra.", "hydra/"))]
    style = config.hydra.job.config.override_dirname
    listed = sorted(text for text in own if key_of(text).partition("@")[0] not in style.exclude_keys)
    config.hydra.overrides.task = own
    config.hydra.job.override_dirname = style.item_sep.join(listed).replace("=", style.kv_sep)
    return config


def _without_hydra(composed: DictConfig) -> DictConfig:
    return OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])


def _is_below(path: str, paths: set[str]) -> bool:
    return any(path.startswith(f"{parent}.") for parent in paths)


def _nodes(config: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, node in config.items():
        if isinstance(node, Mapping) and join(path, key) != "recipe":
            yield join(path, key), node
            yield from _nodes(node, join(path, key))


# The steps of `resolve_config`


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
        own = {NAME, *lookup(group, node[NAME]).settings}
    elif group == "logger" and logger_file:
        own = set(yaml.safe_load(logger_file.path.read_text("utf-8")))
    elif group == "logger":
        own = {key for key, value in node.items() if isinstance(value, dict) and NAME in value}
    else:
        return
    for key in list(node):
        if own and key not in own and not _is_overridden(join(path, key), overridden):
            del node[key]


def _apply_recipe(config: Mapping[str, Any], overridden: set[str]) -> dict[str, Any]:
    """The config with its recipe applied to all keys except those set on the command line."""
    draft = deepcopy(dict(config))
    _apply_recipe_to(draft, draft.pop("recipe", None) or {}, "", overridden)
    return draft


def _apply_recipe_to(
    node: dict[str, Any], recipe: Mapping[str, Any], path: str, overridden: set[str]
) -> None:
    """Choose the part of the recipe that is meant for this node, and write it into the node."""
    names = [name for kind in KINDS for name in components(kind)]
    if is_target(recipe) and NAME in node:  # The recipe replaces the component.
        if path in overridden:
            return
        for key in [key for key in node if not _is_overridden(join(path, key), overridden)]:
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
        elif not _is_overridden(where, overridden):
            node[key] = value


def _is_overridden(path: str, overridden: set[str]) -> bool:
    """Whether the command line sets this key, or one below it."""
    return any(f"{key}.".startswith(f"{path}.") for key in overridden)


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
