"""Where the scripts look for public data."""

from pathlib import Path

from kernwerk import KernwerkError
from kernwerk_plugins.datasets._files import find


def data_file(name: str) -> Path:
    """The data sets' own error advises data.root, which this command does not have."""
    path = find(None, name)
    if path is None:
        raise KernwerkError(
            f"{name} was not found. Get it from the source that the manual names, "
            f"put it at DIR/{name}, and set KERNWERK_DATA=DIR."
        )
    return path
