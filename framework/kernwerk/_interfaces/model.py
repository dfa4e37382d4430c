"""What a model implements, and its training and evaluation modes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor, nn

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape, Split
from kernwerk.report import Block


class Model(nn.Module):
    """Base class of models: a module whose constructor takes the data's shape first.

    A parameter or buffer whose size depends on the training data should start empty. It takes the stored size
    when a checkpoint is loaded.

    A subclass may set optional attributes. `feature_layer` is a layer, or its name, whose output goes to
    a loss that needs learned features; by default, the loss gets the input of the last `nn.Linear`.
    `default_lr` is the learning rate for `solver.lr=auto`. `has_linear_terms` says that the model learns a
    trend in time by itself; otherwise a `Trend` is taken out of its targets, and added to its predictions.

    Args:
        shape: The shapes of the inputs and outputs.

    Attributes:
        shape: The shape that the model was built for.
        holds_rows: Its state has training rows in it, as a kernel model's centres are. A logger then gets
            its checkpoint only on request.
    """

    holds_rows: bool = False

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape

    @classmethod
    def for_restoring(cls, shape: Shape, **settings: Any) -> Self:
        """Build a model to load a checkpoint into. Override to skip downloading pretrained weights."""
        return cls(shape, **settings)

    def forward(self, inputs: Tensor) -> Tensor:
        """Predict, in standardised units.

        Args:
            inputs: Standardised inputs, (n, *shape.inputs).

        Returns:
            The outputs, (n, shape.n_outputs).
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(inputs)")

    def for_export(self) -> nn.Module:
        """Override if `forward` branches on a tensor's value, which `torch.export` cannot trace.

        It is called on a copy of the trained model, which it may modify.

        Returns:
            An equivalent module that can be traced. By default, the model itself.
        """
        return self

    def interpolation(self, at: Any) -> Tensor:
        """Override if the outputs are points on a curve, so that `predict` can give others.

        The solver must set `scales_targets_together`.

        Args:
            at: The coordinates of the wanted points, as the user gave them.

        Returns:
            The (outputs, points) matrix that turns standardised outputs into the values at those points.
        """
        raise KernwerkError("This model's outputs are no points on a curve. Leave `at` out.")

    def report(self) -> list[Block]:
        """Override to show the trained model in the run's report."""
        return []

    def set_scaling(
        self, input_mean: Tensor, input_scale: Tensor, target_mean: Tensor, target_scale: Tensor
    ) -> None:
        """Override if the model must know the data's own units. Called before training; keep them in buffers.

        The model still takes and returns standardised values, (value − mean) / scale.

        Args:
            input_mean: In float64, in a shape that broadcasts to one input.
            input_scale: In the same shape.
            target_mean: In float64, in a shape that broadcasts to (outputs,).
            target_scale: In the same shape.
        """

    def prepare(self, train: Split) -> None:
        """Override to initialise from the training data, before the first gradient step.

        Args:
            train: The standardised training samples, or a subsample if they are read on demand.
        """


@dataclass(frozen=True)
class ModelFactory:
    """A configured model that is built once the data's shape is known: `factory(shape)`.

    Tasks receive their model in this form.

    Attributes:
        cls: The model's class.
        arguments: The constructor's arguments other than `shape`.
    """

    cls: type[Model]
    arguments: dict[str, Any]

    def __call__(self, shape: Shape) -> Model:
        return self.cls(shape, **self.arguments)

    def for_restoring(self, shape: Shape) -> Model:
        """Build the model with `Model.for_restoring`, to load a checkpoint into."""
        return self.cls.for_restoring(shape, **self.arguments)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to evaluation mode, then restore each layer's own mode, so that frozen layers stay frozen."""
    with keeping_modes(model):
        model.eval()
        yield


def leave_eval_mode(model: nn.Module) -> None:
    """If all of it is in evaluation mode, as a loaded network is. A part alone is taken to be frozen."""
    # A mere container, such as an adapter, is in training mode whatever it holds.
    layers = (m for m in model.modules() if [*m.parameters(recurse=False)] or not [*m.children()])
    if not any(layer.training for layer in layers):
        model.train()


def is_in_training_mode(model: nn.Module) -> bool:
    """Whether any layer in evaluation mode is one that the model's own `train` keeps there."""
    modes = [layer.training for layer in model.modules()]
    with keeping_modes(model):
        model.train()
        return modes == [layer.training for layer in model.modules()]


@contextmanager
def keeping_modes(model: object) -> Iterator[None]:
    """Restore each layer's `training` flag on exit. Does nothing if `model` is not a module."""
    modes = [(layer, layer.training) for layer in model.modules()] if isinstance(model, nn.Module) else []
    try:
        yield
    finally:
        for layer, mode in modes:
            layer.training = mode
