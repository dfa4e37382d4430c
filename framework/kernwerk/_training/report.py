"""The metrics and the report of a training run: results, learning curves, each output, and calibration."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from kernwerk._data.dependence import Dependence
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Result
from kernwerk._prediction.predictor import Predictor, pipeline_of
from kernwerk._training.evaluation import LEVEL, TEST_SPLITS, Baseline, Evaluated, Evaluation, Measured
from kernwerk._training.preparation import PreparedData, latest_rows
from kernwerk._training.refitting import Fitted
from kernwerk.report import Bars, Block, HeatMap, Lines, Note, Parity, Rounded, Table
from kernwerk.utils import list_some, permutation, warn

_CLASSES, _LABELS = ("accuracy", "auc", "log_loss"), ("accuracy", "f1", "auc", "log_loss", "exact_match")
_REGRESSION = ("mse", "bias", "residual_variance", "mae", "relative_rmse")
# More would scroll out of a terminal.
_MAX_PRINTED_OUTPUTS = 30
# Chance alone seldom makes the error on the latest rows so many times that of the folds.
_DRIFTING = 5
# A majority-class predictor's accuracy may differ from the class's proportion by rounding.
_ACCURACY_ATOL = 1e-12
# These limits keep the plot legible, and the page small.
_MAX_PANELS, _MAX_POINTS, _MAX_POINTS_PER_SERIES, _MAX_CLASSES = 12, 3000, 500, 20
# A point of the reliability plot has this many rows or more, so that it is neither noise nor a single row.
_MAX_BINS, _MIN_BIN_ROWS = 10, 10
_CALIBRATED_ON = {
    "validation": "the validation rows",
    "solver": "the solver's held-out residuals",
    "blocks": "held-out blocks of the training rows",
    "folds": "held-out folds of the training rows",
    "train": "the training rows",
}
_KEPT_WARM_START = (
    "This loss did worse on the validation rows than its warm start on the squared error, so the warm "
    "start's model was kept. Set solver.warm_start=false to train on this loss alone."
)

_Cells = list[str | float | None]


def make_result(
    title: str, fitted: Fitted, data: PreparedData, evaluation: Evaluation, solver: Solver
) -> Result:
    predictor, measured, baseline = fitted.predictor, evaluation.measured, evaluation.baseline
    expected, guess = _expected_error(measured, data.shape) if latest_rows(data.given) else ({}, [])
    metrics = _flatten_metrics(measured, data.shape) | expected
    metrics |= {f"solver/{name}": value for name, value in predictor.solver_figures.items()}
    _warn_if_poor(metrics, data)

    first, last = _output_blocks(predictor, evaluation)
    blocks = [
        *_explanation(baseline, data.shape),
        *_group_table(measured, data.shape),
        *first,
        *_source_against_target(measured, data.shape, baseline),
        *_learning_curves(fitted.content["training"]["history"], data.shape),
        *solver.report(),
        *predictor.model.report(),
        *last,
        *(  # The reader quotes odd cells.
            Note(note, has_rows=True, title="" if index else "How the data was read")
            for index, note in enumerate(data.given.notes)
        ),
    ]
    remarks = [*_describe_splits(measured, data.dependence), *_describe_gaps(measured, data.shape), *guess]
    if predictor.solver_figures.get("kept_warm_start"):
        remarks.append(_KEPT_WARM_START)
    return Result(title, metrics, _results_table(evaluation, data.shape), blocks, remarks)


def _flatten_metrics(splits: Mapping[str, Measured], shape: Shape) -> dict[str, float]:
    """The content of metrics.json. Of each output, and of the baseline, it has only the main metric."""
    main = "accuracy" if shape.has_probabilities else "mse"
    omitted = {
        f"{name}/{output}" for name in ("mae", "relative_rmse", "log_loss") for output in shape.outputs
    }

    def entries(split: Measured, keys: list[str], prefix: str) -> Iterator[tuple[str, float]]:
        for key in keys:
            yield prefix + key, split.values[key]
            if key in split.errors:
                name, slash, output = key.partition("/")
                yield f"{prefix}{name}_se{slash}{output}", split.errors[key]

    metrics: dict[str, float] = {}
    for name, split in splits.items():
        metrics.update(entries(split, [key for key in split.values if key not in omitted], f"{name}/"))
        if split.baseline is not None:
            keys = [key for key in split.baseline.values if key.partition("/")[0] == main]
            metrics.update(entries(split.baseline, keys, f"{name}/baseline_"))
        for attribute, groups, gap in _groups_with(main, split):
            metrics |= {f"{name}/{main}/{attribute}={k}": each.values[main] for k, each in groups.items()}
            if gap is not None:
                metrics[f"{name}/{main}_gap/{attribute}"] = gap
        metrics[f"{name}/rows"] = split.rows
    if "source" not in splits:
        metrics |= {
            k.replace("train/", "source/", 1): v for k, v in metrics.items() if k.startswith("train/")
        }
    metrics["source/held_out"] = int("source" in splits)
    return metrics


def _warn_if_poor(metrics: dict[str, float], data: PreparedData) -> None:
    if data.shape.classification:
        labels = data.splits["train"].targets
        poor = metrics["train/accuracy"] <= labels.bincount().max().item() / len(labels) + _ACCURACY_ATOL
    elif data.shape.multilabel:
        poor = metrics.get("train/auc", 1) <= 0.5
    else:
        poor = metrics.get("train/relative_rmse", 0) >= 1
    if poor:
        warn(
            "The model fits its training rows no better than a constant does. Train for longer, try another "
            "loss or learning rate, or check that the inputs can predict the target."
        )


def _labels(splits: Mapping[str, Measured]) -> dict[str, str]:
    labels = {name: name for name in ("train", "validation", "folds", *TEST_SPLITS) if name in splits}
    return labels if "source" in splits else labels | {"train": "source (training rows)"}


def _results_table(evaluation: Evaluation, shape: Shape) -> Table:
    """A row for each split. Below a test split come its standard errors, and the baseline."""
    if not shape.has_probabilities and shape.n_outputs > 1:
        return _results_by_output(evaluation, shape)
    splits, baseline, user_metrics = evaluation.measured, evaluation.baseline, evaluation.user_metrics
    built_in = _CLASSES if shape.classification else _LABELS if shape.multilabel else _REGRESSION
    keys = list(dict.fromkeys([*built_in, *user_metrics]))
    # A column has the digits that its most precise test split supports.
    finest = {
        key: min((each.errors[key] for each in splits.values() if each.errors.get(key)), default=None)
        for key in keys
    }

    def cells(values: Mapping[str, float]) -> _Cells:
        return [(_round if key == "bias" else _round_metric)(values.get(key), finest[key]) for key in keys]

    rows: list[_Cells] = []
    for name, label in _labels(splits).items():
        split = splits[name]
        rows.append([label, split.rows, *cells(split.values)])
        if split.errors:
            rows.append(["  ± standard error", None, *(_round(split.errors.get(k), finest[k]) for k in keys)])
        if split.baseline:
            rows.append([f"  {baseline.name} baseline", None, *cells(split.baseline.values)])
    return Table("Results", ["split", "rows", *(key.replace("_", " ") for key in keys)], rows)


def _results_by_output(evaluation: Evaluation, shape: Shape) -> Table:
    """A row for each output on each test split. Only what has no unit is averaged over the outputs."""
    splits, baseline, user_metrics = evaluation.measured, evaluation.baseline, evaluation.user_metrics
    labels = _labels(splits)
    names = [name for name in ("folds", *TEST_SPLITS) if name in splits] or [*labels]

    def cells(split: Measured, keys: Iterable[str]) -> _Cells:
        return [cell for key in keys for cell in _with_error(split, key)]

    columns = ["split", "output", "mse", "±", f"{baseline.name} mse", "mae", "±", "relative rmse", "±"]
    columns += [cell for key in user_metrics for cell in (key.replace("_", " "), "±")]
    rows: list[_Cells] = []
    for name in names:
        split, label = splits[name], labels[name]
        for output in shape.outputs[:_MAX_PRINTED_OUTPUTS]:
            simple = split.baseline.values.get(f"mse/{output}") if split.baseline else None
            simple = _round_metric(simple, split.errors.get(f"mse/{output}"))
            others = cells(split, [f"mae/{output}", f"relative_rmse/{output}"])
            rows.append([label, str(output), *cells(split, [f"mse/{output}"]), simple, *others])
        if shape.n_outputs > _MAX_PRINTED_OUTPUTS:
            rows.append([label, f"{shape.n_outputs - _MAX_PRINTED_OUTPUTS:,} more in the report"])
        rows.append([label, "all", *[None] * 5, *cells(split, ["relative_rmse", *user_metrics])])
    padded = [row + [None] * (len(columns) - len(row)) for row in rows]
    used = [index for index in range(len(columns)) if any(row[index] is not None for row in padded)]
    return Table("Results", [columns[i] for i in used], [[row[i] for i in used] for row in padded])


def _groups_with(metric: str, split: Measured) -> Iterator[tuple[str, dict[str, Measured], float | None]]:
    """Each attribute, its groups that have this metric, and the gap between them."""
    for attribute, groups in split.groups.items():
        known = {label: each for label, each in groups.items() if metric in each.values}
        values = [each.values[metric] for each in known.values()]
        yield attribute, known, max(values) - min(values) if values else None


def _group_table(splits: Mapping[str, Measured], shape: Shape) -> list[Block]:
    main, rows, gaps = "accuracy" if shape.has_probabilities else "mse", list[_Cells](), []
    for name in (name for name in (*TEST_SPLITS, "validation") if name in splits):
        for attribute, groups, gap in _groups_with(main, splits[name]):
            for label, each in groups.items():
                error = each.errors.get(main, math.inf)  # Validation rows have none, and get two digits.
                value = _round_metric(each.values[main], error)
                rows.append([name, attribute, label, each.rows, value, _round(error, error)])
            gaps.append(len(rows))
            rows.append([name, attribute, "gap", None, _round_gap(gap, groups, main), None])
    columns = ["split", "attribute", "group", "rows", main, "±"]
    note = "A gap is the highest value minus the lowest. A gap of two or three standard errors can be chance."
    return [Table("Each group", columns, rows, marked=gaps), Note(note)] if rows else []


def _describe_gaps(splits: Mapping[str, Measured], shape: Shape) -> list[str]:
    main = "accuracy" if shape.has_probabilities else "mse"
    sentences = []
    for name in (name for name in TEST_SPLITS if name in splits):
        found = _groups_with(main, splits[name])
        gaps = [f"{_round_gap(gap, groups, main)} ({by})" for by, groups, gap in found if len(groups) > 1]
        if gaps:
            sentences.append(f"On '{name}', the best and worst groups differ in {main} by {list_some(gaps)}.")
    return sentences


def _round(value: float | None, error: float | None) -> float | None:
    return None if value is None or not math.isfinite(value) else Rounded(value, error)


def _round_metric(value: float | None, error: float | None) -> float | None:
    """It keeps two digits, so that a small value does not vanish beside a large one's error."""
    return _round(value, min(error, 0.3 * abs(value)) if value and error else error)


