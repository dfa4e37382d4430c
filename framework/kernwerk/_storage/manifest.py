"""The list of the files that runs have written to a folder. All others there are the user's."""

import glob
import hashlib
import json
import os
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from kernwerk._errors import KernwerkError
from kernwerk._storage.folder import CHECKPOINT, LOCK
from kernwerk._storage.writing import write_text

_ANY_ENTRY = ["*"]


@dataclass(frozen=True)
class Manifest:
    """The content of a manifest file, whose keys are these fields. Names are relative to its folder."""

    #: The SHA-256 of each file.
    files: dict[str, str] = field(default_factory=dict)
    #: The glob patterns that a job is writing to. They remain if it is killed.
    writing: list[str] = field(default_factory=list)
    #: Other entries of the folder that appeared during a job, which may be its plugins' or the user's.
    #: While a job may be writing to any name, this is `["*"]`.
    undeclared: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, file: Path) -> Self | None:
        try:
            manifest = cls(**json.loads(file.read_text("utf-8")))
        except (FileNotFoundError, ValueError, TypeError):
            return None
        if manifest.undeclared == _ANY_ENTRY:  # The job was killed before it could list them.
            declared = [*manifest.writing, *manifest.files, file.name, LOCK]
            return replace(manifest, undeclared=undeclared_entries(os.listdir(file.parent), declared))
        return manifest

    def write(self, file: Path) -> None:
        if self.files or self.writing or self.undeclared:
            write_text(file, json.dumps(asdict(self), indent=2) + "\n")
        else:
            file.unlink(missing_ok=True)

    def find_unchanged(self, folder: Path) -> set[str]:
        """The files that are still as a run left them."""
        found = hash_files(folder, find_files(folder, map(glob.escape, self.files)))
        return {name for name, _ in found.items() & self.files.items()} | find_files(folder, self.writing)


def find_files(folder: Path, patterns: Iterable[str]) -> set[str]:
    """The files and links in the folder that match any of the glob patterns."""
    # Not Path.glob, which misses a name in another case where the file system ignores case.
    found = [
        Path(name)
        for pattern in patterns
        for name in glob.glob(pattern, root_dir=folder, recursive=True, include_hidden=True)
    ]
    inside = [name for name in found if not name.anchor and os.pardir not in name.parts]
    return {name.as_posix() for name in inside if not is_folder(folder / name)}


def is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def hash_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    found = {}
    for name in sorted(names):
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def inputs_among(folder: Path, names: Iterable[str], config: dict[str, Any]) -> set[str]:
    """Those of the folder's files that the config names, by any path."""
    inputs = list(_files_in({key: value for key, value in config.items() if key != "logger"}))
    return {name for name in names if (folder / name).exists() and any(map((folder / name).samefile, inputs))}


def _files_in(value: Any, key: object = None) -> Iterator[str]:
    if isinstance(value, dict | list):
        for inner, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _files_in(item, inner)
    elif isinstance(value, str):
        path = os.path.expanduser(value)
        # A run folder stands for its checkpoint. Under other keys, a column may just be named like `out`.
        yield from filter(
            os.path.isfile, [path, os.path.join(path, CHECKPOINT)] if key == "weights" else [path]
        )


def refuse_to_replace(folder: Path, names: set[str], own: set[str], config: dict[str, Any]) -> None:
    """Check that the files which a job would replace are all `own`, and that it reads none of them."""
    inputs, foreign = inputs_among(folder, names, config), names - own
    if inputs:
        raise KernwerkError(
            f"{folder / min(inputs)} is an input of this run, which would replace it. Choose another out=."
        )
    if foreign:
        raise KernwerkError(
            f"This run would replace {folder / min(foreign)}, which no run wrote or which has changed since. "
            "Move it away, or choose another out=."
        )


def undeclared_entries(entries: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Those of a folder's entries that none of the patterns starts with."""
    return sorted({*entries} - {pattern.partition("/")[0] for pattern in patterns})


@contextmanager
def record_writes(
    file: Path, patterns: Sequence[str], own: Collection[str], writes_others: bool = False
) -> Iterator[None]:
    """List in the manifest `file` what is `own` already, and what the block writes to the patterns.

    With `writes_others`, the block may also write files that match no pattern.
    """
    folder, earlier = file.parent, (Manifest.read(file) or Manifest()).undeclared
    foreign = find_files(folder, patterns).difference(own)
    writing = [pattern for pattern in patterns if not find_files(folder, [pattern]) & foreign]
    kept = hash_files(folder, {*own} - find_files(folder, writing))
    Manifest(kept, writing, _ANY_ENTRY if writes_others else earlier).write(file)
    before = {*os.listdir(folder)}
    try:
        yield
    finally:
        with suppress(OSError):  # The patterns remain, as after a kill.
            written = kept | hash_files(folder, find_files(folder, patterns) - foreign)
            appeared = {*os.listdir(folder)} - before
            Manifest(written, [], undeclared_entries([*earlier, *appeared], [*patterns, *written])).write(
                file
            )
