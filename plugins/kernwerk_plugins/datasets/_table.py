"""The user's own table as a data set, and its usable rows, of which any split can be encoded."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import torch
from torch import Tensor

from kernwerk import (
    MIN_STORED_ROWS,
    Data,
    Dataset,
    Dependence,
    Encoding,
    KernwerkError,
    Reading,
    Shape,
    Split,
    check_choice,
    find_columns,
    numeric_columns,
)
from kernwerk.utils import as_list, check_settings, warn
from kernwerk_plugins.datasets._columns import (
    Period,
    SensitiveColumns,
    TargetColumns,
    choose_features,
    groups_of,
    is_continuous,
    places_among,
)

if TYPE_CHECKING:
    import pandas as pd


_log = logging.getLogger("kernwerk")

# The documented `cv` of a resumed run that began in format 3 or earlier, which keeps its split and encoding.
FORMAT_3 = "format_3"
_UNUSABLE = f"almost empty, a single date, or categories of fewer than {MIN_STORED_ROWS} rows each"


@dataclass(eq=False)
class Table(Reading, Dataset):
    """Your own table, and optionally a second one from the shifted distribution.

    It also takes the options of `kernwerk.Reading`, such as `missing` and `sep`, as keywords.

    Args:
        path: The table's file.
        target: The column or columns to predict.
        test_path: A second table with the same columns, for the shifted test set.
        features: The input columns. By default, all but the targets, those in `drop`, row numbers, the
            sensitive attributes, and a group that is not a date.
        drop: Columns to leave out.
        task: "auto" is regression for a numeric target, and classification for any other. With
            "multilabel", each target column is a label, as 0 and 1 or as false and true.
        holdout: The fraction of the rows that becomes the in-distribution test set.
        categorical: Numeric columns to treat as categories. Text columns always are.
        group: The column that gives each row's group, such as a site or a date.
        period: The period into which a `group` column of dates is cut.
        weight: The column that says how much each training row counts. Metrics count all rows alike.
        cv: How rows are held out for testing, validation and a solver's folds: "rows" at random, whole
            "groups", or blocks of "time". "auto" looks for rows that depend on each other.
        fix_typos: Whether to replace a training target that is plainly mistyped.
        sensitive: The columns of sensitive attributes, such as sex and age. They take the place of `group`
            in the loss, and have no say in how rows are held out. Numbers with ten or more values are
            continuous, unless they are in `categorical`.
    """

    path: str
    target: str | Sequence[str]
    test_path: str | None = None
    features: str | Sequence[str] | None = None
    drop: str | Sequence[str] = ()
    task: Literal["auto", "regression", "classification", "multilabel"] = "auto"
    holdout: float = 0.1
    categorical: str | Sequence[str] = ()
    group: str | None = None
    period: Period = "season"
    weight: str | None = None
    cv: str = "auto"
    fix_typos: bool = True
    sensitive: str | Sequence[str] = ()

    def __post_init__(self) -> None:
        check_settings(Table, vars(self))
        if self.cv != FORMAT_3:  # Only a resumed run has that one, so it is no choice to offer.
            check_choice("cv", self.cv, ["auto", "rows", "groups", "time"])

    @classmethod
    def resumed_settings(cls, stored: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Read, split and encode the table of a run that an earlier release began, as that release did."""
        earlier = {"timezone": "format_2", "cv": FORMAT_3}
        return given | {key: value for key, value in earlier.items() if stored.get(key, value) == value}

    def load(self, seed: int) -> Data:
        """Read the rows, hold some out at random or else in blocks, and encode them."""
        rows = self._rows()
        if rows.unlabelled is not None:
            raise KernwerkError(
                f"{self.test_path} has no values of {', '.join(map(repr, rows.target_columns))}, so it "
                "cannot be a test set. Add them, or give the file to `kernwerk predict`. `kernwerk compare` "
                "shows how far its rows have shifted."
            )
        numbers = torch.arange(rows.own)
        train, source = Split(numbers, numbers).hold_out(self.holdout, seed)
        shifted = torch.arange(rows.own, len(rows.frame)) if self.test_path is not None else None
        parts = train.inputs, None if source is None else source.inputs
        data = rows.data(*parts, shifted)
        notes = []
        # Most tables show no dependence in these training rows, and need not be encoded again.
        if self.cv != FORMAT_3 and _dependence_in(data, self.cv):
            whole = data if source is None else rows.data(numbers)
            dependence = _dependence_in(whole, self.cv)
            if dependence:
                notes = [f"{dependence.describe(whole.shape.columns)} data.cv=rows splits at random."]
                parts = self._hold_out_blocks(whole, dependence, seed)
                data = self._split_in_blocks(rows, whole, dependence, *parts, shifted)
        data = data if isinstance(data.cv, Dependence) else replace(data, cv="rows")
        has_few = len(rows.group_labels) < Dependence.MANY_GROUPS and self.cv != "groups"
        if rows.groups is not None and (has_few or data.cv == "rows"):
            notes.append(
                f"Test rows come from the same {len(rows.group_labels):,} groups as training, so the figures "
                "describe these groups only. To test on new groups, use `kernwerk compare`."
            )
        if rows.groups is not None and data.cv == "rows":
            data = rows.with_groups(data, train.inputs, None if source is None else source.inputs)
        elif rows.groups is not None:
            data = replace(data, group_labels={str(self.group): rows.group_labels})
        if rows.sensitive is not None:
            data = _with_attributes(data, rows.sensitive, train=parts[0], source=parts[1], target=shifted)
        assert data.encoding is not None
        return replace(data, notes=[*rows.notes, *_log_each([*rows.describe(data.encoding), *notes])])

    def _hold_out_blocks(
        self, whole: Data, dependence: Dependence, seed: int
    ) -> tuple[Tensor, Tensor | None]:
        """Hold out whole groups or the latest times, where rows depend on each other."""
        assert isinstance(whole.train, Split)
        train, source = torch.arange(len(whole.train)), None
        if self.holdout:
            train, source = dependence.hold_out(whole.train, self.holdout, seed, last=True)
        if len(dependence.blocks[train].unique()) < 2:
            raise KernwerkError("Fewer than two groups or times are left to train on. Set data.cv=rows.")
        return train, source

    @staticmethod
    def _split_in_blocks(
        rows: TableRows,
        whole: Data,
        dependence: Dependence,
        train: Tensor,
        source: Tensor | None,
        shifted: Tensor | None,
    ) -> Data:
        """Encode the rows that `_hold_out_blocks` chose, with their groups and blocks."""
        # The stored model trains on the latest rows too, and that for known subjects on all of them.
        if dependence.kind == "time" or (dependence.kind == "groups" and dependence.columns):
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
        is_named = (
            dependence.kind == "groups" and rows.group_column and not (is_measured or dependence.columns)
        )
        return replace(
            data,
            cv=Dependence(dependence.kind, dependence.blocks[train], columns),
            group_names=(str(rows.group_column), tuple(rows.group_labels)) if is_named else None,
        )

    def rows(self) -> TableRows:
        """Read the usable rows of the file and then those of the test file, without splitting or encoding.

        A test file without targets is kept apart, as `unlabelled`.
        """
        if as_list(self.sensitive):
            raise KernwerkError(
                "This task makes its own splits, and takes no data.sensitive. Leave it out, or use train."
            )
        return self._rows()

    def _rows(self) -> TableRows:
        frame = self._read_training_file()
        with _errors_prefixed_with(self.path):
            targets = TargetColumns.from_frame(frame, as_list(self.target), self.task)
            rows = self._select_rows(frame, targets)
        if self.test_path is None:
            return rows
        amounts = [] if rows.sensitive is None else rows.sensitive.continuous
        unused = frame.columns.difference([*rows.frame, *targets.columns, *amounts])
        as_text = [*rows.categorical, *targets.text_columns, *unused]
        test = self.read(self.test_path, as_text, frame.attrs["habits"])
        has_targets = _has_values(test, targets.columns)
        unknown = test.columns.difference(frame.columns)
        if len(unknown) and not has_targets:
            warn(
                f"{self.test_path} has no values of {targets.columns[0]!r}, so its rows count as "
                f"unlabelled. If its column {unknown[0]!r} is the target, rename it."
            )
        with _errors_prefixed_with(self.test_path):
            return _add_test_rows(rows, test, targets if has_targets else None, self.test_path)

    def _read_training_file(self) -> pd.DataFrame:
        """Classes stay as written, so that 01 is not 1, unless that would keep YES apart from yes."""
        categorical = as_list(self.categorical)
        classes = as_list(self.target) if self.task == "classification" else []
        rules = {"rules": FORMAT_3} if self.cv == FORMAT_3 else None
        frame = self.read(self.path, categorical + classes, rules)
        if not rules and _varies_in_case(frame, classes):
            with warnings.catch_warnings(action="ignore"):  # The first reading gave them.
                return self.read(self.path, categorical)
        return frame

    def _select_rows(self, frame: pd.DataFrame, targets: TargetColumns) -> TableRows:
        """Give each column its role, and drop the rows that have no target, no group or no weight."""
        group = _find_role(frame, self.group, "group", targets)
        weight = _find_role(frame, self.weight, "weight", targets)
        named = (_find_role(frame, name, "sensitive", targets) for name in as_list(self.sensitive))
        sensitive = [*dict.fromkeys(map(str, named))]
        # Dates stay a feature: their hour and weekday mean the same in every season.
        group_column = str(group) if group and frame[group].dtype.kind != "M" else None
        chosen, dropped = as_list(self.features), find_columns(frame, as_list(self.drop))
        if not chosen:
            dropped += [name for name in (group_column, weight, *sensitive) if name]
        columns, categorical = choose_features(
            frame, targets.columns, chosen, dropped, as_list(self.categorical), self.cv == FORMAT_3
        )
        values = targets.encode(frame)
        weights = None if weight is None else _read_weights(frame, weight)
        needed = {f"the group {group!r}": frame[group]} if group else {}
        needed |= {f"the sensitive attribute {name!r}": frame[name] for name in sensitive}
        kept = _usable_rows(self.path, values, targets, needed, weights)
        if weights is not None and (is_empty := weights.isnan().numpy() & kept).any():
            raise KernwerkError(
                f"The weight {weight!r} is empty in data row {is_empty.argmax() + 1}. Fill it."
            )
        groups, labels = groups_of(frame[group][kept], self.period) if group else (None, [])
        attributes, notes = None, [targets.describe(self.task)]
        if sensitive:
            codes = find_columns(frame, as_list(self.categorical))
            attributes = SensitiveColumns.from_frame(frame.loc[kept, sensitive], codes)
            notes.append(attributes.describe())
        dates = frame.select_dtypes(["datetime", "datetimetz"])
        # Codes for single columns travel in the frame's record.
        given = self.missing if isinstance(self.missing, list | tuple) else [self.missing]
        return TableRows(
            frame=frame[columns] if kept.all() else frame.loc[kept, columns],
            own=int(kept.sum()),
            values=values[kept],
            target_columns=targets.columns,
            outputs=targets.outputs,
            classification=targets.classes,
            multilabel=self.task == "multilabel",
            groups=groups,
            group_labels=labels,
            categorical=categorical,
            missing=[code for code in given if isinstance(code, str | int | float) and str(code)[:1] != "{"],
            notes=[*frame.attrs.get("notes", ()), *_log_each(notes)],
            dates=dates.iloc[kept, 0].to_numpy("datetime64[s]") if len(dates.columns) else None,
            weights=None if weights is None else weights[kept],
            cv=self.cv,
            group_column=group_column,
            fix_typos=self.fix_typos,
            continuous_groups=group is not None and is_continuous(frame[group][kept]),
            sensitive=attributes,
        )


