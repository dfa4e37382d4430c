"""What a comparison says: the verdict, topic by topic, and the report's tables and plots."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kernwerk import Result
from kernwerk.report import Bars, Block, HeatMap, Intervals, Note, Rounded, Table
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
    EXTRAPOLATION: "new inputs, or a changed target",
}
_MORE_ROWS = "add training rows like the new ones, and distrust predictions marked outside_training_range."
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
# An interval that is wider than this, as a share of the control's error, is given in whole percents.
_WIDE_INTERVAL = 0.1

_METHODS = {
    "group_dro": "the control, weighted towards its worst training group",
    "anchor": "a linear model that is penalised for errors that differ by group",
    "boosting": "gradient-boosted trees",
    "kernel": "kernel ridge regression with learned kernels",
    "stack": "a weighted mean of the other methods",
}
_RISE_PARTS = (
    "The rise is split by cause. 'offset' is a constant bias in the predictions, 'inputs' is a move to "
    "inputs where the model is worse, and 'relation' is a change in how the target depends on them. Only the "
    "parts that exceed their uncertainty are shown."
)
# The columns of the CSV files, as the report heads them and rounds them.
_HEADINGS = {
    "random_coverage": "coverage if calibrated on random rows",
    "random_width": "their width",
    "rise_margin": f"± ({LEVEL:.0%})",
    "before": "training rows",
    "after": "this group",
    "deviations": "change in standard deviations",
    "mmd": "MMD",
    "q_value": "q-value",
    "adapted_error": "error after adapting",
    "dependence": "scaled HSIC",
    "spread": "residual std",
    "seed_spread": "std over seeds",
}
_FORMS = {
    **dict.fromkeys(["coverage", "random_coverage"], ".0%"),
    **dict.fromkeys(["deviations", "mmd", "dependence"], "z.2f"),
    "q_value": ".2g",
}
# For a column, the one that has its margin.
_MARGINS = dict.fromkeys(["rise", "rise_margin", *KINDS], "rise_margin") | {"seed_spread": "seed_spread"}


class Topic(NamedTuple):
    #: One short line for the verdict, and further sentences for the report, which follow it there.
    line: str
    details: Sequence[str] = ()


def make_report(found: Diagnosis, fits: int, protocol: list[str]) -> Result:
    """The verdict has at most six lines: the recommendation first, and what to do last."""
    every = {
        "The recommended model": _describe_choice(found),
        "Did HSIC help?": describe_hsic(found.findings),
        "Does the shift matter?": _describe_rise(found),
        "Do the prediction intervals hold?": _describe_coverage(found),
        "The rows of the test file": _describe_new_rows(found),
        "Would a few labelled rows help?": _advise(found),
    }
    topics = {title: topic for title, topic in every.items() if topic}
    details = [Note(" ".join(topic.details), title=title) for title, topic in topics.items() if topic.details]
    ranked = sorted(found.findings, key=lambda each: each.error)
    by_group = [_table_by_group(found, ranked)] if len(found.choice.groups) > 1 else []
    return Result(
        title=f"Will a model of {', '.join(found.rows.target_columns)} hold up?",
        metrics=found.metrics() | {"compare/fits": fits},
        summary=_summary_table(found, ranked),
        blocks=[
            _explain_summary(found),
            *by_group,
            *details,
            *_report_blocks(found, ranked),
            *(
                Note(note, has_rows=True, title="" if index else "How the methods were compared")
                for index, note in enumerate(protocol)
            ),
        ],
        notes=[topic.line for topic in topics.values()],
        printed=by_group,
    )


def _describe_choice(found: Diagnosis) -> Topic:
    choice, control, worst = found.choice, found.findings[0], found.choice.worst
    error, constant = Rounded(choice.error), Rounded(found.constant_error)
    lowest, rows = min(found.findings, key=lambda each: each.error), len(final_rows(found.rows))
    if choice.error >= (1 - _MIN_SKILL) * found.constant_error:
        merit = f"Do not rely on it: its error is {error}, and predicting a constant gives {constant}."
    elif paired_interval(choice.errors, found.constant_errors[None], choice.row_groups).sign >= 0:
        merit = f"Its held-out error of {error} is not clearly below a constant prediction's {constant}."
    elif choice is control:
        merit = f"Its held-out error is {error}, against {constant} for predicting a constant."
    elif len(choice.outcome.parts()) > 1 and lowest.error < choice.error:
        merit = f"Its held-out error of {error} ties with {lowest.name}'s {Rounded(lowest.error)}."
    else:
        merit = f"Its held-out error is {error}, against {Rounded(control.error)} for {control.name}."
    details = [
        f"The stored model is {choice.name} ({choice.outcome.final_setting}), refitted on all {rows:,} rows.",
        f"Its held-out {found.unit} is {error}, and predicting a constant gives {constant}.",
    ]
    if len(choice.groups) > 1:
        details.append(f"It does worst in {_group_name(worst['group'])}, with {Rounded(worst['error'])}.")
    if choice is not control and not choice.outcome.method.uses_hsic:  # That comes with the verdict on HSIC.
        details.append(_describe_difference(choice, control))
    if len(found.findings) > 1:
        details.append(
            f"It was chosen from {len(found.findings)} methods, so its error is slightly optimistic."
        )
    details += _explain_passing_over(lowest, choice)
    details += _describe_dependence(found.dependence, choice)
    names = [method.name for method, _, _ in sorted(choice.outcome.parts(), key=lambda part: -part[2])]
    members = ", ".join(names) if len(names) <= _NAMED_MEMBERS else f"{len(names)} methods"
    name = f"stack of {members}" if choice.outcome.members else choice.name
    return Topic(f"Recommended: {name}. {merit}", details)


def _explain_passing_over(lowest: Finding, choice: Finding) -> list[str]:
    """Why the table's first row is not the recommended one."""
    if lowest.error >= choice.error:
        return []
    parts = lowest.outcome.parts()
    if lowest.outcome.members and len(parts) == 1:
        reason = f"it comes down to {parts[0][0].name} alone"
    elif len(choice.outcome.parts()) > 1:
        reason = "a mean of methods that comes this close is the safer choice for a new group"
    else:
        reason = "its gain is too small or too uncertain to count"
    return [f"The error of {lowest.name} is lower, but {reason}."]


