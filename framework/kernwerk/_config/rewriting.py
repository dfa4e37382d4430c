"""Rewrites overrides whose meaning depends on the config that they apply to.

Hydra merges where a `_target_` should replace, and wants a plus before each key that a config lacks. So
`model._target_=my.Net model.width=3` becomes `~model ++model._target_=my.Net ++model.width=3`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, cast

from hydra.core.override_parser.types import Glob, QuotedString
from omegaconf import OmegaConf

from kernwerk._config.components import NAME, flatten, join
from kernwerk._config.loading import chosen_options, config_loader, load
from kernwerk._config.logger_lists import is_logger, joint_option
from kernwerk._config.overrides import as_hydra_reads, choices_of, first_job, key_of, keys_set_by, path_of
from kernwerk._config.recipes import with_recipe
from kernwerk._config.targets import TARGET, is_target
from kernwerk._config.values import parse
from kernwerk._errors import KernwerkError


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
    with config_loader() as loader:
        search_path = [text for text in overrides if key_of(text) == "hydra.searchpath"]
        overrides = [_without_glob(text, loader, primary, search_path) for text in overrides]
        groups = {key for key in map(key_of, overrides) if _is_group(key, loader, primary, search_path)}
    choices = [text for text in overrides if key_of(text) in groups and "={" not in text]
    values = [(word, text) for word, text in zip(words, overrides, strict=True) if text not in choices]
    typed_targets = {
        key.removesuffix(f".{TARGET}")
        for _, text in values
        for key in keys_set_by(text)
        if key.endswith(f".{TARGET}") and not text.startswith("~")
    }
    for text in choices:
        if path_of(text) in typed_targets and not text.startswith("~"):
            raise KernwerkError(f"{text} and {path_of(text)}.{TARGET} exclude each other. Give one of them.")

    # A nested choice, such as loss.input_kernel=rbf, is a plain value if its owner turns out to be a target.
    nested = [text for text in choices if "." in path_of(text) and not text.startswith(("+", "hydra"))]
    outer = [text for text in choices if text not in nested]
    outer = _with_lists(primary, outer, search_path)
    outlines = list(_outlines(primary, outer, search_path))
    targets = typed_targets.union(*(outline.targets for outline in outlines))
    nested = [text for text in nested if not _is_below(path_of(text), targets)]
    if nested:
        outlines = list(_outlines(primary, outer + nested, search_path))
        targets = typed_targets.union(*(outline.targets for outline in outlines))
    if outlines[0].groups.get("logger") is None and not any(key_of(text) == "logger" for text in outer):
        # A YAML file has listed several, or none.
        if names := chosen_options("logger", primary, first_job(outer + search_path)):
            return rewritten(primary, [*words, f"logger={joint_option(names)}"], sweeping)

    open_places = targets.union(*(outline.open for outline in outlines))
    present = set.intersection(*({*flatten(outline.config)} for outline in outlines))
    result = _deletions(outlines, typed_targets, choices)
    for word, text in zip(words, overrides, strict=True):
        path = path_of(text)
        if text in choices and "." not in path:
            result += [each for each in outer if key_of(each) == key_of(text) and each not in result]
        elif text in outer + nested or text.startswith("~"):
            result.append(text)
        elif _is_below(path, targets) or any(_is_below(key, targets) for key in keys_set_by(text)):
            result.append("++" + as_hydra_reads(f"{path}={word.partition('=')[2]}", sweeping, untyped=True))
        elif any(_is_below(key, open_places) for key in keys_set_by(text)):
            result.append(text if path in present and text[0] != "+" else "++" + text.lstrip("+"))
        else:
            result.append(text)
    return result


def _outlines(primary: str, choices: list[str], search_path: list[str]) -> Iterator[_Outline]:
    """One for the first job, and one for each further option that a sweep tries."""
    first = first_job(choices)
    jobs = [first] + [
        [*first[:index], other, *first[index + 1 :]]
        for index, text in enumerate(choices)
        for other in choices_of(text)[1:]
    ]
    for job in jobs:
        composed = load(primary, job + search_path, with_hydra=True)
        chosen = composed.hydra.runtime.choices
        config = cast(dict[str, Any], OmegaConf.to_container(composed))
        groups = {path_of(key): key for key in chosen if chosen[key] is not None}
        yield _Outline(config, groups, {path_of(text) for text in job})


def _deletions(outlines: list[_Outline], typed_targets: set[str], choices: list[str]) -> list[str]:
    """Take the named components out of the defaults list wherever a `_target_` stands in their place."""
    replaced = [
        outline.named & (typed_targets | {path for path, node in _nodes(outline.config) if is_target(node)})
        for outline in outlines
    ]
    # All jobs share these overrides, so a component stays if any job needs it.
    places = set.intersection(*replaced) - {path_of(text) for text in choices}
    return [f"~{outlines[0].groups[path]}" for path in sorted(places) if not _is_below(path, places)]


def _with_lists(primary: str, choices: list[str], search_path: list[str]) -> list[str]:
    """`logger` and `callbacks` take lists, and with a plus they add to those already chosen."""
    for group in ("logger", "callbacks"):
        own = [text for text in choices if key_of(text) == group and not text.startswith("~")]
        if not own:
            continue
        others = [text for text in choices if text not in own]
        lists: list[list[str]] = []
        for text in own:
            given = [_names(each) for each in choices_of(text)]
            if text.startswith("+"):
                lists = lists or [chosen_options(group, primary, first_job(others + search_path))]
                given = [list(dict.fromkeys(before + added)) for before in lists for added in given]
            lists = given
        spelt = [
            joint_option(names)
            if group == "logger"
            else names[0]
            if len(names) == 1
            else f"[{','.join(names)}]"
            for names in lists
        ]
        choices = [*others, f"{group}={','.join(spelt)}"]
    return choices


def _names(choice: str) -> list[str]:
    parsed = parse(choice)
    value = parsed.value() if parsed else None
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [item.text if isinstance(item, QuotedString) else str(item) for item in items]


def _without_glob(text: str, loader: Any, primary: str, search_path: list[str]) -> str:
    """glob(*) spelt out, less the options that Kernwerk stores for its own use."""
    parsed = parse(text)
    if parsed is None or not isinstance(pattern := parsed._value, Glob):
        return text
    options = loader.get_group_options(parsed.key_or_group, config_name=primary, overrides=search_path)
    names = pattern.filter([name for name in options if not name.startswith("_") and "+" not in name])
    if not names:
        raise KernwerkError(f"{text} matches no option. `kernwerk --help` lists the choices.")
    return f"{text.partition('=')[0]}={','.join(names)}"


def _is_group(key: str, loader: Any, primary: str, search_path: list[str]) -> bool:
    group = key.partition("@")[0]
    return "." not in group and bool(loader.get_group_options(group, None, primary, search_path))


def _is_named(node: Any) -> bool:
    return isinstance(node, Mapping) and NAME in node


def _is_below(path: str, places: set[str]) -> bool:
    return any(path.startswith(f"{place}.") for place in places)


def _nodes(config: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Mapping[str, Any]]]:
    for key, node in config.items():
        if isinstance(node, Mapping) and join(path, key) not in ("hydra", "recipe"):
            yield join(path, key), node
            yield from _nodes(node, join(path, key))
