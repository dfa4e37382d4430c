from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from kernwerk._interfaces.data import Shape, Split
from kernwerk.report import Block


class Model(nn.Module):
    """A module built from the data's shape, which is its constructor's first argument.

    A parameter or buffer whose size only the training data can tell starts empty; when a checkpoint
    is loaded, it takes the stored size.

    A loss that needs learned features gets the input of the last `nn.Linear`. For others, set the attribute
    `feature_layer` to a layer, or its name: the features are then that layer's output.

    The attribute `default_lr`, where a model has it, is the learning rate that `solver.lr=auto` stands for.
    """

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    @classmethod
    def for_restoring(cls, shape: Shape, **settings: Any) -> Self:
        """A model whose weights a checkpoint is about to replace. Override to skip fetching initial ones."""
        return cls(shape, **settings)

    def forward(self, inputs: Tensor) -> Tensor:
        """(rows, *shape.inputs) -> (rows, shape.n_outputs), both standardised."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(inputs)")

    def for_export(self) -> nn.Module:
        """Override if `forward` branches on a tensor's value. Return a module that `torch.export` can trace.

        It is called on a trained copy, which it may change.
        """
        return self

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

    def for_restoring(self, shape: Shape) -> Model:
        """As a call, where a checkpoint is about to replace the weights."""
        return self.cls.for_restoring(shape, **self.arguments)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode. Afterwards each layer has its own mode again, so that a frozen one stays frozen."""
    with keeping_modes(model):
        model.eval()
        yield


@contextmanager
def keeping_modes(model: object) -> Iterator[None]:
    """If it is a module, each layer's `training` flag is afterwards what it was before."""
    modes = [(layer, layer.training) for layer in model.modules()] if isinstance(model, nn.Module) else []
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode
