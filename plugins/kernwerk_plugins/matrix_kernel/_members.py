"""The columns that a group's members stand for."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from kernwerk import KernwerkError, find_columns
from kernwerk_plugins.matrix_kernel._settings import require


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]


def group_positions(label: Any, members: Any, names: Sequence[str], numbers_name: bool = False) -> list[int]:
    """A member is a position, a name or a pattern. With `numbers_name`, 7 is first the column named "7"."""
    found = []
    for member in (member for member in listed(members) if member is not None):
        if isinstance(member, Integral) and not (numbers_name and str(member) in names):
            require(f"A position in the group {label!r}", member, lambda i: 0 <= i < len(names), "a column's")
            found.append(int(member))
        else:
            found += _matching(str(member), names)
    if not found:
        raise KernwerkError(f"The group {label!r} is empty. Give it a column.")
    return list(dict.fromkeys(found))


def _matching(member: str, names: Sequence[str]) -> list[int]:
    """Letter case counts only where something matches with it."""
    if member in names:
        return [names.index(member)]
    if exact := [position for position, name in enumerate(names) if fnmatchcase(name, member)]:
        return exact
    import pandas as pd

    try:
        return [names.index(find_columns(pd.DataFrame(columns=[*dict.fromkeys(names)]), [member])[0])]
    except KernwerkError:
        loose = [position for position, name in enumerate(names) if fnmatchcase(name.lower(), member.lower())]
        if not loose or not set(member) & set("*?["):
            raise
        return loose
