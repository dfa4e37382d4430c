"""A new run in an old folder starts new logs, but a refused one leaves the earlier run its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from kernwerk._errors import KernwerkError
from kernwerk._runs.loggers.wandb_identity import ID_FILE

# By name, because with out=. the user's own files lie here too.
_LOGS = (
    ID_FILE,
    "csv/metrics.csv",
    "csv/hparams.yaml",
    "tensorboard/events.out.tfevents.*",
    "tensorboard/hparams.yaml",
)


@contextmanager
def replacing_earlier_logs(folder: Path, resume: bool) -> Iterator[None]:
    earlier, before = _logs(folder), _written(folder)
    with ExitStack() as stack:
        moved = {}
        if earlier and not resume:
            aside = Path(stack.enter_context(TemporaryDirectory(prefix=".earlier-logs-", dir=folder)))
            moved = {path: path.replace(aside / str(index)) for index, path in enumerate(earlier)}
        try:
            yield
        except KernwerkError:
            if earlier and _written(folder) == before:
                for path in _logs(folder) - earlier:
                    path.unlink()
                for path, kept in moved.items():
                    kept.replace(path)
            raise


def _logs(folder: Path) -> set[Path]:
    return {path for pattern in _LOGS for path in folder.glob(pattern)}


def _written(folder: Path) -> dict[Path, int]:
    return {path: path.stat().st_mtime_ns for path in folder.glob("[!.]*") if path.is_file()}
