"""The user's own table, as a data set."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import torch

from kernwerk import (
    FORMAT_3,
    Data,
    Dataset,
    Dependence,
    KernwerkError,
    KernwerkWarning,
    Reading,
    Split,
    check_choice,
    find_columns,
    numeric_columns,
)
from kernwerk_plugins.datasets._features import choose_features
from kernwerk_plugins.datasets._groups import Period, groups_of, is_continuous, places_among
from kernwerk_plugins.datasets._rows import TableRows, usable_rows
from kernwerk_plugins.datasets._targets import TargetColumns

if TYPE_CHECKING:
    import pandas as pd

_log = logging.getLogger("kernwerk")


@dataclass(eq=False)
class Table(Reading, Dataset):
    """Your own table, and optionally a second one from the shifted distribution.

    The arguments from `missing` on describe the file's format, as in `kernwerk.Reading`. Those left at None
    are inferred from the file.

    Args:
        path: The table's file.
        target: The column or columns to predict.
        test_path: A second table with the same columns, for the shifted test set.
        features: The input columns. By default, all but the targets, those in `drop`, row numbers, and a
            group that is not a date.
        drop: Columns to leave out.
        task: "auto" is regression for a numeric target, and classification for any other.
        holdout: The fraction of the rows that becomes the in-distribution test set.
        categorical: Numeric columns to treat as categories. Text columns always are.
        group: The column that gives each row's group, such as a site or a date.
        period: The period into which a `group` column of dates is cut.
        weight: The column that says how much each training row counts. Metrics count all rows alike.
        cv: How rows are held out for testing, validation and a solver's folds: "rows" at random, whole
            "groups", or blocks of "time". "auto" looks for rows that depend on each other.
        fix_typos: Whether to replace a training target that is plainly mistyped.
        missing: One or more further codes for missing values.
        sep: The column separator.
        decimal: The decimal mark.
        thousands: The thousands separator.
        encoding: The text encoding.
        header: Whether there is a header row.
        skip: The number of lines above the header.
        units: The number of rows between the header and the data.
        footer: The number of rows below the data.
        sheet: A workbook's sheet, by name or by position from 1.
        timezone: The zone of times that name none. The model learns hours on its clock.
        percent: "whole" reads 80% as 80, and "fraction" as 0.8.
        dayfirst: Whether dates have the day before the month.
        yearfirst: Whether dates have a two-digit year first.
    """

    path: str
    target: str | Sequence[str]
    test_path: str | None = None
    features: str | Sequence[str] | None = None
    drop: str | Sequence[str] = ()
    task: Literal["auto", "regression", "classification"] = "auto"
    holdout: float = 0.1
    categorical: str | Sequence[str] = ()
    group: str | None = None
    period: Period = "season"
    weight: str | None = None
    cv: str = "auto"
    fix_typos: bool = True

    def __post_init__(self) -> None:
        check_choice("task", self.task, ["auto", "regression", "classification"])
        if self.cv != FORMAT_3:
            check_choice("cv", self.cv, ["auto", "rows", "groups", "time"])

    @classmethod
    def resumed_settings(cls, stored: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Read, split and encode the table of a run that an earlier release began, as that release did.

        Args:
            stored: The settings in the run's checkpoint.
            given: The settings of the resuming command.
        """
        earlier = {"timezone": "format_2", "cv": FORMAT_3}
        return given | {key: value for key, value in earlier.items() if stored.get(key, value) == value}

    def load(self, seed: int) -> Data:
        rows = self.rows()
        if rows.unlabelled is not None:
            raise KernwerkError(
                f"{self.test_path} has no values of {', '.join(map(repr, rows.target_columns))}, so it is no "
                "test set. Add them, or give it to predict. compare shows how far its rows moved."
            )
        numbers = torch.arange(rows.own)
        train, source = Split(numbers, numbers).hold_out(self.holdout, seed)
        shifted = torch.arange(rows.own, len(rows.frame)) if self.test_path is not None else None
        data = rows.data(train.inputs, None if source is None else source.inputs, shifted)
        notes = []
        # Most tables show no dependence in these training rows, and need not be encoded again.
        if self.cv != FORMAT_3 and _dependence_in(data, self.cv):
            whole = data if source is None else rows.data(numbers)
            if dependence := _dependence_in(whole, self.cv):
                notes = [f"{dependence.describe(whole.shape.columns)} data.cv=rows splits at random."]
                data = self._in_blocks(rows, whole, dependence, shifted, seed)
        data = data if isinstance(data.cv, Dependence) else replace(data, cv="rows")
        has_few = len(rows.group_labels) < Dependence.MANY_GROUPS and self.cv != "groups"
        if rows.groups is not None and (has_few or data.cv == "rows"):
            notes.append(
                f"Test rows come from the same {len(rows.group_labels):,} groups as training, so the figures "
                "describe these groups only. compare holds each out in turn."
            )
        assert data.encoding is not None
        return replace(data, notes=[*rows.notes, *_logged([*rows.describe(data.encoding), *notes])])

    def _in_blocks(
        self, rows: TableRows, whole: Data, dependence: Dependence, shifted: torch.Tensor | None, seed: int
    ) -> Data:
        assert isinstance(whole.train, Split)
        train, source = torch.arange(rows.own), None
        if self.holdout:
            train, source = dependence.hold_out(whole.train, self.holdout, seed, last=True)
        if len(dependence.blocks[train].unique()) < 2:
            raise KernwerkError("Fewer than two groups or times are left to train on. Set data.cv=rows.")
        if dependence.kind == "time":  # The stored model trains on the latest rows too.
            data = rows.data(torch.arange(rows.own), None, shifted)
            data = replace(
                data, train=data.train[train], source=None if source is None else data.train[source]
            )
        else:
            data = rows.data(train, source, shifted)
        assert isinstance(data.train, Split)
        if isinstance(data.source, Split):
            # The model for known rows trains on these too, and so needs their groups and weights.
            groups, weights = (v if v is None else v[source] for v in (rows.groups, rows.weights))
            blocks = dependence.blocks[source]
            if dependence.kind == "time":  # A standard error needs several.
                assert data.encoding is not None
                stretches = cast(Dependence, Dependence.of(data.source, data.encoding.times, "time"))
                blocks = blocks.min() + stretches.blocks // 2
            data = replace(
                data,
                train=replace(data.train, groups=None if rows.groups is None else rows.groups[train]),
                source=replace(data.source, groups=groups, weights=weights, blocks=blocks),
            )
        if isinstance(data.target, Split):
            data = replace(
                data, target=replace(data.target, groups=rows.test_groups, blocks=rows.test_groups)
            )
        # Fewer rows may have fewer categories, and so number the inputs in another way.
        names, own = whole.shape.columns or (), data.shape.columns or ()
        columns = tuple(own.index(names[k]) for k in dependence.columns if names[k] in own)
        # A measurement names no subject, and its hash would give it away to anyone who tries all values.
        is_measured = rows.continuous_groups and not all(label.isdecimal() for label in rows.group_labels)
        is_named = dependence.kind == "groups" and rows.group_column is not None and not is_measured
        return replace(
            data,
            cv=Dependence(dependence.kind, dependence.blocks[train], columns),
            group_names=(str(rows.group_column), tuple(rows.group_labels)) if is_named else None,
        )

    def rows(self) -> TableRows:
        """Read the table without splitting or encoding it.

        Returns:
            The usable rows of the file, followed by those of the test file. A test file without targets is
                kept apart, as `unlabelled`.
        """
        import pandas as pd

        names, categorical = _as_list(self.target), _as_list(self.categorical)
        rules = {"rules": FORMAT_3} if self.cv == FORMAT_3 else None
        frame = self.read(self.path, categorical + names * (self.task == "classification"), rules)
        if self.task == "classification" and not rules and _varies_in_case(frame, names):
            with warnings.catch_warnings(action="ignore"):  # Words need not be kept as written.
                frame = self.read(self.path, categorical)
        with _errors_prefixed_with(self.path):
            targets = TargetColumns.of(frame, names, self.task)
            group = None if self.group is None else find_columns(frame, [self.group])[0]
            if group in targets.columns:
                raise KernwerkError(f"{group!r} is the target and the group. Choose another data.group.")
            chosen = None if self.features is None else _as_list(self.features)
            # Dates stay a feature: their hour and weekday mean the same in every season.
            only_group = group and not chosen and frame[group].dtype.kind != "M"
            others = [*find_columns(frame, _as_list(self.drop)), *([str(group)] if only_group else [])]
            weight = None if self.weight is None else find_columns(frame, [self.weight])[0]
            if weight in targets.columns:
                raise KernwerkError(f"{weight!r} is the target and the weight. Choose another data.weight.")
            others += [weight] if weight and not chosen else []
            columns, categorical = choose_features(
                frame, targets.columns, chosen, others, categorical, self.cv == FORMAT_3
            )
            values = targets.encode(frame)
            weights = None if weight is None else _weights(frame, weight)
            kept = usable_rows(self.path, values, targets, None if group is None else frame[group], weights)
            if weights is not None and (is_empty := weights.isnan().numpy() & kept).any():
                raise KernwerkError(
                    f"The weight {weight!r} is empty in data row {is_empty.argmax() + 1}. Fill it."
                )
            weights = None if weights is None else weights[kept]
            groups, labels = groups_of(frame[group][kept], self.period) if group else (None, [])
            continuous_groups = group is not None and is_continuous(frame[group][kept])
            group_column = str(group) if group and frame[group].dtype.kind != "M" else None
        notes = [*frame.attrs.get("notes", ()), *_logged([targets.describe(self.task)])]
        unused = frame.columns.difference([*columns, *targets.columns])
        dated = frame.select_dtypes(["datetime", "datetimetz"])
        dates = dated.iloc[kept, 0].to_numpy("datetime64[s]") if len(dated.columns) else None
        frame, values = frame.loc[kept, columns] if not kept.all() else frame[columns], values[kept]
        own, unlabelled, test_groups = len(frame), None, None
        if self.test_path is not None:
            as_text = [*categorical, *targets.text_columns, *unused]
            other = self.read(self.test_path, as_text, frame.attrs["habits"])
            notes += other.attrs.get("notes", ())
            with _errors_prefixed_with(self.test_path):
                more = targets.encode(other) if _has_values(other, targets.columns) else None
                if (
                    more is None
                    and (unknown := other.columns.difference([*frame, *unused, *targets.columns])).size
                ):
                    message = (
                        f"{self.test_path} has no values of {targets.columns[0]!r}, so its rows count as "
                        f"unlabelled. If its column {unknown[0]!r} is the target, rename it."
                    )
                    warnings.warn(message, KernwerkWarning, stacklevel=2)
                kept = (
                    np.ones(len(other), bool)
                    if more is None
                    else usable_rows(self.test_path, more, targets, None)
                )
                if group_column and _has_values(other, [group_column]):
                    test_groups = places_among(other[find_columns(other, [group_column])[0]][kept], labels)
                other = other[find_columns(other, columns)].set_axis(columns, axis=1)
                other = _match_dtypes(frame, other, categorical)
            if more is None:
                unlabelled = other
            else:
                both = pd.concat([_match_dtypes(frame, frame, categorical), other[kept]])
                both.attrs = frame.attrs
                frame, values, dates = both, torch.cat([values, more[kept]]), None
        # Codes for single columns travel in the frame's record.
        given = self.missing if isinstance(self.missing, list | tuple) else [self.missing]
        codes = [code for code in given if isinstance(code, str | int | float) and str(code)[:1] != "{"]
        return TableRows(
            frame,
            own,
            values,
            targets.columns,
            targets.outputs,
            targets.classes,
            groups,
            labels,
            categorical,
            codes,
            notes,
            dates,
            weights,
            unlabelled,
            self.cv,
            group_column,
            self.fix_typos,
            test_groups,
            continuous_groups,
        )


