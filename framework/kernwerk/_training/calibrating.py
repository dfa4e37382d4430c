"""Calibrates a trained model's probabilities, sets or intervals, on the best held-out rows that there are."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernwerk._data.lazy import LazySplit
from kernwerk._distributed.ranks import Ranks
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.solver import Solver
from kernwerk._prediction.calibration import Calibration, LabelCalibration
from kernwerk._prediction.intervals import (
    IntervalCalibration,
    calibrate_sets,
    fewest_known,
    intervals_entry,
    subsample,
)
from kernwerk._prediction.pipeline import Pipeline
from kernwerk._training.preparation import PreparedData
from kernwerk._training.refitting import HeldOutScores, solver_residuals

# With this many samples a parameter, a classifier hardly overfits its training set. Heuristic.
_SAMPLES_PER_PARAMETER = 20
# With fewer, the coverage of a 90% interval has a standard error above 0.03, so the solver is asked for more.
_ENOUGH_VALIDATION_ROWS = 100
# Keeps the held-out inputs of a lazy split, which are read into memory, at about 128 MB.
_MAX_LAZY_COLUMNS = 4096


@dataclass(frozen=True)
class _Residuals:
    """The rows on which a regression is calibrated."""

    #: "blocks", "folds", "solver", or the name of a split. The checkpoint stores it.
    source: str
    #: Both (n, outputs), in the targets' units.
    targets: Tensor
    residuals: Tensor
    #: The rest is as in `IntervalCalibration.of`. Inputs are standardised.
    inputs: Tensor | None
    groups: Tensor | None
    training_inputs: Tensor | None
    training_groups: Tensor | None = None


def calibrate_classifier(
    pipeline: Pipeline, data: PreparedData, held_out: HeldOutScores | None, ranks: Ranks
) -> dict[str, Any]:
    """The checkpoint's entries for probabilities and prediction sets."""
    size = sum(tensor.numel() for tensor in pipeline.model.state_dict().values())
    cannot_overfit = size * _SAMPLES_PER_PARAMETER <= len(data.splits["train"]) and data.dependence is None
    if held_out is not None:
        source, labels, scores = _source_of(held_out), held_out.rows.targets, held_out.scores
    else:
        names = ["train"] if cannot_overfit else ["validation", "source", "train"]
        source = next(name for name in names if name in data.splits)
        labels, scores = data.splits[source].targets, data.splits[source].map_inputs(pipeline.scores, ranks)
    is_trusted = source != "train" or cannot_overfit
    # A shift can change a label, and test samples must not affect the metrics measured on them.
    # Nor do a few blocks show the classes' shares.
    allow_shift = is_trusted and source != "source" and data.dependence is None
    allow_shift &= not pipeline.checkpoint["config"]["model"].get("own_steps")  # They have picked the class.

    def calibrate() -> dict[str, Any]:
        if data.shape.multilabel:
            entry = vars(LabelCalibration.of(scores, labels, allow_shift))
            return {"calibration": entry | {"rows": source, "trusted": is_trusted}}
        calibration = Calibration.of(scores, labels, allow_shift)
        sets = calibrate_sets(calibration.logits(scores).softmax(1), labels.cpu())
        return {
            "calibration": vars(calibration) | {"rows": source, "trusted": is_trusted},
            "intervals": intervals_entry(sets, source),
        }

    return ranks.on_first(calibrate)


