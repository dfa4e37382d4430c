"""From a path to a stream of bytes, and from that to a stream of text."""

import io
import os
import re
import unicodedata
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from charset_normalizer import from_bytes
from xopen import xopen

from kernwerk._errors import KernwerkError, suggestion
from kernwerk._tables.context import Context, listing

ZIP = b"PK\x03\x04"
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods")
_UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]


def find_file(path: Path) -> Path:
    if path.is_dir():
        raise KernwerkError(f"{path} is a folder. Name a file in it.")
    # A keyboard and a file system may spell the same accent differently.
    for spelling in (path, *(Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))):
        if spelling.is_file():
            return spelling
    near = suggestion(path.name, [file.name for file in path.parent.glob("*") if file.is_file()])
    raise KernwerkError(f"There is no file {path}. {near if near.startswith('Did') else 'Check the path.'}")


def starts_with(file: BinaryIO, *signatures: bytes) -> bool:
    start = file.read(8)
    file.seek(0)
    return start.startswith(signatures)


def unpack(file: BinaryIO, context: Context) -> BinaryIO:
    """The file itself, or what is packed in it."""
    context.check_size(os.fstat(file.fileno()).st_size)
    try:
        # xopen gets the file without its name, so that the content decides the format.
        with open(file.fileno(), "rb", closefd=False) as nameless:
            if (stream := xopen(nameless, "rb", threads=0)) is not nameless:
                data = stream.read(context.max_size + 1)
                context.check_size(len(data))
                file = io.BytesIO(data)
        file.seek(0)
        if starts_with(file, ZIP):
            archive = zipfile.ZipFile(file)
            context.check_size(sum(member.file_size for member in archive.infolist()))
            if _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
                return io.BytesIO(archive.read(_only_table(archive)))
            file.seek(0)
        return file
    except (KernwerkError, MemoryError):
        raise
    except Exception as error:  # Each codec has an error of its own.
        raise KernwerkError(f"could not be unpacked: {error}. Save or download it again.") from error


def _only_table(archive: zipfile.ZipFile) -> str:
    names = [name for name in archive.namelist() if not re.search(r"/$|(^|/)\.[^/]*$", name)]
    names = [name for name in names if name.lower().endswith(_TABLE_SUFFIXES)] or names
    if len(names) != 1:
        raise KernwerkError(f"is an archive of {listing(names) or 'no file'}. Unpack it, and name one table.")
    return names[0]


@contextmanager
def open_text(file: BinaryIO, context: Context) -> Iterator[TextIO]:
    """The training file's encoding takes the place of cp1252."""
    given, usual = context.options.encoding, context.record.encoding or "cp1252"
    try:
        with io.TextIOWrapper(file, given or _detect_encoding(file.read(), usual, context)) as text:
            yield text
    except KernwerkError as error:  # Under a wrong encoding, any step may be the one that fails.
        if text.encoding in (given, "utf_8"):
            raise
        advice = f"It was read as {text.encoding}. If that is wrong, set data.encoding."
        raise KernwerkError(f"{error} {advice}") from error
    except UnicodeError as error:
        raise KernwerkError(
            f"is not a table in {given or 'Unicode or ' + usual} text. Set data.encoding, or save it as CSV "
            "in UTF-8."
        ) from error


def _detect_encoding(data: bytes, usual: str, context: Context) -> str:
    found = from_bytes(data, cp_isolation=[*_UNICODE, usual], threshold=100)
    # The library ranks by how much a text looks like prose, and so takes the − or ° of UTF-8 for cp1252.
    best = max(found, key=lambda each: each.encoding == "utf_8" and not data.isascii(), default=None)
    if best is None:
        raise UnicodeError
    if best.encoding == "cp1252":  # Nearly any bytes are valid in it.
        context.warnings.append(
            "The encoding is taken to be cp1252. Set data.encoding=cp1252 to confirm that, or if letters "
            "look wrong, set it to another such as cp1250, cp1251, gbk or shift_jis."
        )
    return best.encoding
