from typing import Literal

from torch import Tensor, nn

from kernwerk import Model, Shape, check_choice


class LinearModel(Model):
    """A linear map with an intercept.

    It flattens each sample, and maps (n, ...) inputs to (n, outputs).

    Args:
        shape: The data's shape.
        init: "zeros", or "random" for torch's default initialisation.

    Attributes:
        linear: The `nn.Linear` layer that holds the coefficients.
    """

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
        """Load a closed-form solution.

        Args:
            weight: (features, outputs).
            intercept: (outputs,).
        """
        self.linear.load_state_dict({"weight": weight.T, "bias": intercept})
