"""What the report of a training run says."""

from collections.abc import Iterable, Mapping, Sequence

from kernwerk._data.dependence import Dependence
from kernwerk._interfaces.data import Shape
from kernwerk._training.baseline import Baseline
from kernwerk._training.evaluation import TEST_SPLITS, Measured
from kernwerk.report import Bars, Block, Lines, Note, Table, format_number

_REGRESSION = ("mse", "bias", "residual_variance", "mae", "relative_rmse")
# More would scroll out of a terminal.
_MAX_PRINTED_OUTPUTS = 30
# Chance alone seldom makes the error on the latest rows so many times that of the folds.
_DRIFTING = 5
_Cells = list[str | float | None]


def _labels(splits: Mapping[str, Measured]) -> dict[str, str]:
    labels = {name: name for name in ("train", "validation", "folds", *TEST_SPLITS) if name in splits}
    return labels if "source" in splits else labels | {"train": "source (training rows)"}


def results_table(
    splits: Mapping[str, Measured], shape: Shape, baseline: Baseline, user_metrics: Iterable[str]
) -> Table:
    """A row for each split. Below a test split come its standard errors, and the baseline."""
    if not shape.classification and shape.n_outputs > 1:
        return _results_by_output(splits, shape, baseline, [*user_metrics])
    keys = list(dict.fromkeys([*(["accuracy"] if shape.classification else _REGRESSION), *user_metrics]))
    rows: list[_Cells] = []
    for name, label in _labels(splits).items():
        split = splits[name]
        rows.append([label, split.rows, *map(split.values.get, keys)])
        if split.errors:
            rows.append(["  ± standard error", None, *(_round_error(split.errors.get(key)) for key in keys)])
        if split.baseline:
            rows.append([f"  {baseline.name} baseline", None, *map(split.baseline.values.get, keys)])
    return Table("Results", ["split", "rows", *(key.replace("_", " ") for key in keys)], rows)


def _results_by_output(
    splits: Mapping[str, Measured], shape: Shape, baseline: Baseline, user_metrics: list[str]
) -> Table:
    """A row for each output on each test split. Only what has no unit is averaged over the outputs."""
    labels = _labels(splits)
    names = [name for name in ("folds", *TEST_SPLITS) if name in splits] or [*labels]

    def cells(split: Measured, keys: Iterable[str]) -> _Cells:
        return [cell for key in keys for cell in (split.values.get(key), _round_error(split.errors.get(key)))]

    columns = ["split", "output", "mse", "±", f"{baseline.name} mse", "mae", "±", "relative rmse", "±"]
    columns += [cell for key in user_metrics for cell in (key.replace("_", " "), "±")]
    rows: list[_Cells] = []
    for name in names:
        split, label = splits[name], labels[name]
        for output in shape.outputs[:_MAX_PRINTED_OUTPUTS]:
            simple = split.baseline.values.get(f"mse/{output}") if split.baseline else None
            others = cells(split, [f"mae/{output}", f"relative_rmse/{output}"])
            rows.append([label, str(output), *cells(split, [f"mse/{output}"]), simple, *others])
        if shape.n_outputs > _MAX_PRINTED_OUTPUTS:
            rows.append([label, f"{shape.n_outputs - _MAX_PRINTED_OUTPUTS:,} more in the report"])
        rows.append([label, "all", *[None] * 5, *cells(split, ["relative_rmse", *user_metrics])])
    padded = [row + [None] * (len(columns) - len(row)) for row in rows]
    used = [index for index in range(len(columns)) if any(row[index] is not None for row in padded)]
    return Table("Results", [columns[i] for i in used], [[row[i] for i in used] for row in padded])


def _round_error(error: float | None) -> float | None:
    """A standard error is itself known to two digits at best."""
    return None if error is None else float(f"{error:.2g}")


def _main_metric(shape: Shape) -> str:
    if shape.classification:
        return "accuracy"
    return "mse" if shape.n_outputs == 1 else "relative_rmse"


def source_against_target(splits: Mapping[str, Measured], shape: Shape, baseline: Baseline) -> list[Block]:
    key = _main_metric(shape)
    values = {}
    for name, label in _labels(splits).items():
        for words, found in (label, splits[name]), (f"{label}, {baseline.name}", splits[name].baseline):
            if found and key in found.values:
                values[words] = found.values[key]
    title, note = "By split", "There is no shifted test set, so this run says nothing about a shift."
    if "target" in splits:
        title = "Source against target"
        note = (
            "The source test set is distributed like the training data. The target test set is shifted, and "
            "had no part in training. To learn whether a choice helped, repeat the run without it, on "
            "several seeds."
        )
    return [Note(note), *([Bars(title, key.replace("_", " "), values)] if values else [])]


def explanation(baseline: Baseline) -> list[Block]:
    text = (
        "A standard error (±) is the chance in the choice of the test rows, and not that in training. "
        f"The baseline is {baseline.description}."
    )
    return [Note(text)] if baseline.scores else []


def kinds_of_error(splits: Mapping[str, Measured], dependence: Dependence | None) -> list[str]:
    """Which line of the table holds for which rows, where the rows depend on each other."""
    if dependence is None:
        return []
    unit = "blocks of time" if dependence.kind == "time" else dependence.kind
    is_time = dependence.kind == "time"
    meanings = {
        "folds": f"holds out the training {unit} in turn",
        "source": "has the latest rows, from a fit without them" if is_time else f"has new {unit}",
        "known": "has rows between the training rows" if is_time else f"has further rows of known {unit}",
    }
    # Test rows that came with the data were not chosen by blocks.
    shown = ["folds", "source", "known"] if "known" in splits else ["folds"]
    parts = [f"'{name}' {meanings[name]}" for name in shown if name in splits]
    return [f"In the table, {'; '.join(parts)}."] if parts else []


def expected_error(splits: Mapping[str, Measured], shape: Shape) -> tuple[dict[str, float], list[str]]:
    """For a series, as metrics and in words.

    The fit without the latest rows has fewer rows than the stored model, and those of the folds have rows on
    both sides. Each figure rests on few stretches of time, so their mean is nearer the truth than either.
    """
    main = _main_metric(shape)
    values = [splits[name].values.get(main) for name in ("source", "folds") if name in splits]
    if len(values) < 2 or values[0] is None or values[1] is None:
        return {}, []
    if not shape.classification and values[0] > _DRIFTING * values[1]:
        return {}, [
            "The latest rows are far harder than earlier ones, so expect at least the error of 'source'."
        ]
    mean = (values[0] + values[1]) / 2
    words = f"{main.replace('_', ' ')} {format_number(mean)}"
    return {f"expected/{main}": mean}, [
        f"The best guess for later rows is the mean of 'folds' and 'source': {words}."
    ]


def learning_curves(history: Sequence[Mapping[str, float]], shape: Shape) -> list[Block]:
    def curve(key: str) -> tuple[list[float], list[float]]:
        return [each["epoch"] for each in history if key in each], [e[key] for e in history if key in e]

    logged = {key for each in history for key in each}
    if len(history) < 2 and "train_error" not in logged:
        return []  # A closed-form solver has no learning curve.
    blocks: list[Block] = [
        Lines("Learning curve: objective", "epoch", "objective", {"train": curve("objective")}, log_y=True)
    ]
    errors = {name: curve(f"{name}_error") for name in ("train", "validation") if f"{name}_error" in logged}
    if errors:
        unit = "error rate" if shape.classification else "squared error (standardised)"
        blocks.append(Lines("Learning curve: prediction error", "epoch", unit, errors))
    return blocks
