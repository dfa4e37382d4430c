from torch import Tensor, nn

from kernwerk import KernwerkError, Model, Shape


class MLP(Model):
    """A ReLU perceptron with `depth` hidden layers, and dropout before the output.

    It flattens each sample, and maps (n, ...) inputs to (n, outputs).

    Args:
        shape: The data's shape.
        depth: The number of hidden layers, at least 1.
        width: The number of units in each hidden layer.
        dropout: The dropout probability before the output layer.
    """

    def __init__(self, shape: Shape, depth: int = 2, width: int = 256, dropout: float = 0.5) -> None:
        super().__init__(shape)
        if depth < 1:
            raise KernwerkError(f"depth must be at least 1, not {depth}. For none, use model=linear.")
        _check(width, dropout)
        self.layers = nn.Sequential(nn.Flatten())
        for fan_in in [shape.n_features] + [width] * (depth - 1):
            self.layers.extend(nn.Sequential(nn.Linear(fan_in, width), nn.ReLU()))
        self.layers.extend(nn.Sequential(nn.Dropout(dropout), nn.Linear(width, shape.n_outputs)))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layers(inputs)


class CNN(Model):
    """Two pooled 5×5 convolutions of 32 and 64 channels, a hidden layer, and dropout.

    It maps (n, channels, height, width) images to (n, outputs).

    Args:
        shape: The data's shape. Images must be at least 4×4 pixels.
        width: The number of units in the hidden layer.
        dropout: The dropout probability before the output layer.
    """

    def __init__(self, shape: Shape, width: int = 524, dropout: float = 0.5) -> None:
        super().__init__(shape)
        if len(shape.inputs) != 3 or min(shape.inputs[1:]) < 4:
            raise KernwerkError(
                f"model=cnn needs images of at least 4×4 pixels, but a sample has shape {shape.inputs}. "
                "Use model=mlp or model=linear."
            )
        _check(width, dropout)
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


def _check(width: int, dropout: float) -> None:
    if width < 1:
        raise KernwerkError(f"width must be at least 1, not {width}.")
    if not 0 <= dropout < 1:
        raise KernwerkError(f"dropout must be at least 0 and below 1, not {dropout}.")
