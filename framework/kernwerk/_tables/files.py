"""Finding a table's file, unpacking it, and refusing one that would not fit in memory."""

import bz2
import gzip
import lzma
import os
import unicodedata
import zipfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Literal

from kernwerk._distributed.memory import total_memory
from kernwerk._errors import KernwerkError, suggestion
from kernwerk._tables.messages import listing

_PACKED: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh91AY": bz2.open, b"\xfd7zXZ": lzma.open}
_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods")
_BLOCK = 1 << 20


def open_table(path: Path, stack: ExitStack) -> tuple[IO[bytes], Literal["text", "parquet", "workbook"]]:
    """The decompressed file and its format, which is detected from the content, not the suffix."""
    file: IO[bytes] = stack.enter_context(_existing(path).open("rb"))
    check_size(os.fstat(file.fileno()).st_size, path)
    try:
        if opener := next((o for magic, o in _PACKED.items() if _starts(file, magic)), None):
            file = _unpacked(opener(file), path, stack)
        if _starts(file, b"PK\x03\x04") and not _is_workbook(file, path):
            archive = zipfile.ZipFile(file)
            member = _only_table(archive, path)
            check_size(member.file_size, path)
            file = _unpacked(archive.open(member), path, stack)
        if _starts(file, b"\xd0\xcf\x11\xe0") or (_starts(file, b"PK\x03\x04") and _is_workbook(file, path)):
            file.seek(0)
            return file, "workbook"
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise KernwerkError(f"{path} could not be unpacked: {error}. Save or download it again.") from error
    return file, "parquet" if _starts(file, b"PAR1\x15") else "text"


def check_size(size: int, path: Path) -> None:
    limit = total_memory() // 4
    if size > limit:
        raise KernwerkError(
            f"{path} holds more than {limit / 1e9:.1f} GB, a quarter of this machine's memory. "
            "Save fewer rows or columns, or use a larger machine."
        )


def _existing(path: Path) -> Path:
    if path.is_dir():
        raise KernwerkError(f"{path} is a folder. Name a file in it.")
    # A keyboard and a file system may spell the same accent differently.
    for variant in (path, *(Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))):
        if variant.is_file():
            return variant
    near = suggestion(path.name, [file.name for file in path.parent.glob("*") if file.is_file()])
    raise KernwerkError(f"There is no file {path}. {near if near.startswith('Did') else 'Check the path.'}")


def _starts(file: IO[bytes], magic: bytes) -> bool:
    file.seek(0)
    found = file.read(len(magic))
    file.seek(0)
    return found == magic


def _unpacked(packed: IO[bytes], path: Path, stack: ExitStack) -> IO[bytes]:
    copy = stack.enter_context(TemporaryFile())  # noqa: SIM115
    while block := packed.read(_BLOCK):
        copy.write(block)
        check_size(copy.tell(), path)
    return copy


def _is_workbook(file: IO[bytes], path: Path) -> bool:
    archive = zipfile.ZipFile(file)
    if _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
        return False
    check_size(sum(member.file_size for member in archive.infolist()), path)
    return True


def _only_table(archive: zipfile.ZipFile, path: Path) -> zipfile.ZipInfo:
    members = [m for m in archive.infolist() if not m.is_dir() and not Path(m.filename).name.startswith(".")]
    members = [m for m in members if m.filename.lower().endswith(_TABLE_SUFFIXES)] or members
    if len(members) != 1:
        names = listing([member.filename for member in members]) or "no file"
        raise KernwerkError(f"{path} is an archive of {names}. Unpack it, and name one table.")
    return members[0]
