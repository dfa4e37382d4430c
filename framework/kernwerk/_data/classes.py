"""The names of a torch data set's classes, and the matching of several data sets by them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from kernwerk._data.dataset import Data
from kernwerk._data.lazy import LazySplit, Samples
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split


def class_names(split: Samples, count: int) -> tuple[str | int, ...]:
    """The data set's `classes`, as torchvision lists them, or else the indices."""
    names = _own_classes(_unwrap_subsets(split._spec.items.dataset)) if isinstance(split, LazySplit) else None
    return names if names is not None and len(names) == count else tuple(range(count))


def match_data_classes(data: Data, ranks: Ranks) -> Data:
    splits: dict[str, Any] = match_classes(data._splits, ranks)
    return replace(data, **splits)


def match_classes(splits: Mapping[str, Samples], ranks: Ranks) -> dict[str, Samples]:
    """Number each split's classes as the training set's. They differ if one of them is absent, say."""
    matched, known = dict(splits), _classes_in(splits["train"])
    for name, split in splits.items():
        names = _classes_in(split)
        if known is None or names is None or names == known:
            continue
        assert isinstance(split, LazySplit)
        labels = split._resident(ranks).targets
        if labels.is_floating_point() or labels.min() < 0 or labels.max() >= len(names):
            continue  # These targets are not indices of those classes.
        places = {each: place for place, each in enumerate(known)}
        unknown = [names[k] for k in labels.unique().tolist() if names[k] not in places]
        if unknown:
            raise KernwerkError(
                f"The {'test' if name == 'target' else name} data has the class {unknown[0]!r}, which is not "
                "among the training data's classes. Spell it as they do, or leave its items out."
            )
        indices = torch.tensor([places.get(each, 0) for each in names])
        matched[name] = renumbered = split._relabel(partial(_renumber_classes, indices))
        renumbered._classes = known
    return matched


def _renumber_classes(indices: torch.Tensor, batch: Split) -> Split:
    return replace(batch, targets=indices.to(batch.targets.device)[batch.targets])


def _classes_in(split: Samples) -> tuple[str, ...] | None:
    if not isinstance(split, LazySplit):  # Only a torch data set names its classes.
        return None
    return split._classes or _shared_classes(split._spec.items.dataset)


def _shared_classes(dataset: Any) -> tuple[str, ...] | None:
    dataset = _unwrap_subsets(dataset)
    if not isinstance(dataset, ConcatDataset) or hasattr(dataset, "classes"):
        return _own_classes(dataset)
    listed = [names for names in map(_shared_classes, dataset.datasets) if names is not None]
    longest = max(listed, key=len, default=())
    if any(names != longest[: len(names)] for names in listed):
        raise KernwerkError(
            "The parts of a ConcatDataset list different classes, so one index stands for several. Give each "
            "the same classes, or a target_transform that maps its own to them."
        )
    return longest if len(listed) == len(dataset.datasets) else None


def _own_classes(dataset: Any) -> tuple[str, ...] | None:
    names = getattr(dataset, "classes", None)
    is_relabelled = getattr(dataset, "target_transform", None) is not None
    if is_relabelled or not isinstance(names, list | tuple) or len(set(map(str, names))) < len(names):
        return None
    return tuple(map(str, names))


def _unwrap_subsets(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset
