from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from kernwerk._interfaces.data import Shape, Split
from kernwerk.report import Block


class Model(nn.Module):
    """A module built from the data's shape, which is its constructor's first argument.

    A parameter or buffer whose size only the training data can tell starts empty; when a checkpoint
    is loaded, it takes the stored size.

    A loss that needs learned features gets the input of the last `nn.Linear`. For others, set the attribute
    `feature_layer` to a layer, or its name: the features are then that layer's output.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    def forward(self, inputs: Tensor) -> Tensor:
        """(rows, *shape.inputs) -> (rows, shape.n_outputs), both standardised."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(inputs)")

    def report(self) -> list[Block]:
        """Override to show the trained model in the run's report."""
        return []

    def prepare(self, train: Split) -> None:
        """Override to take something from the training rows before gradient steps begin."""


@dataclass(frozen=True)
class ModelFactory:
    """A configured model that still waits for the data's shape. This is how a task receives one."""

    cls: type[Model]
    arguments: dict[str, Any]

    def __call__(self, shape: Shape) -> Model:
        return self.cls(shape, **self.arguments)
