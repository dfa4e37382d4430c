"""A comparison's tables and plots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kernwerk.report import Bars, Block, HeatMap, Intervals, Note, Table
from kernwerk_plugins.shift._diagnosis.attribution import KINDS
from kernwerk_plugins.shift._diagnosis.coverage import COVERAGE_LEVEL
from kernwerk_plugins.shift._diagnosis.diagnosis import Diagnosis
from kernwerk_plugins.shift._diagnosis.findings import Finding
from kernwerk_plugins.shift._statistics import LEVEL

if TYPE_CHECKING:
    import pandas as pd

_MAX_TABLE_ROWS, _MAX_BARS, _MOVED_PER_GROUP = 200, 15, 5


def summary_table(findings: Sequence[Finding], unit: str) -> Table:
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


def report_blocks(diagnosis: Diagnosis) -> list[Block]:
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
    kind = "sets" if found.classification else "intervals"
    tables = {
        "coverage": (
            f"{COVERAGE_LEVEL:.0%} {kind} from held-out groups, and from random rows",
            found.coverage,
        ),
        "rise": (
            f"Why the {'Brier score' if found.classification else 'error'} rose",
            _clear_parts(found.rise),
        ),
        "movement": ("The columns that moved most", moved.sort_values("group", kind="stable")),
        "labelling": ("What labelled rows would gain", found.labelling),
    }
    return [
        block
        for name, (title, frame) in tables.items()
        if len(frame)
        for block in _table(title, frame, f"{name}.csv")
    ]


def _clear_parts(rise: pd.DataFrame) -> pd.DataFrame:
    """The rises that have a clear cause, and of their parts only those that exceed their margins."""
    rise = rise[rise["cause"] != ""]
    parts = {
        kind: rise[kind].where(rise["separable"] & (rise[kind] > rise[f"{kind}_margin"])) for kind in KINDS
    }
    return rise[["group", "cause", "error_without_shift", "rise", "rise_margin"]].assign(**parts)


def _table(title: str, frame: pd.DataFrame, file: str) -> list[Block]:
    words = {name: frame[name].map({True: "yes", False: "no"}) for name in frame.select_dtypes(bool)}
    cells = frame.assign(**words)[:_MAX_TABLE_ROWS].astype(object)
    rows = cells.where(cells.notna(), None).to_numpy().tolist()
    blocks: list[Block] = [Table(title, [name.replace("_", " ") for name in frame.columns], rows)]
    if len(frame) > _MAX_TABLE_ROWS:
        blocks.append(Note(f"These are the first {_MAX_TABLE_ROWS} rows; {file} has all."))
    return blocks