def _describe_dependence(dependence: pd.DataFrame, choice: Finding) -> list[str]:
    own = dependence[dependence["method"] == choice.name].sort_values("dependence", ascending=False)
    is_sure = own["q_value"] <= 1 - LEVEL
    sure = list_some(own["feature"][is_sure])
    strong = list_some(own["feature"][~is_sure & (own["dependence"] > _STRONG_DEPENDENCE)])
    sentences = []
    if sure:
        sentences.append(f"The residuals still depend on {sure}, so a shift there can move its error.")
    if strong:
        sentences.append(f"The residuals seem to depend on {strong}, but there are too few rows to be sure.")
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
        return f"{found.name} has {_percent(1 - found.error / control.error, found, control)} less"

    lead = f"{gain(best)} error than {control.name}" if has_gain(best, control) else ""
    if has_clear_gain(best, control):
        squared = next((found for found in findings[1:] if found.name == "mse"), None)
        lowest = min((found for found in tried if has_gain(found, control)), key=lambda found: found.error)
        line = f"HSIC helped: {lead}"
        if squared and paired_interval(best.errors, squared.errors, best.row_groups).sign >= 0:
            line += ", but not clearly less than plain mse."
        else:
            line += "." if lowest is best else f"; {gain(lowest)}, but that is less certain."
    elif has_gain(best, control):
        doubt = "it wins in at most half of the groups" if best.difference.sign < 0 else "that may be chance"
        line = f"HSIC may have helped: {lead}, but {doubt}."
    elif best.outcome.fallbacks > 0.5:
        line = "HSIC did not help: most of its fits fell back to their warm start on the squared error."
    elif best.difference.sign > 0 and best.error > (1 + MIN_GAIN) * control.error:
        line = "HSIC did not help: it made the model worse."
    else:
        line = "HSIC did not help: it made no clear difference."
    details = [_describe_difference(found, control) for found in sorted(tried, key=lambda f: f is not best)]
    details += [
        f"In {found.outcome.fallbacks:.0%} of its fits, {found.name} did worse than its warm start on the "
        "squared error, so the warm start's model was kept."
        for found in tried
        if found.outcome.fallbacks
    ]
    return Topic(line, details)


def _describe_difference(found: Finding, control: Finding) -> str:
    value = found.difference.value
    if control.error == 0:
        return f"{found.name} has an error of {Rounded(value)}, and {control.name} none."
    lower = (
        f", and is lower in {count_wins(found)} of {len(found.groups)} groups"
        if len(found.groups) > 1
        else ""
    )
    return (
        f"The error of {found.name} is {_percent(abs(value) / control.error, found, control)} "
        f"{'below' if value < 0 else 'above'} that of {control.name} "
        f"({LEVEL:.0%} interval {_percent_interval(found, control)}){lower}."
    )