def calibrate_regression(
    pipeline: Pipeline,
    data: PreparedData,
    solver: Solver,
    train: Split,
    held_out: HeldOutScores | None,
    ranks: Ranks,
) -> dict[str, Any]:
    """The checkpoint's entry for intervals. `train` has the standardised samples that the solver held.

    The rows are chosen as docs/runs.md says, and are never test rows.
    """
    validation_rows = fewest_known(data.splits["validation"].targets) if "validation" in data.splits else 0
    # With blocks, the solver's folds may be random ones, and then any validation rows are better.
    enough = 1 if data.dependence and not solver.has_own_folds else _ENOUGH_VALIDATION_ROWS
    found = solver_residuals(solver, train, ranks) if held_out is None and validation_rows < enough else None
    if held_out is not None:
        rows = _rows_of_folds(held_out, data, train)
    elif found is not None and fewest_known(found[1]) > validation_rows:
        rows = _rows_of_solver(found[0], found[1] - pipeline.offset, data, solver, train)
    else:
        rows = _rows_of_split("validation" if validation_rows else "train", pipeline, data, train, ranks)
    return ranks.on_first(partial(_fit_intervals, rows, data))


def _fit_intervals(rows: _Residuals, data: PreparedData) -> dict[str, Any]:
    residuals = rows.residuals
    if rows.source == "blocks":
        assert data.dependence is not None
        assert rows.groups is not None
        residuals = residuals * replace(data.dependence, blocks=rows.groups).optimism(residuals)
    intervals = IntervalCalibration.of(
        residuals,
        rows.inputs,
        None if data.shape.parts else rows.training_inputs,
        rows.training_groups,
        predictions=rows.targets - rows.residuals,
        training_targets=data.splits["train"].targets,
        held_out_groups=rows.groups,
    )
    return {"intervals": intervals_entry(intervals, rows.source)}


def _source_of(held_out: HeldOutScores) -> str:
    return "folds" if held_out.rows.blocks is None else "blocks"


def _rows_of_folds(held_out: HeldOutScores, data: PreparedData, train: Split) -> _Residuals:
    rows, scores = held_out
    targets = rows.targets.double()
    inputs = data.inputs.apply(rows.inputs, data.dtype) if _uses_distances(data) else None
    # A solver's folds may hold out only some of the training rows. Further fits add the validation rows.
    training = (train.inputs, train.blocks) if len(rows) < len(train) else (inputs, rows.blocks)
    return _Residuals(_source_of(held_out), targets, targets - scores, inputs, rows.blocks, *training)


def _rows_of_solver(
    indices: Tensor, residuals: Tensor, data: PreparedData, solver: Solver, train: Split
) -> _Residuals:
    """`residuals` are standardised, and belong to the training rows at `indices`."""
    training_groups = train.groups if solver.holds_out_groups else None
    return _Residuals(
        "solver",
        data.splits["train"].targets[indices].to("cpu", torch.float64),
        residuals * data.targets.scale,
        train.inputs[indices] if _uses_distances(data) else None,
        None if training_groups is None else training_groups[indices],
        train.inputs,
        training_groups,
    )


def _rows_of_split(
    name: str, pipeline: Pipeline, data: PreparedData, train: Split, ranks: Ranks
) -> _Residuals:
    """As many rows as are of use, from one pass over them."""
    split, width, with_inputs = data.splits[name], data.shape.n_outputs, _uses_distances(data)

    def scores_and_inputs(inputs: Tensor) -> Tensor:
        scores = pipeline.scores(inputs)
        return torch.cat([scores, pipeline.standardise(inputs)], 1) if with_inputs else scores

    indices, targets = subsample(split.targets)
    targets, both = targets.to("cpu", torch.float64), split[indices].map_inputs(scores_and_inputs, ranks)
    return _Residuals(
        name,
        targets,
        targets - both[:, :width].cpu(),
        both[:, width:] if with_inputs else None,
        None if split.blocks is None else split.blocks[indices],
        # Of lazy training rows, `train` is another sample, in which only some rows would find themselves.
        None if name == "train" and _is_lazy(data) else train.inputs,
    )


def _uses_distances(data: PreparedData) -> bool:
    """Distances between pixels say little of how alike two images are."""
    is_too_wide = _is_lazy(data) and data.shape.n_features > _MAX_LAZY_COLUMNS
    return data.shape.is_flat and not is_too_wide


def _is_lazy(data: PreparedData) -> bool:
    return any(isinstance(data.splits.get(name), LazySplit) for name in ("train", "validation"))
