"""Rewrites overrides whose meaning depends on the config that they apply to.

Hydra merges where a `_target_` should replace, and wants a plus before each key that a config lacks. So
`model._target_=my.Net model.width=3` becomes `~model ++model._target_=my.Net ++model.width=3`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from hydra.core.config_loader import ConfigLoader
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString, ValueType
from omegaconf import OmegaConf

from kernwerk._config.errors import short_config_errors
from kernwerk._config.loading import chosen_options, config_loader, load
from kernwerk._config.logger_lists import combined_option, is_logger
from kernwerk._config.overrides import (
    choices_of,
    first_job_overrides,
    key_of,
    keys_set_by,
    path_of,
    to_hydra_override,
)
from kernwerk._config.recipes import apply_recipe
from kernwerk._config.values import parse
from kernwerk._errors import KernwerkError
from kernwerk._instantiate import TARGET, is_target
from kernwerk._registry.components import NAME, flatten, join
from kernwerk._registry.hooks import KINDS

_LIST_GROUPS = ("logger", "callbacks")


@dataclass(frozen=True)
class _BaseConfig:
    """The config as the YAML files and group choices give it, before any value is overridden."""

    config: dict[str, Any]
    #: For each chosen option, its place in the config and the key that chooses it.
    groups: dict[str, str]
    chosen_by_user: set[str]

    @property
    def targets(self) -> set[str]:
        """The paths of `_target_` mappings, except where the command line chooses a named component."""
        configs = (self.config, apply_recipe(self.config, self.chosen_by_user))
        found = {path for config in configs for path, node in _nodes(config) if is_target(node)}
        return found - (self.named & self.chosen_by_user)

    @property
    def named(self) -> set[str]:
        """The paths of named components and of loggers."""
        named = {path for path, node in _nodes(self.config) if NAME in node}
        return (named | ({"logger"} if self.lists_loggers else set())) & self.groups.keys()

    @property
    def lists_loggers(self) -> bool:
        node = self.config.get("logger")
        return isinstance(node, dict) and NAME not in node and any(map(_is_named, node.values()))

    @property
    def open(self) -> set[str]:
        """The paths that accept any key. Their keys are checked when they are built."""
        lists = {"logger"} if not is_logger(self.config.get("logger")) else set()
        mappings = {key for key in ("callbacks", "metrics") if isinstance(self.config.get(key), dict)}
        return self.targets | lists | mappings | ({"trainer"} & self.groups.keys())


def rewrite_overrides(primary: str, words: list[str], sweeping: bool = False) -> list[str]:
    """Rewrite the command line's words into overrides that have the intended effect in Hydra."""
    overrides = [to_hydra_override(word, sweeping) for word in words]
    with short_config_errors(primary, []), config_loader() as loader:
        overrides = [_expand_glob(text, loader) for text in overrides]
        choices = _choices(overrides, loader, primary)
    given_targets = _command_line_targets(overrides, choices)
    outer = [text for text in choices if "." not in path_of(text) or text.startswith(("+", "hydra"))]
    nested = [text for text in choices if text not in outer]
    outer = _merge_list_choices(primary, outer)
    bases = _base_configs(primary, outer)
    # A nested choice, such as loss.input_kernel=rbf, is a plain value if its owner turns out to be a target.
    targets = given_targets.union(*(base.targets for base in bases))
    if nested := [text for text in nested if not _is_below(path_of(text), targets)]:
        bases = _base_configs(primary, outer + nested)
        targets = given_targets.union(*(base.targets for base in bases))
    if "logger" not in {*bases[0].groups, *map(key_of, outer)} and (
        listed := chosen_options("logger", primary, first_job_overrides(outer))
    ):  # A YAML file has listed several, which Hydra would merge.
        return rewrite_overrides(primary, [*words, f"logger={combined_option(listed)}"], sweeping)

    open_paths = targets.union(*(base.open for base in bases))
    present = set.intersection(*({*flatten(base.config)} for base in bases))
    result = _deletions(bases, given_targets, choices)
    for word, text in zip(words, overrides, strict=True):
        path, keys = path_of(text), keys_set_by(text)
        if text in choices and path in _LIST_GROUPS:
            result += [each for each in outer if key_of(each) == path and each not in result]
        elif text in outer + nested or text.startswith("~"):
            result.append(text)
        elif any(_is_below(key, targets) for key in keys):
            result.append(
                "++" + to_hydra_override(f"{path}={word.partition('=')[2]}", sweeping, untyped=True)
            )
        elif any(_is_below(key, open_paths) for key in keys) and (path not in present or text[0] == "+"):
            result.append("++" + text.lstrip("+"))
        else:
            result.append(text)
    return result


