import math

from torch import Tensor
from torch.nn import functional

from kernwerk import KernwerkError, Loss, align


class Huber(Loss):
    """Huber's loss: squared for residuals up to delta, and linear beyond."""

    def __init__(self, delta: float = 0.5) -> None:
        super().__init__()
        if not 0 < delta < math.inf:
            raise KernwerkError(f"delta must be a positive number, not {delta}.")
        self.delta = delta

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> Tensor:
        return functional.huber_loss(*align(prediction, target), delta=self.delta)

    def row_weights(self, residuals: Tensor) -> Tensor:
        """The weights under which half the squared error has this loss's slope."""
        return self.delta / residuals.abs().clamp_min(self.delta)