def _dependence_in(data: Data, cv: str) -> Dependence | None:
    assert isinstance(data.train, Split)
    assert data.encoding is not None
    return Dependence.of(data.train, data.encoding.times, cv)


def _has_values(frame: pd.DataFrame, names: list[str]) -> bool:
    for name in names:
        with suppress(KernwerkError):
            if frame[find_columns(frame, [name])[0]].notna().any():
                return True
    return False


def _varies_in_case(frame: pd.DataFrame, names: list[str]) -> bool:
    with suppress(KernwerkError):
        labels = (frame[name].dropna().drop_duplicates() for name in find_columns(frame, names))
        return any(each.astype(str).str.lower().duplicated().any() for each in labels)
    return False


def _weights(frame: pd.DataFrame, column: str) -> torch.Tensor:
    weights = numeric_columns(frame, [column], allow_missing=True)[:, 0]
    if (weights < 0).any():
        row = int((weights < 0).long().argmax()) + 1
        raise KernwerkError(f"The weight {column!r} is negative in data row {row}. Correct it.")
    return weights


def _match_dtypes(first: pd.DataFrame, frame: pd.DataFrame, categorical: list[str]) -> pd.DataFrame:
    """Convert `frame` to the column types of `first`. Mixed types would be concatenated as text."""
    frame = frame.copy(deep=False)
    for name in first.columns.difference(categorical):
        if first[name].dtype.kind != "M":
            frame[name] = numeric_columns(frame, [name], allow_missing=True)[:, 0].numpy()
        elif frame[name].dtype.kind == "M":
            zone, times = first[name].dt.tz, frame[name].dt
            frame[name] = times.tz_convert(zone) if zone and times.tz else times.tz_localize(zone)
        else:
            raise KernwerkError(f"Column {name!r} holds no dates here. Correct it, or add it to data.drop.")
    return frame


def _logged(sentences: Iterable[str]) -> list[str]:
    sentences = list(sentences)
    for sentence in sentences:
        _log.info("%s", sentence)
    return sentences


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


@contextmanager
def _errors_prefixed_with(path: str) -> Iterator[None]:
    try:
        yield
    except KernwerkError as error:
        raise KernwerkError(f"{path}: {error}") from error
