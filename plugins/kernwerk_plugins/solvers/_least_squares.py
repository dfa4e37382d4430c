"""Linear least squares, in closed form."""

from typing import Annotated, Any, Literal, cast

import torch
from pydantic import Field
from torch import Tensor

from kernwerk import Loss, Model, Solver, Split, Step
from kernwerk.utils import validate_settings
from kernwerk_plugins.linalg import RidgeSpectrum, fit_ridge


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

    @validate_settings
    def __init__(
        self,
        alpha: Annotated[float, Field(ge=0, allow_inf_nan=False)] | Literal["auto"] = 0.0,
        validation_fraction: float = 0.0,
    ) -> None:
        self.alpha, self.validation_fraction = alpha, validation_fraction

    def objection(self, model: type[Model], loss: Loss) -> str | None:
        if not hasattr(model, "set_coefficients"):
            return "it fits linear models only"
        return None if loss.is_squared_error else "it minimises the squared error only"

    def epochs(self, steps_per_epoch: int) -> int:
        return 1

    @torch.no_grad()
    def step(self, batch: Split) -> Step:
        weight, intercept, _ = fit_ridge(batch.inputs.flatten(1), batch.targets, self.alpha, batch.weights)
        cast(Any, self.problem.model).set_coefficients(weight, intercept)
        return Step(self.problem.objective(batch), done=True)

    def held_out_residuals(self) -> tuple[Tensor, Tensor] | None:
        if type(self).step is not LeastSquares.step:  # A subclass that fits another objective.
            return None
        train = self.problem.train
        x, y = train.inputs.flatten(1).double(), train.targets.double()
        weights = torch.ones_like(y[:, 0]) if train.weights is None else train.weights.to(y)
        alpha = fit_ridge(x, y, "auto", weights)[2] if self.alpha == "auto" else self.alpha
        spectrum = RidgeSpectrum.from_features(x, y, weights)
        return torch.arange(len(train)), spectrum.leave_one_out(x, y, weights, y.new_tensor([alpha]))[:, 0]
