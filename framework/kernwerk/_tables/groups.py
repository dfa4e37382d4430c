"""The columns that a group's members stand for."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

from kernwerk._errors import KernwerkError, check_choice, check_number
from kernwerk._tables.patterns import folded


def group_columns(label: Any, members: Any, names: Sequence[str], numbers_name: bool = False) -> list[int]:
    """Resolve the members of a named group of columns to positions.

    Args:
        label: The group's name, for messages.
        members: One or several positions, names, or patterns such as "v0_*".
        names: The names of all columns.
        numbers_name: Whether the member 7 means the column named "7", if there is one, and not position 7.

    Returns:
        The positions, in the order of the members and without repeats.

    Raises:
        KernwerkError: If the group is empty, or a member is ambiguous or matches no column.

    Examples:
        >>> group_columns("wind", ["v*", 0], ["gust", "vx", "vy", "rain"])
        [1, 2, 0]
    """
    is_list = isinstance(members, Iterable) and not isinstance(members, str | Mapping)
    found = []
    for member in (member for member in (members if is_list else [members]) if member is not None):
        if isinstance(member, Integral) and not (numbers_name and str(member) in names):
            check_number(
                f"A position in the group {label!r}", member, lambda i: 0 <= i < len(names), "a column's"
            )
            found.append(int(member))
        else:
            found += _matching(label, str(member), names)
    if not found:
        raise KernwerkError(f"The group {label!r} is empty. Give it a column.")
    return list(dict.fromkeys(found))


def _matching(label: Any, member: str, names: Sequence[str]) -> list[int]:
    """The matching positions. Case, spacing and Unicode form are ignored if nothing matches exactly."""
    if member in names:
        return [names.index(member)]
    if exact := [position for position, name in enumerate(names) if fnmatchcase(name, member)]:
        return exact
    wanted, loose = folded(member), [folded(name) for name in names]
    alike = [position for position, name in enumerate(loose) if name == wanted]
    if len(alike) > 1:
        choices = " or ".join(repr(names[position]) for position in alike)
        raise KernwerkError(f"{member!r} could be {choices}. Write it exactly.")
    found = alike or [position for position, name in enumerate(loose) if fnmatchcase(name, wanted)]
    if not found:
        check_choice(f"column in the group {label!r}:", member, names)
    return found
