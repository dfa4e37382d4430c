"""The sentences on why the error rose, how far new rows moved, and what to do about it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kernwerk.report import format_number
from kernwerk.utils import list_some
from kernwerk_plugins.shift._diagnosis.attribution import EXTRAPOLATION, KINDS, NOTABLE_RISE
from kernwerk_plugins.shift._diagnosis.choice import weights_help
from kernwerk_plugins.shift._diagnosis.diagnosis import Diagnosis
from kernwerk_plugins.shift._diagnosis.labelling import changes_by_count
from kernwerk_plugins.shift._diagnosis.movement import UNLABELLED
from kernwerk_plugins.shift._statistics import LEVEL

if TYPE_CHECKING:
    import pandas as pd

_CAUSES = {
    "offset": "a constant offset",
    "inputs": "a change in the inputs",
    "relation": "a changed relation to the target",
    EXTRAPOLATION: "inputs far from the training rows",
}
_MORE_ROWS = "add training rows like the new ones, and distrust rows marked outside_training_range."
_REMEDIES = {
    "inputs": _MORE_ROWS,
    EXTRAPOLATION: _MORE_ROWS,
    "relation": "look for a column that the table lacks, or train again with rows from the new site.",
}
# What is worth a mention: a share of the error, standard deviations, and a relative gain.
_NOTABLE_BIAS, _NOTABLE_MOVE, _NOTABLE_GAIN = 0.1, 0.2, 0.05
# Of a constant's error, what float32 leaves of a perfect fit.
_ROUNDING = 1e-9
_LISTED, _MIN_ROWS, _USUAL_LABELS = 3, 10, 20


class Topic(NamedTuple):
    #: One short line for the verdict, and further sentences for the report.
    line: str
    details: Sequence[str] = ()


def describe_rise(found: Diagnosis) -> Topic:
    choice, promised = found.choice, format_number(found.choice.random_error)
    if len(found.groups) < _MIN_ROWS:
        return Topic("The held-out rows are too few to say whether the shift matters.")
    if not _shift_matters(found):
        line = f"These shifts cost it little: random cross-validation gives {promised}."
        return Topic(line, ["That says nothing about shifts of another kind."])
    worst = _largest_clear_rise(found)
    if worst is None:
        return Topic(
            f"Random cross-validation gives {promised}, but no cause of the rise stands out from chance."
        )
    causes, group = worst["cause"].split(", "), group_name(worst["group"])
    parts = (f"{_share(worst, kind):.0%} is {_CAUSES[kind]}" for kind in causes)
    details = [
        f"Of the rise in {group}, {', and '.join(parts)}."
        if worst["separable"]
        else f"In {group}, extrapolation cannot be told from a change in the target."
    ]
    for _, own in choice.groups[choice.groups["group"] == worst["group"]].iterrows():
        is_biased = (
            "offset" in causes if worst["separable"] else own["bias"] ** 2 > _NOTABLE_BIAS * own["error"]
        )
        if found.has_one_target and is_biased:
            side = "low" if own["bias"] > 0 else "high"
            details.append(f"Predictions there are {_number(abs(own['bias']))} too {side} on average.")
    line = f"The shift matters (random CV gives {promised}). The cause in {group}: {_CAUSES[causes[0]]}."
    return Topic(line, [*details, _describe_movement(found.movement, worst["group"])])


def describe_new_rows(found: Diagnosis) -> Topic | None:
    new = found.new_rows
    if new is None:
        return None
    weighted = [each for each in found.findings if each.outcome.method.is_weighted]
    useful = [
        str(f.outcome.method.unweighted_name)
        for f in weighted
        if weights_help(f, found.findings, found.groups)
    ]
    if useful:
        advice = f"On held-out groups such weights helped {' and '.join(useful)}"
        advice += (
            "." if found.choice.outcome.method.is_weighted else f", but {found.choice.name} does without."
        )
    elif weighted:
        advice = "They are not recommended: they did not help on held-out groups, "
        advice += "though those may have moved less."
    else:
        advice = "They are not recommended: no method here can take them."
    details = [
        "So all errors are those of held-out training rows.",
        _describe_movement(found.movement, UNLABELLED),
        f"The importance weights in weights.csv leave an effective {new.effective_rows:,.0f} of the "
        f"{len(new.weights):,} training rows.",
        advice,
    ]
    outside = f"Of the test file's {new.count:,} rows, {new.outside:,} lie outside the training range."
    return Topic(f"{outside} It has no targets to test on.", details)


def advise(found: Diagnosis) -> Topic:
    """The remedy for the main cause of a rise, or else whatever gains most."""
    changes, worst = changes_by_count(found.labelling), _largest_clear_rise(found)
    gains = ", ".join(f"{change:+.0%} with {count}" for count, change in changes.items())
    details = [f"In the held-out groups, labelled rows changed the error by {gains}."] if changes else []
    useful = [count for count, change in changes.items() if change < -_NOTABLE_GAIN]
    cause = "" if worst is None else worst["cause"].split(", ")[0]
    if cause in _REMEDIES:
        advice = _REMEDIES[cause]
    elif useful:
        count = min(useful, key=lambda each: abs(each - _USUAL_LABELS))
        advice = f"label {count} random new rows for predict's data.labelled=FILE, which cut the error by "
        advice += f"{-changes[count]:.0%}."
    else:
        advice = "predict with `kernwerk predict run=FOLDER data.path=FILE interval=0.9`."
    return Topic(f"What to do: {advice}", details)


def group_name(label: str) -> str:
    """For a sentence, in which a bare number would pass for a count."""
    if label == "test file":
        return "the test file"
    return label if label.startswith("the ") else f"group {label}"


def _shift_matters(found: Diagnosis) -> bool:
    least = max(NOTABLE_RISE * found.choice.random_error, _ROUNDING * found.constant_error, _ROUNDING**2)
    return found.choice.error > least and len(found.groups) >= _MIN_ROWS


def _largest_clear_rise(found: Diagnosis) -> pd.Series | None:
    """The largest rise that has a clear cause."""
    clear = found.rise[found.rise["cause"] != ""]
    return clear.iloc[0] if len(clear) and _shift_matters(found) else None


def _share(rise: pd.Series, kind: str) -> float:
    """A part that lowered the error has no share in the rise."""
    return rise[kind] / sum(max(rise[each], 0.0) for each in KINDS)


def _describe_movement(movement: pd.DataFrame, group: str) -> str:
    own = movement[(movement["group"] == group) & (movement["q_value"] <= 1 - LEVEL)]
    if not len(own):
        return "No column moved clearly."
    moves = [_describe_move(row) for _, row in own.iterrows()]
    return f"What moved: {list_some(moves, _LISTED, '; ')}."


def _describe_move(row: pd.Series) -> str:
    name, before, after = row["feature"], row["before"], row["after"]
    if isinstance(row["level"], str):
        return f"{name} is {row['level']} in {after:.0%} of the rows, from {before:.0%}"
    if abs(row["deviations"]) < _NOTABLE_MOVE:
        return f"{name} is spread differently"
    verb = "rose" if after > before else "fell"
    return f"{name} {verb} by {_number(abs(after - before))}, to {_number(after)}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
