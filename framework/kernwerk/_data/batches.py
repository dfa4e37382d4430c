"""Finds the inputs, the target and the group among the items of a user's batch.

The user may name them. Otherwise the parameters of the model's `forward` and a few usual keys tell.
"""

import inspect
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, Literal, Self

import numpy as np
import torch
from torch import Tensor, nn

from kernwerk._arrays import as_tensor
from kernwerk._errors import KernwerkError, check_choice
from kernwerk._interfaces.data import Inputs, Key, Split
from kernwerk.utils import as_list, check_settings

_INPUT_KEYS = ("input", "inputs", "x", "image", "images", "pixel_values", "features")
_TARGET_KEYS = ("target", "targets", "y", "label", "labels")
_GROUP_KEYS = ("group", "groups", "domain")
#: What the user may say of a batch, as keys of `data`.
BATCH_SETTINGS = ("inputs", "target", "group", "sensitive", "task")
_ADVICE = "Return (input, target) or (input, target, group) from the data set, or from a collate_fn."
_INDEX_DTYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class Forward:
    """What a model's `forward` takes."""

    #: Its named parameters, of which so many have no default. None if they are not known.
    names: tuple[str, ...] | None = None
    required: int = 1
    #: Whether it is the user's own module, which gets its tensors as they are. A `Model` gets one of floats.
    is_own: bool = True
    #: How many of the first parameters may be meant for tensors: they have no default, or None.
    slots: int = 1

    @classmethod
    def of(cls, module: type | None) -> Self:
        """Of a user's module class, or of one that is not known yet."""
        forward = getattr(module, "forward", nn.Module.forward)
        given = [*inspect.signature(forward).parameters.values()][1:]
        named = [each for each in given if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
        if not named:
            return cls()
        slots = [*takewhile(lambda each: each.default is each.empty or each.default is None, named)]
        required = sum(each.default is each.empty for each in named)
        return cls(tuple(each.name for each in named), required, slots=len(slots))

    def name_of(self, key: Key) -> Key:
        """The keyword of the parameter at a position, where that is known."""
        return self.names[key] if isinstance(key, int) and self.names and key < len(self.names) else key


ONE_TENSOR = Forward(("inputs",), is_own=False)


@dataclass(frozen=True)
class BatchLayout:
    """Which items of a batch are what, by key or by position. Those that are not named are inferred."""

    inputs: tuple[Key, ...] = ()
    target: tuple[Key, ...] = ()
    group: tuple[Key, ...] = ()
    sensitive: tuple[Key, ...] = ()
    task: Literal["auto", "regression", "classification", "multilabel"] = "auto"
    #: None if no model is in sight. All that may be an input is then kept, for `for_model` to choose from.
    forward: Forward | None = None
    #: Whether even one tensor of floats becomes `Inputs`, so that its shape may vary between batches.
    varies: bool = False
    #: Whether targets are wanted. To predict, a batch may lack them.
    labelled: bool = True
    #: Whether an item may be taken for the group without being named.
    infers_group: bool = True

    @classmethod
    def parse(cls, settings: Mapping[str, Any] | None) -> Self:
        """From the user's `BATCH_SETTINGS`."""
        given = {name: value for name, value in (settings or {}).items() if value is not None}
        for name in given:
            check_choice("setting of a batch", name, BATCH_SETTINGS)
        values: Any = {name: each if name == "task" else tuple(as_list(each)) for name, each in given.items()}
        check_settings(cls, values)
        layout = cls(**values, infers_group="group" not in (settings or {}))
        if len(layout.group) > 1 or (layout.group and layout.sensitive):
            raise KernwerkError("Name one item in data.group, or several attributes in data.sensitive.")
        for key in set(layout.inputs) & set(layout.target):
            raise KernwerkError(f"{key!r} is both an input and the target. Take it out of data.inputs.")
        return layout

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return replace(cls(**stored), forward=stored["forward"] and Forward(**stored["forward"]))

    def completed(self, batch: Any, places: tuple[int, ...], forward: Forward) -> Self:
        """For a module's own steps, which have given `forward` these places of a tuple.

        A dictionary's one tensor that has no other use is its target. That is a guess, to be checked.
        """
        if not isinstance(batch, Mapping):
            return self if self.inputs or {*places} & {*self.target} else replace(self, inputs=places)
        used = {*self.inputs, *self.group, *self.sensitive, *(forward.names or ())}
        used |= {*_among(batch, (*_INPUT_KEYS, *_GROUP_KEYS))}
        rest = tuple(key for key, item in batch.items() if isinstance(item, Tensor) and key not in used)
        is_open = used & batch.keys() and not (self.target or _among(batch, _TARGET_KEYS))
        return replace(self, target=rest) if is_open and len(rest) == 1 else self

    def split(self, batch: Any) -> Split:
        """One integer a sample is a class index. Other targets become (n, outputs) floats."""
        inputs, targets, groups = self.pick(batch)
        if isinstance(inputs, Tensor) and inputs.ndim == 1:
            inputs = inputs[:, None]
        elif isinstance(inputs, Inputs) and [*inputs.tensors] == [0] and inputs.tensors[0].ndim == 1:
            inputs = Inputs({0: inputs.tensors[0][:, None]})
        if targets is None:
            return Split(inputs, torch.empty(len(inputs), 0))
        return Split(inputs, self._as_targets(targets.reshape(len(targets), -1)), groups)

    def pick(self, batch: Any) -> tuple[Any, Tensor | None, Tensor | None]:
        """The inputs, as a tensor or as `Inputs`; the targets as they are; and the groups."""
        items = _items_of(batch)
        if items is None and not self.labelled:
            return self.for_model(_tensor("inputs", batch)), None, None
        if items is None or (self.labelled and len(items) < 2):
            found = f"one {type(batch).__name__}" if items is None else "one item"
            raise KernwerkError(f"A batch of the data consists of {found}. {_ADVICE}")
        if isinstance(batch, Mapping):
            inputs, target, group = self._of_dictionary(items)
        else:
            inputs, target, group = self._of_tuple(items)
        if not self.labelled:
            return self.for_model(inputs), None, None
        targets = _columns("targets", _select(items, target, "data.target"))
        if self.sensitive:
            attributes = _select(items, self.sensitive, "data.sensitive")
            return (
                self.for_model(inputs),
                targets,
                _columns("groups", attributes).reshape(len(targets), -1).double(),
            )
        groups = _as_groups(*_select(items, group, "data.group").values()) if group else None
        return self.for_model(inputs), targets, groups

    def describe(self, batch: Any) -> str:
        """A sentence on what each item is taken for, if the batch has more than an input and a target."""
        items = _items_of(batch) or {}
        if len(items) < 3:
            return ""
        inputs, target, group = (self._of_dictionary if isinstance(batch, Mapping) else self._of_tuple)(items)
        if isinstance(inputs, dict):
            inputs = [*(inputs if self.inputs else self._choose(inputs)).values()]
        taken = [id(each) for each in (inputs, *(inputs if isinstance(inputs, list) else ()))]
        roles = {
            "inputs": [key for key, value in items.items() if id(value) in taken],
            "target": target,
            "sensitive" if self.sensitive else "group": self.sensitive or group,
        }
        roles["left out"] = [key for key in items if not any(key in keys for keys in roles.values())]
        listed = "; ".join(f"{role}: {_listing(keys)}" for role, keys in roles.items() if keys)
        numbered = "" if isinstance(batch, Mapping) else ", numbered from 0,"
        return f" A batch's items{numbered} are used as follows. {listed[0].upper()}{listed[1:]}."

    def for_model(self, inputs: Any) -> Any:
        """What the model takes of a tensor, of `Inputs`, or of a dictionary or tuple of inputs."""
        items = _items_of(inputs)
        if items is None:
            items = {0: inputs}
        elif not self.inputs and all(isinstance(key, str) for key in items):
            items = self._choose(items)
        tensors = {key: _tensor("inputs", value) for key, value in items.items()}
        (key, first), forward = next(iter(tensors.items())), self.forward
        if forward is not None and not forward.is_own and len(tensors) > 1:
            raise KernwerkError(
                f"The data has the inputs {_listing(tensors)}, but this model takes one tensor. Name one in "
                "data.inputs, or give a network of your own as model._target_."
            )
        if len(tensors) > 1:
            return Inputs(tensors)
        if forward is None or not forward.is_own:
            return first
        if key in (forward.names or ())[1:]:
            return Inputs(tensors)
        return Inputs({0: first}) if self.varies or first.dtype in _INDEX_DTYPES else first

    def _of_dictionary(self, items: dict[Key, Any]) -> tuple[dict[Key, Any], Sequence[Key], Sequence[Key]]:
        target = self.target or _among(items, _TARGET_KEYS)
        if self.labelled and not self.target and len(target) != 1:
            raise KernwerkError(
                f"A batch has the keys {_listing(items)}, and it is unclear which is the target. Set "
                "data.target."
            )
        usual = [key for key in _among(items, _GROUP_KEYS) if _is_column(items[key]) and key not in target]
        group = self.group or usual[: self.infers_group]
        if self.inputs:
            return _select(items, self.inputs, "data.inputs"), target, group
        # Labels must not reach a model that can take them, as those of Hugging Face can.
        names, required = self._names()
        left_out = {*target, *_among(items, _TARGET_KEYS)}.difference(set(required) - set(target))
        left_out |= {*group, *self.sensitive}.difference(names)
        return {key: value for key, value in items.items() if key not in left_out}, target, group

    def _of_tuple(self, items: dict[Key, Any]) -> tuple[Any, Sequence[Key], Sequence[Key]]:
        places = self._places_of_inputs(items)
        if (
            self.inputs
            and isinstance(self.inputs[0], str)
            and len(places) == 1
            and _items_of(items[places[0]])
        ):
            inputs: Any = _select(_items_of(items[places[0]]) or {}, self.inputs, "data.inputs")
        else:
            inputs = [*_select(items, places, "data.inputs").values()]
            inputs = inputs[0] if len(inputs) == 1 else inputs
        others = [key for key in items if key not in (*places, *self.target, *self.group, *self.sensitive)]
        target = self.target or others[:1]
        if self.labelled and not target:
            raise KernwerkError("No part of a batch is left for the target. Name it in data.target.")
        has_group = len(items) == 3 and others[-1:] == [2] != target and _is_column(items[2])
        return inputs, target, self.group or [2] * (has_group and self.infers_group)

    def _places_of_inputs(self, items: dict[Key, Any]) -> Sequence[Key]:
        forward = self.forward or ONE_TENSOR
        count = len(self.inputs) or max(forward.required, 1)
        is_bare = not self.labelled and len(items) == count  # A tuple to predict may hold the inputs alone.
        free = [key for key in items if is_bare or key not in self.target]
        free.sort(key=lambda key: not is_bare and key in (*self.group, *self.sensitive))
        is_nested = bool(free) and _items_of(items[free[0]]) is not None
        if self.inputs and not (is_nested and isinstance(self.inputs[0], str)):
            return free if is_bare and not items.keys() >= {*self.inputs} else self.inputs
        if is_nested:
            return free[:1]
        if len(free) < count + (self.labelled and not self.target):
            raise KernwerkError(
                f"The model takes {count} inputs, but a batch has only {len(items)} parts. Return the inputs "
                "in the order of forward's parameters, and then the target."
            )
        if self.target:  # Optional parameters get what stands before it.
            before = [
                key
                for key in takewhile(lambda key: key not in self.target, items)
                if key not in (*self.group, *self.sensitive)
            ]
            count = max(count, min(len(before), forward.slots))
        elif self.labelled and forward.slots > count < len(items) - len({*self.group, *self.sensitive}) - 1:
            raise KernwerkError(
                f"Part {count} of a batch, counting from 0, may be the target or forward's "
                f"{forward.name_of(count)}. Give the target's position in data.target."
            )
        return sorted(free[:count])

    def _names(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The keywords that the model takes, and those that it requires."""
        forward = self.forward
        if forward is None or not forward.is_own or forward.names is None:
            return (), ()
        return forward.names, forward.names[: forward.required]

    def _choose(self, items: dict[Key, Any]) -> dict[Key, Any]:
        """The items that the model takes, under their keywords. A first input of another name gets 0."""
        names, required = self._names()
        tensors = [key for key, value in items.items() if isinstance(value, Tensor | np.ndarray)]
        if tensors and not names and self.forward != ONE_TENSOR:
            return {key: items[key] for key in tensors}
        chosen: dict[Key, Any] = {name: items[name] for name in names if name in items}
        lacking = [name for name in required if name not in items]
        if chosen and not lacking:
            return chosen
        others = [key for key in items if key not in chosen]
        first = _among(others, _INPUT_KEYS) or [key for key in others if key in tensors] or others
        if len(first) != 1 or set(lacking) - {*names[:1]}:
            takes = _listing(required or names) if names else "one tensor"
            raise KernwerkError(
                f"The model takes {takes}, but a batch's inputs are among {_listing(items) or 'no keys'}. "
                "Name them in data.inputs. Several reach forward as keywords."
            )
        return {0: items[first[0]], **chosen}

    def _as_targets(self, targets: Tensor) -> Tensor:
        is_single = targets.shape[1] == 1
        if self.task == "classification" and not (is_single and (targets.double() % 1 == 0).all()):
            raise KernwerkError(
                "data.task=classification needs one integer class for each row. For several 0/1 labels, use "
                "data.task=multilabel."
            )
        if self.task == "classification" or (
            self.task == "auto" and is_single and not targets.is_floating_point()
        ):
            return targets[:, 0].long()
        return targets if targets.is_floating_point() else targets.double()


def leaves_of(nested: Any, path: tuple[Key, ...] = ()) -> dict[tuple[Key, ...], Any]:
    """The items of a batch or of a step's result, at any depth, by the keys that lead to them."""
    items = _items_of(nested)
    if items is None:
        return {path: nested}
    return {k: leaf for key, item in items.items() for k, leaf in leaves_of(item, (*path, key)).items()}


def _items_of(batch: Any) -> dict[Key, Any] | None:
    """A container's items by key or position. A list of texts is no container, but a collated item."""
    if isinstance(batch, Inputs):
        return dict(batch.tensors)
    if isinstance(batch, Mapping):
        return dict(batch)
    is_tuple = isinstance(batch, tuple | list) and not all(isinstance(value, str) for value in batch)
    return dict(enumerate(batch)) if is_tuple else None


def _among(keys: Collection[Key], usual: Collection[str]) -> list[Key]:
    return [key for key in keys if str(key).lower() in usual]


def _listing(keys: Collection[Key]) -> str:
    return ", ".join(map(str, keys))


def _select(items: Mapping[Key, Any], keys: Sequence[Key], setting: str) -> dict[Key, Any]:
    for key in keys:
        if key not in items:
            raise KernwerkError(f"{setting} names {key!r}, but a batch's items are {_listing(items)}.")
    return {key: items[key] for key in keys}


def _columns(name: str, items: Mapping[Key, Any]) -> Tensor:
    """One item as it is, or several side by side."""
    parts = [_tensor(name, value) for value in items.values()]
    return (
        parts[0]
        if len(parts) == 1
        else torch.cat([part.reshape(len(part), -1).double() for part in parts], 1)
    )


def _is_column(part: Any) -> bool:
    """Whether an item can be a group: one number for each row."""
    return isinstance(part, Tensor | np.ndarray) and part.ndim > 0 and part.shape[1:] in ((), (1,))


def _as_groups(part: Any) -> Tensor:
    groups = _tensor("groups", part)
    if not _is_column(groups) or not (groups.isfinite() if groups.is_floating_point() else groups >= 0).all():
        raise KernwerkError(
            "An item's group, which by default is its third part, must be one whole number from 0 up, or one "
            "finite float. If it is not a group, set data.group=null."
        )
    return groups.flatten() if groups.is_floating_point() else groups.flatten().long()


def _tensor(name: str, part: Any) -> Tensor:
    if isinstance(part, np.ndarray) and part.dtype.kind in "biuf":
        part = as_tensor(part)
    if not isinstance(part, Tensor) or part.ndim == 0:
        text = isinstance(part, tuple | list) and all(isinstance(value, str) for value in part)
        raise KernwerkError(
            f"A batch's {name} are {'text' if text else f'a {type(part).__name__}'}, not one tensor with a "
            f"row for each item. Return a number or one tensor for each item's {name[:-1]}."
        )
    return part
