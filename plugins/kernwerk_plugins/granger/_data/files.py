"""The command line's files: the series, and their groups."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from kernwerk import KernwerkError, Reading, read_table

if TYPE_CHECKING:
    import pandas as pd


def read_series(path: str, transpose: bool, reading: Reading) -> pd.DataFrame:
    """With `transpose`, each row of the file is a series, named in the first column."""
    frame = reading.read(path)
    if not transpose:
        return frame
    names = frame.iloc[:, 0].astype(str).str.strip()
    repeat = names.groupby(names).cumcount()
    names = names.where(repeat == 0, names + " #" + (repeat + 1).astype(str))
    return frame.iloc[:, 1:].set_axis(names).T.reset_index(drop=True).infer_objects()


def read_groups(path: str, columns: list[str]) -> dict[str, list[str]]:
    """A YAML or JSON mapping from group to columns, or a table with a row for each membership."""
    if Path(path).suffix.lower() in (".json", ".yaml", ".yml"):
        return _mapping(path)
    table = read_table(path)
    if table.shape[1] < 2:
        raise KernwerkError(f"{path} needs two columns with a header: a series, and its group.")
    known = {name.casefold() for name in columns}
    member = max(
        table, key=lambda c: sum(str(cell).strip().casefold() in known for cell in table[c].unique())
    )
    group = [name for name in table if name != member][-1]
    if table[[member, group]].isna().any(axis=None):
        raise KernwerkError(
            f"{path} has an empty cell under {member!r} or {group!r}. Fill or remove that row."
        )
    labels = table[group].astype(str).str.strip()
    return {label: rows.astype(str).tolist() for label, rows in table[member].groupby(labels, sort=False)}


def _mapping(path: str) -> dict[str, list[str]]:
    import yaml

    try:
        # The base loader keeps names such as NO and 1.10 as text.
        groups = yaml.load(Path(path).expanduser().read_text(encoding="utf-8-sig"), yaml.BaseLoader)
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        raise KernwerkError(f"{path} could not be read: {' '.join(str(error).split())}") from error
    if not isinstance(groups, dict):
        raise KernwerkError(f"{path} must map each group's name to a list of columns.")
    return groups
