"""Names the groups of a data set's rows, so that a metric can be given for each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from kernwerk._data.dataset import Data
from kernwerk.utils import as_list

# More groups are subjects or items, and not parts of a population. On fewer rows a metric is mostly noise,
# and would tell of single people.
_MAX_GROUPS, _MIN_ROWS = 20, 10
_QUARTERS = ("lowest quarter", "second quarter", "third quarter", "highest quarter")


@dataclass(frozen=True)
class Grouping:
    """The fields are those of `Data`. Without any, groups go by their numbers."""

    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    continuous: bool | tuple[bool, ...] | None = None
    attributes: Tensor | None = None
    #: The (3, attributes) quartiles of the training rows. With None, each call finds its own.
    quartiles: Tensor | None = None

    @classmethod
    def of(cls, data: Data | None) -> "Grouping":
        if data is None:
            return cls()
        grouping, groups = (
            cls(data.group_labels or {}, data.continuous_groups, data._attributes),
            data.train.groups,
        )
        has_amounts = groups is not None and any(as_list(data.continuous_groups))
        return replace(grouping, quartiles=_quartiles(grouping._values(groups))) if has_amounts else grouping

    def _values(self, groups: Any) -> Tensor:
        """(n, attributes)."""
        values = groups.cpu() if self.attributes is None else self.attributes[groups.cpu()]
        return values.reshape(len(values), -1)

    def members(self, groups: Tensor | None) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Each attribute's name, and for each of its two or more groups, the (n,) mask of its rows."""
        if groups is None:
            return
        columns = self._values(groups).T
        names = [*self.labels] or (
            ["group"] if len(columns) == 1 else [f"group{k}" for k in range(len(columns))]
        )
        for index, (name, column) in enumerate(zip(names, columns, strict=True)):
            is_continuous = self.continuous[index] if isinstance(self.continuous, tuple) else self.continuous
            if is_continuous or (
                is_continuous is None and column.is_floating_point() and Data.is_continuous(column)
            ):
                edges = _quartiles(column) if self.quartiles is None else self.quartiles[:, index]
                places = torch.bucketize(column.contiguous(), edges.contiguous(), right=True)
                masks = {quarter: places == place for place, quarter in enumerate(_QUARTERS)}
            elif max(len(found := column.unique().tolist()), len(self.labels.get(name, ()))) <= _MAX_GROUPS:
                masks = {_label(each, self.labels.get(name, ())): column == each for each in found}
            else:
                continue
            masks = {label: mask for label, mask in masks.items() if mask.sum() >= _MIN_ROWS}
            if len(masks) > 1:
                yield name, masks


def _quartiles(values: Tensor) -> Tensor:
    return values.sort(0).values[torch.arange(1, 4) * len(values) // 4]


def _label(value: float, labels: Sequence[str]) -> str:
    return labels[int(value)] if value % 1 == 0 and 0 <= value < len(labels) else f"{value:g}"
