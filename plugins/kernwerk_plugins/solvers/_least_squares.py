import math
from typing import Any, cast

import torch
from torch import Tensor

from kernwerk import KernwerkError, Loss, Model, Solver, Split, Step

# A leverage this close to 1 is 1 but for rounding.
_LEVERAGE_ATOL = 1e-9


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

    def held_out_residuals(self) -> tuple[Tensor, Tensor] | None:
        if type(self).step is not LeastSquares.step:  # A subclass that fits another objective.
            return None
        train = self.problem.train
        x, y = train.inputs.flatten(1).double(), train.targets.double()
        return torch.arange(len(train)), leave_one_out_residuals(x, y, self.alpha)


def ridge(x: Tensor, y: Tensor, alpha: float) -> tuple[Tensor, Tensor]:
    """Return the minimum-norm W, and b, that minimise |xW + b − y|² + α|W|²."""
    x_mean, y_mean = x.mean(0), y.mean(0)
    left, values, right = torch.linalg.svd(x - x_mean, full_matrices=False)
    gains = torch.where(_is_significant(values), values / (values.square() + alpha), 0)
    weight = right.T @ (gains[:, None] * (left.T @ (y - y_mean)))
    return weight, y_mean - x_mean @ weight


def leave_one_out_residuals(x: Tensor, y: Tensor, alpha: float) -> Tensor:
    """Each row's residual under `ridge` on the other rows: its own residual over 1 − leverage."""
    left, values, _ = torch.linalg.svd(x - x.mean(0), full_matrices=False)
    rank, y = int(_is_significant(values).sum()), y - y.mean(0)
    left, inverses = left[:, :rank], 1 / (values[:rank, None].square() + alpha)
    projected, squares = left.T @ y, left.square()
    # Both terms of the ratio have a part outside the span of x, and α times a part inside it.
    residuals_outside, slack_outside = y - left @ projected, 1 - 1 / len(x) - squares.sum(1, keepdim=True)
    residuals_inside, slack_inside = left @ (inverses * projected), squares @ inverses
    ratio = (residuals_outside + alpha * residuals_inside) / (slack_outside + alpha * slack_inside)
    # Where least squares interpolates a row, α cancels, and the ratio holds at α = 0 too.
    return torch.where(slack_outside > _LEVERAGE_ATOL, ratio, residuals_inside / slack_inside)


def _is_significant(singular_values: Tensor) -> Tensor:
    # The rows may have been rounded to float32, which gives dependent columns a small singular value.
    return singular_values > 10 * torch.finfo(torch.float32).eps * singular_values.max()
