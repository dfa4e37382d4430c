"""One checkpoint's way from a user's rows to inputs, scores, logits and intervals."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from keyword import iskeyword
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from kernwerk._arrays import as_plain, as_tensor, is_frame
from kernwerk._data.batches import ONE_TENSOR, BatchLayout
from kernwerk._data.dataset import is_own_data
from kernwerk._data.images import ImagePreprocessing, find_images
from kernwerk._data.lazy import LazySplit
from kernwerk._data.scaling import Scaler
from kernwerk._data.unlabelled import Unlabelled, is_list_of_items
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Inputs, Key, Shape, Split
from kernwerk._interfaces.model import Model, device_of, outputs_of, recording_features
from kernwerk._prediction.calibration import Calibration, LabelCalibration
from kernwerk._prediction.intervals import ErrorModel
from kernwerk._prediction.known import Router
from kernwerk._prediction.modules import (
    CorrectedModel,
    ScaledModel,
    StackedModel,
    relative_scaler,
    require_trust,
    restore_model,
)
from kernwerk._registry.configs import to_primitives
from kernwerk._storage.checkpoint import Checkpoint
from kernwerk._storage.upgrade import input_range, upgrade_model
from kernwerk._tables import Reading, numeric_columns
from kernwerk._tables.encoding import Encoding, encoding_from_dict, has_codes, levels_of
from kernwerk.utils import warn

if TYPE_CHECKING:
    import pandas as pd


#: Labelled rows give a regression's distribution if they are enough for intervals of this level.
USUAL_LEVEL = 0.9

_DTYPES = {"float32": torch.float32, "float64": torch.float64}

# New samples from the training distribution often exceed its range slightly, by up to this fraction.
_RANGE_MARGIN = 0.05
# Every forecast lies after the training dates, so only one this many times their span away is marked.
_DATE_MARGIN = 2


class Pipeline:
    """A checkpoint's model with its scaling, trend, corrections, offset and calibration, on tensors.

    Each `Predictor` has one. A row passes through these stages:

    - inputs: numbers in the data's own units, as `reader` encodes them;
    - outputs: what the model, its trend and its corrections give, standardised and in float64;
    - scores: the outputs plus the offset, in the targets' units;
    - logits: a classifier's scores after its calibration.

    Args:
        checkpoint: The stored model. Adapting replaces it, so whatever may change is read from it anew.
        model: A module to load the weights into, or a function that makes one; or None.
        trust: Whether to import and call the stored config's `_target_`s.
    """

    def __init__(self, checkpoint: Checkpoint, model: Any, trust: bool) -> None:
        self.checkpoint, self.trust = checkpoint, trust
        self.shape, self.dtype = Shape(**checkpoint["shape"]), _DTYPES[checkpoint["dtype"]]
        self.input_scaler = Scaler(**checkpoint["inputs"])
        self.target_scaler = Scaler(**checkpoint["targets"])
        encoding = encoding_from_dict(checkpoint["encoding"]) if checkpoint["encoding"] else None
        images = ImagePreprocessing(**checkpoint["images"]) if checkpoint["images"] else None
        stored = checkpoint.get("batch_layout")
        layout = BatchLayout.from_dict(stored) if stored else BatchLayout(forward=ONE_TENSOR)
        self.reader = RowReader(self.shape, encoding, images, trust, replace(layout, labelled=False))
        if "members" not in checkpoint:
            self.model = restore_model(checkpoint, self.dtype, model, trust)
        elif model is None:
            self.model = self._restore_stack()
        else:
            raise KernwerkError("This run holds a stack of several models. Load it without model=.")

    def _restore_stack(self) -> Model:
        modules = []
        for stored in self.checkpoint["members"]:
            member = Pipeline(upgrade_model(stored), None, self.trust)
            inputs = relative_scaler(member.input_scaler, self.input_scaler)
            targets = relative_scaler(member.target_scaler, self.target_scaler)
            model = member.corrected_model
            modules.append(
                ScaledModel(model, member.dtype, inputs, targets, member.offset, member.calibration)
            )
        return StackedModel(self.shape, modules, self.checkpoint["weights"])

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    @property
    def corrected_model(self) -> Model:
        trend, corrections = self.checkpoint.get("trend"), self.checkpoint.get("corrections", [])
        return CorrectedModel(self.model, trend, corrections) if trend or corrections else self.model

    @property
    def offset(self) -> Tensor:
        """(outputs,), in standardised units."""
        return self.checkpoint["offset"].to("cpu", torch.float64)

    @property
    def calibration(self) -> Calibration | None:
        entry = self.checkpoint.get("calibration")
        kind = LabelCalibration if self.shape.multilabel else Calibration
        return kind(entry["slopes"], entry["shift"]) if entry else None

    @property
    def router(self) -> Router:
        """What tells the rows for the checkpoint's second model, if it has one."""
        return Router.from_entry(self.checkpoint["known"])

    def standardise(self, inputs: Tensor) -> Tensor:
        return self.input_scaler.apply(inputs, self.dtype)

    def outputs(self, inputs: Tensor) -> Tensor:
        outputs = outputs_of(self.corrected_model, self.standardise(inputs), self.device).double()
        if not outputs.isfinite().all():
            raise KernwerkError("The model gave NaN or infinity. Check the rows for extreme values.")
        return outputs

    def scores(self, inputs: Tensor) -> Tensor:
        return self.outputs_to_scores(self.outputs(inputs))

    def logits(self, inputs: Tensor) -> Tensor:
        return self.scores_to_logits(self.scores(inputs))

    def outputs_to_scores(self, outputs: Tensor) -> Tensor:
        return self.target_scaler.undo(outputs.double() + self.offset)

    def scores_to_logits(self, scores: Tensor) -> Tensor:
        calibration = self.calibration
        return scores if calibration is None else calibration.logits(scores)

    def record_features(self) -> AbstractContextManager[list[Tensor]]:
        """Give a list, to which each forward pass of the model adds its (rows, features)."""
        if "members" in self.checkpoint:
            raise KernwerkError(
                "This run holds a stack of several models, so it has no single last layer to take features "
                "from."
            )
        return recording_features(self.model)

    def curves(self, inputs: Tensor, at: Any) -> Tensor:
        """(n, points): the scores at other coordinates, if the outputs are points on a curve."""
        matrix = self.model.interpolation(at).to("cpu", torch.float64)
        curves = (self.outputs(inputs) + self.offset) @ matrix
        return curves * self.target_scaler.scale[0] + self.target_scaler.mean[0]

    def outside_range(self, rows: Any) -> pd.DataFrame:
        """As `Predictor.outside_range` describes."""
        import pandas as pd

        if self.shape.columns is None:
            raise KernwerkError("This model takes images, and keeps no range of their values.")
        encoding = self.reader.encoding or Encoding(())
        column_ending_at = {span.stop - 1: name for name, span in encoding.spans.items()}
        dates = {place: column_ending_at[place] for place in encoding.times}
        inputs, (low, high) = self.reader.encode(rows), input_range(self.checkpoint)
        margin = _RANGE_MARGIN * (high - low)
        margin[list(dates)] = _DATE_MARGIN * (high - low)[list(dates)]
        outside = pd.DataFrame(((inputs < low - margin) | (inputs > high + margin)).numpy())
        outside.columns = [dates.get(place, name) for place, name in enumerate(self.shape.columns)]
        return outside.loc[:, outside.columns.isin(self.reader.columns)]

    def require_calibration(self) -> Calibration:
        """A classifier's calibration, with a warning if it may be too confident."""
        if not self.shape.has_probabilities:
            raise KernwerkError("This model predicts numbers, so it has no probabilities. Use predict.")
        if self.calibration is None:
            raise KernwerkError(
                "This checkpoint holds no calibration, so there are no probabilities. Repeat its training "
                "command with resume=true to add one."
            )
        if not self.checkpoint["calibration"]["trusted"]:
            warn(
                "The probabilities were calibrated on the training rows, and may be too confident. "
                + self._how_to_hold_out()
            )
        return self.calibration

    def _how_to_hold_out(self) -> str:
        if self.checkpoint["config"]["model"].get("own_steps") and self.checkpoint.get("batch_layout"):
            return "Train on a data module that has a val_dataloader."
        return "Train with solver.validation_fraction=0.2."

    def refuse_labels(self, what: str) -> None:
        if self.shape.multilabel:
            raise KernwerkError(f"This is a multi-label model, so it has no {what}. Use probabilities.")

    def require_regression(self) -> None:
        self.refuse_labels("intervals, quantiles or draws")
        if self.shape.classification:
            raise KernwerkError(
                "This model predicts classes, so it has no intervals, quantiles or draws. "
                "Use predict_set or probabilities."
            )

    def error_model(self, level: float) -> ErrorModel:
        """For intervals or sets up to this level: that of a new site's labelled rows, if they are enough."""
        self.refuse_labels("intervals or sets")
        trained, adapted = self.checkpoint.get("intervals"), self.checkpoint.get("adapted_intervals")
        if adapted is not None:
            errors = ErrorModel.from_state_dict(adapted)
            # A regression's levels all come from one distribution, or its quantiles could cross.
            by_level = self.shape.classification or adapted.get("by_level")
            if trained is None or errors.has_rows_for(level if by_level else USUAL_LEVEL):
                return errors
        if trained is None:
            raise KernwerkError(
                self.checkpoint.get("unmeasured")
                or "This checkpoint holds no calibration for intervals. Repeat its train command with "
                "resume=true to add one, or fit the model again."
            )
        if trained["rows"] == "train" and not self.shape.classification:
            warn(
                "The intervals were calibrated on the training rows, and may be too narrow. "
                + self._how_to_hold_out()
            )
        return ErrorModel.from_state_dict(trained)

    def to_module(self, probabilities: bool) -> nn.Module:
        """A copy of all stages up to the scores, or to the probabilities, as one module."""
        calibration = self.require_calibration() if probabilities else None
        if (
            not probabilities
            and self.shape.classification
            and self.calibration is not None
            and self.calibration.shift.any()
        ):
            warn(
                "This classifier's calibration shifts its classes, so the highest score is not always the "
                "class that predict gives. Use to_module(probabilities=True)."
            )
        scalers = self.input_scaler, self.target_scaler
        return ScaledModel(self.corrected_model, self.dtype, *scalers, self.offset, calibration)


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
    layout: BatchLayout

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self.shape.columns if self.encoding is None else self.encoding.columns

    @property
    def keywords(self) -> dict[str, Key]:
        """The keys of the model's `Inputs`, by the names that an exported model has for them."""
        found = {}
        for place, (key, _, _) in enumerate(self.shape.parts):
            name = str((self.layout.forward or ONE_TENSOR).name_of(key))
            # The name comes from the checkpoint, and goes into generated code.
            found[name if name.isidentifier() and not iskeyword(name) else f"input_{place}"] = key
        return found

    def read(self, path: str | Path, how: Mapping[str, Any], targets: Sequence[str] = ()) -> pd.DataFrame:
        """Read the model's columns and the `targets` as in training. Other columns stay as written."""
        from kernwerk._tables.files import read

        if self.columns is None:
            raise KernwerkError("This model takes images or arrays, not a table. Give predict an array.")
        encoding = self.encoding or Encoding(())
        options = Reading(**{**how, "missing": [how.get("missing"), *encoding.missing]})
        inputs = dict.fromkeys([*self.columns, *targets], ()) | levels_of(encoding)
        return read(path, options, encoding.categorical, encoding.habits, inputs)

    def map(self, function: Callable[[Tensor], Tensor], rows: Any) -> Tensor:
        """Apply a function of encoded inputs to anything that `predict` takes."""
        files = [] if self.images is None else _image_paths(rows)
        if self.images is not None and files:
            require_trust(self.images.transform, self.trust, "image transform")
            rows = self.images.split(files, torch.zeros(len(files), dtype=torch.long))

        def apply(inputs: Any) -> Tensor:
            return function(self.encode(inputs))

        if isinstance(rows, Split | LazySplit):
            return rows.map_inputs(apply)
        if not isinstance(rows, Sequence | Tensor):
            rows = as_plain(rows)
        if is_list_of_items(rows) if isinstance(rows, Sequence) else is_own_data(rows):
            rows = Unlabelled(rows)
        return rows.map_inputs(apply, self.layout) if isinstance(rows, Unlabelled) else apply(rows)

    def encode(self, rows: Any) -> Tensor:
        """(n, *shape.inputs) numbers in the data's own units, from a path, a frame or an array."""
        if isinstance(rows, str | os.PathLike):
            rows = self.read(os.fspath(rows), {})
        if isinstance(rows, EncodedRows):
            return rows.inputs
        if self.shape.parts:
            return self._encode_parts(rows)
        if isinstance(rows, Mapping) and self.shape.columns is None:
            rows = self.layout.pick(rows)[0]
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

    def _encode_parts(self, rows: Any) -> Any:
        """`Inputs` in training's dtypes, from a batch, or from one array if the model takes one."""
        parts, name = self.shape.parts, (self.layout.forward or ONE_TENSOR).name_of
        if isinstance(rows, Mapping) or (isinstance(rows, tuple | list) and len(parts) > 1):
            is_keyed = all(isinstance(key, str) for key in self.layout.inputs)
            layout = (
                replace(self.layout, inputs=()) if isinstance(rows, Mapping) and not is_keyed else self.layout
            )
            rows = layout.pick(rows)[0]
        tensors = rows.tensors if isinstance(rows, Inputs) else {parts[0][0]: as_tensor(rows)}
        is_unnamed = len(tensors) > 1 and all(isinstance(key, int) for key in tensors)
        given, inputs = {name(key): each.detach().cpu() for key, each in tensors.items()}, {}
        for key, dtype, sample in parts:
            value = given.get(name(key), torch.empty(()))
            value = value[:, None] if value.ndim == 1 and sample == (1,) else value
            if value.ndim != 1 + len(sample):
                shapes = (f"{name(k)} as ({', '.join(map(str, ('rows', *each)))})" for k, _, each in parts)
                raise KernwerkError(
                    f"This model takes {', '.join(shapes)}. Give a batch like those of training."
                )
            inputs[key] = cast = value.to(getattr(torch, dtype))
            if is_unnamed and cast.is_floating_point() and not value.is_floating_point():
                raise KernwerkError(
                    f"The input {name(key)} had floats in training, but its place in this tuple has whole "
                    "numbers, as an id has. Give the inputs in the order and the dtypes of training."
                )
            if not value.isfinite().all() or not (cast.is_floating_point() or (cast == value).all()):
                raise KernwerkError(
                    f"The input {name(key)} holds NaN, infinity, or values that are not {dtype}."
                )
        return Inputs(inputs)


def _image_paths(rows: Any) -> list[str]:
    """The image paths that `rows` stands for, or an empty list if it is not a path or paths."""
    if isinstance(rows, str | os.PathLike):
        return find_images(os.fspath(rows))
    rows = rows if isinstance(rows, Tensor) else as_plain(rows)
    listed = isinstance(rows, list | tuple) or getattr(rows, "ndim", None) == 1
    if listed and all(isinstance(row, str | os.PathLike) for row in rows):
        return [os.path.expanduser(row) for row in rows]
    return []


def describe_preprocessing(
    shape: Shape,
    inputs: Scaler,
    targets: Scaler,
    dtype: torch.dtype,
    images: ImagePreprocessing | None = None,
) -> dict[str, Any]:
    """The checkpoint's entries that `Predictor` rebuilds the preprocessing from."""
    return {
        "shape": asdict(shape),
        "inputs": asdict(inputs),
        "targets": asdict(targets),
        "dtype": str(dtype).removeprefix("torch."),
        "images": images and to_primitives(asdict(images)),
    }
