"""Lightning's CSV and TensorBoard loggers, each with one place in the run folder for all attempts."""

import csv
import os
from itertools import chain
from pathlib import Path
from typing import IO, Any

from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.loggers.csv_logs import ExperimentWriter

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.task import Result
from kernwerk._storage.writing import atomic_write
from kernwerk.utils import warn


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

    def save(self) -> None:
        """Write the new rows. Lightning would use the system's encoding, which may lack a name's letters."""
        if not self.metrics:
            return
        try:
            self._append(Path(self.metrics_file_path))
        except PermissionError:  # On Windows, a spreadsheet locks the file that it shows.
            warn(f"{self.metrics_file_path} lacks new rows for as long as another program has it open.")
        else:
            self.metrics = []

    def _append(self, path: Path) -> None:
        with _open_csv(path, "a+") as file:
            file.seek(0)
            header = next(csv.reader(file), [])
            columns = sorted({*header}.union(*self.metrics))
            if len(columns) == len(header):
                file.seek(0, os.SEEK_END)
                csv.DictWriter(file, header).writerows(self.metrics)
                return
        # A full disk must not cost the old rows. Both files are closed before the replace, as Windows needs.
        with atomic_write(path) as partial, _open_csv(path, "r") as old, _open_csv(partial, "w") as new:
            writer = csv.DictWriter(new, columns)
            writer.writeheader()
            writer.writerows(chain(csv.DictReader(old), self.metrics))


def _open_csv(path: Path, mode: str) -> IO[str]:
    return path.open(mode, encoding="utf-8", newline="")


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
