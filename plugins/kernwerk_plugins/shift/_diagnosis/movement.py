"""Which columns moved between two samples, by a kernel two-sample test that allows for autocorrelation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from kernwerk import MIN_STORED_ROWS, Encoding
from kernwerk_plugins.shift._diagnosis.evidence import Evidence
from kernwerk_plugins.shift._features import kernel_features
from kernwerk_plugins.shift._statistics import two_sample_test

if TYPE_CHECKING:
    import pandas as pd

#: What the rows of a test file without targets are called.
UNLABELLED = "the new rows"
# A Gaussian kernel on one column has a low rank.
_COLUMN_RANK = 12
# From this change in the share of empty cells, that is reported in place of the mean.
_NOTABLE_GAPS = 0.2
_MOVEMENT_COLUMNS = {
    "group": str,
    "feature": str,
    "level": object,
    "before": float,
    "after": float,
    **dict.fromkeys(["deviations", "mmd", "p_value", "q_value"], float),
}


def movement_table(evidence: Evidence) -> pd.DataFrame:
    """For each outer fold, and for unlabelled rows, a row for each feature but dates, which always move."""
    import pandas as pd
    from scipy.stats import false_discovery_control

    rows, plan = evidence.rows, evidence.plan
    frame = rows.frame[list(evidence.encoding.columns)]
    if rows.unlabelled is not None:
        frame = pd.concat([frame, rows.unlabelled[frame.columns]])
        frame.attrs = rows.frame.attrs
    # Of all rows, since the model's own encoding hides new levels and new gaps. Rare levels stay unnamed,
    # since the report may reach a logger.
    encoding = Encoding.of(frame, evidence.encoding.categorical, rows.missing, min_rows=MIN_STORED_ROWS)
    inputs = encoding.apply(frame, warn=False)

    def strata(numbers: np.ndarray) -> list[np.ndarray]:
        return [
            evidence.in_time_order(numbers[plan.sets[numbers] == k]) for k in np.unique(plan.sets[numbers])
        ]

    pairs = {plan.name(k): (strata(fold.train), strata(fold.test)) for k, fold in enumerate(plan.outer)}
    if rows.unlabelled is not None:
        pairs[UNLABELLED] = strata(np.arange(rows.own)), [np.arange(rows.own, len(inputs))]
    table: list[dict[str, Any]] = []
    for name, span in encoding.spans.items():
        if rows.frame[name].dtype.kind == "M":
            continue
        values, is_category = inputs[:, span].numpy(), name in encoding.categorical
        features = values / 2**0.5 if is_category else kernel_features(inputs[:, span], _COLUMN_RANK).numpy()
        levels = [each.removeprefix(f"{name}=") for each in encoding.names[span]] if is_category else None
        for group, (old, new) in pairs.items():
            mmd, p_value = two_sample_test([features[each] for each in old], [features[each] for each in new])
            change = _change(values[np.concatenate(old)], values[np.concatenate(new)], levels)
            table.append({"group": group, "feature": name, **change, "mmd": mmd, "p_value": p_value})
    found = pd.DataFrame(table, columns=list(_MOVEMENT_COLUMNS)).astype(_MOVEMENT_COLUMNS)
    if table:
        found["q_value"] = found.groupby("group")["p_value"].transform(false_discovery_control)
    return found.sort_values("mmd", ascending=False, kind="stable", ignore_index=True)


def _change(old: np.ndarray, new: np.ndarray, levels: Sequence[str] | None) -> dict[str, Any]:
    """Of the mean; or for a category, of the share of the level that changed most."""
    if levels is None and old.shape[1] > 1:  # The second input marks the empty cells.
        gaps = old[:, 1].mean(), new[:, 1].mean()
        if abs(gaps[1] - gaps[0]) > _NOTABLE_GAPS or max(gaps) == 1:
            return _change(old[:, 1:], new[:, 1:], ["empty"])
        old, new = (each[each[:, 1] == 0] for each in (old, new))
    place = 0 if levels is None else int(np.abs(new.mean(0) - old.mean(0)).argmax())
    before, after = old[:, place].mean(), new[:, place].mean()
    spread = old[:, place].std() or np.r_[old[:, place], new[:, place]].std() or 1.0
    level = None if levels is None else levels[place]
    return {"level": level, "before": before, "after": after, "deviations": (after - before) / spread}
