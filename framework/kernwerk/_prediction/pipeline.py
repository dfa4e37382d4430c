"""One checkpoint's way from encoded inputs to scores, logits and intervals."""

from typing import Any

import torch
from torch import Tensor, nn

from kernwerk._data.images import ImagePreprocessing
from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.outputs import device_of, outputs_of
from kernwerk._prediction.calibration import Calibration
from kernwerk._prediction.composite import CorrectedModel, StackedModel, relative_scaler
from kernwerk._prediction.export import ScaledModel
from kernwerk._prediction.intervals import ErrorModel
from kernwerk._prediction.known import Router
from kernwerk._prediction.preprocessing import DTYPES
from kernwerk._prediction.restoring import restore_model
from kernwerk._prediction.rows import RowReader
from kernwerk._storage.checkpoint import Checkpoint
from kernwerk._storage.upgrade import upgrade_model
from kernwerk._tables.encoding import encoding_from_dict
from kernwerk.utils import warn

#: Labelled rows give a regression's distribution if they are enough for intervals of this level.
USUAL_LEVEL = 0.9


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
        self.shape, self.dtype = Shape(**checkpoint["shape"]), DTYPES[checkpoint["dtype"]]
        self.input_scaler = Scaler(**checkpoint["inputs"])
        self.target_scaler = Scaler(**checkpoint["targets"])
        encoding = encoding_from_dict(checkpoint["encoding"]) if checkpoint["encoding"] else None
        images = ImagePreprocessing(**checkpoint["images"]) if checkpoint["images"] else None
        self.reader = RowReader(self.shape, encoding, images, trust)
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
        return Calibration(entry["slopes"], entry["shift"]) if entry else None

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

    def curves(self, inputs: Tensor, at: Any) -> Tensor:
        """(n, points): the scores at other coordinates, if the outputs are points on a curve."""
        matrix = self.model.interpolation(at).to("cpu", torch.float64)
        curves = (self.outputs(inputs) + self.offset) @ matrix
        return curves * self.target_scaler.scale[0] + self.target_scaler.mean[0]

    def require_calibration(self) -> Calibration:
        """A classifier's calibration, with a warning if it may be too confident."""
        if not self.shape.classification:
            raise KernwerkError("This model predicts numbers, so it has no probabilities. Use predict.")
        if self.calibration is None:
            raise KernwerkError(
                "This checkpoint holds no calibration, so there are no probabilities. Repeat its training "
                "command with resume=true to add one."
            )
        if not self.checkpoint["calibration"]["trusted"]:
            warn(
                "The probabilities were calibrated on the training rows, and may be too confident. "
                "Train with solver.validation_fraction=0.2."
            )
        return self.calibration

    def require_regression(self) -> None:
        if self.shape.classification:
            raise KernwerkError(
                "This model predicts classes, so it has no intervals, quantiles or draws. "
                "Use predict_set or probabilities."
            )

    def error_model(self, level: float) -> ErrorModel:
        """For intervals or sets up to this level: that of a new site's labelled rows, if they are enough."""
        trained, adapted = self.checkpoint.get("intervals"), self.checkpoint.get("adapted_intervals")
        if adapted is not None:
            errors = ErrorModel.from_state_dict(adapted)
            # A regression's levels all come from one distribution, or its quantiles could cross.
            by_level = self.shape.classification or adapted.get("by_level")
            if trained is None or errors.has_rows_for(level if by_level else USUAL_LEVEL):
                return errors
        if trained is None:
            raise KernwerkError(
                "This checkpoint holds no calibration for intervals. Repeat its train command with "
                "resume=true to add one, or fit the model again."
            )
        if trained["rows"] == "train" and not self.shape.classification:
            warn(
                "The intervals were calibrated on the training rows, and may be too narrow. "
                "Train with solver.validation_fraction=0.2."
            )
        return ErrorModel.from_state_dict(trained)

    def to_module(self, probabilities: bool) -> nn.Module:
        """A copy of all stages up to the scores, or to the probabilities, as one module."""
        calibration = self.require_calibration() if probabilities else None
        if not probabilities and self.calibration is not None and self.calibration.shift.any():
            warn(
                "This classifier's calibration shifts its classes, so the highest score is not always the "
                "class that predict gives. Use to_module(probabilities=True)."
            )
        scalers = self.input_scaler, self.target_scaler
        return ScaledModel(self.corrected_model, self.dtype, *scalers, self.offset, calibration)