def _round_gap(gap: float | None, groups: Mapping[str, Measured], key: str) -> float | None:
    error = max((each.errors.get(key, 0) for each in groups.values()), default=0)
    return _round(gap, error) if error else _round_metric(gap, math.inf)


def _with_error(split: Measured, key: str) -> _Cells:
    error = split.errors.get(key)
    return [_round_metric(split.values.get(key), error), _round(error, error)]


def _main_metric(shape: Shape) -> str:
    if shape.has_probabilities:
        return "accuracy"
    return "mse" if shape.n_outputs == 1 else "relative_rmse"


def _source_against_target(splits: Mapping[str, Measured], shape: Shape, baseline: Baseline) -> list[Block]:
    key = _main_metric(shape)
    values = {}
    for name, label in _labels(splits).items():
        for words, found in (label, splits[name]), (f"{label}, {baseline.name}", splits[name].baseline):
            if found and key in found.values:
                values[words] = found.values[key]
    title = "Source against target" if "target" in splits else "By split"
    return [Bars(title, key.replace("_", " "), values)] if values else []


def _explanation(baseline: Baseline, shape: Shape) -> list[Block]:
    text = (
        f"The baseline is {baseline.description}. A standard error (±) says how much a metric would vary "
        "with other test rows. It leaves out the randomness of training, so compare settings over several "
        "seeds, as with `kernwerk train -m seed=0,1,2`."
    )
    if not shape.has_probabilities:
        text += " The relative rmse is the RMSE divided by that of predicting the training mean."
    return [Note(text)] if baseline.scores else []


