"""Any `nn.Module` as a `Model`."""

import torch
from torch import Tensor, nn

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.features import layer_of
from kernwerk._interfaces.model import Model, evaluating


class ModuleAdapter(Model):
    """Holds the user's own `module`, and checks that its outputs fit the data."""

    def __init__(self, shape: Shape, module: nn.Module, feature_layer: str | None = None) -> None:
        super().__init__(shape)
        self.module, self._feature_layer = module, feature_layer
        self._dry_run()

    @property
    def feature_layer(self) -> nn.Module | None:
        return layer_of(self.module, self._feature_layer or getattr(self.module, "feature_layer", None))

    @property
    def default_lr(self) -> float | None:
        return getattr(self.module, "default_lr", None)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs, width = self.module(inputs), self.shape.n_outputs
        if not isinstance(outputs, Tensor):
            raise KernwerkError(
                f"{type(self.module).__name__} returns a {type(outputs).__name__}. Make it return one tensor."
            )
        if width == 1 and outputs.ndim == 1:
            outputs = outputs[:, None]
        if outputs.shape[1:] != (width,) or outputs.shape[0] != inputs.shape[0]:
            each = "class" if self.shape.classification else "target"
            raise KernwerkError(
                f"{type(self.module).__name__} gives outputs of shape {tuple(outputs.shape)} for "
                f"{len(inputs)} samples, not {(len(inputs), width)}. Give its last layer one output for "
                f"each {each}."
            )
        return outputs

    @torch.no_grad()
    def _dry_run(self) -> None:
        """Initialise lazy layers before an optimiser sees them, and detect a shape mismatch early."""
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        try:
            with evaluating(self):
                self(torch.zeros(2, *self.shape.inputs, dtype=like.dtype, device=like.device))
        except KernwerkError:
            raise
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            expected = ", ".join(map(str, ("samples", *self.shape.inputs)))
            advice = "Size its first layer for them, or use a lazy one such as torch.nn.LazyLinear."
            if any(isinstance(layer, nn.Embedding) for layer in self.modules()):
                advice = "Inputs come as floats, so give an embedding inputs.long()."
            raise KernwerkError(
                f"{type(self.module).__name__} must take inputs of shape ({expected}), but gave: "
                f"{' '.join(str(error).split()).removesuffix('.')}. {advice}"
            ) from error


def as_model(shape: Shape, module: object, feature_layer: str | None = None) -> Model:
    """The module itself if it is a `Model`, and otherwise an adapter around it."""
    if not isinstance(module, nn.Module):
        raise KernwerkError(f"A model must be a torch.nn.Module, not {type(module).__name__}.")
    if not isinstance(module, Model):
        return ModuleAdapter(shape, module, feature_layer)
    built, needed = ((tuple(each.inputs), each.n_outputs) for each in (module.shape, shape))
    if built != needed:
        raise KernwerkError(
            f"{type(module).__name__} was built for inputs and outputs of {built}, but the data has "
            f"{needed}. Build it from the data's shape."
        )
    if feature_layer is not None:
        module.feature_layer = feature_layer  # type: ignore[assignment]
    return module
