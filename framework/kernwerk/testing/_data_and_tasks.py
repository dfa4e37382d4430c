"""The contract that all kinds share, and those of data sets and tasks."""

import inspect

import torch

from kernwerk._data.dataset import Data
from kernwerk._interfaces.data import Split
from kernwerk._registry.signatures import settings
from kernwerk.testing._assertions import require
from kernwerk.testing._subject import Subject

_SPLITS = ("train", "validation", "source", "target")
_RESERVED_KEYS = {"seed", "out", "resume", "overwrite", "logger", "sweep", "experiment", "recipe", "hydra"}


def any_settings(subject: Subject) -> None:
    """The class must be buildable from its defaults. Where it needs values, give it some to be checked
    with: example_settings = [{"key": value}].
    """
    missing = sorted(getattr(subject.cls, "__abstractmethods__", ()))
    require(not missing, f"It does not define {' and '.join(missing)}.")
    known = settings(subject.cls)
    require("defaults" not in known, "Hydra reserves the name defaults, so rename that parameter.")
    if subject.kind == "model":  # Its other contracts build it, for each shape of data.
        inspect.signature(subject.cls).bind(None, **subject.arguments())
    elif subject.kind != "task":  # A task's values may stand in its YAML file.
        subject.make()


def data_layout(subject: Subject) -> None:
    """load must return a Data whose splits match its shape, with finite inputs and classes as indices."""
    data = subject.make().load(0)
    require(isinstance(data, Data), f"load gave {type(data).__name__}.")
    shape = data.shape
    named = shape.columns is None or len(shape.columns) == shape.n_features
    require(named, "shape.columns does not name each input.")
    for name in _SPLITS:
        split = _in_memory(data, name)
        if split is None:
            continue
        found = tuple(split.inputs.shape[1:]), tuple(split.targets.shape[1:])
        expected = tuple(shape.inputs), () if shape.classification else (shape.n_outputs,)
        require(
            len(split) and found == expected, f"The {len(split)} {name} rows are {found}, not {expected}."
        )
        require(split.inputs.isfinite().all(), f"The {name} inputs hold NaN or infinity.")
        if shape.classification:
            labels = split.targets
            valid = labels.dtype == torch.long and 0 <= labels.min() <= labels.max() < shape.n_outputs
            require(valid, f"The {name} classes are not int64 from 0 to {shape.n_outputs - 1}.")


def data_repeatability(subject: Subject) -> None:
    """Draw all random numbers from a generator that starts from the seed."""
    first, second = subject.make().load(1), subject.make().load(1)
    for name in _SPLITS:
        splits = _in_memory(first, name), _in_memory(second, name)
        for part in ("inputs", "targets"):
            a, b = (getattr(split, part, torch.empty(0)) for split in splits)
            require(torch.equal(a.nan_to_num(), b.nan_to_num()), f"One seed gave two sets of {name} {part}.")


def _in_memory(data: Data, name: str) -> Split | None:
    split = getattr(data, name)
    return None if split is None else split.sample(0)


def task_keys(subject: Subject) -> None:
    """Rename the parameter. The seed and the folder come with the Run."""
    taken = sorted(_RESERVED_KEYS & settings(subject.cls).keys())
    require(not taken, f"Kernwerk reserves {' and '.join(taken)}.")


def task_divisible(subject: Subject) -> None:
    """Add the parameter trainer: dict[str, Any], or set divisible = False."""
    if getattr(subject.cls, "divisible", False):
        require("trainer" in settings(subject.cls), "It has no setting that gives the devices.")


DATA_CONTRACTS = [data_layout, data_repeatability]
TASK_CONTRACTS = [task_keys, task_divisible]
