from typing import Annotated

from pydantic import Field
from torch import Tensor
from torch.nn import functional

from kernwerk import Loss, align
from kernwerk.utils import validate_settings


class Huber(Loss):
    """Huber's loss: squared for residuals up to delta, and linear beyond."""

    @validate_settings
    def __init__(self, delta: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 0.5) -> None:
        super().__init__()
        self.delta = delta

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> Tensor:
        return functional.huber_loss(*align(prediction, target), delta=self.delta)

    def row_weights(self, residuals: Tensor) -> Tensor:
        """The weights under which half the squared error has this loss's slope."""
        return self.delta / residuals.abs().clamp_min(self.delta)