@dataclass(frozen=True)
class TableRows:
    """A table's usable rows before encoding, for a task that makes its own splits.

    Attributes:
        frame: The feature columns as they were read: the table's rows, and then the test file's.
        own: The number of rows that come from the table, and not from the test file.
        values: The targets, as (rows, outputs) numbers or (rows,) class indices.
        target_columns: The names of the target columns.
        outputs: The same names, or the class labels.
        classification: Whether the target column holds classes.
        groups: (own,), each row's index into `group_labels`; or None.
        group_labels: The groups' names.
        categorical: The columns that are categories, even if they hold numbers.
        missing: The codes that stand for an empty cell.
        notes: What was inferred or left out, for the report.
        dates: (own,), the first column of dates, if there is one and no test file with targets; or None.
        weights: (own,), what each row counts for in training; or None.
        unlabelled: The feature columns of a test file that has no targets, whose rows are then not in
            `frame`; or None.
        cv: The table's setting of how rows are held out.
        group_column: The column whose cells are `group_labels`, or None if they are periods or absent.
        fix_typos: The table's setting of that name.
        test_groups: For the test file's rows, if it has `group_column`: each one's index into `group_labels`,
            or a higher number for a new group.
        continuous_groups: Whether `group_column` holds measurements, such as an age, and not labels.
            None means whole numbers that may be either.
        multilabel: Whether each target column is a label.
        sensitive: The sensitive attributes, which only `Table.load` reads; or None.
    """

    frame: pd.DataFrame
    own: int
    values: Tensor
    target_columns: list[str]
    outputs: tuple[str | int | float, ...]
    classification: bool
    groups: Tensor | None
    group_labels: list[str]
    categorical: list[str]
    missing: Sequence[str | float]
    notes: list[str]
    dates: np.ndarray | None
    weights: Tensor | None = None
    unlabelled: pd.DataFrame | None = None
    cv: str = "auto"
    group_column: str | None = None
    fix_typos: bool = True
    test_groups: Tensor | None = None
    continuous_groups: bool | None = False
    multilabel: bool = False
    sensitive: SensitiveColumns | None = None

    def data(self, train: Tensor, source: Tensor | None = None, target: Tensor | None = None) -> Data:
        """Split and encode the rows. The encoding is fitted to the training rows alone.

        Args:
            train: The row indices of the training set.
            source: The row indices of the in-distribution test set, if any.
            target: The row indices of the shifted test set, if any.
        """
        rows = self.frame.iloc[train.numpy()]
        rules: dict[str, Any] = {"trend": False} if self.cv == FORMAT_3 else {"min_rows": MIN_STORED_ROWS}
        encoding = Encoding.of(rows, self.categorical, self.missing, **rules)
        if not encoding.names:
            raise KernwerkError(
                f"No column is left as a feature: in the training rows, those chosen are {_UNUSABLE}. "
                "Add rows or columns."
            )
        groups = None if self.groups is None else self.groups[train].unique(return_inverse=True)[1]
        weights = None if self.weights is None else self.weights[train]
        own = Split(encoding.apply(rows, warn=False), self.values[train], groups, weights=weights)
        del rows

        def split(numbers: Tensor | None, warn: bool) -> Split | None:
            if numbers is None:
                return None
            return Split(encoding.apply(self.frame.iloc[numbers.numpy()], warn), self.values[numbers])

        shape = Shape(
            (len(encoding.names),), self.outputs, self.classification, encoding.names, self.multilabel
        )
        tests = split(source, warn=False), split(target, warn=True)
        # A task that holds out groups itself needs no search for other dependence.
        has_many = groups is not None and groups.max() >= Dependence.MANY_GROUPS - 1
        cv = self.cv if self.cv != "auto" else "groups" if has_many else "rows"
        data = Data(shape, own, *tests, encoding=encoding, target_columns=tuple(self.target_columns))
        return replace(data, cv=cv, fix_typos=self.fix_typos, continuous_groups=self.continuous_groups)

    def with_groups(self, data: Data, train: Tensor, source: Tensor | None) -> Data:
        """A result of `data` for these rows, with the groups' labels and with groups for its test rows."""
        assert self.groups is not None
        # Training has numbered only its own groups.
        present = self.groups[train].unique().tolist()
        order = [*present, *sorted({*range(len(self.group_labels))} - {*present})]
        numbers, tests = torch.tensor(order).argsort(), dict[str, Any]()
        if self.continuous_groups:  # Their numbers must keep rising with the values.
            numbers = torch.searchsorted(torch.tensor(present), torch.arange(len(order)))
        if isinstance(data.source, Split):
            tests["source"] = replace(data.source, groups=numbers[self.groups[source]])
        if isinstance(data.target, Split) and self.test_groups is not None and not self.continuous_groups:
            known = numbers[self.test_groups.clamp_max(len(order) - 1)]
            tests["target"] = replace(
                data.target, groups=known.where(self.test_groups < len(order), self.test_groups)
            )
        labels = {self.group_column or "period": [self.group_labels[index] for index in order]}
        return replace(data, **tests, group_labels=labels)

    def describe(self, encoding: Encoding) -> Iterator[str]:
        """Yield a sentence for each thing that the encoding of a result of `data` does to the columns."""
        yield from encoding.describe()
        unused = [str(name) for name in self.frame.columns if name not in encoding.columns]
        if unused:
            yield f"These columns are left out, because they are {_UNUSABLE}: {', '.join(unused)}."


def _with_attributes(data: Data, sensitive: SensitiveColumns, **numbers: Tensor | None) -> Data:
    """Make the sensitive attributes the groups of each split, whose rows have these `numbers`."""
    splits: dict[str, Any] = {
        name: replace(
            getattr(data, name), groups=sensitive.values[own] if own.max() < len(sensitive.values) else None
        )
        for name, own in numbers.items()
        if own is not None
    }
    continuous = tuple(name in sensitive.continuous for name in sensitive.labels)
    labels = {name: own or () for name, own in sensitive.labels.items()}
    return replace(data, **splits, continuous_groups=continuous, group_names=None, group_labels=labels)


def _varies_in_case(frame: pd.DataFrame, names: list[str]) -> bool:
    with suppress(KernwerkError):
        labels = (frame[name].dropna().drop_duplicates() for name in find_columns(frame, names))
        return any(each.astype(str).str.lower().duplicated().any() for each in labels)
    return False


def _find_role(frame: pd.DataFrame, name: str | None, role: str, targets: TargetColumns) -> str | None:
    column = None if name is None else find_columns(frame, [name])[0]
    if column in targets.columns:
        raise KernwerkError(f"{column!r} is the target and the {role}. Choose another data.{role}.")
    return column


def _read_weights(frame: pd.DataFrame, column: str) -> Tensor:
    weights = numeric_columns(frame, [column], allow_missing=True)[:, 0]
    if (weights < 0).any():
        row = int((weights < 0).long().argmax()) + 1
        raise KernwerkError(f"The weight {column!r} is negative in data row {row}. Correct it.")
    return weights


