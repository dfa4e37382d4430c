"""What a comparison says: the verdict, topic by topic, and the report's tables and plots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from kernwerk import Result
from kernwerk.report import Bars, Block, HeatMap, Intervals, Note, Table, format_number
from kernwerk.utils import list_some
from kernwerk_plugins.datasets import TableRows
from kernwerk_plugins.shift._diagnosis import (
    COVERAGE_LEVEL,
    EXTRAPOLATION,
    KINDS,
    NOTABLE_RISE,
    UNLABELLED,
    Diagnosis,
    changes_by_count,
)
from kernwerk_plugins.shift._findings import (
    MIN_GAIN,
    Finding,
    count_wins,
    has_clear_gain,
    has_gain,
    weights_help,
)
from kernwerk_plugins.shift._rows import final_rows
from kernwerk_plugins.shift._statistics import LEVEL, paired_interval

if TYPE_CHECKING:
    import pandas as pd


# The relative gain over a constant predictor that a model needs, and the scaled HSIC from which a
# dependence is mentioned without being significant.
_MIN_SKILL, _STRONG_DEPENDENCE = 0.03, 0.2
_POOR_COVERAGE = 0.75
_NAMED_MEMBERS = 3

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

_MAX_TABLE_ROWS, _MAX_BARS, _MOVED_PER_GROUP, _MAX_GROUP_COLUMNS = 200, 15, 5, 12


class Topic(NamedTuple):
    #: One short line for the verdict, and further sentences for the report.
    line: str
    details: Sequence[str] = ()


def make_report(found: Diagnosis, fits: int, protocol: list[str]) -> Result:
    """The verdict has at most six lines: the recommendation first, and what to do last."""
    every = [
        _describe_choice(found),
        describe_hsic(found.findings),
        _describe_rise(found),
        _describe_coverage(found),
        _describe_new_rows(found),
        _advise(found),
    ]
    topics = [topic for topic in every if topic]
    details = [Note(" ".join([topic.line, *topic.details])) for topic in topics if topic.details]
    by_group = [_table_by_group(found)] if len(found.choice.groups) > 1 else []
    return Result(
        title=f"Will a model of {', '.join(found.rows.target_columns)} hold up?",
        metrics=found.metrics() | {"compare/fits": fits},
        summary=_summary_table(found.findings, found.unit),
        blocks=[
            *by_group,
            *details,
            *_report_blocks(found),
            *(Note(note, has_rows=True) for note in protocol),
        ],
        notes=[topic.line for topic in topics],
        printed=by_group,
    )


def _describe_choice(found: Diagnosis) -> Topic:
    choice, control, worst = found.choice, found.findings[0], found.choice.worst
    error, constant = format_number(choice.error), format_number(found.constant_error)
    lowest, rows = min(found.findings, key=lambda each: each.error), len(final_rows(found.rows))
    if choice.error >= (1 - _MIN_SKILL) * found.constant_error:
        merit = f"Do not rely on it: its error is {error}, and a constant's {constant}."
    elif paired_interval(choice.errors, found.constant_errors[None], choice.row_groups).sign >= 0:
        merit = f"Its held-out error is {error}, but its lead over a constant ({constant}) may be chance."
    elif choice is control:
        merit = f"Its held-out error is {error}, and a constant's {constant}."
    elif len(choice.outcome.parts()) > 1 and lowest.error < choice.error:
        merit = f"Its held-out error is {error}; {lowest.name}'s {format_number(lowest.error)} may be chance."
    else:
        merit = f"Its held-out error is {error}, and the control's {format_number(control.error)}."
    stored = (
        f"The stored model is {choice.name} ({choice.outcome.final_setting}), refitted on all {rows:,} rows."
    )
    if len(choice.groups) > 1:
        stored += (
            f" Its worst {found.unit} is {format_number(worst['error'])}, in {_group_name(worst['group'])}."
        )
    details = [stored, f"Ignoring the features altogether gives {constant}."]
    if choice is not control and not choice.outcome.method.uses_hsic:  # That comes with the verdict on HSIC.
        details.append(_describe_difference(choice, control))
    if len(found.findings) > 1:
        details.append(f"As the best of {len(found.findings)}, its error is slightly optimistic.")
    details += _describe_dependence(found.dependence, choice)
    names = [method.name for method, _, _ in sorted(choice.outcome.parts(), key=lambda part: -part[2])]
    members = ", ".join(names) if len(names) <= _NAMED_MEMBERS else f"{len(names)} methods"
    name = f"stack of {members}" if choice.outcome.members else choice.name
    return Topic(f"Recommended: {name}. {merit}", details)


def _describe_dependence(dependence: pd.DataFrame, choice: Finding) -> list[str]:
    own = dependence[dependence["method"] == choice.name].sort_values("dependence", ascending=False)
    is_sure = own["q_value"] <= 1 - LEVEL
    sure = list_some(own["feature"][is_sure])
    strong = list_some(own["feature"][~is_sure & (own["dependence"] > _STRONG_DEPENDENCE)])
    sentences = []
    if sure:
        sentences.append(f"The residuals still depend on {sure}, so a shift there can move its error.")
    if strong:
        sentences.append(f"The residuals seem to depend on {strong}, but the data is too little to be sure.")
    if len(own) and not sentences:
        sentences.append("The residuals show no clear dependence on any feature.")
    return sentences


def describe_hsic(findings: Sequence[Finding]) -> Topic | None:
    control, tried = findings[0], [found for found in findings if found.outcome.method.uses_hsic]
    if not tried:
        return None
    best = min(
        tried,
        key=lambda found: (not has_clear_gain(found, control), not has_gain(found, control), found.error),
    )

    def gain(found: Finding) -> str:
        return f"{found.name} has {1 - found.error / control.error:.1%} less error"

    if has_clear_gain(best, control):
        squared = next((found for found in findings[1:] if found.name == "mse"), None)
        lowest = min((found for found in tried if has_gain(found, control)), key=lambda found: found.error)
        line = f"HSIC helped: {gain(best)} than {control.name}"
        if squared and paired_interval(best.errors, squared.errors, best.row_groups).sign >= 0:
            line += ", but not clearly less than plain mse."
        else:
            line += "." if lowest is best else f", and less surely, {gain(lowest)}."
    elif has_gain(best, control):
        doubt = "in a minority of the groups" if best.difference.sign < 0 else "that may be chance"
        line = f"HSIC may have helped: {gain(best)} than {control.name}, but {doubt}."
    elif best.outcome.fallbacks > 0.5:
        line = "HSIC did not help: its fits mostly ended as their squared-error warm start."
    elif best.difference.sign > 0 and best.error > (1 + MIN_GAIN) * control.error:
        line = "HSIC did not help: it made the model worse."
    else:
        line = "HSIC did not help: it made no clear difference."
    details = [_describe_difference(found, control) for found in sorted(tried, key=lambda f: f is not best)]
    details += [
        f"In {found.outcome.fallbacks:.0%} of its fits, {found.name} fell behind its warm start on the "
        "squared error, and kept that model."
        for found in tried
        if found.outcome.fallbacks
    ]
    return Topic(line, details)


def _describe_difference(found: Finding, control: Finding) -> str:
    value, low, high = found.difference
    if control.error == 0:
        return f"{found.name} has an error of {format_number(value)}, and {control.name} none."
    value, low, high = (100 * each / control.error for each in (value, low, high))
    lower = (
        f", and is lower in {count_wins(found)} of {len(found.groups)} groups"
        if len(found.groups) > 1
        else ""
    )
    return (
        f"The error of {found.name} is {abs(value):.1f}% {'below' if value < 0 else 'above'} that of "
        f"{control.name} ({LEVEL:.0%} interval {low:+.1f}% to {high:+.1f}%){lower}."
    )


def _describe_rise(found: Diagnosis) -> Topic:
    choice, promised = found.choice, format_number(found.choice.random_error)
    if len(choice.row_groups) < _MIN_ROWS:
        return Topic("The held-out rows are too few to say whether the shift matters.")
    if not _shift_matters(found):
        line = f"These shifts cost it little: random cross-validation gives {promised}."
        return Topic(line, ["That says nothing about shifts of another kind."])
    if not isinstance(found.rows, TableRows):
        return Topic(f"The shift matters: random cross-validation gives {promised}.")
    worst = _largest_clear_rise(found)
    if worst is None:
        return Topic(
            f"Random cross-validation gives {promised}, but no cause of the rise stands out from chance."
        )
    causes, group = worst["cause"].split(", "), _group_name(worst["group"])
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
        if is_biased and not found.rows.classification and len(found.rows.outputs) == 1:
            side = "low" if own["bias"] > 0 else "high"
            details.append(f"Predictions there are {_number(abs(own['bias']))} too {side} on average.")
    line = f"The shift matters (random CV gives {promised}). The cause in {group}: {_CAUSES[causes[0]]}."
    return Topic(line, [*details, _describe_movement(found.movement, worst["group"])])


def _shift_matters(found: Diagnosis) -> bool:
    least = max(NOTABLE_RISE * found.choice.random_error, _ROUNDING * found.constant_error, _ROUNDING**2)
    return found.choice.error > least and len(found.choice.row_groups) >= _MIN_ROWS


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


def _describe_coverage(found: Diagnosis) -> Topic | None:
    table = found.coverage.dropna()
    if not len(table):
        return None
    kind = f"{COVERAGE_LEVEL:.0%} {'prediction sets' if found.rows.classification else 'intervals'}"
    coverage, worst = table["coverage"].mean(), table.loc[table["coverage"].idxmin()]
    if len(found.choice.groups) == 1:
        line = f"Its {kind} covered {coverage:.0%} of the test file"
        details = ["That was without the test file, on which the stored ones are calibrated too."]
    else:
        line = f"Its {kind} covered {coverage:.0%} in held-out groups"
        details = [f"The least was {worst['coverage']:.0%}, in {_group_name(worst['group'])}."]
    line += ": do not trust them without labelled rows." if coverage < _POOR_COVERAGE else "."
    details += [
        "That is no guarantee for any one site, or for a larger shift than these.",
        f"Calibrated on random rows, they covered {table['random_coverage'].mean():.0%}.",
    ]
    return Topic(line, details)


def _describe_new_rows(found: Diagnosis) -> Topic | None:
    new = found.new_rows
    if new is None:
        return None
    weighted = [each for each in found.findings if each.outcome.method.is_weighted]
    useful = [str(f.outcome.method.unweighted_name) for f in weighted if weights_help(f, found.findings)]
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


def _advise(found: Diagnosis) -> Topic:
    """The remedy for the main cause of a rise, or else whatever gains most."""
    changes, worst = changes_by_count(found.labelling), _largest_clear_rise(found)
    gains = ", ".join(f"{change:+.0%} with {count}" for count, change in changes.items())
    details = [f"In the held-out groups, labelled rows changed the error by {gains}."] if changes else []
    useful = [count for count, change in changes.items() if change < -_NOTABLE_GAIN]
    cause = "" if worst is None else worst["cause"].split(", ")[0]
    is_table = isinstance(found.rows, TableRows)
    if cause in _REMEDIES:
        advice = _REMEDIES[cause]
    elif useful:
        count = min(useful, key=lambda each: abs(each - _USUAL_LABELS))
        use = "predict's data.labelled=FILE" if is_table else "`load(FOLDER).adapt`"
        advice = f"label {count} random new rows for {use}, which cut the error by {-changes[count]:.0%}."
    elif is_table:
        advice = "predict with `kernwerk predict run=FOLDER data.path=FILE interval=0.9`."
    else:
        advice = "predict with `kernwerk predict run=FOLDER`, or with `load(FOLDER)`."
    return Topic(f"What to do: {advice}", details)


def _group_name(label: str) -> str:
    """For a sentence, in which a bare number would pass for a count."""
    if label == "test file":
        return "the test file"
    return label if label.startswith("the ") else f"group {label}"


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _summary_table(findings: Sequence[Finding], unit: str) -> Table:
    columns = ["method", unit, "seed spread", "worst group", "its error", "against control", "random CV"]
    rows: list[list[str | float | None]] = [
        [
            f"{found.name} (control)" if found is findings[0] else _name(found),
            found.error,
            found.seed_spread,
            found.worst["group"],
            float(found.worst["error"]),
            "" if found is findings[0] else _in_percent(found, findings[0]),
            found.random_error,
        ]
        for found in findings
    ]
    return Table("Error on held-out data", columns, rows)


def _table_by_group(diagnosis: Diagnosis) -> Table:
    """As papers on domain generalisation print it: a row for each method, and a column for each group."""
    findings, classes = diagnosis.findings, diagnosis.rows.classification
    labels = findings[0].groups["group"].tolist()
    labels = labels if len(labels) <= _MAX_GROUP_COLUMNS else []

    def cell(error: float, spread: float | None, seeds: int) -> str:
        mean = f"{100 * (1 - error):.1f}" if classes else format_number(error)
        if spread is None or seeds == 1:
            return mean
        margin = spread / seeds**0.5
        return (
            f"{mean} ± {100 * margin:.1f}" if classes else f"{mean} ± {format_number(float(f'{margin:.2g}'))}"
        )

    def row(found: Finding) -> list[str]:
        groups = found.groups[["error", "seed_spread"]].to_numpy()[: len(labels)]
        pairs = [*groups, (found.error, found.seed_spread), found.worst[["error", "seed_spread"]]]
        name = f"{found.name} (control)" if found is findings[0] else found.name
        return [name, *(cell(error, spread, len(found.errors)) for error, spread in pairs)]

    what = "Accuracy in %" if classes else diagnosis.unit.capitalize()
    title = f"{what} in each held-out group, ± its standard error over the seeds"
    return Table(title, ["method", *labels, "average", "worst"], [*map(row, findings)])


def _name(found: Finding) -> str:
    parts = found.outcome.parts()
    if found.outcome.members and len(parts) == 1:
        # Its error is that of each fold's own weights, and so need not be this method's.
        return f"{found.name} (ends as {parts[0][0].name})"
    return found.name


def _in_percent(found: Finding, control: Finding) -> str:
    if control.error == 0:
        return f"{found.difference.value:+.3g}"
    return "{:+.1%} ({:+.1%} to {:+.1%})".format(*(value / control.error for value in found.difference))


def _report_blocks(diagnosis: Diagnosis) -> list[Block]:
    findings, choice, unit = diagnosis.findings, diagnosis.choice, diagnosis.unit
    table, dependence = diagnosis.comparison, diagnosis.dependence
    control, others = findings[0], findings[1:]
    errors = {found.name: found.error for found in findings} | {"a constant": diagnosis.constant_error}
    shown: list[Block] = [Bars("Held-out error", unit, errors)]
    if others:
        title = f"Against {control.name}, with {LEVEL:.0%} intervals"
        shown.append(
            Intervals(title, f"difference in {unit}; left is better", {f.name: f.difference for f in others})
        )
    if others and len(control.groups) > 1:
        shares = [100 * f.groups["difference"] / control.groups["error"].clip(lower=1e-12) for f in others]
        names, labels = [found.name for found in others], control.groups["group"].tolist()
        shown.append(HeatMap(f"Error against {control.name} in each group, in %", names, labels, shares))
    gaps = {found.name: found.error - found.random_error for found in findings}
    shown.append(Bars("What random cross-validation hides", f"held-out less random {unit}", gaps))
    # With autocorrelated rows, chance alone can give a column the longest bar.
    is_clear = (dependence["method"] == choice.name) & (dependence["q_value"] <= 1 - LEVEL)
    own = dependence[is_clear].nlargest(_MAX_BARS, "dependence")
    if len(own):
        strengths = dict(zip(own["feature"], own["dependence"], strict=True))
        shown.append(Bars(f"What the residuals of {choice.name} depend on", "scaled HSIC, 0 to 1", strengths))
    groups = table[table["scope"] == "group"].drop(columns=["scope", "random_cv_error", "gap_to_random_cv"])
    clearest = dependence.sort_values(["method", "q_value", "dependence"], ascending=[True, True, False])
    return [
        *shown,
        *_diagnosis_tables(diagnosis),
        *_table("Each group", groups, "comparison.csv"),
        *_table("Dependence of the residuals", clearest.groupby("method").head(_MAX_BARS), "dependence.csv"),
    ]


def _diagnosis_tables(found: Diagnosis) -> list[Block]:
    moved = found.movement[found.movement["q_value"] <= 1 - LEVEL].groupby("group").head(_MOVED_PER_GROUP)
    kind = "sets" if found.rows.classification else "intervals"
    tables = {
        "coverage": (
            f"{COVERAGE_LEVEL:.0%} {kind} from held-out groups, and from random rows",
            found.coverage,
        ),
        "rise": (
            f"Why the {'Brier score' if found.rows.classification else 'error'} rose",
            _clear_parts(found.rise),
        ),
        "movement": ("The columns that moved most", moved.sort_values("group", kind="stable")),
        "labelling": ("What labelled rows would gain", found.labelling),
    }
    return [block for name, (title, frame) in tables.items() for block in _table(title, frame, f"{name}.csv")]


def _clear_parts(rise: pd.DataFrame) -> pd.DataFrame:
    """The rises that have a clear cause, and of their parts only those that exceed their margins."""
    rise = rise[rise["cause"] != ""]
    parts = {
        kind: rise[kind].where(rise["separable"] & (rise[kind] > rise[f"{kind}_margin"])) for kind in KINDS
    }
    return rise[["group", "cause", "error_without_shift", "rise", "rise_margin"]].assign(**parts)


def _table(title: str, frame: pd.DataFrame, file: str) -> list[Block]:
    if not len(frame):
        return []
    words = {name: frame[name].map({True: "yes", False: "no"}) for name in frame.select_dtypes(bool)}
    cells = frame.assign(**words)[:_MAX_TABLE_ROWS].astype(object)
    rows = cells.where(cells.notna(), None).to_numpy().tolist()
    blocks: list[Block] = [Table(title, [name.replace("_", " ") for name in frame.columns], rows)]
    if len(frame) > _MAX_TABLE_ROWS:
        blocks.append(Note(f"These are the first {_MAX_TABLE_ROWS} rows; {file} has all."))
    return blocks
