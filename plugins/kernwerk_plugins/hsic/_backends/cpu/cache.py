"""Numba's cache on disk, made safe to damage. Numba itself runs whatever bytes it finds there."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba.core.caching import FunctionCache
from numba.core.serialize import dumps


def cache_on_disk(dispatcher: Any) -> Any:
    """Do what `cache=True` does, with checked files. Numba has no public hook for that."""
    with suppress(RuntimeError):  # No folder is writable.
        dispatcher._cache = _Cache(dispatcher.py_func)
    return dispatcher


class _Cache(FunctionCache):
    """A failure only costs a compilation. Unpickling damaged bytes can raise any exception."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            with suppress(OSError):
                self.flush()  # Saving reads the index, which may be the damaged file.
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, result)


class _CheckedFiles:
    """An entry carries a checksum, and its key: after a failed write, the index can name another's file."""

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def save(self, key: Any, data: Any) -> None:
        payload = dumps((key, data))
        self._files.save(key, (zlib.crc32(payload), payload))

    def load(self, key: Any) -> Any:
        if (entry := self._files.load(key)) is None or entry[0] != zlib.crc32(entry[1]):
            return None
        stored_key, data = pickle.loads(entry[1])
        return data if stored_key == key else None