def _usable_rows(
    path: str,
    values: Tensor,
    targets: TargetColumns,
    needed: Mapping[str, pd.Series],
    weights: Tensor | None = None,
) -> np.ndarray:
    """Return a mask of the rows to keep, and warn of the others. The `needed` cells must be filled."""
    unlabelled = (values < 0 if targets.classes else values.isnan().all(1)).numpy()
    reasons = {f"the target {', '.join(map(repr, targets.columns))} is empty": unlabelled}
    for name, cells in needed.items():
        reasons[f"{name} is empty"] = cells.isna().to_numpy() & ~np.any(list(reasons.values()), axis=0)
    if weights is not None:
        reasons["the weight is 0"] = (weights == 0).numpy() & ~np.any(list(reasons.values()), axis=0)
    kept = ~np.any(list(reasons.values()), axis=0)
    if not kept.any():
        raise KernwerkError(f"No row can be used, because {' or '.join(reasons)} in each.")
    for reason, rows in reasons.items():
        if rows.any():
            warn(
                f"{Path(path).name}: Dropped {rows.sum():,} of {len(rows):,} rows in which {reason}; "
                f"the first is data row {rows.argmax() + 1}."
            )
    return kept


def _add_test_rows(
    rows: TableRows, test: pd.DataFrame, targets: TargetColumns | None, path: str
) -> TableRows:
    """Append the test file's usable rows. Without `targets`, keep them apart as unlabelled."""
    import pandas as pd

    values, kept = None, np.ones(len(test), bool)
    if targets is not None:
        values = targets.encode(test)
        kept = _usable_rows(path, values, targets, {})
    rows = replace(rows, notes=[*rows.notes, *test.attrs.get("notes", ())])
    if rows.group_column and _has_values(test, [rows.group_column]):
        cells = test[find_columns(test, [rows.group_column])[0]]
        rows = replace(rows, test_groups=places_among(cells[kept], rows.group_labels))
    if rows.sensitive is not None and targets is not None:
        names = [*rows.sensitive.labels]
        has_columns = all(_has_values(test, [name]) for name in names)
        if has_columns and test.loc[kept, find_columns(test, names)].notna().all(axis=None):
            rows = replace(rows, sensitive=rows.sensitive.followed_by(test[kept]))
        else:
            warn(f"{path} lacks some sensitive attributes, so its rows are not scored by group.")
    features = test[find_columns(test, rows.frame.columns)].set_axis(rows.frame.columns, axis=1)
    features = _match_dtypes(rows.frame, features, rows.categorical)
    if values is None:
        return replace(rows, unlabelled=features)
    both = pd.concat([_match_dtypes(rows.frame, rows.frame, rows.categorical), features[kept]])
    both.attrs = rows.frame.attrs
    return replace(rows, frame=both, values=torch.cat([rows.values, values[kept]]), dates=None)


def _has_values(frame: pd.DataFrame, names: list[str]) -> bool:
    for name in names:
        with suppress(KernwerkError):
            if frame[find_columns(frame, [name])[0]].notna().any():
                return True
    return False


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


def _dependence_in(data: Data, cv: str) -> Dependence | None:
    assert isinstance(data.train, Split)
    assert data.encoding is not None
    return Dependence.of(data.train, data.encoding.times, cv, data.encoding.names)


def _log_each(sentences: Iterable[str]) -> list[str]:
    sentences = list(sentences)
    for sentence in sentences:
        _log.info("%s", sentence)
    return sentences


@contextmanager
def _errors_prefixed_with(path: str) -> Iterator[None]:
    try:
        yield
    except KernwerkError as error:
        raise KernwerkError(f"{path}: {error}") from error
