"""A trained model and its preprocessing as one module, which `torch.export` can trace."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.features import untap_features
from kernwerk._interfaces.kernel import Kernel
from kernwerk._interfaces.model import Model
from kernwerk._prediction.calibration import Calibration


class ScaledModel(nn.Module):
    """Maps (n, *shape.inputs) in original units to (n, outputs) scores or calibrated probabilities."""

    input_mean: Tensor
    input_scale: Tensor
    output_scale: Tensor
    output_shift: Tensor
    slopes: Tensor | None
    shift: Tensor | None

    def __init__(
        self,
        model: Model,
        dtype: torch.dtype,
        inputs: Scaler,
        targets: Scaler,
        offset: Tensor,
        calibration: Calibration | None,
    ) -> None:
        super().__init__()
        self.model, self._dtype, self._sample = _traceable(model), dtype, tuple(model.shape.inputs)
        buffers = {
            "input_mean": inputs.mean,
            "input_scale": inputs.scale,
            "output_scale": targets.scale,
            "output_shift": targets.undo(offset),
            "slopes": None if calibration is None else calibration.slopes,
            "shift": None if calibration is None else calibration.shift,
        }
        for name, value in buffers.items():
            self.register_buffer(name, None if value is None else value.clone())

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[1:] != self._sample:  # The scaling would broadcast a single column or channel.
            expected = ", ".join(map(str, ("rows", *self._sample)))
            raise KernwerkError(f"The rows have shape {tuple(inputs.shape)}, but must have ({expected}).")
        # In float64, as in `predict`, so that a large mean costs no digits.
        standardised = (inputs.to(self.input_mean.dtype) - self.input_mean) / self.input_scale
        outputs = self.model(standardised.to(self._dtype)).to(self.output_scale.dtype)
        outputs = outputs * self.output_scale + self.output_shift
        if self.slopes is not None and self.shift is not None:
            outputs = Calibration(self.slopes, self.shift).logits(outputs).softmax(1)
        return outputs.to(torch.promote_types(inputs.dtype, torch.float32))


def _traceable(model: Model) -> nn.Module:
    copy = deepcopy(model)
    untap_features(copy)
    module = copy.eval().for_export()
    for tensor in (*module.parameters(), *module.buffers()):  # `torch.export.save` wants whole storages.
        tensor.data = tensor.data.clone(memory_format=torch.contiguous_format)
    for kernel in module.modules():
        if isinstance(kernel, Kernel) and kernel.fitted:  # A trace cannot branch on a tensor.
            del kernel.fitted
            kernel.fitted = True  # type: ignore[assignment]
    return module
