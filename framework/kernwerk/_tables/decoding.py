"""From bytes to text."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
#: Where the zero bytes lie in four bytes of Latin text.
_ZEROS = {"0111": "utf-32-le", "1110": "utf-32-be", "0101": "utf-16-le", "1010": "utf-16-be"}
_HEAD = 1 << 16

#: An error handler that reads stray bytes as Windows writes them in Western Europe and America.
WESTERN = "kernwerk.western"


def _as_western(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    stray = error.object[error.start : error.start + 1]
    return stray.decode("cp1252", "ignore") or stray.decode("latin-1"), error.start + 1


codecs.register_error(WESTERN, _as_western)


def unicode_encoding(file: IO[bytes]) -> str:
    head = _head(file)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    zeros = "".join(str(int(head[i::4].count(0) > len(head) / 8)) for i in range(4))
    return _ZEROS.get(zeros, "utf-8")


def legacy_encoding(file: IO[bytes]) -> str:
    """For a file that is not valid UTF-8. One that is UTF-8 in the main keeps its accents."""
    text = _head(file).decode("utf-8", "replace")
    stray = text.count("\ufffd")
    return "utf-8" if len(re.findall(r"[^\0-\x7f]", text)) > 2 * stray else "cp1252"


@contextmanager
def as_text(file: IO[bytes], encoding: str, errors: str) -> Iterator[IO[str]]:
    """The file from its start, with every kind of line end as a newline."""
    file.seek(0)
    text = io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf-8" else encoding, errors)
    try:
        yield text
    finally:
        text.detach()


def _head(file: IO[bytes]) -> bytes:
    file.seek(0)
    return file.read(_HEAD)
