"""The sentences on why the error rose, how far new rows moved, and what to do about it."""

from __future__ import annotations

from typing import TYPE_CHECKING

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
_LISTED = 3


def why_it_rose(found: Diagnosis) -> list[str]:
    choice = found.choice
    if not _matters(found):
        return [
            f"These shifts cost it little: random cross-validation gives {choice.random_error:.4g}.",
            "That says nothing about shifts of another kind.",
        ]
    sentences = [f"The shift matters: random cross-validation would have promised {choice.random_error:.4g}."]
    if not len(found.rise):
        return sentences
    worst = found.rise.iloc[0]
    shares = _shares(worst)
    if worst["separable"]:
        parts = [f"{share:.0%} is {_KINDS[kind]}" for kind, share in shares.items()]
        split = f"{', '.join(parts[:-1])}, and {parts[-1]}."
    else:
        split = (
            f"{shares['offset']:.0%} is {_KINDS['offset']}. The inputs there are so unlike the training rows "
            "that their change cannot be told from one in how the target depends on them."
        )
    name = group_name(worst["group"])
    sentences.append(f"Of the {'largest ' * (len(choice.groups) > 1)}rise, in {name}, {split}")
    for _, group in choice.groups[choice.groups["group"] == worst["group"]].iterrows():
        if found.has_one_target and (share := group["bias"] ** 2 / (group["error"] or 1)) > _NOTABLE_BIAS:
            side = "low" if group["bias"] > 0 else "high"
            sentences.append(
                f"Predictions there are {abs(group['bias']):.3g} too {side} on average, which is "
                f"{share:.0%} of the error."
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
        advice = "Do not use them: " + (
            "on held-out groups they did not help." if weighted else "none was tested."
        )
    return [
        f"The test file has no targets. Of its {new.count:,} rows, {new.outside:,} lie outside the training "
        "range.",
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
        shares = _shares(found.rise.iloc[0])
        sentences += [remedy for kind, remedy in _REMEDIES.items() if shares[kind] == max(shares.values())]
    return sentences


def group_name(label: str) -> str:
    """For a sentence, in which a bare number would pass for a count."""
    return "the test file" if label == "test file" else f"group {label}"


def _matters(found: Diagnosis) -> bool:
    return found.choice.error > NOTABLE_RISE * found.choice.random_error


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
