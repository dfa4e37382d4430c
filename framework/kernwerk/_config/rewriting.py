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

from kernwerk._config.errors import explained
from kernwerk._config.loading import chosen_options, config_loader, load
from kernwerk._config.logger_lists import is_logger, joint_option
from kernwerk._config.overrides import as_hydra_reads, choices_of, first_job, key_of, keys_set_by, path_of
from kernwerk._config.recipes import with_recipe
from kernwerk._config.values import parse
from kernwerk._errors import KernwerkError
from kernwerk._instantiate import TARGET, is_target
from kernwerk._registry.components import NAME, flatten, join
from kernwerk._registry.hooks import KINDS

_LISTS = ("logger", "callbacks")


@dataclass(frozen=True)
class _Outline:
    """What the YAML files and the choices of config groups give, before any value is overridden."""

    config: dict[str, Any]
    #: For each chosen option, its place in the config and the key that chooses it.
    groups: dict[str, str]
    chosen_by_user: set[str]

    @property
    def targets(self) -> set[str]:
        """The places of `_target_` mappings, but for those that the command line gives another component."""
        configs = (self.config, with_recipe(self.config, self.chosen_by_user))
        found = {path for config in configs for path, node in _nodes(config) if is_target(node)}
        return found - (self.named & self.chosen_by_user)

    @property
    def named(self) -> set[str]:
        """The places of named components and of loggers."""
        named = {path for path, node in _nodes(self.config) if NAME in node}
        return (named | ({"logger"} if self.lists_loggers else set())) & self.groups.keys()

    @property
    def lists_loggers(self) -> bool:
        node = self.config.get("logger")
        return isinstance(node, dict) and NAME not in node and any(map(_is_named, node.values()))

    @property
    def open(self) -> set[str]:
        """The places that take any key. Whoever builds from them checks those keys."""
        lists = {"logger"} if not is_logger(self.config.get("logger")) else set()
        mappings = {key for key in ("callbacks", "metrics") if isinstance(self.config.get(key), dict)}
        return self.targets | lists | mappings | ({"trainer"} & self.groups.keys())


def rewritten(primary: str, words: list[str], sweeping: bool = False) -> list[str]:
    """The overrides that Hydra needs in order to do what the typed words say."""
    overrides = [as_hydra_reads(word, sweeping) for word in words]
    with explained(primary, []), config_loader() as loader:
        overrides = [_without_glob(text, loader) for text in overrides]
        choices = _choices(overrides, loader, primary)
    typed_targets = _typed_targets(overrides, choices)
    outer = [text for text in choices if "." not in path_of(text) or text.startswith(("+", "hydra"))]
    nested = [text for text in choices if text not in outer]
    outer = _with_lists(primary, outer)
    outlines = _outlines(primary, outer)
    # A nested choice, such as loss.input_kernel=rbf, is a plain value if its owner turns out to be a target.
    targets = typed_targets.union(*(outline.targets for outline in outlines))
    if nested := [text for text in nested if not _is_below(path_of(text), targets)]:
        outlines = _outlines(primary, outer + nested)
        targets = typed_targets.union(*(outline.targets for outline in outlines))
    if "logger" not in {*outlines[0].groups, *map(key_of, outer)} and (
        listed := chosen_options("logger", primary, first_job(outer))
    ):  # A YAML file has listed several, which Hydra would merge.
        return rewritten(primary, [*words, f"logger={joint_option(listed)}"], sweeping)

    open_places = targets.union(*(outline.open for outline in outlines))
    present = set.intersection(*({*flatten(outline.config)} for outline in outlines))
    result = _deletions(outlines, typed_targets, choices)
    for word, text in zip(words, overrides, strict=True):
        path, keys = path_of(text), keys_set_by(text)
        if text in choices and path in _LISTS:
            result += [each for each in outer if key_of(each) == path and each not in result]
        elif text in outer + nested or text.startswith("~"):
            result.append(text)
        elif any(_is_below(key, targets) for key in keys):
            result.append("++" + as_hydra_reads(f"{path}={word.partition('=')[2]}", sweeping, untyped=True))
        elif any(_is_below(key, open_places) for key in keys) and (path not in present or text[0] == "+"):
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
        if not isinstance(value, str | list) and not (value is None and group in _LISTS):
            raise KernwerkError(
                f"Unknown {group} {text.partition('=')[2]!r}. `kernwerk --help` lists the choices."
            )


