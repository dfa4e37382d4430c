"""Errors in the user's own data and in the code that reads it."""

import traceback
from pathlib import Path

from kernwerk._errors import KernwerkError


def explained(error: Exception, doing: str) -> KernwerkError:
    """One line for an error in the user's own code, with the place where it arose."""
    if isinstance(error, KernwerkError):
        return error
    place = traceback.extract_tb(error.__traceback__)[-1]
    reason = " ".join(str(error).split())
    short = KernwerkError(
        f"{doing} failed at {Path(place.filename).name}:{place.lineno} with {type(error).__name__}: {reason}"
    )
    short.__cause__ = error
    return short