def _percent(share: float, found: Finding, control: Finding, sign: str = "") -> str:
    """A share of the control's error, with the digits that the method's interval supports."""
    is_wide = found.difference.high - found.difference.low > _WIDE_INTERVAL * control.error
    return f"{share:{sign}.{0 if is_wide and abs(share) >= 0.01 else 1}%}"


def _percent_interval(found: Finding, control: Finding) -> str:
    return " to ".join(_percent(end / control.error, found, control, "+") for end in found.difference[1:])


def _describe_rise(found: Diagnosis) -> Topic:
    choice, promised = found.choice, Rounded(found.choice.random_error)
    if len(choice.row_groups) < _MIN_ROWS:
        return Topic("The held-out rows are too few to say whether the shift matters.")
    both = (
        f"The recommended model's error is {promised} on rows that are held out at random, as in ordinary "
        f"cross-validation (random CV), and {Rounded(choice.error)} under the shift."
    )
    if not _shift_matters(found):
        line = f"The shift costs little: random cross-validation gives an error of {promised}."
        return Topic(line, [both, "That says nothing about shifts of another kind."])
    matters = f"The shift matters: random CV gives an error of only {promised}."
    if not isinstance(found.rows, TableRows):
        return Topic(matters, [both])
    worst = _largest_clear_rise(found)
    if worst is None:
        line = (
            f"Random CV gives an error of only {promised}, but no cause of the rise stands out from chance."
        )
        return Topic(line, [both])
    causes, group = worst["cause"].split(", "), _group_name(worst["group"])
    parts = (f"{_share(worst, kind):.0%} is {_CAUSES[kind]}" for kind in causes)
    details = [
        both,
        f"Of the rise in {group}, {', and '.join(parts)}."
        if worst["separable"]
        else f"In {group}, extrapolation cannot be told apart from a change in the target.",
    ]
    for _, own in choice.groups[choice.groups["group"] == worst["group"]].iterrows():
        is_biased = (
            "offset" in causes if worst["separable"] else own["bias"] ** 2 > _NOTABLE_BIAS * own["error"]
        )
        if is_biased and not found.rows.classification and len(found.rows.outputs) == 1:
            side = "low" if own["bias"] > 0 else "high"
            details.append(f"Predictions there are {Rounded(abs(own['bias']))} too {side} on average.")
    line = f"{matters} Cause in {group}: {_CAUSES[causes[0]]}."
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
        return f"{name} is {row['level']} in {after:.0%} of the rows ({before:.0%} in training)"
    if abs(row["deviations"]) < _NOTABLE_MOVE:
        return f"{name} is spread differently"
    verb = "rose" if after > before else "fell"
    return f"{name} {verb} by {Rounded(abs(after - before))}, to {Rounded(after)}"


def _describe_coverage(found: Diagnosis) -> Topic | None:
    table = found.coverage.dropna()
    if not len(table):
        return None
    kind = f"{COVERAGE_LEVEL:.0%} prediction {'sets' if found.rows.classification else 'intervals'}"
    coverage, worst = table["coverage"].mean(), table.loc[table["coverage"].idxmin()]
    is_file = len(found.choice.groups) == 1
    covered = f"{kind} covered {coverage:.0%} of the {'test file' if is_file else 'rows in held-out groups'}"
    details = [
        f"The recommended model's {covered}.",
        "The stored ones are calibrated on the test file too."
        if is_file
        else f"The lowest coverage was {worst['coverage']:.0%}, in {_group_name(worst['group'])}.",
        "That is no guarantee for any one site, or for a larger shift than these.",
        f"When calibrated on random rows instead, they covered {table['random_coverage'].mean():.0%}.",
    ]
    doubt = ": do not trust them without labelled rows" if coverage < _POOR_COVERAGE else ""
    return Topic(f"Its {covered}{doubt}.", details)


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
        "The test file has no targets, so all errors are those of held-out training rows.",
        _describe_movement(found.movement, UNLABELLED),
        f"The importance weights in weights.csv give the {len(new.weights):,} training rows an "
        f"effective sample size of {new.effective_rows:,.0f}.",
        advice,
    ]
    outside = f"Of the test file's {new.count:,} rows, {new.outside:,} lie outside the training range."
    return Topic(f"{outside} It has no targets to test on.", details)


