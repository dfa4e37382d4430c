"""A linear model, a perceptron and a small convolutional network."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from kernwerk import KernwerkError, Model, Shape
from kernwerk.utils import validate_settings

_Dropout = Annotated[float, Field(ge=0, lt=1)]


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

    def stacked_layers(self) -> Iterable[nn.Module]:
        return [self.linear]

    def set_coefficients(self, weight: Tensor, intercept: Tensor) -> None:
        """Load a closed-form solution: a (features, outputs) weight and an (outputs,) intercept."""
        self.linear.load_state_dict({"weight": weight.T, "bias": intercept})


class MLP(Model):
    """A ReLU perceptron with `depth` hidden layers, and dropout before the output.

    It flattens each sample, and maps (n, ...) inputs to (n, outputs).

    Args:
        shape: The data's shape.
        depth: The number of hidden layers. For none, use `LinearModel`.
        width: The number of units in each hidden layer.
        dropout: The dropout probability before the output layer.
    """

    @validate_settings
    def __init__(
        self, shape: Shape, depth: PositiveInt = 2, width: PositiveInt = 256, dropout: _Dropout = 0.5
    ) -> None:
        super().__init__(shape)
        self.layers = nn.Sequential(nn.Flatten())
        for fan_in in [shape.n_features] + [width] * (depth - 1):
            self.layers.extend(nn.Sequential(nn.Linear(fan_in, width), nn.ReLU()))
        self.layers.extend(nn.Sequential(nn.Dropout(dropout), nn.Linear(width, shape.n_outputs)))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)

    def stacked_layers(self) -> Iterable[nn.Module]:
        return self.layers


class CNN(Model):
    """Two pooled 5×5 convolutions of 32 and 64 channels, a hidden layer, and dropout.

    It maps (n, channels, height, width) images to (n, outputs).

    Args:
        shape: The data's shape. Images must be at least 4×4 pixels.
        width: The number of units in the hidden layer.
        dropout: The dropout probability before the output layer.
    """

    @validate_settings
    def __init__(self, shape: Shape, width: PositiveInt = 524, dropout: _Dropout = 0.5) -> None:
        super().__init__(shape)
        if len(shape.inputs) != 3 or min(shape.inputs[1:]) < 4:
            raise KernwerkError(
                f"model=cnn needs images of at least 4×4 pixels, but a sample has shape {shape.inputs}. "
                "Use model=mlp or model=linear."
            )
        channels, rows, columns = shape.inputs
        self.layers = nn.Sequential(
            *_pooled_convolution(channels, 32),
            *_pooled_convolution(32, 64),
            nn.Flatten(),
            nn.Linear(64 * (rows // 4) * (columns // 4), width),
            nn.ReLU(),
            nn.Dropout(dropout),
            nn.Linear(width, shape.n_outputs),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)


def _pooled_convolution(channels_in: int, channels_out: int) -> list[nn.Module]:
    return [nn.Conv2d(channels_in, channels_out, 5, padding=2), nn.MaxPool2d(2), nn.ReLU()]
