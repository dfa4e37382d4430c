"""Kernwerk's error and warning types, and checks of settings."""

import sys
import warnings
from collections.abc import Callable, Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

# Keeps a list of choices to about one line of a message.
_MAX_LISTED = 12
# A warning points at the first line outside these, which is the user's own.
_LIBRARIES = ("kernwerk", "kernwerk_plugins", "torch", "torchmetrics", "sklearn", "contextlib")


class KernwerkError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints no traceback."""


class KernwerkWarning(UserWarning):
    """A result was computed, but may be misleading."""


def warn(message: str, category: type[Warning] = KernwerkWarning) -> None:
    """Issue a warning that points at the user's call, however deep in Kernwerk it arises."""
    frame, level = sys._getframe(1), 2
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def list_some(items: Iterable[object], limit: int = 5, separator: str = ", ") -> str:
    """The first `limit` items, for a message, with the count of the others.

    Examples:
        >>> list_some("abcde", limit=2)
        'a, b and 3 more'
    """
    items = list(items)
    listed = separator.join(map(str, items[:limit]))
    return f"{listed} and {len(items) - limit:,} more" if len(items) > limit else listed


def suggestion(wrong: object, choices: Iterable[object]) -> str:
    """A sentence that names the nearest choice, or lists the choices when none is near."""
    by_folded = {str(choice).casefold(): choice for choice in choices}
    folded = str(wrong).casefold()
    near = get_close_matches(folded, by_folded, n=1) or [c for c in by_folded if folded and folded in c]
    if near:
        return f"Did you mean {by_folded[near[0]]!r}?"
    return f"Choose from {list_some(by_folded.values(), _MAX_LISTED)}." if by_folded else "There are none."


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    """Raise a `KernwerkError` that suggests the closest choice, unless the setting `what` is one of them."""
    choices = list(choices)
    if value not in choices:
        raise KernwerkError(f"Unknown {what} {value!r}. {suggestion(value, choices)}")


def check_number(name: str, value: Any, holds: Callable[[Any], bool], wanted: str) -> None:
    """Check that a setting is a real number that satisfies a condition.

    Args:
        name: The setting's name, for the message.
        value: Its value. Booleans are rejected.
        holds: The condition, as a function of the value.
        wanted: The condition in words, to follow "must be".

    Raises:
        KernwerkError: If the value is not a number, or fails the condition.

    Examples:
        >>> check_number("fdr", 2, lambda rate: 0 < rate < 1, "between 0 and 1")
        Traceback (most recent call last):
        kernwerk._errors.KernwerkError: fdr is 2, but must be between 0 and 1.
    """
    if isinstance(value, bool) or not isinstance(value, Real) or not holds(value):
        raise KernwerkError(f"{name} is {value!r}, but must be {wanted}.")


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Raise a `KernwerkError` unless the setting `name` is an integer of at least `least`."""
    wanted = f"a whole number from {least} up"
    check_number(name, value, lambda n: isinstance(n, Integral) and int(n) >= least, wanted)
