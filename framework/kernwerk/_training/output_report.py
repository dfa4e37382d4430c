"""What the report of a training run says of each output, and of the model's calibration."""

import math
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor

from kernwerk._prediction.predictor import Predictor, pipeline_of
from kernwerk._training.baseline import Baseline
from kernwerk._training.evaluation import LEVEL, TEST_SPLITS, Evaluated, Measured
from kernwerk.report import Block, Lines, Note, Parity, Table
from kernwerk.utils import permutation

# These limits keep the plot legible, and the page small.
_MAX_PANELS, _MAX_POINTS, _MAX_POINTS_PER_SERIES = 12, 3000, 500
# A point of the reliability plot has this many rows or more, so that it is neither noise nor a single row.
_MAX_BINS, _MIN_BIN_ROWS = 10, 10
_CALIBRATED_ON = {
    "validation": "the validation rows",
    "solver": "the solver's held-out residuals",
    "blocks": "held-out blocks of the training rows",
    "train": "the training rows",
}


def output_blocks(
    predictor: Predictor,
    splits: Mapping[str, Evaluated],
    measured: Mapping[str, Measured],
    baseline: Baseline,
) -> tuple[list[Block], list[Block]]:
    """The blocks for the top of the page, and those for its end, where a long table is not in the way."""
    tests = {name: splits[name] for name in TEST_SPLITS if name in splits}
    if predictor.shape.classification:
        return _reliability(tests), []
    names = [str(name) for name in predictor.shape.outputs]
    plots = [*_scatter_plots(names, splits), *_coverage(tests)]
    table: list[Block] = [_output_table(names, splits, measured, baseline), _output_note(predictor, splits)]
    return ([*table, *plots], []) if len(names) <= _MAX_PANELS else (plots, table)


def _output_table(
    names: list[str], splits: Mapping[str, Evaluated], measured: Mapping[str, Measured], baseline: Baseline
) -> Table:
    keys = ["mse"] if len(names) == 1 else [f"mse/{name}" for name in names]

    def of_each(values: Mapping[str, float]) -> Tensor:
        return torch.tensor([values.get(key, math.nan) for key in keys], dtype=torch.float64)

    columns: dict[str, list[str | float | None]] = {"output": [*names]}
    for name, split in splits.items():
        found = measured[name]
        rmse = of_each(found.values).sqrt()
        columns[f"{name} RMSE"] = _cells(rmse)
        if found.baseline:
            columns[f"{name} ±"] = _cells(of_each(found.errors) / (2 * rmse), "{:.2g}")  # The delta method.
            columns[f"{name} {baseline.name} RMSE"] = _cells(of_each(found.baseline.values).sqrt())
        columns[f"{name} R²"] = _cells(_r_squared(split).round(decimals=3))
        if split.covered:
            shares = split.covered[LEVEL].double().sum(0) / (~split.targets.isnan()).sum(0)
            columns[f"{name} coverage"] = _cells(shares.round(decimals=3))
    return Table("Each output", list(columns), list(zip(*columns.values(), strict=True)))


def _cells(values: Tensor, form: str = "{}") -> list[str | float | None]:
    # Adding 0 turns −0 into 0.
    return [float(form.format(value)) + 0.0 if math.isfinite(value) else None for value in values.tolist()]


def _r_squared(split: Evaluated) -> Tensor:
    """NaN for a target that is missing or constant in the split."""
    # Less one of its values, a constant target has a variance of exactly 0.
    shifted = split.targets - split.targets.nanmedian(0).values
    variance = (shifted - shifted.nanmean(0)).square().nanmean(0)
    return torch.where(
        variance > 0, 1 - (split.targets - split.scores).square().nanmean(0) / variance, math.nan
    )


def _output_note(predictor: Predictor, splits: Mapping[str, Evaluated]) -> Note:
    text = "RMSE is in the output's own units. R² is 1 for a perfect fit, and 0 for the split's own mean."
    if not splits.keys() & TEST_SPLITS:
        return Note(f"{text} There are no test rows to measure the coverage of prediction intervals on.")
    with warnings.catch_warnings(record=True, action="always") as caught:
        pipeline_of(predictor).error_model(LEVEL).warn_unless_rows_for(LEVEL)
    source = _CALIBRATED_ON[pipeline_of(predictor).checkpoint["intervals"]["rows"]]
    text += f" Coverage is the share of test rows inside their {LEVEL:.0%} prediction interval"
    return Note(" ".join([f"{text}, calibrated on {source}.", *(str(each.message) for each in caught)]))


def _coverage(tests: Mapping[str, Evaluated]) -> list[Block]:
    """The share of all outputs' targets that lie inside the interval of each level."""
    curves = {}
    for name, split in tests.items():
        known = (~split.targets.isnan()).sum().item()
        if known:
            shares = [inside.sum().item() / known for inside in split.covered.values()]
            curves[name] = [*split.covered], shares
    return _against_ideal(
        "Calibration of the intervals", "level of the interval", "share of targets inside", curves
    )


def _reliability(tests: Mapping[str, Evaluated]) -> list[Block]:
    """The accuracy in equal bins of the predicted class's probability."""
    curves = {}
    for name, split in tests.items():
        confidence, predicted = split.scores.softmax(1).max(1)
        count = min(_MAX_BINS, len(predicted) // _MIN_BIN_ROWS)
        if count:
            # Ties are broken at random, since the rows may be in the order of their classes.
            mixed = permutation(len(predicted))
            bins = mixed[confidence[mixed].argsort(stable=True)].tensor_split(count)
            is_right = (predicted == split.targets).double()
            curves[name] = (
                [confidence[b].mean().item() for b in bins],
                [is_right[b].mean().item() for b in bins],
            )
    return _against_ideal(
        "Calibration of the probabilities", "probability of the predicted class", "accuracy", curves
    )


def _against_ideal(
    title: str, x_label: str, y_label: str, curves: Mapping[str, tuple[list[float], list[float]]]
) -> list[Block]:
    named = {f"{name} rows": curve for name, curve in curves.items()}
    return [Lines(title, x_label, y_label, named, diagonal=True)] if curves else []


def _scatter_plots(names: list[str], splits: Mapping[str, Evaluated]) -> list[Block]:
    """The least flattering rows that are distributed like the training data, and the shifted ones."""
    like_training = next(name for name in ("source", "validation", "train") if name in splits)
    shown = [name for name in (like_training, "target") if name in splits]
    which, outputs = "", list(range(len(names)))
    if len(names) > _MAX_PANELS:
        order = _r_squared(splits[shown[-1]]).nan_to_num(-math.inf).argsort(descending=True, stable=True)
        outputs = order[torch.linspace(0, len(names) - 1, _MAX_PANELS).round().long()].tolist()
        which = f": {_MAX_PANELS} of {len(names):,} outputs, from the best {shown[-1]} R² to the worst"
    limit = min(_MAX_POINTS // (len(outputs) * len(shown)), _MAX_POINTS_PER_SERIES)
    panels = {names[j]: {f"{name} rows": _points(splits[name], j, limit) for name in shown} for j in outputs}
    return [
        Parity(f"Predicted against observed{which}", panels),
        Parity(f"Residuals{which}", panels, residuals=True),
    ]


def _points(split: Evaluated, output: int, limit: int) -> tuple[list[float], list[float]]:
    known = (~split.targets[:, output].isnan()).nonzero()[:, 0]
    rows = known[permutation(len(known))[:limit]]
    return split.targets[rows, output].tolist(), split.scores[rows, output].tolist()
