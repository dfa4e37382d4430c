"""Lightning's CSV and TensorBoard loggers, each with one place in the run folder for all attempts."""

import csv
from contextlib import suppress
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.loggers.csv_logs import ExperimentWriter

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Result
from kernwerk._storage.writing import atomic_write


class RunCSVLogger(CSVLogger):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, name="csv", version="")

    @property
    def experiment(self) -> Any:
        if self._experiment is None:
            self._experiment = _AppendingWriter(self.log_dir)
        return self._experiment


class _AppendingWriter(ExperimentWriter):
    def _check_log_dir_exists(self) -> None:
        """Keep the existing rows, which Lightning's writer would delete here."""
        with suppress(FileNotFoundError), self._fs.open(self.metrics_file_path, "r", newline="") as file:
            self.metrics_keys = next(csv.reader(file), [])

    def _rewrite_with_new_header(self, fieldnames: list[str]) -> None:
        """Atomically. Lightning's writer empties the file first, so a full disk would cost its rows."""
        path = Path(self.metrics_file_path)
        with (
            path.open(newline="") as old,
            atomic_write(path) as partial,
            partial.open("w", newline="") as new,
        ):
            writer = csv.DictWriter(new, fieldnames)
            writer.writeheader()
            writer.writerows(csv.DictReader(old))


class RunTensorBoardLogger(TensorBoardLogger):
    def __init__(self, folder: Path) -> None:
        try:
            super().__init__(folder, name="tensorboard", version="", default_hp_metric=False)
        except ModuleNotFoundError:
            raise KernwerkError(
                "logger=tensorboard needs TensorBoard. Install it with `pip install tensorboard`."
            ) from None

    def log_task_result(self, result: Result, step: int) -> None:
        # TensorBoard's HPARAMS page needs them together.
        self.log_hyperparams(dict(self.hparams), result.metrics, step)
