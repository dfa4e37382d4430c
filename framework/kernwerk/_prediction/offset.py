from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from kernwerk._arrays import as_tensor, paired_tensors
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.kernel import Float64Module
from kernwerk._interfaces.loss import align


class Offset(Float64Module):
    """A constant that is added to predictions, for losses such as HSIC that ignore a constant error.

    Args:
        outputs: The number of outputs.

    Attributes:
        value: The offset, an (outputs,) float64 buffer. It is zero until it is fitted. Apple's MPS has no
            float64, so it stays on the CPU when the module is moved there.

    Examples:
        >>> offset = Offset().fit(torch.tensor([0.0, 1.0]), torch.tensor([5.0, 6.0]))
        >>> offset(torch.tensor([2.0]))
        tensor([7.])
    """

    value: Tensor

    def __init__(self, outputs: int = 1) -> None:
        super().__init__()
        self.register_buffer("value", torch.zeros(outputs, dtype=torch.float64))

    def forward(self, prediction: Tensor) -> Tensor:
        """Add the offset to (n, outputs) or (n,) predictions, in their shape and floating-point dtype."""
        if not isinstance(prediction, Tensor):  # A tensor skips this, so that the call can be compiled.
            (prediction,) = paired_tensors(prediction=prediction)
        self._check_width(prediction)
        dtype = prediction.dtype if prediction.is_floating_point() else torch.float64
        return prediction + self.value.to(dtype).to(prediction.device).reshape(prediction.shape[1:])

    def fit(self, prediction: Tensor, target: Tensor) -> Self:
        """Set the offset to the mean residual.

        Args:
            prediction: Predictions without the offset, (n, outputs) or (n,).
            target: The targets, in any form that `align` takes.

        Returns:
            The offset itself.
        """
        prediction, target = paired_tensors(prediction=prediction, target=target)
        prediction, target = align(prediction.detach().cpu(), target.detach().cpu())
        return self.match_mean(prediction, target.double().mean(0))

    def match_mean(self, prediction: Tensor, mean: float | Sequence[float] | Tensor) -> Self:
        """Set the offset so that these predictions get a known mean.

        Args:
            prediction: Predictions without the offset, (n, outputs) or (n,).
            mean: The wanted mean of each output.

        Returns:
            The offset itself.
        """
        (prediction,) = paired_tensors(prediction=prediction)
        self._check_width(prediction)
        wanted = as_tensor(mean, "mean").detach().cpu().double().reshape(-1)
        if len(wanted) != len(self.value):
            raise KernwerkError(f"Give a mean for each of the {len(self.value)} outputs, not {len(wanted)}.")
        value = wanted - prediction.detach().cpu().double().mean(0).reshape(-1)
        if not value.isfinite().all():
            raise KernwerkError("The offset is not finite. Check the predictions and targets for NaN.")
        self.value.copy_(value)
        return self

    def _check_width(self, prediction: Tensor) -> None:
        width = prediction.shape[1:].numel()
        if width != len(self.value):
            raise KernwerkError(f"These predictions have {width} outputs. Use Offset(outputs={width}).")
