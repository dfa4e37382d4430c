"""Runs a model on many samples, in chunks and in evaluation mode."""

from itertools import chain

import torch
from torch import Tensor

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.model import Model, evaluating
from kernwerk._interfaces.model_adapter import ModuleAdapter

# Limits on a chunk. A convolutional network's activations are some 20 times as large as its images.
_MAX_CHUNK_SAMPLES, _MAX_CHUNK_VALUES = 1024, 2**22


def cast_model(model: Model, dtype: torch.dtype) -> Model:
    if isinstance(model, ModuleAdapter) and {p.dtype for p in model.parameters()} == {torch.float64}:
        return model.to(dtype)
    # A cast to float32 would round the buffers that are float64 on purpose, such as bandwidths.
    return model.double() if dtype == torch.float64 else model


def device_of(model: Model) -> torch.device:
    return next((t.device for t in chain(model.parameters(), model.buffers())), torch.device("cpu"))


@torch.no_grad()
def outputs_of(model: Model, inputs: Tensor, device: torch.device | None = None) -> Tensor:
    """The outputs in evaluation mode, on the device of `inputs`. One chunk at a time goes to `device`."""
    if len(inputs) == 0:
        return inputs.new_empty(0, model.shape.n_outputs)
    size = max(min(_MAX_CHUNK_VALUES // max(inputs[0].numel(), 1), _MAX_CHUNK_SAMPLES), 1)
    with evaluating(model):
        parts = [model(part.to(device or inputs.device)).to(inputs.device) for part in inputs.split(size)]
    outputs = torch.cat(parts)
    expected = (len(inputs), model.shape.n_outputs)
    if outputs.shape != expected:
        raise KernwerkError(f"{type(model).__name__} gave outputs of {tuple(outputs.shape)}, not {expected}.")
    return outputs