def _choices(overrides: list[str], loader: ConfigLoader, primary: str) -> list[str]:
    """The overrides that decide which files are composed: options of config groups, and the search path."""
    search_path = [text for text in overrides if key_of(text) == "hydra.searchpath"]
    groups = {key_of(text).partition("@")[0] for text in overrides}
    groups = {
        group
        for group in groups
        if "." not in group and loader.get_group_options(group, None, primary, search_path)
    }
    choices = [text for text in overrides if key_of(text).partition("@")[0] in groups and "={" not in text]
    for text in choices:
        if not text.startswith("~"):
            _check_options(text)
    return choices + search_path


def _check_options(choice: str) -> None:
    group = key_of(choice).partition("@")[0]
    for text in choices_of(choice):
        parsed = parse(text)
        value = parsed.value() if parsed else None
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
            raise KernwerkError(f"{text} and {path_of(text)}.{TARGET} exclude each other. Give one of them.")
    return paths


def _base_configs(primary: str, choices: list[str]) -> list[_BaseConfig]:
    """The base config of the first job, and one for each further option that a sweep tries."""
    first = first_job_overrides(choices)
    others = [
        [*first[:index], other, *first[index + 1 :]]
        for index, text in enumerate(choices)
        for other in choices_of(text)[1:]
    ]
    return [_base_config(primary, job) for job in [first, *others]]


def _base_config(primary: str, choices: list[str]) -> _BaseConfig:
    with short_config_errors(primary, choices):
        composed = load(primary, choices, with_hydra=True)
    if "out" not in composed:  # Without run.yaml, Hydra would also make folders and log files of its own.
        raise KernwerkError("The config lacks the keys of every run. Start its defaults list with the task.")
    chosen = composed.hydra.runtime.choices
    config = cast(dict[str, Any], OmegaConf.to_container(composed))
    groups = {path_of(key): key for key in chosen if chosen[key] is not None}
    return _BaseConfig(config, groups, {path_of(text) for text in choices})


def _deletions(bases: list[_BaseConfig], given_targets: set[str], choices: list[str]) -> list[str]:
    """Take the named components out of the defaults list wherever a `_target_` stands in their place."""
    replaced = [
        base.named & (given_targets | {path for path, node in _nodes(base.config) if is_target(node)})
        for base in bases
    ]
    # All jobs share these overrides, so a component stays if any job needs it.
    paths = set.intersection(*replaced) - {path_of(text) for text in choices}
    return [f"~{bases[0].groups[path]}" for path in sorted(paths) if not _is_below(path, paths)]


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
            selections = [_names(each) for each in choices_of(text)]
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
        return combined_option(names)
    return names[0] if len(names) == 1 else f"[{','.join(names)}]"


def _names(choice: str) -> list[str]:
    parsed = parse(choice)
    value = parsed.value() if parsed else None
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [item.text if isinstance(item, QuotedString) else str(item) for item in items]


def _expand_glob(text: str, loader: ConfigLoader) -> str:
    """Expand glob(...), leaving out the options that Kernwerk stores for its own use."""
    parsed = OverridesParser.create(loader).parse_override(text)
    if parsed.value_type != ValueType.GLOB_CHOICE_SWEEP:
        return text
    names = [name for name in parsed.sweep_string_iterator() if not name.startswith("_")]
    if not names:
        raise KernwerkError(f"{text} matches no option. `kernwerk --help` lists the choices.")
    return f"{text.partition('=')[0]}={','.join(names)}"


def _is_named(node: Any) -> bool:
    return isinstance(node, Mapping) and NAME in node


def _is_below(path: str, paths: set[str]) -> bool:
    return any(path.startswith(f"{parent}.") for parent in paths)


def _nodes(config: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, node in config.items():
        if isinstance(node, Mapping) and join(path, key) not in ("hydra", "recipe"):
            yield join(path, key), node
            yield from _nodes(node, join(path, key))