def _advise(found: Diagnosis) -> Topic:
    """The remedy for the main cause of a rise, or else whatever gains most."""
    changes, worst = changes_by_count(found.labelling), _largest_clear_rise(found)
    gains = ", ".join(f"{change:+z.0%} with {count} rows" for count, change in changes.items())
    details = [f"Adapting the model to labelled rows of a held-out group changed its error there by {gains}."]
    useful = [count for count, change in changes.items() if change < -_NOTABLE_GAIN]
    cause = "" if worst is None else worst["cause"].split(", ")[0]
    is_table = isinstance(found.rows, TableRows)
    if cause in _REMEDIES:
        advice = _REMEDIES[cause]
    elif useful:
        count = min(useful, key=lambda each: abs(each - _USUAL_LABELS))
        use = "predict with `data.labelled=FILE`" if is_table else "call `load(FOLDER).adapt`"
        advice = f"label {count} random new rows and {use}. Here that cut the error by {-changes[count]:.0%}."
    elif is_table:
        advice = "predict with `kernwerk predict run=FOLDER data.path=FILE interval=0.9`."
    else:
        advice = "predict with `kernwerk predict run=FOLDER`, or with `load(FOLDER)`."
    return Topic(f"What to do: {advice}", details if changes else ())


def _group_name(label: str) -> str:
    """For a sentence, in which a bare number would pass for a count."""
    if label == "test file":
        return "the test file"
    return label if label.startswith("the ") else f"group {label}"


def _summary_table(diagnosis: Diagnosis, ranked: list[Finding]) -> Table:
    control, has_groups = diagnosis.findings[0], len(diagnosis.choice.groups) > 1
    columns = ["method", diagnosis.unit, f"against control ({LEVEL:.0%} interval)", "random CV"]
    rows: list[list[str | float | None]] = [
        [
            _name(found, diagnosis),
            Rounded(found.error),
            "" if found is control else _against(found, control),
            Rounded(found.random_error),
            *([f"{Rounded(found.worst['error'])} ({found.worst['group']})"] if has_groups else []),
        ]
        for found in ranked
    ]
    columns += ["worst error (group)"] if has_groups else []
    return Table("Error on held-out data", columns, rows, marked=[ranked.index(diagnosis.choice)])


def _explain_summary(diagnosis: Diagnosis) -> Note:
    names = [found.name for found in diagnosis.findings]
    sentences = [
        f"The lowest error comes first. The control, {names[0]}, is what the others are compared with: an "
        "interval that includes 0 shows no clear difference from it. Random CV is the error that ordinary "
        "cross-validation would report.",
        *(f"'{name}' is {_METHODS[name]}." for name in names if name in _METHODS),
    ]
    return Note(" ".join(sentences))


def _table_by_group(diagnosis: Diagnosis, findings: list[Finding]) -> Table:
    """As papers on domain generalisation print it: a row for each method, and a column for each group."""
    classes = diagnosis.rows.classification
    labels = findings[0].groups["group"].tolist()
    labels = labels if len(labels) <= _MAX_GROUP_COLUMNS else []

    def cell(error: float, spread: float | None, seeds: int) -> str:
        mean = f"{100 * (1 - error):.1f}" if classes else str(Rounded(error))
        if spread is None or seeds == 1:
            return mean
        margin = spread / seeds**0.5
        # An error of 3% ends a number at its third digit, where the mean ends.
        return f"{mean} ± {100 * margin:.1f}" if classes else f"{mean} ± {Rounded(margin, 0.03 * error)}"

    def row(found: Finding) -> list[str]:
        groups = found.groups[["error", "seed_spread"]].to_numpy()[: len(labels)]
        pairs = [*groups, (found.error, found.seed_spread), found.worst[["error", "seed_spread"]]]
        return [_name(found, diagnosis), *(cell(error, spread, len(found.errors)) for error, spread in pairs)]

    what = "Accuracy in %" if classes else diagnosis.unit.capitalize()
    title = f"{what} in each held-out group"
    if any(len(each.errors) > 1 for each in findings):
        title += ", ± its standard error over the seeds"
    columns, marked = ["method", *labels, "average", "worst"], [findings.index(diagnosis.choice)]
    return Table(title, columns, [*map(row, findings)], marked=marked)


