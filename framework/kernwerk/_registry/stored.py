"""What a stored config means today, and how it differs from a job's."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

from kernwerk._errors import KernwerkError
from kernwerk._instantiate import TARGET, is_target, targets_in
from kernwerk._registry.catalogue import PROJECT, Entry
from kernwerk._registry.configs import NAME, OBJECT, join, objects_in
from kernwerk._registry.discovery import installed, lookup
from kernwerk_conf import TAKEN_NAMES

# These change no result, and a run that ran out of memory must be able to resume with fewer workers.
_IGNORED_KEYS = ("data.workers", "data.num_workers")


def upgrade_run_config(
    config: dict[str, Any], format_version: int, model_packages: Collection[str] = ()
) -> dict[str, Any]:
    """A stored config, with each component under the name that it has today.

    A name that was a plugin's may have become a built-in one since. If that plugin no longer offers it, this
    raises a `KernwerkError`. `model_packages` are the `packages` of the run's checkpoint, if it has one.
    """
    found = _upgrade_names("task", config, format_version)
    if model_packages and "model" in config:
        return found | {"model": upgrade_model_config(config["model"], format_version, model_packages)}
    return found


def upgrade_model_config(config: Any, format_version: int, stored_packages: Collection[str]) -> Any:
    """The same for a model, whose stored packages tell apart components that have the same settings."""
    plugins = set(stored_packages) - {PROJECT}
    found = _upgrade_names("model", config, format_version)
    unused = plugins - packages("model", found)
    if unused:
        found = _upgrade_names("model", config, format_version, preferred=unused)
    # A plugin may go by another name today, but a built-in component does not stand in for it.
    if packages("model", found) - {PROJECT} < plugins:
        raise KernwerkError(
            f"The package {min(unused)} no longer registers a name that the run's model uses."
        )
    return found


def _upgrade_names(kind: str, config: Any, format_version: int, preferred: Collection[str] = ()) -> Any:
    if not _is_registered(config):
        return config
    try:
        owner = lookup(kind, config[NAME])
    except KernwerkError:  # Whatever builds or compares the config names the missing component.
        return config
    entry = _find_meant(owner, config.keys() - {NAME}, format_version, preferred)
    config = {**config, NAME: entry.name}
    for key, setting in entry.settings.items():
        if setting.kind and config.get(key):
            upgrade = partial(
                _upgrade_names, setting.kind, format_version=format_version, preferred=preferred
            )
            config[key] = [*map(upgrade, config[key])] if setting.many else upgrade(config[key])
    return config


def _find_meant(owner: Entry, keys: set[str], format_version: int, preferred: Collection[str]) -> Entry:
    """Today's `owner` of a stored name, or a plugin's component that it shadows.

    A run stores all settings of a component, and components only gain settings. So `keys` tell most apart.
    """
    kind, name = owner.kind, owner.name
    last_format, built_in_keys = TAKEN_NAMES.get((kind, name), (0, None))
    was_free = format_version <= last_format
    if was_free:
        owner_fits = built_in_keys is not None and keys == set(built_in_keys.split())
    else:
        owner_fits = keys <= owner.settings.keys()
    for entry in installed().shadowed_by(owner):
        own_keys = entry.settings.keys()
        won_then = was_free and keys == own_keys
        if keys <= own_keys and (won_then or entry.package in preferred or not owner_fits):
            return entry
    if was_free and not owner_fits:
        raise KernwerkError(
            f"The run's {kind} {name!r} came from a plugin, and differs from the built-in one. "
            "Install that plugin, with the component under this name too."
        )
    return owner


def packages(kind: str, config: Mapping[str, Any]) -> set[str]:
    """The distributions that an expanded config's components come from; for an import path, its package."""
    found = {name.partition(".")[0] for name in (*targets_in(config), *objects_in(config))} - {"__main__"}
    if not _is_registered(config):
        return found
    entry = lookup(kind, config[NAME])
    found.add(entry.package)
    for key, setting in entry.settings.items():
        if setting.kind and config.get(key):
            for part in config[key] if setting.many else [config[key]]:
                found |= packages(setting.kind, part)
    return found


def for_resuming(kind: str, stored: Any, given: Any) -> Any:
    """Apply each component's `resumed_settings` to an expanded config, for a resumed run."""
    if not (_is_registered(given) and isinstance(stored, Mapping) and stored.get(NAME) == given[NAME]):
        return given
    entry = lookup(kind, given[NAME])
    cls = entry.cls
    found = cls.resumed_settings(stored, dict(given)) if hasattr(cls, "resumed_settings") else dict(given)
    for key, setting in entry.settings.items():
        before, now = stored.get(key), found[key]
        if setting.kind and setting.many and before and now and len(before) == len(now):
            found[key] = [for_resuming(setting.kind, *pair) for pair in zip(before, now, strict=True)]
        elif setting.kind:
            found[key] = for_resuming(setting.kind, before, now)
    return found


def _is_registered(config: Any) -> bool:
    return isinstance(config, Mapping) and NAME in config and not (is_target(config) or OBJECT in config)


class Difference(NamedTuple):
    key: str
    before: Any
    now: Any


def first_difference(
    before: Mapping[str, Any], now: Mapping[str, Any], keys: Iterable[str]
) -> Difference | None:
    """The first setting with two values, among these dotted keys and those below them.

    A setting that only one config has does not count, because components gain settings between releases.

    >>> first_difference({"loss": [{"a": 1}]}, {"loss": [{"a": 2, "b": 0}]}, ["loss"])
    Difference(key='loss.0.a', before=1, now=2)
    """
    prefixes = tuple(f"{key}." for key in keys)
    found = (each for each in _differences(before, now, "") if each.key not in _IGNORED_KEYS)
    return next((each for each in found if f"{each.key}.".startswith(prefixes)), None)


def _differences(before: Any, now: Any, path: str) -> Iterator[Difference]:
    if isinstance(before, Mapping) and isinstance(now, Mapping):
        if _name(before) != _name(now):
            yield Difference(path or "task", _name(before), _name(now))
        for key in before:
            if key in now and key not in (NAME, TARGET):
                yield from _differences(before[key], now[key], join(path, key))
    elif isinstance(before, list | tuple) and isinstance(now, list | tuple) and len(before) == len(now):
        for index, (earlier, present) in enumerate(zip(before, now, strict=True)):
            yield from _differences(earlier, present, join(path, str(index)))
    elif before != now:
        yield Difference(path, _shown(before), _shown(now))


def _name(node: Mapping[str, Any]) -> str | None:
    return node.get(NAME, node.get(TARGET))


def _shown(value: Any) -> Any:
    """A component by its name alone."""
    if isinstance(value, list | tuple):
        return [_shown(item) for item in value]
    return (_name(value) or value) if isinstance(value, Mapping) else value
