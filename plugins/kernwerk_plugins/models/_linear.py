from typing import Literal

from torch import Tensor, nn

from kernwerk import Model, Shape, check_choice


class LinearModel(Model):
    """A linear map with an intercept."""

    def __init__(self, shape: Shape, init: Literal["zeros", "random"] = "zeros") -> None:
        super().__init__(shape)
        check_choice("init", init, ["zeros", "random"])
        self.linear = nn.Linear(shape.n_features, shape.n_outputs)
        if init == "zeros":
            nn.init.zeros_(self.linear.weight)
            nn.init.zeros_(self.linear.bias)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.linear(inputs.flatten(1))

    def set_coefficients(self, weight: Tensor, intercept: Tensor) -> None:
        """Take a closed-form solution: `weight` is (features, outputs)."""
        self.linear.load_state_dict({"weight": weight.T, "bias": intercept})
