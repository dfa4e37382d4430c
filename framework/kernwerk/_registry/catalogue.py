"""Components described as plain data, and a cache of the built-in ones.

Importing a component loads torch. With the cache, a config is composed and checked without that, and a run
imports only the plugins that it uses.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import platformdirs

PROJECT = "kernwerk"
#: A kind is also the name of its Hydra config group.
KINDS = ("task", "data", "model", "loss", "kernel", "solver")
REQUIRED = "???"  # OmegaConf's mark for a value that the user must give


@dataclass(frozen=True)
class Setting:
    """A parameter of a component's constructor."""

    default: Any
    #: Set where the value is itself a component, or with `many` a list of them.
    kind: str | None = None
    many: bool = False
    #: What its annotation accepts, among "str", "float", "list", "dict", "None" and "other".
    types: list[str] = field(default_factory=list)
    #: The same for each key of a mapping that a dataclass describes, as in Annotated[dict, Keys].
    types_by_key: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    """A component, under its registered name."""

    kind: str
    name: str
    package: str
    description: str
    settings: dict[str, Setting]
    default_loss: str | None
    #: The class, or its import path.
    source: type | str

    @property
    def cls(self) -> type:
        return resolve_name(self.source) if isinstance(self.source, str) else self.source


def is_required(value: Any) -> bool:
    return isinstance(value, str) and value == REQUIRED


class Catalogue:
    """The cached entries of these modules. Any change to the source of their packages outdates it."""

    def __init__(self, modules: list[str]) -> None:
        specs = map(find_spec, sorted({module.partition(".")[0] for module in modules}))
        folders = [folder for spec in specs if spec for folder in spec.submodule_search_locations or ()]
        paths = (path for folder in folders for path in sorted(Path(folder).rglob("*.py")))
        sources = [path.read_bytes() for path in paths if path.is_file()]
        self._stamp = _digest([*map(os.fsencode, modules), *sources])
        self._name = _digest(map(os.fsencode, folders))  # Each installation has a file of its own.

    @property
    def _path(self) -> Path:
        """Raises a `RuntimeError` for a user who has no home folder."""
        return platformdirs.user_cache_path(PROJECT) / f"components-{self._name}.json"

    def read(self) -> list[Entry]:
        """No entries, if the file is missing, outdated or damaged."""
        with suppress(OSError, RuntimeError):
            checksum, _, content = self._path.read_bytes().partition(b"\n")
            if checksum == self._checksum(content):
                return [_entry(**each) for each in json.loads(content)]
        return []

    def write(self, entries: list[Entry]) -> None:
        paths = ({"source": f"{entry.cls.__module__}:{entry.cls.__qualname__}"} for entry in entries)
        content = json.dumps([asdict(entry) | path for entry, path in zip(entries, paths, strict=True)])
        with suppress(OSError, RuntimeError):  # Without it, commands only start more slowly.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(self._checksum(content.encode()) + b"\n" + content.encode())

    def _checksum(self, content: bytes) -> bytes:
        """It also shows a file that another process is still writing."""
        return _digest([self._stamp.encode(), content]).encode()


def _entry(settings: dict[str, dict[str, Any]], **fields: Any) -> Entry:
    return Entry(settings={key: Setting(**setting) for key, setting in settings.items()}, **fields)


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]
