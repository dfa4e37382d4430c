"""How a stored config differs from the present one."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from kernwerk._instantiate import TARGET
from kernwerk._registry.components import NAME, join

# These change no result, and a run that ran out of memory must be able to resume with fewer workers.
_IGNORED_KEYS = ("data.workers", "data.num_workers")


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
