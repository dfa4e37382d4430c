"""What the report of a regression says of each output."""

import math
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from kernwerk._prediction.predictor import Predictor
from kernwerk._training.evaluation import LEVEL, TEST_SPLITS, Evaluated
from kernwerk.report import Block, Note, Parity, Table

# Round limits that keep the plot legible, and the page small.
_MAX_PANELS, _MAX_POINTS, _MAX_POINTS_PER_SERIES = 12, 3000, 500
_CALIBRATED_ON = {
    "validation": "the validation rows",
    "solver": "the solver's held-out residuals",
    "train": "the training rows",
}


def output_blocks(predictor: Predictor, splits: Mapping[str, Evaluated]) -> tuple[list[Block], list[Block]]:
    """The blocks for the top of the page, and those for its end, where a long table is not in the way."""
    names = [str(name) for name in predictor.shape.outputs]
    plot = _parity(names, splits)
    table: list[Block] = [_table(names, splits), _explanation(predictor, splits)]
    return ([*table, plot], []) if len(names) <= _MAX_PANELS else ([plot], table)


def _table(names: list[str], splits: Mapping[str, Evaluated]) -> Table:
    columns: dict[str, list[str | float | None]] = {"output": [*names]}
    for name, split in splits.items():
        columns[f"{name} RMSE"] = _cells((split.targets - split.scores).square().nanmean(0).sqrt())
        columns[f"{name} R²"] = _cells(_r_squared(split).round(decimals=3))
        if split.covered is not None:
            shares = split.covered.double().sum(0) / (~split.targets.isnan()).sum(0)
            columns[f"{name} coverage"] = _cells(shares.round(decimals=3))
    return Table("Each output", list(columns), list(zip(*columns.values(), strict=True)))


def _cells(values: Tensor) -> list[str | float | None]:
    # Adding 0 turns −0 into 0.
    return [value + 0.0 if math.isfinite(value) else None for value in values.tolist()]


def _r_squared(split: Evaluated) -> Tensor:
    """NaN for a target that is missing or constant in the split."""
    # Less one of its values, a constant target has a variance of exactly 0.
    shifted = split.targets - split.targets.nanmedian(0).values
    variance = (shifted - shifted.nanmean(0)).square().nanmean(0)
    return torch.where(
        variance > 0, 1 - (split.targets - split.scores).square().nanmean(0) / variance, math.nan
    )


def _explanation(predictor: Predictor, splits: Mapping[str, Evaluated]) -> Note:
    text = "RMSE is in the output's own units. R² is 1 for a perfect fit, and 0 for the split's own mean."
    if not splits.keys() & TEST_SPLITS:
        return Note(f"{text} There are no test rows to measure the coverage of prediction intervals on.")
    with warnings.catch_warnings(record=True, action="always") as caught:
        predictor._interval_calibration(LEVEL)._warn_unless_rows_for(LEVEL)
    source = _CALIBRATED_ON[predictor._checkpoint["intervals"]["rows"]]
    text += f" Coverage is the share of test rows inside their {LEVEL:.0%} prediction interval"
    return Note(" ".join([f"{text}, calibrated on {source}.", *(str(each.message) for each in caught)]))


def _parity(names: list[str], splits: Mapping[str, Evaluated]) -> Parity:
    """The least flattering rows that are distributed like the training data, and the shifted ones."""
    like_training = next(name for name in ("source", "validation", "train") if name in splits)
    shown = [name for name in (like_training, "target") if name in splits]
    title, outputs = "Predicted against observed", list(range(len(names)))
    if len(names) > _MAX_PANELS:
        order = _r_squared(splits[shown[-1]]).nan_to_num(-math.inf).argsort(descending=True, stable=True)
        outputs = order[torch.linspace(0, len(names) - 1, _MAX_PANELS).round().long()].tolist()
        title += f": {_MAX_PANELS} of {len(names):,} outputs, from the best {shown[-1]} R² to the worst"
    limit = min(_MAX_POINTS // (len(outputs) * len(shown)), _MAX_POINTS_PER_SERIES)
    return Parity(
        title,
        {names[j]: {f"{name} rows": _points(splits[name], j, limit) for name in shown} for j in outputs},
    )


def _points(split: Evaluated, output: int, limit: int) -> tuple[list[float], list[float]]:
    known = (~split.targets[:, output].isnan()).nonzero()[:, 0]
    rows = known[torch.randperm(len(known), generator=torch.Generator().manual_seed(0))[:limit]]
    return split.targets[rows, output].tolist(), split.scores[rows, output].tolist()