def _describe_splits(splits: Mapping[str, Measured], dependence: Dependence | None) -> list[str]:
    """Which line of the table holds for which rows."""
    meanings = {"source": "is the test set, drawn like the training rows"}
    if dependence is not None:
        is_time = dependence.kind == "time"
        unit = "blocks of time" if is_time else dependence.kind
        meanings = {"folds": f"cross-validates over the training {unit}"} | meanings
        if "known" in splits:  # Test rows that came with the data were not chosen by blocks.
            new, known = f"new {unit}", f"further rows of known {unit}"
            if is_time:
                new, known = "the latest rows, with a fit without them", "rows between the training rows"
            meanings |= {"source": f"tests on {new}", "known": f"tests on {known}"}
    meanings["target"] = "is the separate test set, which may be shifted"
    parts = [f"'{name}' {meaning}" for name, meaning in meanings.items() if name in splits]
    return [f"In the table, {'; '.join(parts)}."] if parts else []


def _expected_error(splits: Mapping[str, Measured], shape: Shape) -> tuple[dict[str, float], list[str]]:
    """For a series, as metrics and in words.

    The fit without the latest rows has fewer rows than the stored model, and those of the folds have rows on
    both sides. Each figure rests on few stretches of time, so their mean is nearer the truth than either.
    """
    main = _main_metric(shape)
    values = [splits[name].values.get(main) for name in ("source", "folds") if name in splits]
    if len(values) < 2 or values[0] is None or values[1] is None:
        return {}, []
    if not shape.has_probabilities and values[0] > _DRIFTING * values[1]:
        return {}, [
            "The latest rows are far harder than earlier ones, so expect at least the error of 'source'."
        ]
    mean = (values[0] + values[1]) / 2
    words = f"{main.replace('_', ' ')} {Rounded(mean)}"
    return {f"expected/{main}": mean}, [
        f"The best guess for later rows is the mean of 'folds' and 'source': {words}."
    ]


