from typing import Literal

from torch import Tensor, nn

from kernwerk import Model, Shape
from kernwerk.utils import validate_settings


class LinearModel(Model):
    """A linear map with an intercept.

    It flattens each sample, and maps (n, ...) inputs to (n, outputs).

    Args:
        shape: The data's shape.
        init: "zeros", or "random" for torch's default initialisation.

    Attributes:
        linear: The `nn.Linear` layer that holds the coefficients.
    """

    @validate_settings
    def __init__(self, shape: Shape, init: Literal["zeros", "random"] = "zeros") -> None:
        super().__init__(shape)
        self.linear = nn.Linear(shape.n_features, shape.n_outputs)
        if init == "zeros":
            nn.init.zeros_(self.linear.weight)
            nn.init.zeros_(self.linear.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.linear(inputs.flatten(1))

    def set_coefficients(self, weight: Tensor, intercept: Tensor) -> None:
        """Load a closed-form solution: a (features, outputs) weight and an (outputs,) intercept."""
        self.linear.load_state_dict({"weight": weight.T, "bias": intercept})
