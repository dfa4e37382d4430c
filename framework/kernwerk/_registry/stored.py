"""What a stored config means today, and how it differs from a job's."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from kernwerk._errors import KernwerkError
from kernwerk._instantiate import TARGET, is_target, targets_in
from kernwerk._registry.components import NAME, _build, _complete, build, join
from kernwerk._registry.discovery import installed, lookup, settings
from kernwerk._registry.hooks import PROJECT
from kernwerk._registry.objects import OBJECT, objects_in

# These change no result, and a run that ran out of memory must be able to resume with fewer workers.
_IGNORED_KEYS = ("data.workers", "data.num_workers")


def packages(kind: str, config: Mapping[str, Any]) -> set[str]:
    """The distributions that an expanded config's components come from; for an import path, its package."""
    found = {name.partition(".")[0] for name in (*targets_in(config), *objects_in(config))} - {"__main__"}
    if not _is_registered(config):
        return found
    entry = lookup(kind, config[NAME])
    found.add(entry.package)
    for key, setting in settings(entry.cls).items():
        if setting.kind and config[key]:
            for part in config[key] if setting.many else [config[key]]:
                found |= packages(setting.kind, part)
    return found


def build_stored(kind: str, config: Any, stored_packages: Collection[str]) -> Any:
    """Build a checkpoint's component from the packages that it was trained with.

    A name that was a plugin's may have become a built-in one since. Then the plugin's component is meant.
    """
    with suppress(KernwerkError):  # Today's owner of a name may lack the stored settings.
        if packages(kind, _complete(kind, config, kind)) == set(stored_packages):
            return build(kind, config)
    config = _complete(kind, _prefer_plugins(kind, config, stored_packages), kind)
    # A plugin may go by another name today, but a built-in component does not stand in for it.
    if packages(kind, config) - {PROJECT} < set(stored_packages) - {PROJECT}:
        raise KernwerkError(f"One of them no longer registers a name that the {kind} uses.")
    return _build(kind, config, kind)


def _prefer_plugins(kind: str, config: Any, preferred: Collection[str]) -> Any:
    """The config with the qualified name of each shadowed component that one of these packages offers."""
    if not _is_registered(config):
        return config
    entry = lookup(kind, config[NAME])
    for package in preferred:
        shadowed = installed().shadowed.get((kind, f"{package}:{config[NAME]}"))
        if shadowed and config.keys() - {NAME} <= settings(shadowed.cls).keys():
            entry = shadowed
    config = {**config, NAME: entry.name}
    for key, setting in settings(entry.cls).items():
        if setting.kind and setting.many and config.get(key):
            config[key] = [_prefer_plugins(setting.kind, part, preferred) for part in config[key]]
        elif setting.kind and key in config:
            config[key] = _prefer_plugins(setting.kind, config[key], preferred)
    return config


def for_resuming(kind: str, stored: Any, given: Any) -> Any:
    """Apply each component's `resumed_settings` to an expanded config, for a resumed run."""
    if not (_is_registered(given) and isinstance(stored, Mapping) and stored.get(NAME) == given[NAME]):
        return given
    cls = lookup(kind, given[NAME]).cls
    found = cls.resumed_settings(stored, dict(given)) if hasattr(cls, "resumed_settings") else dict(given)
    for key, setting in settings(cls).items():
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