def _learning_curves(history: Sequence[Mapping[str, float]], shape: Shape) -> list[Block]:
    def curve(key: str) -> tuple[list[float], list[float]]:
        return [each["epoch"] for each in history if key in each], [e[key] for e in history if key in e]

    logged = {key for each in history for key in each}
    if len(history) < 2 and "train_error" not in logged:
        return []  # A closed-form solver has no learning curve.
    blocks: list[Block] = [
        Lines("Learning curve: objective", "epoch", "objective", {"train": curve("objective")}, log_y=True)
    ]
    terms = {key.partition("/")[2]: curve(key) for key in sorted(logged) if key.startswith("objective/")}
    if terms:
        blocks.append(
            Lines("Learning curve: the terms of the loss", "epoch", "unweighted term", terms, log_y=True)
        )
    errors = {name: curve(f"{name}_error") for name in ("train", "validation") if f"{name}_error" in logged}
    if errors:
        unit = "error rate" if shape.has_probabilities else "squared error (standardised)"
        blocks.append(Lines("Learning curve: prediction error", "epoch", unit, errors))
    return blocks


def _output_blocks(predictor: Predictor, evaluation: Evaluation) -> tuple[list[Block], list[Block]]:
    """The blocks for the top of the page, and those for its end, where a long table is not in the way."""
    splits = evaluation.splits
    tests = {name: splits[name] for name in TEST_SPLITS if name in splits}
    held_out = tests or {name: splits[name] for name in ("validation",) if name in splits}
    names = [str(name) for name in predictor.shape.outputs]
    if predictor.shape.classification:
        return [*_confusion(names, held_out), *_reliability(held_out, multilabel=False)], []
    if predictor.shape.multilabel:
        return _reliability(held_out, multilabel=True), _label_table(names, evaluation, [*held_out])
    plots = [*_scatter_plots(names, splits), *_coverage(tests)]
    table: list[Block] = [_output_table(names, evaluation), _output_note(predictor, splits)]
    return ([*table, *plots], []) if len(names) <= _MAX_PANELS else (plots, table)


