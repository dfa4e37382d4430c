"""`load`, and the `Predictor` that it returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy, deepcopy
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from kernwerk._arrays import as_plain, is_frame, pair_rows
from kernwerk._data.images import ImagePreprocessing
from kernwerk._distributed.devices import check_device
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.model import Model
from kernwerk._prediction.adaptation import adapt_to_rows, calibrate_on_held_out, match_target_mean
from kernwerk._prediction.intervals import (
    IntervalCalibration,
    Level,
    as_generator,
    as_levels,
    interval_ends,
    widest_interval,
)
from kernwerk._prediction.known import KnownRows, RoutedModel
from kernwerk._prediction.modules import stack_checkpoints, with_named_inputs
from kernwerk._prediction.pipeline import USUAL_LEVEL, EncodedRows, Pipeline
from kernwerk._storage.checkpoint import Checkpoint, KnownEntry, read_checkpoint, write_checkpoint
from kernwerk._storage.folder import CHECKPOINT
from kernwerk._storage.upgrade import upgrade_model
from kernwerk._tables.encoding import Encoding
from kernwerk.utils import validate_settings, warn

if TYPE_CHECKING:
    import pandas as pd


def load(
    run: str | Path,
    *,
    device: str | torch.device | None = None,
    trust: bool = False,
    model: nn.Module | Callable[..., nn.Module] | None = None,
) -> Predictor:
    """Load a run's model with its preprocessing. Nothing that the file names is imported, unless trusted.

    Args:
        run: A run folder, or a checkpoint file.
        device: Where to predict, such as "cuda"; "auto" is a GPU if one works. By default the CPU, or the
            device of `model`.
        trust: Whether to import and call the stored config's `_target_`s, which can run any code.
        model: A module to load the weights into, in place, or a function that makes one. The stored config's
            model is then not built.

    Raises:
        KernwerkError: If there is no readable checkpoint, or its model needs `trust` or `model`.
    """
    checkpoint = read_checkpoint(Path(run).expanduser())
    if checkpoint.get("cannot_predict"):  # Of a module that was trained by its own steps.
        raise KernwerkError(checkpoint["cannot_predict"])
    if not checkpoint.get("finished", True):
        warn(
            f"The run in {run} had not finished at step {checkpoint['training']['steps']}, when this model "
            "was stored. Repeat its command with resume=true to finish it."
        )
    return Predictor(checkpoint, device=device, trust=trust, model=model)


class Predictor:
    """A trained model with its preprocessing, which predicts in the data's original units and labels.

    `load` and `fit` return one. The constructor takes the content of a checkpoint file, and the options of
    `load`. `adapt`, `calibrate` and `set_target_mean` change the predictor in place, and return it.

    Attributes:
        config: The run's config.
        shape: The shape of an input, and the names of the columns and outputs.
        encoding: How a table's columns become the inputs, or None if they are used as they are.
        images: How image files become the inputs, or None if the run read none.
        solver_figures: The solver's metrics, which the run stores as `solver/NAME`.
        known: If the training rows depend on each other, the predictor to which further rows of the same
            subjects or period are passed; else None. `adapt`, `calibrate` and `set_target_mean` drop it.
    """

    def __init__(
        self,
        checkpoint: Mapping[str, Any],
        *,
        device: str | torch.device | None = None,
        trust: bool = False,
        model: nn.Module | Callable[..., nn.Module] | None = None,
    ) -> None:
        place = None if device is None else check_device(device)
        self.known: Predictor | None = None
        if "known" in checkpoint:
            twin = deepcopy(model) if isinstance(model, nn.Module) else model
            self.known = Predictor(checkpoint["known"]["member"], device=device, trust=trust, model=twin)
        self._pipeline = Pipeline(upgrade_model(checkpoint), model, trust)
        self.model.to(place)
        if not isinstance(model, nn.Module):  # The caller's own module keeps its modes, for further training.
            self.model.eval()
        self.config: dict[str, Any] = checkpoint["config"]
        self.shape: Shape = self._pipeline.shape
        self.encoding: Encoding | None = self._pipeline.reader.encoding
        self.images: ImagePreprocessing | None = self._pipeline.reader.images
        self.solver_figures: dict[str, float] = checkpoint.get("solver_figures", {})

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
        pipelines = [pipeline_of(member) for member in members]
        checkpoint = stack_checkpoints([each.checkpoint for each in pipelines], weights)
        return cls(checkpoint, trust=all(each.trust for each in pipelines))

    @property
    def model(self) -> Model:
        """The bare module, which works in standardised units."""
        return self._pipeline.model

    @model.setter
    def model(self, model: Model) -> None:
        self._pipeline.model = model

    @property
    def device(self) -> torch.device:
        """Where the model runs. Results always come as NumPy arrays."""
        return self._pipeline.device

    @property
    def offset(self) -> np.ndarray:
        """The (outputs,) constant that is added to the predictions, in the targets' units."""
        return (self._pipeline.offset * self._pipeline.target_scaler.scale).numpy()

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The columns of a table that the model needs, or None for images."""
        return self._pipeline.reader.columns

    def read(self, path: str | Path, **how: Any) -> pd.DataFrame:
        """Read a table as the training file was read. `predict` does this with a path.

        Only the format, encoding, separator and layout are inferred again. Other spellings with one meaning,
        such as `1,5`, are converted, and times in another zone are put on the training file's clock.

        Args:
            path: A table that has all of `columns`.
            **how: Fields of `Reading`, such as `dayfirst`, for a file that differs from the training file.

        Returns:
            The table. In the columns that the model does not use, whole numbers and dates stay as written.

        Raises:
            KernwerkError: If the file contradicts the training file, and its meaning is not certain.
        """
        return self._pipeline.reader.read(path, how)

    def predict(self, rows: Any, at: Any = None) -> np.ndarray:
        """Predict class labels or numbers.

        Args:
            rows: The n samples, here and in the other methods. A path is a table, which is read as the
                training file was. A table's columns are matched by name; an array's must be in the order of
                `columns`. A model of image files takes a list of paths, or a folder, which is read in the
                order of `find_images`. A torch `Dataset`, a `DataLoader` or a data module's
                `predict_dataloader` is read in batches, each item once and in order, and needs no targets.
            at: If the targets are points on a curve, the coordinates at which to predict in place of theirs.

        Returns:
            An array of shape (n,) for class labels or one target, and (n, targets) for several targets. With
                `at`, (n, points). A multi-label model gives 1 where a label's probability is over a half.
        """
        if at is not None:
            return _route_rows(self, rows, lambda pipeline, _, inputs: pipeline.curves(inputs, at)).numpy()
        if self.shape.classification:
            return np.asarray(self.shape.outputs)[predict_logits(self, rows).argmax(1).numpy()]
        if self.shape.multilabel:
            return self._drop_single_output((self.probabilities(rows) > 0.5).astype(int))
        return self._drop_single_output(self.scores(rows))

    def scores(self, rows: Any) -> np.ndarray:
        """Compute the (n, outputs) outputs in the targets' units. A classifier's are not probabilities."""
        return _route_rows(self, rows, lambda pipeline, _, inputs: pipeline.scores(inputs)).numpy()

    def probabilities(self, rows: Any) -> np.ndarray:
        """Compute a classifier's (n, classes) calibrated probabilities, in the order of `shape.outputs`.

        Those of a multi-label model are each label's own, and need not add up to 1.
        """
        self._pipeline.require_calibration()
        logits = predict_logits(self, rows)
        return (logits.sigmoid() if self.shape.multilabel else logits.softmax(1)).numpy()

    def features(self, rows: Any) -> np.ndarray:
        """Compute the (n, features) inputs of the last linear layer, or the outputs of the `feature_layer`.

        All rows get those of the model for new rows, so that they can be compared.

        Raises:
            KernwerkError: If the model has neither, as a kernel model, trees or a stack.
        """
        with self._pipeline.record_features() as parts:
            self._pipeline.reader.map(self._pipeline.outputs, rows)
        return torch.cat(parts or [torch.empty(0, 0)]).numpy()

    @validate_settings
    def predict_interval(self, rows: Any, level: Level = 0.9) -> tuple[np.ndarray, np.ndarray]:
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
        quantiles = self.predict_quantiles(rows, interval_ends(level))
        return quantiles[:, 0], quantiles[:, 1]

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
        return self._drop_single_output(scores_and_quantiles(self, rows, levels)[:, 1:].numpy())

    @validate_settings
    def sample(self, rows: Any, draws: PositiveInt = 1, random_state: Any = None) -> np.ndarray:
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
        sample = partial(IntervalCalibration.sample, draws=draws, random_state=as_generator(random_state))
        return self._drop_single_output(_scores_and(sample, self, rows, USUAL_LEVEL)[:, 1:].numpy())

    @validate_settings
    def predict_set(self, rows: Any, level: Level = 0.9) -> np.ndarray:
        """Compute a classifier's conformal prediction sets.

        Args:
            rows: The n samples, as in `predict`.
            level: The fraction of the rows whose set should hold their class. Between 0 and 1.

        Returns:
            A boolean array of shape (n, classes), in the order of `shape.outputs`. No set is empty.

        Raises:
            KernwerkError: If the model is not a classifier, or its checkpoint has no calibration.
        """
        return probabilities_and_sets(self, rows, level)[1].numpy()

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
        return self._pipeline.outside_range(rows)

    def adapt(self, rows: Any, targets: Any = None) -> Self:
        """Correct the predictions for a new site from a few of its labelled rows, and recalibrate on those.

        A regression gets a `Correction`. A classifier's probabilities are shifted. A later call builds on
        this one, so give it other rows.

        Args:
            rows: The labelled samples, as in `predict`. They should be spread over the new site at random.
            targets: Their targets, shaped as the result of `predict`. By default the table's target columns.

        Raises:
            KernwerkError: If the targets are not found, or a numeric one has fewer than 3 values.
        """
        rows, targets = pair_rows(rows=rows, targets=targets)
        return self._replace_checkpoint(adapt_to_rows(self._pipeline, rows, targets))

    def calibrate(self, rows: Any, targets: Any, held_out: Any, groups: Any = None) -> Self:
        """Calibrate the intervals, or a classifier's sets, on the predictions of your own cross-validation.

        Args:
            rows: The n training samples, as in `predict`.
            targets: Their targets, shaped as the result of `predict`.
            held_out: (n, outputs): each row's scores, or for classes its probabilities, from a fit without
                it. NaN where it was never held out.
            groups: (n,) integers, if whole groups were held out.
        """
        arguments = pair_rows(rows=rows, targets=targets, held_out=held_out, groups=groups)
        return self._replace_checkpoint(calibrate_on_held_out(self._pipeline, *arguments))

    def set_target_mean(self, mean: float | Sequence[float], rows: Any = None) -> Self:
        """Move the predictions to a known mean, as after a shift.

        For numbers this moves the offset. For a classifier it shifts the calibration, so that the mean of
        `probabilities` is the given proportions; `predict` follows, and `scores` stay as they are.

        Args:
            mean: The mean of each target. For a classifier, the proportion of each of `shape.outputs`. A
                pandas Series is matched to the outputs by its labels.
            rows: The samples whose predictions should have that mean, as in `predict`. With None, the new
                inputs are assumed to be distributed like the training inputs.
        """
        return self._replace_checkpoint(match_target_mean(self._pipeline, mean, rows))

    def to_module(self, probabilities: bool = False) -> nn.Module:
        """Copy the model with its scaling and offset into one module, which `torch.export` can trace.

        Args:
            probabilities: Return a classifier's calibrated probabilities, whose argmax is `predict`'s class.

        Returns:
            A module in evaluation mode that maps (n, *shape.inputs) in original units to the (n, outputs) of
                `scores`. For a table with text, dates or missing values, pass it `encoding.apply(frame)`.
                Several inputs are passed as to the model's own `forward`.
        """
        module = self._pipeline.to_module(probabilities)
        recogniser = None if self.known is None else self._pipeline.router.recogniser
        if self.known is not None and recogniser is not None:
            module = RoutedModel(module, self.known.to_module(probabilities), recogniser)
        if self.shape.parts:
            module = with_named_inputs(module, self._pipeline.reader.keywords)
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
        write_checkpoint(file, self._pipeline.checkpoint)

    def _replace_checkpoint(self, checkpoint: Checkpoint) -> Self:
        """Take over changes for rows from elsewhere. The model for known rows lacks them, so it goes."""
        checkpoint.pop("known", None)
        self._pipeline = copy(self._pipeline)  # A shallow copy of this predictor keeps the old one.
        self._pipeline.checkpoint, self.known = checkpoint, None
        return self

    def _drop_single_output(self, values: np.ndarray) -> np.ndarray:
        return values[..., 0] if self.shape.n_outputs == 1 else values


# The functions below serve `Predictor`, and the tasks, which need several results from one pass of the model.


def pipeline_of(predictor: Predictor) -> Pipeline:
    """The predictor's model for new rows, on tensors. It is no part of the public interface."""
    return predictor._pipeline


