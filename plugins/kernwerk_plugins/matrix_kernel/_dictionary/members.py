"""The columns that a group's members stand for."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from kernwerk import KernwerkError, check_choice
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
            found += _matching(label, str(member), names)
    if not found:
        raise KernwerkError(f"The group {label!r} is empty. Give it a column.")
    return list(dict.fromkeys(found))


def _matching(label: Any, member: str, names: Sequence[str]) -> list[int]:
    """Spacing, letter case and the form of accents are forgiven where nothing matches as written."""
    if member in names:
        return [names.index(member)]
    if exact := [position for position, name in enumerate(names) if fnmatchcase(name, member)]:
        return exact
    wanted, folded = _folded(member), [_folded(name) for name in names]
    alike = [position for position, name in enumerate(folded) if name == wanted]
    if len(alike) > 1:
        choices = " or ".join(repr(names[position]) for position in alike)
        raise KernwerkError(f"{member!r} could be {choices}. Write it exactly.")
    found = alike or [position for position, name in enumerate(folded) if fnmatchcase(name, wanted)]
    if not found:
        check_choice(f"column in the group {label!r}:", member, names)
    return found


def _folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
