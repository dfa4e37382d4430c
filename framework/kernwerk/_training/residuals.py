"""Chooses the residuals on which a regression's intervals are calibrated. Test rows never give any."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernwerk._data.lazy import LazySplit, map_inputs
from kernwerk._distributed.ranks import Ranks
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.solver import Solver, check_held_out_residuals
from kernwerk._prediction.adaptation import intervals_entry
from kernwerk._prediction.intervals import IntervalCalibration, subsample
from kernwerk._prediction.predictor import Predictor
from kernwerk._training.preparation import PreparedData
from kernwerk._training.refitting import HeldOutScores

# With fewer, the coverage of a 90% interval has a standard error above 0.03, so the solver is asked for more.
_ENOUGH_VALIDATION_ROWS = 100
# Keeps the held-out inputs of a lazy split, which are read into memory, at about 128 MB.
_MAX_LAZY_COLUMNS = 4096


def intervals_for(
    predictor: Predictor,
    data: PreparedData,
    solver: Solver,
    train: Split,
    held_out: HeldOutScores | None,
    ranks: Ranks,
) -> dict[str, Any]:
    """The checkpoint's entry. `train` holds the standardised samples that the solver had in memory."""
    validation = data.splits.get("validation")
    validated = 0 if validation is None else _fewest_known(validation.targets)
    lazy = any(isinstance(split, LazySplit) for split in (data.splits["train"], validation))
    # Distances between pixels say little of how alike two images are.
    by_distance = len(data.shape.inputs) == 1 and not (lazy and data.shape.n_features > _MAX_LAZY_COLUMNS)
    entry_of = partial(_entry, training_targets=data.splits["train"].targets)
    if held_out is not None:
        targets, blocks = held_out.rows.targets.double(), held_out.rows.blocks
        inputs = data.inputs.apply(held_out.rows.inputs, data.dtype) if by_distance else None
        # A solver's folds may hold out only some of the training rows. Further fits add the validation rows.
        around = (train.inputs, train.blocks) if len(targets) < len(train) else (inputs, blocks)
        assert data.dependence is not None
        assert blocks is not None
        wider = replace(data.dependence, blocks=blocks).optimism(targets - held_out.scores)
        parts = targets, targets - held_out.scores, inputs, *around
        return ranks.on_first(partial(entry_of, "blocks", *parts, held_out_groups=blocks, wider=wider))
    # With blocks, the solver's folds may be random ones.
    if validated < (1 if data.dependence and not solver.has_own_folds else _ENOUGH_VALIDATION_ROWS):
        found, entry = solver.held_out_residuals(), None
        with ranks.failing_together():
            if ranks.index == 0 and found is not None:
                check_held_out_residuals(solver, found, train)
                rows, residuals = found[0].cpu(), found[1].cpu() - predictor._offset.value
                if _fewest_known(residuals) > validated:
                    inputs = train.inputs[rows] if by_distance else None
                    groups = train.groups if solver.holds_out_groups else None
                    targets = data.splits["train"].targets[rows].to("cpu", torch.float64)
                    own = None if groups is None else groups[rows]
                    given = residuals * data.targets.scale, inputs, train.inputs, groups
                    entry = entry_of("solver", targets, *given, held_out_groups=own)
        if entry := ranks.first(entry):
            return entry
    name = "validation" if validated else "train"
    split = data.splits[name]
    targets, residuals, inputs, blocks = _residuals(predictor, data, split, by_distance, ranks)
    # Of lazy training rows, `train` is another sample, in which only some rows would find themselves.
    training = None if lazy and name == "train" else train.inputs
    with ranks.failing_together():
        entry = (
            entry_of(name, targets, residuals, inputs, training, held_out_groups=blocks)
            if ranks.index == 0
            else None
        )
    return ranks.first(entry)


def _entry(
    rows: str, targets: Tensor, residuals: Tensor, *neighbourhood: Any, wider: Any = 1, **more: Any
) -> dict[str, Any]:
    found = IntervalCalibration.of(residuals * wider, *neighbourhood, predictions=targets - residuals, **more)
    return intervals_entry(found, rows)


def _residuals(
    predictor: Predictor, data: PreparedData, split: Split | LazySplit, with_inputs: bool, ranks: Ranks
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The targets, residuals, standardised inputs and blocks of as many rows as are of use, from one pass."""

    def columns(inputs: Tensor) -> Tensor:
        outputs = predictor._offset(predictor._outputs(inputs))
        return torch.cat([outputs, data.inputs.apply(inputs, data.dtype)], 1) if with_inputs else outputs

    rows, targets = subsample(split.targets)
    found, outputs = map_inputs(columns, split[rows], ranks), data.shape.n_outputs
    targets = targets.to("cpu", torch.float64)
    residuals = targets - data.targets.undo(found[:, :outputs].cpu())
    blocks = None if split.blocks is None else split.blocks[rows]
    return targets, residuals, found[:, outputs:] if with_inputs else None, blocks


def _fewest_known(values: Tensor) -> int:
    return int((~values.isnan()).sum(0).min())
