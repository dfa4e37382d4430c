import math
from typing import Any, Literal, cast

import torch
from torch import Tensor

from kernwerk import KernwerkError, Loss, Model, Solver, Split, Step
from kernwerk_plugins.solvers._evidence import likeliest_ridge

# A leverage this close to 1 is 1 but for rounding.
_LEVERAGE_ATOL = 1e-9


class LeastSquares(Solver):
    """Ordinary least squares, or ridge regression with `alpha` above 0, in closed form.

    It minimises |XW + b − Y|² + α|W|², for any model that has `set_coefficients(weight, intercept)`. The
    samples may have weights.

    Args:
        alpha: The ridge penalty α. It is not scaled by the number of samples. "auto" maximises the evidence.
        validation_fraction: The fraction of the training samples that is held out for validation.
    """

    default_loss = "mse"
    takes_weights = True

    def __init_subclass__(cls, **arguments: Any) -> None:
        """A subclass with a step of its own must say so if it takes weights."""
        super().__init_subclass__(**arguments)
        if "step" in vars(cls) and "takes_weights" not in vars(cls):
            cls.takes_weights = False

    def __init__(self, alpha: float | Literal["auto"] = 0.0, validation_fraction: float = 0.0) -> None:
        if alpha != "auto" and not 0 <= alpha < math.inf:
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
        x, y = batch.inputs.flatten(1).double(), batch.targets.double()
        if self.alpha == "auto" and batch.weights is None:
            model.set_coefficients(*likeliest_ridge(x, y)[:2])
        else:
            model.set_coefficients(*ridge(x, y, self._penalty(x, y, batch.weights), batch.weights))
        return Step(self.problem.objective(batch), done=True)

    def held_out_residuals(self) -> tuple[Tensor, Tensor] | None:
        if type(self).step is not LeastSquares.step:  # A subclass that fits another objective.
            return None
        train = self.problem.train
        x, y = train.inputs.flatten(1).double(), train.targets.double()
        return torch.arange(len(train)), leave_one_out_residuals(
            x, y, self._penalty(x, y, train.weights), train.weights
        )

    def _penalty(self, x: Tensor, y: Tensor, weights: Tensor | None) -> float:
        if self.alpha != "auto":
            return self.alpha
        return likeliest_ridge(_centred(x, weights)[0], _centred(y, weights)[0])[2]


def ridge(x: Tensor, y: Tensor, alpha: float, weights: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return the minimum-norm W, and b, that minimise |xW + b − y|² + α|W|²."""
    (x, x_mean), (y, y_mean) = _centred(x, weights), _centred(y, weights)
    left, values, right = torch.linalg.svd(x, full_matrices=False)
    gains = torch.where(_is_significant(values), values / (values.square() + alpha), 0)
    weight = right.T @ (gains[:, None] * (left.T @ y))
    return weight, y_mean - x_mean @ weight


def leave_one_out_residuals(x: Tensor, y: Tensor, alpha: float, weights: Tensor | None = None) -> Tensor:
    """Each row's residual under `ridge` on the other rows: its own residual over 1 − leverage."""
    left, values, _ = torch.linalg.svd(_centred(x, weights)[0], full_matrices=False)
    rank, y = int(_is_significant(values).sum()), _centred(y, weights)[0]
    own = x.new_ones(len(x), 1) if weights is None else weights[:, None].to(x)
    left, inverses = left[:, :rank], 1 / (values[:rank, None].square() + alpha)
    projected, squares = left.T @ y, left.square()
    # Both terms of the ratio have a part outside the span of x, and α times a part inside it.
    residuals_outside = y - left @ projected
    slack_outside = 1 - own / own.sum() - squares.sum(1, keepdim=True)
    residuals_inside, slack_inside = left @ (inverses * projected), squares @ inverses
    ratio = (residuals_outside + alpha * residuals_inside) / (slack_outside + alpha * slack_inside)
    # Where least squares interpolates a row, α cancels, and the ratio holds at α = 0 too.
    return torch.where(slack_outside > _LEVERAGE_ATOL, ratio, residuals_inside / slack_inside) / own.sqrt()


def _centred(values: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """The centred rows times the roots of their weights, and the mean."""
    if weights is None:
        return values - values.mean(0), values.mean(0)
    mean = weights.to(values) @ values / weights.sum()
    return (values - mean) * weights[:, None].sqrt(), mean


def _is_significant(singular_values: Tensor) -> Tensor:
    # The rows may have been rounded to float32, which gives dependent columns a small singular value.
    return singular_values > 10 * torch.finfo(torch.float32).eps * singular_values.max()