def _name(found: Finding, diagnosis: Diagnosis) -> str:
    parts = found.outcome.parts()
    roles = {
        "control": found is diagnosis.findings[0],
        "recommended": found is diagnosis.choice,
        # Its error is that of each fold's own weights, and so need not be this method's.
        f"ends as {parts[0][0].name}": found.outcome.members and len(parts) == 1,
    }
    held = ", ".join(role for role, holds in roles.items() if holds)
    return f"{found.name} ({held})" if held else found.name


def _against(found: Finding, control: Finding) -> str:
    if control.error == 0:
        return f"{found.difference.value:+.3g}"
    change = _percent(found.difference.value / control.error, found, control, "+")
    return f"{change} ({_percent_interval(found, control)})"


def _report_blocks(diagnosis: Diagnosis, ranked: list[Finding]) -> list[Block]:
    control, choice, unit = diagnosis.findings[0], diagnosis.choice, diagnosis.unit
    dependence, others = diagnosis.dependence, [found for found in ranked if found is not control]
    errors = {found.name: found.error for found in ranked} | {"a constant": diagnosis.constant_error}
    shown: list[Block] = [Bars("Held-out error", unit, errors)]
    if others:
        title = f"Against {control.name}, with {LEVEL:.0%} intervals"
        shown.append(
            Intervals(title, "difference in error; left is better", {f.name: f.difference for f in others})
        )
    if others and len(control.groups) > 1:
        shares = [100 * f.groups["difference"] / control.groups["error"].clip(lower=1e-12) for f in others]
        names, labels = [found.name for found in others], control.groups["group"].tolist()
        shown.append(HeatMap(f"Error against {control.name} in each group, in %", names, labels, shares))
    gaps = {found.name: found.error - found.random_error for found in ranked}
    shown.append(Bars("What random cross-validation hides", "held-out error minus random CV error", gaps))
    # With autocorrelated rows, chance alone can give a column the longest bar.
    is_clear = (dependence["method"] == choice.name) & (dependence["q_value"] <= 1 - LEVEL)
    own = dependence[is_clear].nlargest(_MAX_BARS, "dependence")
    if len(own):
        strengths = dict(zip(own["feature"], own["dependence"], strict=True))
        shown.append(Bars(f"What the residuals of {choice.name} depend on", "scaled HSIC, 0 to 1", strengths))
    groups = choice.groups[["group", "rows", "error", "bias", "spread", "seed_spread", "setting"]]
    clearest = dependence.sort_values(["q_value", "dependence"], ascending=[True, False])
    clearest = clearest[clearest["q_value"] <= 1 - LEVEL].groupby("method").head(_MAX_BARS)
    return [
        *shown,
        *_table(f"Each group under {choice.name}", groups, "comparison.csv"),
        *_diagnosis_tables(diagnosis),
        *_table("Features that the residuals depend on", clearest, "dependence.csv"),
    ]


def _diagnosis_tables(found: Diagnosis) -> list[Block]:
    moved = found.movement[found.movement["q_value"] <= 1 - LEVEL].groupby("group").head(_MOVED_PER_GROUP)
    kind = "sets" if found.rows.classification else "intervals"
    coverage = f"{COVERAGE_LEVEL:.0%} prediction {kind} in each held-out group"
    error = "Brier score" if found.rows.classification else "error"
    rise = _table(f"Why the {error} rose", _clear_parts(found.rise), "rise.csv")
    return [
        *_table(coverage, found.coverage, "coverage.csv"),
        *([*rise, Note(_RISE_PARTS)] if rise else []),
        *_table("The columns that moved most", moved.sort_values("group", kind="stable"), "movement.csv"),
        *_table("What labelled rows would gain", found.labelling, "labelling.csv"),
    ]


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
    shown = frame[:_MAX_TABLE_ROWS].dropna(axis=1, how="all").drop(columns="p_value", errors="ignore")

    def cell(row: dict[Any, Any], name: str) -> str | float | None:
        if not isinstance(row[name], float):
            return row[name]
        margin = row.get(_MARGINS.get(name))
        return None if math.isnan(row[name]) else Rounded(row[name], margin, _FORMS.get(name))

    rows = [[cell(row, name) for name in row] for row in shown.to_dict("records")]
    blocks: list[Block] = [
        Table(title, [_HEADINGS.get(name, name.replace("_", " ")) for name in shown], rows)
    ]
    if len(frame) > _MAX_TABLE_ROWS:
        blocks.append(Note(f"These are the first {_MAX_TABLE_ROWS} rows; {file} has all."))
    return blocks
