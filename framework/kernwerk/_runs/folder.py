"""The run folder: its file names, and writing that never leaves half a file."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from kernwerk._errors import KernwerkError

CONFIG = "config.yaml"
METRICS = "metrics.json"
CHECKPOINT = "model.ckpt"
REPORT = "report.html"


def refuse_if_taken(folder: Path, marks: list[str], reuse: bool) -> None:
    if not reuse and any((folder / name).exists() for name in marks):
        raise KernwerkError(
            f"{folder} already holds a run. Choose another out=, continue it with resume=true, "
            "or replace it with overwrite=true."
        )


@contextmanager
def claimed(folder: Path, reuse: bool) -> Iterator[None]:
    """Make the folder. If the run fails before it has written anything, no new folder stays behind."""
    if folder.exists() and not folder.is_dir():
        raise KernwerkError(f"out={folder} is a file. Name a folder.")
    refuse_if_taken(folder, [CONFIG, METRICS, CHECKPOINT, REPORT], reuse)
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for path in made:
                path.rmdir()
        raise


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once it is complete."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
