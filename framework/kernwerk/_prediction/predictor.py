"""A trained model with its preprocessing: what `load` returns."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from kernwerk._arrays import as_plain, as_tensor, is_frame, pair_rows
from kernwerk._data.images import ImagePreprocessing
from kernwerk._data.scaling import Scaler
from kernwerk._distributed.devices import check_device
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.outputs import device_of, outputs_of
from kernwerk._prediction.adaptation import (
    USUAL_LEVEL,
    LabelledRows,
    adapted_classifier,
    adapted_regression,
    calibrated,
    moved_intervals,
    stored_intervals,
)
from kernwerk._prediction.calibration import Calibration
from kernwerk._prediction.composite import CorrectedModel, StackedModel, relative_to, stacked_checkpoint
from kernwerk._prediction.export import ScaledModel
from kernwerk._prediction.intervals import (
    IntervalCalibration,
    check_level,
    checked_levels,
    generator_of,
    widest,
)
from kernwerk._prediction.known import KnownRows, RoutedModel, Router
from kernwerk._prediction.labels import by_output, encoded_targets, with_own_targets
from kernwerk._prediction.offset import Offset
from kernwerk._prediction.preprocessing import DTYPES, is_outside_range
from kernwerk._prediction.restoring import restored_model
from kernwerk._prediction.rows import EncodedRows, RowReader
from kernwerk._storage.checkpoint import write_checkpoint
from kernwerk._storage.folder import CHECKPOINT
from kernwerk._tables.encoding import Encoding, encoding_from_dict

if TYPE_CHECKING:
    import pandas as pd


class Predictor:
    """A trained model with its preprocessing, which predicts in the data's original units and labels.

    `load` and `fit` return one.

    Args:
        checkpoint: The content of a checkpoint file.
        device: Where to predict, as in `load`.
        trust: Whether to import and call the stored config's `_target_`s, which can run any code.
        model: A module to load the weights into, or a function that makes one, as in `load`.

    Attributes:
        model: The bare module, which works in standardised units.
        config: The run's config.
        shape: The shape of an input, and the names of the columns and outputs.
        encoding: How a table's columns become the inputs, or None if they are used as they are.
        images: How image files become the inputs, or None if the run read none.
        solver_figures: The solver's metrics, which the run stores as `solver/NAME`.
        known: If the training rows depend on each other, the predictor to which further rows of the same
            subjects or period are passed; else None. `adapt`, `calibrate` and `set_target_mean` drop it.
    """

    images: ImagePreprocessing | None = None  # Pickles of earlier releases lack these.
    _trust = False
    known: Predictor | None = None

    def __init__(
        self,
        checkpoint: dict[str, Any],
        *,
        device: str | torch.device | None = None,
        trust: bool = False,
        model: nn.Module | Callable[..., nn.Module] | None = None,
    ) -> None:
        place = None if device is None else check_device(device)
        self._checkpoint, self._trust = checkpoint, trust
        self.config: dict[str, Any] = checkpoint["config"]
        self.shape = Shape(**checkpoint["shape"])
        self.encoding: Encoding | None = checkpoint.get("encoding") and encoding_from_dict(
            checkpoint["encoding"]
        )
        self.images = ImagePreprocessing(**checkpoint["images"]) if checkpoint.get("images") else None
        self.solver_figures: dict[str, float] = checkpoint.get("solver_figures", {})
        calibration = checkpoint.get("calibration")
        self._calibration = calibration and Calibration(calibration["slopes"], calibration["shift"])
        self._dtype = DTYPES[checkpoint["dtype"]]
        self._inputs, self._targets = Scaler(**checkpoint["inputs"]), Scaler(**checkpoint["targets"])
        self._offset = Offset(self.shape.n_outputs)
        self._offset.value.copy_(checkpoint["offset"])
        if "known" in checkpoint:
            twin = deepcopy(model) if isinstance(model, nn.Module) else model
            self.known = Predictor(checkpoint["known"]["member"], device=device, trust=trust, model=twin)
        if "members" in checkpoint:
            self.model: Model = self._stacked_model(model).to(place)
        else:
            self.model = restored_model(checkpoint, self._dtype, model, trust).to(place)
        if not isinstance(model, nn.Module):  # The caller's own module keeps its modes, for further training.
            self.model.eval()

    @classmethod
    def stack(cls, members: Sequence[Predictor], weights: Sequence[float]) -> Self:
        """Average trained models into one, which can be stored, adapted and exported like any other.

        Args:
            members: Predictors that were fitted to the same data, from names or configs.
            weights: One for each member. None is negative, and they sum to 1.

        Returns:
            The weighted mean of the members' predictions, or of their probabilities. It has no intervals
                until you call `calibrate`.
        """
        stored = [member._checkpoint | {"offset": member._offset.value} for member in members]
        return cls(stacked_checkpoint(stored, weights), trust=all(member._trust for member in members))

    def _stacked_model(self, given: Any) -> Model:
        if given is not None:
            raise KernwerkError("This run holds a stack of several models. Load it without model=.")
        members = []
        for stored in self._checkpoint["members"]:
            own = Predictor(stored, trust=self._trust)
            scalers = relative_to(own._inputs, self._inputs), relative_to(own._targets, self._targets)
            members.append(
                ScaledModel(own._corrected, own._dtype, *scalers, own._offset.value, own._calibration)
            )
        return StackedModel(self.shape, members, self._checkpoint["weights"])

    @property
    def _corrected(self) -> Model:
        is_plain = not (self._checkpoint.get("trend") or self._checkpoint.get("corrections"))
        return self.model if is_plain else CorrectedModel(self.model, self._checkpoint, self.device)

    @property
    def device(self) -> torch.device:
        """Where the model runs. Results always come as NumPy arrays."""
        return device_of(self.model)

    @property
    def offset(self) -> np.ndarray:
        """The (outputs,) constant that is added to the predictions, in the targets' units."""
        return (self._offset.value * self._targets.scale).numpy()

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The columns of a table that the model needs, or None for images."""
        return self._rows.columns

    @property
    def _rows(self) -> RowReader:
        return RowReader(self.shape, self.encoding, self.images, self._trust)

    def read(self, path: str | Path, **how: Any) -> pd.DataFrame:
        """Read a table as the training file was read. `predict` does this with a path.

        Args:
            path: A table that has all of `columns`.
            **how: Fields of `Reading`, such as `dayfirst`, for a file that differs from the training file.

        Returns:
            The table. In the columns that the model does not use, whole numbers and dates stay as written.

        Raises:
            KernwerkError: If the file contradicts the training file, and its meaning is not certain.
        """
        return self._rows.read(path, how)

    def predict(self, rows: Any, at: Any = None) -> np.ndarray:
        """Predict class labels or numbers.

        Args:
            rows: The n samples. A path is a table, which is read as the training file was. A table's columns
                are matched by name; an array's must be in the order of `columns`. A model of image files
                takes a list of paths, or a folder, which is read in the order of `find_images`. A torch
                `Dataset` of (input, target) is read in batches.
            at: If the targets are points on a curve, the coordinates at which to predict in place of theirs.

        Returns:
            An array of shape (n,) for class labels or one target, and (n, targets) for several targets. With
                `at`, (n, points).
        """
        if at is not None:
            return self._map(rows, lambda model, _, inputs: model._curves(inputs, at)).numpy()
        if self.shape.classification:
            return np.asarray(self.shape.outputs)[self._logits_for(rows).argmax(1).numpy()]
        scores = self.scores(rows)
        return scores[:, 0] if self.shape.n_outputs == 1 else scores

    def predict_interval(self, rows: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Compute a prediction interval for each row and target: its quantiles at (1 ∓ level) / 2.

        Args:
            rows: The n samples, as in `predict`.
            level: The fraction of the targets that the intervals should cover, on rows like the training
                rows. Between 0 and 1.

        Returns:
            The lower and the upper bounds, each shaped as the result of `predict`.

        Raises:
            KernwerkError: If the model is a classifier, or its checkpoint has no calibration.
        """
        check_level("level", level)
        found = self.predict_quantiles(rows, [(1 - float(level)) / 2, (1 + float(level)) / 2])
        return found[:, 0], found[:, 1]

    def predict_quantiles(self, rows: Any, levels: Any) -> np.ndarray:
        """Compute quantiles of each row's targets, as `IntervalCalibration` does. They never cross.

        Args:
            rows: The n samples, as in `predict`.
            levels: Numbers between 0 and 1, such as [0.1, 0.5, 0.9].

        Returns:
            An array of shape (n, levels) for one target, and (n, levels, targets) for several.

        Raises:
            KernwerkError: If the model is a classifier, or its checkpoint has no calibration.
        """
        return self._without_scores(self._with_quantiles(rows, levels))

    def sample(self, rows: Any, draws: int = 1, random_state: Any = None) -> np.ndarray:
        """Draw from the distribution of each row's targets, jointly over the targets.

        Args:
            rows: The n samples, as in `predict`.
            draws: How many to draw for each row.
            random_state: A seed, or a NumPy `Generator` or `RandomState`. With None, each call differs.

        Returns:
            An array of shape (n, draws) for one target, and (n, draws, targets) for several.

        Raises:
            KernwerkError: If the model is a classifier, or its checkpoint has no calibration.
        """
        how: dict[str, Any] = {"draws": draws, "random_state": generator_of(random_state)}
        return self._without_scores(
            self._distribution(rows, USUAL_LEVEL, partial(IntervalCalibration.sample, **how))
        )

    def predict_set(self, rows: Any, level: float = 0.9) -> np.ndarray:
        """Compute a classifier's conformal prediction sets.

        Args:
            rows: The n samples, as in `predict`.
            level: The fraction of the rows whose set should hold their class. Between 0 and 1.

        Returns:
            A boolean array of shape (n, classes), in the order of `shape.outputs`. No set is empty.

        Raises:
            KernwerkError: If the model is not a classifier, or its checkpoint has no calibration.
        """
        check_level("level", level)
        return self._with_sets(rows, level)[:, 1].bool().numpy()

    def scores(self, rows: Any) -> np.ndarray:
        """Compute the model's outputs in the targets' units, with the offset.

        Args:
            rows: The n samples, as in `predict`.

        Returns:
            An array of shape (n, outputs). A classifier's scores are not probabilities.
        """
        return self._map(rows, lambda model, _, x: torch.from_numpy(model._scores(x))).numpy()

    def probabilities(self, rows: Any) -> np.ndarray:
        """Compute a classifier's calibrated probabilities.

        Args:
            rows: The n samples, as in `predict`.

        Returns:
            An array of shape (n, classes), with the classes in the order of `shape.outputs`.

        Raises:
            KernwerkError: If the model is not a classifier, or its checkpoint has no calibration.
        """
        self._check_calibration()
        return self._logits_for(rows).softmax(1).numpy()

    def outside_range(self, rows: Any) -> pd.DataFrame:
        """Find the values that lie outside the training range by more than 5% of that range.

        A date may lie up to twice the training period away, since every forecast is for later dates.

        Args:
            rows: A path, a DataFrame or an array, as in `predict`.

        Returns:
            A boolean DataFrame with a row for each sample and a column for each column of numbers or dates.

        Raises:
            KernwerkError: If the model's inputs are not named columns.
        """
        import pandas as pd

        if self.shape.columns is None:
            raise KernwerkError("This model takes images, and keeps no range of their values.")
        encoding = self.encoding or Encoding(())
        ends = {span.stop - 1: name for name, span in encoding.spans.items()}
        dates = {place: ends[place] for place in encoding.times}
        outside = pd.DataFrame(is_outside_range(self._checkpoint, self._rows.encoded(rows), [*dates]).numpy())
        outside.columns = [dates.get(index, name) for index, name in enumerate(self.shape.columns)]
        return outside.loc[:, outside.columns.isin(self.columns)]

    def adapt(self, rows: Any, targets: Any = None) -> Self:
        """Correct the predictions for a new site from a few of its labelled rows, and recalibrate on those.

        A regression gets a `Correction`. A classifier's probabilities are shifted. A later call builds on
        this one, so give it other rows.

        Args:
            rows: The labelled samples, as in `predict`. They should be spread over the new site at random.
            targets: Their targets, shaped as the result of `predict`. By default the table's target columns.

        Returns:
            The predictor itself.

        Raises:
            KernwerkError: If the targets are not found, or a numeric one has fewer than 3 values.
        """
        rows, targets = pair_rows(rows=rows, targets=targets)
        return self._adapt(self._labelled(rows, targets, {}))

    def _adapt(self, rows: LabelledRows) -> Self:
        rows = rows.with_targets()
        if not self.shape.classification:
            self._checkpoint = self._checkpoint | adapted_regression(
                self._checkpoint, self._offset.value, rows
            )
            return self._without_known()
        self._check_calibration()
        assert self._calibration is not None
        scores = torch.from_numpy(self._to_original_units(rows.outputs))
        changes = adapted_classifier(self._checkpoint, self._calibration, scores, rows.targets)
        self._checkpoint = self._checkpoint | changes
        self._calibration = Calibration(changes["calibration"]["slopes"], changes["calibration"]["shift"])
        return self._without_known()

    def _without_known(self) -> Self:
        """For rows from elsewhere, which the other model would take for its own without these changes."""
        self._checkpoint, self.known = {k: v for k, v in self._checkpoint.items() if k != "known"}, None
        return self

    def calibrate(self, rows: Any, targets: Any, held_out: Any, groups: Any = None) -> Self:
        """Calibrate the intervals, or a classifier's sets, on the predictions of your own cross-validation.

        Args:
            rows: The n training samples, as in `predict`.
            targets: Their targets, shaped as the result of `predict`.
            held_out: (n, outputs): each row's scores, or for classes its probabilities, from a fit without
                it. NaN where it was never held out.
            groups: (n,) integers, if whole groups were held out.

        Returns:
            The predictor itself.
        """
        rows, targets, held_out, groups = pair_rows(
            rows=rows, targets=targets, held_out=held_out, groups=groups
        )
        found = self._labelled(rows, targets, {})
        held_out = as_tensor(as_plain(held_out, self.shape.outputs), "held_out").double()
        if held_out.shape != found.outputs.shape:
            raise KernwerkError(
                f"held_out has shape {tuple(held_out.shape)}, not {tuple(found.outputs.shape)}."
            )
        self._checkpoint = calibrated(self._checkpoint, found, held_out, groups)
        return self._without_known()

    def _labelled(self, rows: Any, targets: Any, how: Mapping[str, Any]) -> LabelledRows:
        if targets is None:
            rows, targets = with_own_targets(rows, self._rows, self._checkpoint, how)
        is_flat, width = len(self.shape.inputs) == 1, self.shape.n_outputs

        def columns(inputs: Tensor) -> Tensor:
            standardised = [self._inputs.apply(inputs, self._dtype)] * is_flat
            return torch.cat([self._outputs(inputs).cpu(), *standardised], 1)

        found = self._rows.map(columns, rows)
        values = encoded_targets(targets, self.shape, len(found))
        return LabelledRows(found[:, width:] if is_flat else None, found[:, :width], values)

    def set_target_mean(self, mean: float | Sequence[float], rows: Any = None) -> Self:
        """Move the predictions to a known mean, as after a shift.

        For numbers this moves the offset. For a classifier it shifts the calibration, so that the mean of
        `probabilities` is the given proportions; `predict` follows, and `scores` stay as they are.

        Args:
            mean: The mean of each target. For a classifier, the proportion of each of `shape.outputs`. A
                pandas Series is matched to the outputs by its labels.
            rows: The samples whose predictions should have that mean, as in `predict`. With None, the new
                inputs are assumed to be distributed like the training inputs.

        Returns:
            The predictor itself.
        """
        wanted = by_output(mean, self.shape)
        outputs = self._checkpoint.get("output_sample") if rows is None else self._outputs_for(rows)
        if self._calibration is not None and outputs is not None:
            scores = torch.from_numpy(self._to_original_units(outputs.double()))
            self._calibration = self._calibration.with_shares(scores, wanted)
            calibration = self._checkpoint["calibration"] | asdict(self._calibration)
            self._checkpoint = self._checkpoint | {"calibration": calibration}
            return self._without_known()
        if self.shape.classification:
            message = (
                "This checkpoint holds too little to set the mean probabilities, so the mean scores are set, "
                "and the classes' shares may be far off. "
                f"{'Pass rows, or repeat' if self._calibration else 'Repeat'} its training with resume=true."
            )
            warnings.warn(message, KernwerkWarning, stacklevel=2)
        outputs = self._checkpoint["mean_output"][None] if outputs is None else outputs
        before = torch.from_numpy(self.offset)
        self._offset.match_mean(outputs, self._targets.apply(wanted, torch.float64))
        self._checkpoint = self._checkpoint | moved_intervals(
            self._checkpoint, torch.from_numpy(self.offset) - before
        )
        return self._without_known()

    def to_module(self, probabilities: bool = False) -> nn.Module:
        """Copy the model with its scaling and offset into one module, which `torch.export` can trace.

        Args:
            probabilities: Return a classifier's calibrated probabilities, whose argmax is `predict`'s class.

        Returns:
            A module in evaluation mode that maps (n, *shape.inputs) in original units to the (n, outputs) of
                `scores`. For a table with text, dates or missing values, pass it `encoding.apply(frame)`.
        """
        if probabilities:
            self._check_calibration()
        elif self._calibration is not None and self._calibration.shift.any():
            message = (
                "This classifier's calibration shifts its classes, so the highest score is not always the "
                "class that predict gives. Use to_module(probabilities=True)."
            )
            warnings.warn(message, KernwerkWarning, stacklevel=2)
        calibration = self._calibration if probabilities else None
        parts = self._dtype, self._inputs, self._targets, self._offset.value, calibration
        module: nn.Module = ScaledModel(self._corrected, *parts)
        if self.known is not None and (recogniser := self._router.recogniser) is not None:
            module = RoutedModel(module, self.known.to_module(probabilities), recogniser)
        return module.to(self.device).eval().requires_grad_(False)

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write the checkpoint, with the current offset.

        Args:
            path: A `.ckpt` file, or a folder to write `model.ckpt` into.
            overwrite: Whether to replace an existing file.

        Raises:
            KernwerkError: If the file exists and `overwrite` is false.
        """
        path = Path(path).expanduser()
        file = path if path.suffix == ".ckpt" else path / CHECKPOINT
        if file.exists() and not overwrite:
            raise KernwerkError(f"{file} exists. Choose another path, or pass overwrite=True.")
        file.parent.mkdir(parents=True, exist_ok=True)
        write_checkpoint(file, {**self._checkpoint, "offset": self._offset.value})

    def _check_calibration(self) -> None:
        if not self.shape.classification:
            raise KernwerkError("This model predicts numbers, so it has no probabilities. Use predict.")
        if self._calibration is None:
            raise KernwerkError(
                "This checkpoint holds no calibration, so there are no probabilities. Repeat its training "
                "command with resume=true to add one."
            )
        if not self._checkpoint["calibration"]["trusted"]:
            message = (
                "The probabilities were calibrated on the training rows, and may be too confident. "
                "Train with solver.validation_fraction=0.2."
            )
            warnings.warn(message, KernwerkWarning, stacklevel=3)

    def _interval_calibration(self, level: float) -> IntervalCalibration:
        return stored_intervals(self._checkpoint, level)

    def _regression_calibration(self, level: float) -> IntervalCalibration:
        if self.shape.classification:
            raise KernwerkError(
                "This model predicts classes, so it has no intervals, quantiles or draws. "
                "Use predict_set or probabilities."
            )
        return self._interval_calibration(level)

    @property
    def _router(self) -> Router:
        return Router.of(self._checkpoint["known"])

    def _encoded(self, rows: Any) -> Any:
        """A table as `EncodedRows`, and anything else as it is."""
        if isinstance(rows, str | Path) and self.images is None:
            rows = self.read(rows)
        rows = rows if isinstance(rows, Tensor) else as_plain(rows)
        if not (is_frame(rows) and self.shape.columns):
            return rows
        return EncodedRows(self._rows.encoded(rows), self._router.by_name(rows) if self.known else None)

    def _map(self, rows: Any, function: Callable[[Predictor, Predictor, Tensor], Tensor]) -> Tensor:
        """Apply a function of the model that predicts, that which calibrates, and the encoded inputs."""
        rows = self._encoded(rows) if self.known else rows
        models, recognisers, named = [self], [], rows.named if isinstance(rows, EncodedRows) else None
        # The model for known subjects may in turn have one for the known period.
        while known := models[-1].known:
            recognisers.append(partial(models[-1]._router.levels, named=named))
            models, named = [*models, known], None
        return self._rows.map(partial(KnownRows.route, function, models, recognisers), rows)

    def _with_quantiles(self, rows: Any, levels: Any) -> Tensor:
        levels = checked_levels("levels", levels)
        return self._distribution(rows, widest(levels), partial(IntervalCalibration.quantiles, levels=levels))

    def _distribution(self, rows: Any, level: float, ask: Callable[..., Tensor]) -> Tensor:
        """(n, 1 + m, outputs): each row's scores, and then what a calibration's method `ask` gives for it."""

        def function(model: Predictor, calibrated: Predictor, inputs: Tensor) -> Tensor:
            calibration = calibrated._regression_calibration(level)
            scores = centres = torch.from_numpy(model._scores(inputs))
            x = calibrated._inputs.apply(inputs, self._dtype) if inputs.ndim == 2 else None
            if calibrated is not model:  # The row may be of either kind.
                centres = (scores + torch.from_numpy(calibrated._scores(inputs))) / 2
            return torch.cat([scores[:, None], ask(calibration, centres, x)], 1)

        return self._map(rows, function)

    def _with_sets(self, rows: Any, level: float) -> Tensor:
        """(n, 2, classes): the probabilities, and 1 for the classes in each row's set."""
        self._check_calibration()

        def function(model: Predictor, calibrated: Predictor, inputs: Tensor) -> Tensor:
            found = model._class_logits(inputs).softmax(1)
            own = found if calibrated is model else calibrated._class_logits(inputs).softmax(1)
            sets = calibrated._interval_calibration(level).sets(own, level)
            return torch.stack([found, (sets | (found == found.amax(1, keepdim=True))).to(found)], 1)

        return self._map(rows, function)

    def _curves(self, inputs: Tensor, at: Any) -> Tensor:
        matrix = self.model.interpolation(at).to("cpu", torch.float64)
        curves = self._offset(self._outputs(inputs)) @ matrix
        return curves * self._targets.scale[0] + self._targets.mean[0]

    def _logits_for(self, rows: Any) -> Tensor:
        return self._map(rows, lambda model, _, inputs: model._class_logits(inputs))

    def _class_logits(self, inputs: Tensor) -> Tensor:
        return self._logits(torch.from_numpy(self._scores(inputs)))

    def _without_scores(self, found: Tensor) -> np.ndarray:
        return (found[:, 1:, 0] if self.shape.n_outputs == 1 else found[:, 1:]).numpy()

    def _scores(self, inputs: Tensor) -> np.ndarray:
        return self._to_original_units(self._outputs(inputs))

    def _to_original_units(self, outputs: Tensor) -> np.ndarray:
        return self._targets.undo(self._offset(outputs)).numpy()

    def _logits(self, scores: Tensor) -> Tensor:
        return scores if self._calibration is None else self._calibration.logits(scores)

    def _outputs_for(self, rows: Any) -> Tensor:
        """The standardised outputs, without the offset."""
        return self._rows.map(self._outputs, rows)

    def _outputs(self, inputs: Tensor) -> Tensor:
        outputs = outputs_of(self._corrected, self._inputs.apply(inputs, self._dtype), self.device).double()
        if not outputs.isfinite().all():
            raise KernwerkError("The model gave NaN or infinity. Check the rows for extreme values.")
        return outputs
