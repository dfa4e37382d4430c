"""The checkpoint file. It holds tensors and primitives only, so that loading it runs no code from it."""

import zipfile
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch
from torch import Tensor, nn

from kernwerk._errors import KernwerkError
from kernwerk._storage.folder import CHECKPOINT
from kernwerk._storage.writing import atomic_write, when_closed

FORMAT_VERSION = 4
_PLAIN = (bool, int, float, str, bytes, Tensor, nn.Parameter, torch.Size, torch.dtype, torch.device)
_ZIP_FOLDER_FLAG = 0x10
_BLOCK_BYTES = 2**20


class ScalerEntry(TypedDict):
    """The fields of a `Scaler`."""

    mean: Tensor
    scale: Tensor


class CalibrationEntry(TypedDict):
    """The fields of a classifier's `Calibration`, and where they come from."""

    slopes: Tensor
    shift: Tensor
    #: The kind of rows that they were fitted on.
    rows: str
    #: False if the model may have overfitted those rows.
    trusted: bool


class KnownEntry(TypedDict):
    """The second model, for further rows of the training subjects or period, and what recognises those."""

    member: "Checkpoint"
    #: The state of a `KnownRows`.
    recogniser: dict[str, Tensor] | None
    #: The column of the groups' names, and the hashes of the training groups' names.
    column: str | None
    names: Tensor | None


class AdaptationEntry(TypedDict):
    """The number of labelled rows, and a regression's (outputs,) mean squared errors, standardised."""

    rows: int
    error_before: NotRequired[Tensor]
    error_after: NotRequired[Tensor]


class StepEntry(TypedDict):
    """How a module's own `predict_step` is called."""

    #: The `form_of` the batch that it takes.
    batch: Any
    #: The keys that lead to the prediction in its result.
    item: tuple[str | int, ...]


class Checkpoint(TypedDict):
    """The entries that predicting needs. `upgrade_model` makes this from a file of any format.

    A run's file is a Lightning checkpoint too. Lightning's keys hold the last model, the loss and the
    optimiser, and `Predictor.save` after `fit` leaves them out. A run also adds these:

    - `training`: the position, solver state, random streams and history, for resuming.
    - `fingerprint`: a hash of the training set, which prevents resuming on other data.
    - `finished`: false during training, and taken as true if absent.
    - `began_before_format_4`: whether a resumed run keeps the split and encoding of an earlier format.
    - `cannot_predict`: why `load` refuses a module with its own steps. The entries below are then absent.
    """

    format_version: int
    config: dict[str, Any]
    #: The distributions that the model's components come from.
    packages: list[str]
    #: The fields of a `Shape`, an `Encoding` and an `ImagePreprocessing`.
    shape: dict[str, Any]
    encoding: dict[str, Any] | None
    images: dict[str, Any] | None
    #: The columns in which `adapt` looks for the targets.
    target_columns: tuple[str, ...]
    #: The fields of a `BatchLayout`, for data of the user's own.
    batch_layout: NotRequired[dict[str, Any] | None]
    predict_step: NotRequired[StepEntry | None]
    #: Why that step's predictions have no metrics and no intervals.
    unmeasured: NotRequired[str | None]
    dtype: str
    #: What standardises the inputs and the targets.
    inputs: ScalerEntry
    targets: ScalerEntry
    #: (2, columns): the least and the greatest value of each input. None without named columns.
    range: Tensor | None
    #: The `state_dict` of the best model.
    model: dict[str, Tensor]
    #: The offset, and the model's mean on the training set. Both are (outputs,), in standardised units.
    offset: Tensor
    mean_output: Tensor
    #: The `solver/` metrics.
    solver_figures: NotRequired[dict[str, float]]
    #: The state of a `Trend`.
    trend: NotRequired[dict[str, Tensor] | None]
    calibration: NotRequired[CalibrationEntry]
    #: Made-up points that are distributed like a classifier's outputs, for `set_target_mean` without rows.
    output_sample: NotRequired[Tensor]
    #: The state of an `IntervalCalibration`, and as `rows` the kind of rows that it was fitted on.
    intervals: NotRequired[dict[str, Any]]
    known: NotRequired[KnownEntry]
    #: After `adapt`: the state of each `Correction`, and the intervals from the labelled rows.
    corrections: NotRequired[list[dict[str, Tensor]]]
    adapted_intervals: NotRequired[dict[str, Any]]
    adaptation: NotRequired[AdaptationEntry]
    #: For a stack, whose `model` is empty: each member's checkpoint and weight.
    members: NotRequired[list["Checkpoint"]]
    weights: NotRequired[Tensor]


def write_checkpoint(path: Path, content: Mapping[str, Any], outdated: Iterable[str] = ()) -> None:
    """Write the file. The `outdated` files beside it go once it is written, just before it gets its name."""
    with atomic_write(path) as partial:
        with partial.open("wb") as file:
            torch.save(dict(content), file)
        for old in filter(Path.exists, map(path.with_name, outdated)):
            when_closed(old, old.unlink)


def is_plain(value: Any) -> bool:
    """Whether a checkpoint that holds this would load."""
    if type(value) in (dict, OrderedDict, Counter):
        return all(map(is_plain, (*value, *value.values())))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    return value is None or type(value) in _PLAIN


def read_checkpoint(path: Path) -> dict[str, Any]:
    """Read a checkpoint file, or that of a run folder, in the format in which it was stored."""
    file = path / CHECKPOINT if path.is_dir() else path
    if not file.is_file():
        raise KernwerkError(
            f"There is no checkpoint at {file}. Give the folder of a training run, or of one job of a sweep."
        )
    try:
        content = read_tensors(file)
    except KernwerkError as error:
        raise KernwerkError(
            f"{file} is damaged, or is not a Kernwerk checkpoint. Copy it again, or train again."
        ) from error
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise KernwerkError(f"{file} is not a Kernwerk checkpoint.")
    if content["format_version"] > FORMAT_VERSION:
        raise KernwerkError(f"{file} has format {content['format_version']}. Upgrade Kernwerk to open it.")
    return content


def read_tensors(path: str | Path) -> Any:
    """Read a file of `torch.save` onto the CPU. Its checksums are verified, which `torch.load` does not do.

    Raises:
        KernwerkError: If the file is damaged, or holds more than tensors and primitives.
    """
    with Path(path).expanduser().open("rb") as file:  # Once, since a run may replace it meanwhile.
        try:
            if zipfile.is_zipfile(file):  # Before torch 1.6, files had no checksums.
                _verify(zipfile.ZipFile(file))
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # torch raises half a dozen types at a damaged file.
            raise KernwerkError(
                f"{path} is damaged, or holds more than tensors. Copy it again from its source."
            ) from error


def _verify(archive: zipfile.ZipFile) -> None:
    for entry in archive.infolist():
        # torch would leave such an entry's tensor unfilled.
        if entry.external_attr & _ZIP_FOLDER_FLAG and entry.file_size:
            raise zipfile.BadZipFile(f"{entry.filename} is marked as a folder")
        if entry.CRC:  # torch can be told to write none.
            with archive.open(entry) as member:
                while member.read(_BLOCK_BYTES):  # The last read compares the checksum.
                    pass
