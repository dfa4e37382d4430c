import math
from typing import Any, cast

import torch
from torch import Tensor

from kernwerk import KernwerkError, Loss, Model, Solver, Split, Step


class LeastSquares(Solver):
    """Ordinary least squares, or ridge regression with `alpha` above 0, in closed form.

    It minimises |XW + b − Y|² + α|W|², for any model that has `set_coefficients(weight, intercept)`.

    Args:
        alpha: The ridge penalty α. It is not scaled by the number of samples.
        validation_fraction: The fraction of the training samples that is held out for validation.
    """

    default_loss = "mse"

    def __init__(self, alpha: float = 0.0, validation_fraction: float = 0.0) -> None:
        if not 0 <= alpha < math.inf:
            raise KernwerkError(f"alpha must not be negative, but is {alpha}.")
        self.alpha, self.validation_fraction = alpha, validation_fraction

    def objection(self, model: type[Model], loss: Loss) -> str | None:
        if not hasattr(model, "set_coefficients"):
            return "it fits linear models only"
        return None if loss.is_squared_error else "it minimises the squared error only"

    def epochs(self, steps_per_epoch: int) -> int:
        return 1

    @torch.no_grad()
    def step(self, batch: Split) -> Step:
        model = cast(Any, self.problem.model)
        model.set_coefficients(*ridge(batch.inputs.flatten(1).double(), batch.targets.double(), self.alpha))
        return Step(self.problem.objective(batch), done=True)


def ridge(x: Tensor, y: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Return the minimum-norm W, and b, that minimise |xW + b − y|² + α|W|²."""
    x_mean, y_mean = x.mean(0), y.mean(0)
    left, values, right = torch.linalg.svd(x - x_mean, full_matrices=False)
    # The rows may have been rounded to float32, which gives dependent columns a small singular value.
    significant = values > 10 * torch.finfo(torch.float32).eps * values.max()
    gains = torch.where(significant, values / (values.square() + alpha), 0)
    weight = right.T @ (gains[:, None] * (left.T @ (y - y_mean)))
    return weight, y_mean - x_mean @ weight
