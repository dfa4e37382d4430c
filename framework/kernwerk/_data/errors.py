"""Errors in the user's own data and in the code that reads it."""

import traceback
from pathlib import Path

from kernwerk._errors import KernwerkError


def wrap_user_error(error: Exception, doing: str) -> KernwerkError:
    """Turn an error in the user's code into a one-line `KernwerkError` with its file and line."""
    if isinstance(error, KernwerkError):
        return error
    place = traceback.extract_tb(error.__traceback__)[-1]
    reason = " ".join(str(error).split())
    short = KernwerkError(
        f"{doing} failed at {Path(place.filename).name}:{place.lineno} with {type(error).__name__}: {reason}"
    )
    short.__cause__ = error
    return short