def attach_known(predictor: Predictor, known: Predictor, entry: KnownEntry) -> None:
    """Give a predictor its model for known rows, with the checkpoint's entry that stores it."""
    predictor.known = known
    pipeline_of(predictor).checkpoint["known"] = entry


def encode_table(predictor: Predictor, rows: Any) -> Any:
    """A table as `EncodedRows`, with what its groups' names say of them. Anything else stays as it is."""
    if isinstance(rows, str | Path) and predictor.images is None:
        rows = predictor.read(rows)
    rows = rows if isinstance(rows, Tensor) else as_plain(rows)
    if not (is_frame(rows) and predictor.shape.columns):
        return rows
    pipeline = pipeline_of(predictor)
    return EncodedRows(
        pipeline.reader.encode(rows), pipeline.router.by_name(rows) if predictor.known else None
    )


def predict_logits(predictor: Predictor, rows: Any) -> Tensor:
    return _route_rows(predictor, rows, lambda pipeline, _, inputs: pipeline.logits(inputs))


def scores_and_quantiles(predictor: Predictor, rows: Any, levels: Any) -> Tensor:
    """(n, 1 + levels, outputs): each row's scores, and then its quantiles."""
    levels = as_levels(levels)
    quantiles = partial(IntervalCalibration.quantiles, levels=levels)
    return _scores_and(quantiles, predictor, rows, widest_interval(levels))


