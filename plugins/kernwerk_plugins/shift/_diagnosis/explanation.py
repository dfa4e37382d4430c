"""The sentences on why the error rose, how far new rows moved, and what to do about it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kernwerk.report import format_number
from kernwerk_plugins.shift._diagnosis.attribution import KINDS, NOTABLE_RISE
from kernwerk_plugins.shift._diagnosis.choice import weights_helped
from kernwerk_plugins.shift._diagnosis.diagnosis import Diagnosis
from kernwerk_plugins.shift._diagnosis.labelling import changes_by_count
from kernwerk_plugins.shift._diagnosis.movement import UNLABELLED
from kernwerk_plugins.shift._statistics import LEVEL

if TYPE_CHECKING:
    import pandas as pd

_KINDS = {
    "offset": "a constant offset",
    "inputs": "a change in the inputs",
    "relation": "a change in how the target depends on them",
}
_REMEDIES = {
    "inputs": "Add training rows like the new ones, and distrust rows marked outside_training_range.",
    "relation": "Look for a column that the table lacks, or train again with rows from the new site.",
}
# Round conventions for what is worth a word: a share of the error, standard deviations, and a relative gain.
_NOTABLE_BIAS, _NOTABLE_MOVE, _NOTABLE_GAIN = 0.1, 0.2, 0.05
# Of a constant's error, what float32 leaves of a perfect fit.
_ROUNDING = 1e-9
_LISTED, _MIN_ROWS = 3, 10


def why_it_rose(found: Diagnosis) -> list[str]:
    choice, promised = found.choice, format_number(found.choice.random_error)
    if len(found.groups) < _MIN_ROWS:
        return ["The held-out rows are too few to say whether the shift matters."]
    if not _matters(found):
        return [
            f"These shifts cost it little: random cross-validation gives {promised}.",
            "That says nothing about shifts of another kind.",
        ]
    sentences = [f"The shift matters: random cross-validation would have promised {promised}."]
    if not len(found.rise):
        return sentences
    worst = found.rise.iloc[0]
    rise = f"{'largest ' * (len(choice.groups) > 1)}rise, in {group_name(worst['group'])},"
    if worst["separable"]:
        parts = [f"{share:.0%} is {_KINDS[kind]}" for kind, share in _shares(worst).items()]
        sentences.append(f"Of the {rise} {', '.join(parts[:-1])}, and {parts[-1]}.")
    else:
        sentences.append(
            f"The {rise} comes with inputs so unlike the training rows that extrapolation cannot be told "
            "from a change in the target."
        )
    for _, group in choice.groups[choice.groups["group"] == worst["group"]].iterrows():
        if found.has_one_target and (share := group["bias"] ** 2 / (group["error"] or 1)) > _NOTABLE_BIAS:
            side = "low" if group["bias"] > 0 else "high"
            size = f", a constant offset that is {share:.0%} of the error" * (not worst["separable"])
            sentences.append(
                f"Predictions there are {_number(abs(group['bias']))} too {side} on average{size}."
            )
    return [*sentences, _moved(found.movement, worst["group"])]


def new_rows(found: Diagnosis) -> list[str]:
    if (new := found.new_rows) is None:
        return []
    weighted = [each for each in found.findings if each.outcome.method.is_weighted]
    useful = [str(f.outcome.method.twin) for f in weighted if weights_helped(f, found.findings, found.groups)]
    if useful:
        advice = f"On held-out groups such weights helped {' and '.join(useful)}"
        advice += (
            "." if found.choice.outcome.method.is_weighted else f", but {found.choice.name} does without."
        )
    else:
        reason = "they did not help on held-out groups, though those may have moved less" * bool(weighted)
        advice = f"They are not recommended: {reason or 'no method here can take them'}."
    return [
        f"Of the test file's {new.count:,} rows, {new.outside:,} lie outside the training range.",
        _moved(found.movement, UNLABELLED),
        f"The importance weights in weights.csv leave an effective {new.effective_rows:,.0f} of the "
        f"{len(new.weights):,} training rows.",
        advice,
    ]


def what_to_do(found: Diagnosis) -> list[str]:
    sentences = ["What to do: predict with `kernwerk predict run=FOLDER data.path=FILE interval=0.9`."]
    changes = changes_by_count(found.labelling)
    gains = ", ".join(f"{change:+.0%} with {count}" for count, change in changes.items())
    if changes and min(changes.values()) < -_NOTABLE_GAIN:
        sentences.append(
            "Label some rows of the new site at random, and add data.labelled=FILE: in the held-out groups, "
            f"the error changed by {gains} such rows."
        )
    elif changes:
        sentences.append(f"A few labelled rows would gain little: the error changed by {gains} such rows.")
    if _matters(found) and len(found.rise):
        shares = _shares(worst := found.rise.iloc[0])
        kind = max(shares, key=shares.__getitem__) if worst["separable"] else "inputs"
        sentences += [_REMEDIES[kind]] if kind in _REMEDIES else []
    return sentences


def group_name(label: str) -> str:
    """For a sentence, in which a bare number would pass for a count."""
    return (
        "the test file" if label == "test file" else label if label.startswith("the ") else f"group {label}"
    )


def _matters(found: Diagnosis) -> bool:
    least = max(NOTABLE_RISE * found.choice.random_error, _ROUNDING * found.constant_error, _ROUNDING**2)
    return found.choice.error > least and len(found.groups) >= _MIN_ROWS


def _shares(rise: pd.Series) -> dict[str, float]:
    """A part that lowered the error has no share in the rise."""
    parts = {kind: max(float(rise[kind]), 0.0) for kind in KINDS}
    return {kind: part / sum(parts.values()) for kind, part in parts.items()}


def _moved(movement: pd.DataFrame, group: str) -> str:
    own = movement[(movement["group"] == group) & (movement["q_value"] <= 1 - LEVEL)]
    if not len(own):
        return "No column moved clearly."
    more = f"; and {len(own) - _LISTED} more" * (len(own) > _LISTED)
    return f"What moved: {'; '.join(_move(row) for _, row in own[:_LISTED].iterrows())}{more}."


def _move(row: pd.Series) -> str:
    name, before, after = row["feature"], row["before"], row["after"]
    if isinstance(row["level"], str):
        return f"{name} is {row['level']} in {after:.0%} of the rows, from {before:.0%}"
    if abs(row["deviations"]) < _NOTABLE_MOVE:
        return f"{name} is spread differently"
    verb = "rose" if after > before else "fell"
    return f"{name} {verb} by {_number(abs(after - before))}, to {_number(after)}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