def _output_table(names: list[str], evaluation: Evaluation) -> Table:
    keys = ["mse"] if len(names) == 1 else [f"mse/{name}" for name in names]

    def of_each(values: Mapping[str, float]) -> Tensor:
        return torch.tensor([values.get(key, math.nan) for key in keys], dtype=torch.float64)

    columns: dict[str, _Cells] = {"output": [*names]}
    for name, split in evaluation.splits.items():
        found = evaluation.measured[name]
        rmse = of_each(found.values).sqrt()
        errors = of_each(found.errors) / (2 * rmse)  # The delta method.
        columns[f"{name} RMSE"] = _cells(rmse, errors)
        if found.baseline:
            columns[f"{name} ±"] = [_round(error, error) for error in errors.tolist()]
            simple = of_each(found.baseline.values).sqrt()
            columns[f"{name} {evaluation.baseline.name} RMSE"] = _cells(simple, errors)
        columns[f"{name} R²"] = _shares(_r_squared(split))
        if split.covered:
            inside = split.covered[LEVEL].double().sum(0)
            columns[f"{name} coverage"] = _shares(inside / (~split.targets.isnan()).sum(0))
    return Table("Each output", list(columns), list(zip(*columns.values(), strict=True)))


def _cells(values: Tensor, errors: Tensor) -> _Cells:
    return [*map(_round_metric, values.tolist(), errors.tolist())]


def _shares(values: Tensor) -> _Cells:
    return [Rounded(value, form="z.3f") if math.isfinite(value) else None for value in values.tolist()]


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


def _confusion(names: list[str], tests: Mapping[str, Evaluated]) -> list[Block]:
    """Of many classes, it shows those with the most mistakes."""
    blocks: list[Block] = []
    for name, split in tests.items():
        cells = split.targets * len(names) + split.scores.argmax(1)
        counts = cells.bincount(minlength=len(names) ** 2).view(len(names), -1)
        mistakes = counts.sum(0) + counts.sum(1) - 2 * counts.diagonal()
        shown = mistakes.argsort(descending=True, stable=True)[:_MAX_CLASSES].sort().values
        which = f", for the {len(shown)} classes with the most mistakes" if len(shown) < len(names) else ""
        labels, values = [names[k] for k in shown], counts[shown][:, shown].tolist()
        title = f"Confusion matrix of the {name} rows{which}"
        blocks.append(HeatMap(title, labels, labels, values, "true class", "predicted class"))
    return blocks


def _label_table(names: list[str], evaluation: Evaluation, splits: list[str]) -> list[Block]:
    columns = [(split, key) for split in splits for key in ("accuracy", "f1", "auc")]
    rows: list[_Cells] = [
        [name, *(_with_error(evaluation.measured[split], f"{key}/{name}")[0] for split, key in columns)]
        for name in names
    ]
    return (
        [Table("Each label", ["label", *map(" ".join, columns)], rows)] if splits and len(names) > 1 else []
    )


def _reliability(tests: Mapping[str, Evaluated], multilabel: bool) -> list[Block]:
    """The accuracy in equal bins of the predicted class's probability, or the like for all labels."""
    curves = {}
    for name, split in tests.items():
        if multilabel:
            is_known = ~split.targets.isnan()
            confidence, is_right = split.scores[is_known].sigmoid(), split.targets[is_known]
        else:
            confidence, predicted = split.scores.softmax(1).max(1)
            is_right = (predicted == split.targets).double()
        count = min(_MAX_BINS, len(confidence) // _MIN_BIN_ROWS)
        if count:
            # Ties are broken at random, since the rows may be in the order of their classes.
            mixed = permutation(len(confidence))
            bins = mixed[confidence[mixed].argsort(stable=True)].tensor_split(count)
            curves[name] = (
                [confidence[b].mean().item() for b in bins],
                [is_right[b].mean().item() for b in bins],
            )
    axes = ("probability of the predicted class", "accuracy")
    axes = ("probability of a label", "share of rows that have it") if multilabel else axes
    return _against_ideal("Calibration of the probabilities", *axes, curves)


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
