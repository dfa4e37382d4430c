"""What the report of a training run says."""

from collections.abc import Iterable, Mapping, Sequence

from kernwerk._interfaces.data import Shape
from kernwerk.report import Bars, Block, Lines, Note, Table

_REGRESSION = ("mse", "bias", "residual_variance", "mae", "relative_rmse")


def _split_labels(metrics: Mapping[str, float]) -> dict[str, str]:
    labels = {"train": "train", "validation": "validation", "source": "source", "target": "target"}
    if not metrics["source/held_out"]:
        del labels["train"]
        labels["source"] = "source (training rows)"
    return {name: label for name, label in labels.items() if f"{name}/rows" in metrics}


def results_table(metrics: Mapping[str, float], shape: Shape, user_metrics: Iterable[str] = ()) -> Table:
    keys = list(
        dict.fromkeys(["rows", *(["accuracy"] if shape.classification else _REGRESSION), *user_metrics])
    )
    rows: list[list[str | float | None]] = [
        [label, *(metrics.get(f"{name}/{key}") for key in keys)]
        for name, label in _split_labels(metrics).items()
    ]
    return Table("Results", ["split", *(key.replace("_", " ") for key in keys)], rows)


def source_against_target(metrics: Mapping[str, float], shape: Shape) -> list[Block]:
    key = "accuracy" if shape.classification else "mse"
    labels = _split_labels(metrics)
    values = {label: metrics[f"{name}/{key}"] for name, label in labels.items() if f"{name}/{key}" in metrics}
    if "target" not in labels:
        note = "There is no shifted test set, so this run says nothing about a shift."
        return [Note(note), Bars("By split", key, values)]
    note = (
        "The source test set is distributed like the training data. The target test set is shifted, and had "
        "no part in training. To learn whether a choice helped, repeat the run without it, on several seeds."
    )
    return [Note(note), Bars("Source against target", key, values)]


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
