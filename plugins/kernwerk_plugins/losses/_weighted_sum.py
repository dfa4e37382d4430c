import math
from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from kernwerk import KernwerkError, Loss


class WeightedSum(Loss):
    """A weighted sum of any losses. A term of weight 0 is left out."""

    def __init__(self, losses: Sequence[Loss], weights: Sequence[float] | None = None) -> None:
        super().__init__()
        weights = [1.0] * len(losses) if weights is None else list(weights)
        if len(weights) != len(losses):
            raise KernwerkError(f"There are {len(losses)} losses but {len(weights)} weights. Give one each.")
        if not any(weights) or not all(0 <= weight < math.inf for weight in weights):
            raise KernwerkError(f"weights={weights} needs a positive weight, and none that is negative.")
        terms = [loss for loss, weight in zip(losses, weights, strict=True) if weight]
        self.losses = cast(Sequence[Loss], nn.ModuleList(terms))
        self.weights = [weight for weight in weights if weight]
        self.spans_batch = any(loss.spans_batch for loss in terms)
        self.offset_free = all(loss.offset_free for loss in terms)
        self.min_batch_size = max(loss.min_batch_size for loss in terms)
        self.needs_classes = any(loss.needs_classes for loss in terms)
        self.needs_groups = any(loss.needs_groups for loss in terms)
        self.is_squared_error = all(loss.is_squared_error for loss in terms)

    def forward(
        self, prediction: Tensor, target: Tensor, inputs: Tensor, groups: Tensor | None = None
    ) -> Tensor:
        values = (
            loss(prediction, target, inputs, **({"groups": groups} if loss.needs_groups else {}))
            for loss in self.losses
        )
        return cast(Tensor, sum(weight * value for weight, value in zip(self.weights, values, strict=True)))

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> None:
        for loss in self.losses:
            loss.fit(prediction, target, inputs)
