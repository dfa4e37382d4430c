"""From whatever `predict` takes to a model's encoded inputs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from kernwerk._arrays import as_plain, as_tensor, is_frame
from kernwerk._data.adapters import wrap_as_split
from kernwerk._data.image_files import find_images
from kernwerk._data.images import ImagePreprocessing
from kernwerk._data.lazy import LazySplit
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape, Split
from kernwerk._prediction.restoring import require_trust
from kernwerk._tables import Reading, numeric_columns
from kernwerk._tables.context import checked
from kernwerk._tables.encoding import Encoding, has_codes, levels_of

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class EncodedRows:
    """Rows that went through `RowReader.encode`, so that several calls need not repeat it."""

    inputs: Tensor
    #: What their groups' names say of them, as in `Router.by_name`.
    named: Tensor | None = None


@dataclass(frozen=True)
class RowReader:
    """Reads paths, frames, arrays and data sets as the training data was read."""

    shape: Shape
    encoding: Encoding | None
    images: ImagePreprocessing | None
    trust: bool

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self.shape.columns if self.encoding is None else self.encoding.columns

    def read(self, path: str | Path, how: Mapping[str, Any], targets: Sequence[str] = ()) -> pd.DataFrame:
        """Read the model's columns and the `targets` as in training. Other columns stay as written."""
        from kernwerk._tables.files import read

        if self.columns is None:
            raise KernwerkError("This model takes images or arrays, and no table. Give predict an array.")
        encoding = self.encoding or Encoding(())
        options = checked(Reading(**{**how, "missing": [how.get("missing"), *encoding.missing]}))
        inputs = dict.fromkeys([*self.columns, *targets], ()) | levels_of(encoding)
        return read(Path(path).expanduser(), options, encoding.categorical, encoding.habits, inputs)

    def map(self, function: Callable[[Tensor], Tensor], rows: Any) -> Tensor:
        """Apply a function of encoded inputs to anything that `predict` takes."""
        files = [] if self.images is None else _image_paths(rows)
        if self.images is not None and files:
            require_trust(self.images.transform, self.trust, "image transform")
            rows = self.images.split(files, torch.zeros(len(files), dtype=torch.long))
        if isinstance(rows, Split | LazySplit | Dataset | DataLoader):
            return wrap_as_split(rows).map_inputs(lambda inputs: function(self.encode(inputs)))
        return function(self.encode(rows))

    def encode(self, rows: Any) -> Tensor:
        """(n, *shape.inputs) numbers in the data's own units, from a path, a frame or an array."""
        if isinstance(rows, str | os.PathLike):
            rows = self.read(os.fspath(rows), {})
        if isinstance(rows, EncodedRows):
            return rows.inputs
        rows = rows.detach().cpu() if isinstance(rows, Tensor) else as_plain(rows)
        if is_frame(rows) and self.shape.columns is not None:
            return self.encoding.apply(rows) if self.encoding else numeric_columns(rows, self.shape.columns)
        if self.encoding and (has_codes(self.encoding) or self.columns != self.shape.columns):
            cells = np.asarray(as_plain(rows), object)
            if cells.shape[1:] == (len(self.encoding.columns),):  # The table's columns, yet to be encoded.
                import pandas as pd

                return self.encoding.apply(pd.DataFrame(cells, columns=self.columns))
        try:
            values = rows if isinstance(rows, Tensor) else as_tensor(rows).double()
        except KernwerkError as error:
            raise KernwerkError("The rows must be a DataFrame, or an array of numbers.") from error
        sample = self.shape.inputs
        squeezed = tuple(size for size in sample if size != 1)
        if values.ndim == 0 or values.shape[1:] not in (sample, (self.shape.n_features,), squeezed):
            expected = ", ".join(map(str, ("rows", *sample)))
            raise KernwerkError(f"The rows have shape {tuple(values.shape)}, but must have ({expected}).")
        if not values.isfinite().all():
            raise KernwerkError("The rows hold NaN or infinity, or masked cells. Fill or remove those rows.")
        return values.reshape(len(values), *sample)


def _image_paths(rows: Any) -> list[str]:
    """The image paths that `rows` stands for, or an empty list if it is not a path or paths."""
    if isinstance(rows, str | os.PathLike):
        return find_images(os.fspath(rows))
    rows = rows if isinstance(rows, Tensor) else as_plain(rows)
    listed = isinstance(rows, list | tuple) or getattr(rows, "ndim", None) == 1
    if listed and all(isinstance(row, str | os.PathLike) for row in rows):
        return [os.path.expanduser(row) for row in rows]
    return []
