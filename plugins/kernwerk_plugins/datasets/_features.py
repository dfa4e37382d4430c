"""Which of a table's columns are features, and which of those are categories."""

from __future__ import annotations

from typing import TYPE_CHECKING

from kernwerk import KernwerkError, find_columns, id_columns, numeric_columns
from kernwerk.utils import warn

if TYPE_CHECKING:
    import pandas as pd

# A column with more distinct values than this may be numbers or free text.
_MAX_CATEGORY_LEVELS = 20
# Up to this fraction of words among numbers are typos, not categories.
_MAX_TYPO_FRACTION = 0.02


def choose_features(
    frame: pd.DataFrame,
    targets: list[str],
    named: list[str],
    dropped: list[str],
    categorical: list[str],
    is_format_3: bool,
) -> tuple[list[str], list[str]]:
    """Return the feature columns, and the categorical ones among them."""
    chosen = list(dict.fromkeys(find_columns(frame, named)))
    categorical = find_columns(frame, categorical)
    both = [name for name in chosen if name in targets]
    if both:
        raise KernwerkError(f"{both[0]!r} is a target and a feature. Take it out of data.features.")
    columns, categories, excluded = [], [], {*targets, *dropped}
    for name in (name for name in chosen or frame.columns if name not in excluded):
        if frame[name].dtype.kind == "m" and not is_format_3:
            frame[name] = frame[name].dt.total_seconds()
        cells = frame[name].dropna()
        is_text = cells.dtype.kind not in "biufM"
        if is_text and name not in categorical and _is_mostly_numeric(cells):
            _check_numbers(frame, name)
            frame[name], is_text = numeric_columns(frame, [name], allow_missing=True)[:, 0].numpy(), False
        elif cells.dtype.kind == "f":
            _check_numbers(frame, name)
        columns.append(name)
        if is_text or name in categorical:
            categories.append(name)
    unused = {} if chosen else id_columns(frame[columns], categorical, not is_format_3)
    for name, why in unused.items():
        warn(f"The column {name!r} {why}, and is left out. To use it, name it in data.features.")
    columns, categories = ([name for name in names if name not in unused] for names in (columns, categories))
    if not columns:
        raise KernwerkError("No column is left as a feature. Check data.features and data.drop.")
    return columns, categories


def _is_mostly_numeric(cells: pd.Series) -> bool:
    """True for numbers with a few typos, but not for categories such as 1, 2, 3 and 4+."""
    import pandas as pd

    counts = cells.value_counts()
    numeric = pd.to_numeric(counts.index.astype(str), errors="coerce").notna()
    words = counts[~numeric].sum()
    return 2 * words <= len(cells) and (
        words <= max(1, _MAX_TYPO_FRACTION * len(cells)) or numeric.sum() > _MAX_CATEGORY_LEVELS
    )


def _check_numbers(frame: pd.DataFrame, name: str) -> None:
    try:
        numeric_columns(frame[[name]], [name], allow_missing=True)
    except KernwerkError as error:
        raise KernwerkError(
            f"{error} Here, data.missing marks it as empty, data.categorical makes the column categories, "
            "and data.drop leaves it out."
        ) from error
