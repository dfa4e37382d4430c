"""A model that predicts through a LightningModule's own `predict_step`, from the inputs alone."""

from collections.abc import Callable, Mapping
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kernwerk._data.batches import leaves_of
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Inputs, Key, Shape, tensors_of
from kernwerk._interfaces.model import ModuleAdapter
from kernwerk._storage.checkpoint import StepEntry


class StepAdapter(ModuleAdapter):
    """Puts the inputs into a batch, whose other items are zeros, and takes the scores from the result."""

    def __init__(self, shape: Shape, module: nn.Module, feature_layer: str | None, step: StepEntry) -> None:
        self._step = step
        super().__init__(shape, module, feature_layer)

    def _call(self, inputs: Tensor | Inputs) -> Tensor:
        batch = _filled(self._step["batch"], by_key(inputs), tensors_of(inputs)[0])
        result = leaves_of(call_step(self.module.predict_step, batch))  # type: ignore[arg-type]
        scores = scores_in(result.get(self._step["item"]), self.shape)
        if scores is None:
            raise KernwerkError(
                f"{type(self.module).__name__}.predict_step gave no prediction for some rows."
            )
        return scores if scores.is_floating_point() else scores.to(self._like().dtype)


def by_key(inputs: Tensor | Inputs) -> Mapping[Key, Tensor]:
    return inputs.tensors if isinstance(inputs, Inputs) else {0: inputs}


def call_step(step: Callable[..., Any], batch: Any) -> Any:
    """Call a module's step as on the first batch of the first loader."""
    named = (p for p in signature(step).parameters.values() if p.kind == p.POSITIONAL_OR_KEYWORD)
    return step(batch, *[0] * (sum(each.default is each.empty for each in named) - 1))


def scores_in(item: Any, shape: Shape) -> Tensor | None:
    """An item of `predict_step`'s result as (n, outputs), with classes one-hot. None if it is none such."""
    item = torch.from_numpy(item) if isinstance(item, np.ndarray) and item.dtype.kind in "biuf" else item
    if not isinstance(item, Tensor) or item.ndim == 0:
        return None
    item = item.flatten(1) if item.ndim > 1 else item[:, None]
    if shape.classification and item.shape[1] == 1:
        is_class = item == torch.arange(shape.n_outputs, device=item.device)
        return is_class if torch.compiler.is_exporting() or is_class.any(1).all() else None
    return item if item.shape[1] == shape.n_outputs else None


def form_of(batch: Any, inputs: Mapping[Key, Tensor]) -> Any:
    """A batch without its values: (key, axes) for an input, a row of zeros for another tensor, or None."""
    if isinstance(batch, Mapping):
        return {key: form_of(item, inputs) for key, item in batch.items()}
    if isinstance(batch, tuple | list):
        return None if all(isinstance(item, str) for item in batch) else [form_of(v, inputs) for v in batch]
    if not isinstance(batch, Tensor):
        return None
    keys = [key for key, each in inputs.items() if each is batch]
    return (keys[0], batch.ndim) if keys else batch.new_zeros(batch.shape[1:])


def _filled(form: Any, inputs: Mapping[Key, Tensor], like: Tensor) -> Any:
    if isinstance(form, dict):
        return {key: _filled(item, inputs, like) for key, item in form.items()}
    if isinstance(form, list):
        return [_filled(item, inputs, like) for item in form]
    if isinstance(form, tuple):
        key, axes = form
        given = inputs[key].squeeze(1) if inputs[key].ndim > axes else inputs[key]
        return given.clone()  # A step may work in place.
    return None if form is None else like.new_zeros(like.shape[0], *form.shape, dtype=form.dtype)