def probabilities_and_sets(predictor: Predictor, rows: Any, level: float) -> tuple[Tensor, Tensor]:
    """Both (n, classes). The second is true for the classes in each row's set."""
    pipeline_of(predictor).require_calibration()

    def compute(predicting: Pipeline, calibrating: Pipeline, inputs: Tensor) -> Tensor:
        probabilities = predicting.logits(inputs).softmax(1)
        judged = probabilities if calibrating is predicting else calibrating.logits(inputs).softmax(1)
        sets = IntervalCalibration(calibrating.error_model(level)).sets(judged, level)
        is_best = probabilities == probabilities.amax(1, keepdim=True)
        return torch.stack([probabilities, (sets | is_best).to(probabilities)], 1)

    probabilities, sets = _route_rows(predictor, rows, compute).unbind(1)
    return probabilities, sets.bool()


def _scores_and(method: Callable[..., Tensor], predictor: Predictor, rows: Any, level: float) -> Tensor:
    """(n, 1 + m, outputs): each row's scores, and then what a method of `IntervalCalibration` gives."""
    pipeline_of(predictor).require_regression()

    def compute(predicting: Pipeline, calibrating: Pipeline, inputs: Tensor) -> Tensor:
        calibration = IntervalCalibration(calibrating.error_model(level))
        scores = centres = predicting.scores(inputs)
        if calibrating is not predicting:  # The row may be of either kind.
            centres = (scores + calibrating.scores(inputs)) / 2
        standardised = calibrating.standardise(inputs) if inputs.ndim == 2 else None
        return torch.cat([scores[:, None], method(calibration, centres, standardised)], 1)

    return _route_rows(predictor, rows, compute)


def _route_rows(
    predictor: Predictor, rows: Any, compute: Callable[[Pipeline, Pipeline, Tensor], Tensor]
) -> Tensor:
    """Encode rows, and pass each to `compute` with the pipelines that predict it and that calibrate it."""
    if predictor.known is not None:
        rows = encode_table(predictor, rows)
    named = rows.named if isinstance(rows, EncodedRows) else None
    pipelines, recognisers = [pipeline_of(predictor)], []
    while predictor.known is not None:  # The model for known subjects may have one for the known period.
        recognisers.append(partial(pipelines[-1].router.levels, named=named))
        predictor, named = predictor.known, None
        pipelines.append(pipeline_of(predictor))
    return pipelines[0].reader.map(partial(KnownRows.route, compute, pipelines, recognisers), rows)
