"""What Kernwerk raises at bad input, and how it suggests a correction."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import Any

_LONGEST_LIST = 12


class KernwerkError(ValueError):
    """Bad input. The message names the cause and the way out; the command line prints nothing else."""


class KernwerkWarning(UserWarning):
    """A result was computed, but may not mean what the user hopes."""


def suggestion(wrong: object, choices: Iterable[object]) -> str:
    """A sentence that names the nearest choice, or lists the choices when none is near."""
    by_folded = {str(choice).casefold(): choice for choice in choices}
    folded = str(wrong).casefold()
    near = get_close_matches(folded, by_folded, n=1) or [c for c in by_folded if folded and folded in c]
    if near:
        return f"Did you mean {by_folded[near[0]]!r}?"
    listed = [str(choice) for choice in by_folded.values()]
    more = f" and {len(listed) - _LONGEST_LIST} more" if len(listed) > _LONGEST_LIST else ""
    return f"Choose from {', '.join(listed[:_LONGEST_LIST])}{more}." if listed else "There are none."


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    """Raise a `KernwerkError` that names the near match, unless `value` is one of `choices`."""
    choices = list(choices)
    if value not in choices:
        raise KernwerkError(f"Unknown {what} {value!r}. {suggestion(value, choices)}")


def check_number(name: str, value: Any, holds: Callable[[Any], bool], wanted: str) -> None:
    """Raise a `KernwerkError` unless a setting is a real number with some property.

    Args:
        name: The setting, for the message.
        value: Its value. A truth value is no number.
        holds: The property.
        wanted: The property in words, after "must be".

    >>> check_number("fdr", 2, lambda rate: 0 < rate < 1, "between 0 and 1")
    Traceback (most recent call last):
    kernwerk._errors.KernwerkError: fdr is 2, but must be between 0 and 1.
    """
    if isinstance(value, bool) or not isinstance(value, Real) or not holds(value):
        raise KernwerkError(f"{name} is {value!r}, but must be {wanted}.")


def check_count(name: str, value: Any, least: int = 1) -> None:
    """Raise a `KernwerkError` unless a setting is a whole number.

    Args:
        name: The setting, for the message.
        value: Its value.
        least: The smallest value allowed.
    """
    wanted = f"a whole number from {least} up"
    check_number(name, value, lambda n: isinstance(n, Integral) and int(n) >= least, wanted)
