"""Keeps finished work that is no job of a sweep, so that a command can go on where it stopped."""

import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]


def folder_for(folder: Path, *files: Path) -> Path:
    """A subfolder named after the files' content, so that other data is never given old results."""
    return folder / f"kept-{hashlib.sha256(b''.join(file.read_bytes() for file in files)).hexdigest()[:12]}"


def kept(folder: Path, name: str, compute: Callable[..., Mapping[str, Any]], *arguments: Any) -> Arrays:
    """The arrays of `compute(*arguments)`, which is called only if the folder has none of that name."""
    path = folder / f"{name}.npz"
    if not path.exists():
        print(f"Computing {name}", flush=True)
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{name}.partial.npz"
        np.savez(partial, **compute(*arguments))
        partial.replace(path)
    with np.load(path) as arrays:
        return dict(arrays)
