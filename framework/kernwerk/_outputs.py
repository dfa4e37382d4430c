"""Runs a model on many rows, in evaluation mode."""

import torch
from torch import Tensor

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.model import Model, evaluating
from kernwerk._interfaces.model_adapter import ModuleAdapter
from kernwerk._ranks import Ranks

_ROWS_AT_ONCE = 1024


def cast_model(model: Model, dtype: torch.dtype) -> Model:
    if isinstance(model, ModuleAdapter) and {p.dtype for p in model.parameters()} == {torch.float64}:
        return model.to(dtype)
    # A cast to float32 would round the buffers that are float64 on purpose, such as bandwidths.
    return model.double() if dtype == torch.float64 else model


@torch.no_grad()
def outputs_of(model: Model, inputs: Tensor) -> Tensor:
    """The model's outputs in evaluation mode, computed a slice at a time."""
    if len(inputs) == 0:
        return inputs.new_empty(0, model.shape.n_outputs)
    with evaluating(model):
        outputs = torch.cat([model(part) for part in inputs.split(_ROWS_AT_ONCE)])
    expected = (len(inputs), model.shape.n_outputs)
    if outputs.shape != expected:
        raise KernwerkError(f"{type(model).__name__} gave outputs of {tuple(outputs.shape)}, not {expected}.")
    return outputs


def shared_outputs(model: Model, inputs: Tensor, ranks: Ranks) -> Tensor:
    """`outputs_of`, with each row computed by one rank, so that all ranks hold the very same numbers."""
    if len(inputs) < ranks.count:
        return ranks.first(outputs_of(model, inputs).cpu()).to(inputs.device)
    return ranks.gather(outputs_of(model, inputs[ranks.share(len(inputs))]))