def _typed_targets(overrides: list[str], choices: list[str]) -> set[str]:
    """The places that the command line gives a `_target_`."""
    keys = {key for text in overrides if not text.startswith("~") for key in keys_set_by(text)}
    places = {key.removesuffix(f".{TARGET}") for key in keys if key.endswith(f".{TARGET}")}
    for text in choices:
        if path_of(text) in places and not text.startswith("~"):
            raise KernwerkError(f"{text} and {path_of(text)}.{TARGET} exclude each other. Give one of them.")
    return places


def _outlines(primary: str, choices: list[str]) -> list[_Outline]:
    """One for the first job, and one for each further option that a sweep tries."""
    first = first_job(choices)
    others = [
        [*first[:index], other, *first[index + 1 :]]
        for index, text in enumerate(choices)
        for other in choices_of(text)[1:]
    ]
    return [_outline(primary, job) for job in [first, *others]]


def _outline(primary: str, choices: list[str]) -> _Outline:
    with explained(primary, choices):
        composed = load(primary, choices, with_hydra=True)
    if "out" not in composed:  # Without run.yaml, Hydra would also make folders and log files of its own.
        raise KernwerkError("The config lacks the keys of every run. Start its defaults list with the task.")
    chosen = composed.hydra.runtime.choices
    config = cast(dict[str, Any], OmegaConf.to_container(composed))
    groups = {path_of(key): key for key in chosen if chosen[key] is not None}
    return _Outline(config, groups, {path_of(text) for text in choices})


def _deletions(outlines: list[_Outline], typed_targets: set[str], choices: list[str]) -> list[str]:
    """Take the named components out of the defaults list wherever a `_target_` stands in their place."""
    replaced = [
        outline.named & (typed_targets | {path for path, node in _nodes(outline.config) if is_target(node)})
        for outline in outlines
    ]
    # All jobs share these overrides, so a component stays if any job needs it.
    places = set.intersection(*replaced) - {path_of(text) for text in choices}
    return [f"~{outlines[0].groups[path]}" for path in sorted(places) if not _is_below(path, places)]


def _with_lists(primary: str, choices: list[str]) -> list[str]:
    """One override for each group that takes a list. With a plus, options add to those already chosen."""
    given = {
        group: [text for text in choices if key_of(text) == group and not text.startswith("~")]
        for group in _LISTS
    }
    others = [text for text in choices if text not in given.get(key_of(text), [])]
    joined = []
    for group, texts in given.items():
        lists: list[list[str]] = []
        for text in texts:
            typed = [_names(each) for each in choices_of(text)]
            if text.startswith("+"):
                with explained(primary, others):
                    lists = lists or [chosen_options(group, primary, first_job(others))]
                typed = [list(dict.fromkeys(before + added)) for before in lists for added in typed]
            lists = typed
        if lists:
            joined.append(f"{group}={','.join(_as_choice(group, names) for names in lists)}")
    return others + joined


def _as_choice(group: str, names: list[str]) -> str:
    if group == "logger":
        return joint_option(names)
    return names[0] if len(names) == 1 else f"[{','.join(names)}]"


def _names(choice: str) -> list[str]:
    parsed = parse(choice)
    value = parsed.value() if parsed else None
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [item.text if isinstance(item, QuotedString) else str(item) for item in items]


def _without_glob(text: str, loader: ConfigLoader) -> str:
    """glob(*) spelt out, less the options that Kernwerk stores for its own use."""
    parsed = OverridesParser.create(loader).parse_override(text)
    if parsed.value_type != ValueType.GLOB_CHOICE_SWEEP:
        return text
    names = [name for name in parsed.sweep_string_iterator() if not name.startswith("_")]
    if not names:
        raise KernwerkError(f"{text} matches no option. `kernwerk --help` lists the choices.")
    return f"{text.partition('=')[0]}={','.join(names)}"


def _is_named(node: Any) -> bool:
    return isinstance(node, Mapping) and NAME in node


def _is_below(path: str, places: set[str]) -> bool:
    return any(path.startswith(f"{place}.") for place in places)


def _nodes(config: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, node in config.items():
        if isinstance(node, Mapping) and join(path, key) not in ("hydra", "recipe"):
            yield join(path, key), node
            yield from _nodes(node, join(path, key))
