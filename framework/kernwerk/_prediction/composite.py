"""Models that are made of others: a stack of trained predictors, and a model with its corrections."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from kernwerk._arrays import as_tensor
from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.outputs import device_of
from kernwerk._prediction.correction import Correction
from kernwerk._prediction.trend import Trend

# The name in a stack's config. No component is built from it.
_STACK = "stack"
# What all members of a stack have in common, or what the first one decides.
_SHARED_KEYS = ("format_version", "shape", "encoding", "images", "target_columns", "targets", "dtype")


class StackedModel(Model):
    """A weighted mean of modules. For classes they give probabilities, and it gives their logarithms."""

    weights: Tensor

    def __init__(self, shape: Shape, members: Sequence[nn.Module], weights: Tensor) -> None:
        super().__init__(shape)
        self.members = nn.ModuleList(members)
        self.register_buffer("weights", weights.clone())

    def forward(self, inputs: Tensor) -> Tensor:
        mean = torch.stack([member(inputs.double()) for member in self.members], -1) @ self.weights
        return (mean.clamp_min(1e-30).log() if self.shape.classification else mean).to(inputs.dtype)


class CorrectedModel(Model):
    """A model with its trend, and then each correction in turn. These see the outputs without the offset."""

    def __init__(
        self, model: Model, trend: Mapping[str, Tensor] | None, corrections: Sequence[dict[str, Tensor]]
    ) -> None:
        super().__init__(model.shape)
        self.model = model
        self.trend = Trend(trend).to(device_of(model)) if trend else None
        self.corrections = nn.ModuleList(map(Correction, corrections)).to(device_of(model))

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = (self.trend(self.model, inputs) if self.trend else self.model(inputs)).double()
        for correction in self.corrections:
            outputs = outputs + correction(outputs, inputs)
        return outputs

    def for_export(self) -> nn.Module:
        self.model = cast(Model, self.model.for_export())
        return self


def relative_scaler(own: Scaler, stack: Scaler) -> Scaler:
    """A member's scaler, for values that the stack has standardised. An ignored input has the scale ∞."""
    scale = (own.scale / stack.scale).where(own.scale.isfinite(), own.scale)
    return Scaler((own.mean - stack.mean) / stack.scale, scale)


def stack_checkpoints(members: Sequence[Mapping[str, Any]], weights: Any) -> dict[str, Any]:
    """The checkpoint of the members' weighted mean."""
    weights = as_tensor(weights, "weights").detach().to("cpu", torch.float64).reshape(-1)
    if not (len(weights) == len(members) > 0 and (weights >= 0).all() and abs(weights.sum() - 1) < 1e-6):
        raise KernwerkError(
            "A stack needs a weight for each member. None may be negative, and they sum to 1."
        )
    first = members[0]
    if any(each[key] != first[key] for each in members for key in ("shape", "encoding", "images")):
        raise KernwerkError("The members of a stack must have the same columns and targets. Fit them alike.")
    means = [Scaler(**each["targets"]).undo(each["mean_output"] + each["offset"]) for each in members]
    ranges = [each["range"] for each in members if each["range"] is not None]
    # The least scale, so that the stack ignores an input only if all members do.
    input_scale = reduce(torch.minimum, (each["inputs"]["scale"] for each in members))
    content = {key: first[key] for key in _SHARED_KEYS} | {
        "members": [
            {key: value for key, value in each.items() if key not in ("intervals", "known")}
            for each in members
        ],
        "weights": weights,
        "inputs": first["inputs"] | {"scale": input_scale},
        "model": {},
        "config": {"model": {"_name_": _STACK, "members": [each["config"]["model"] for each in members]}},
        "packages": sorted({name for each in members for name in each["packages"]}),
        "range": torch.stack(torch.cat(ranges).aminmax(dim=0)) if ranges else None,
        "offset": torch.zeros_like(first["offset"]),
        "mean_output": Scaler(**first["targets"]).apply(weights @ torch.stack(means), torch.float64),
    }
    if first["shape"]["classification"]:  # The stack gives log probabilities, which are logits already.
        content["calibration"] = {
            "slopes": weights.new_tensor([1, 0]),
            "shift": torch.zeros_like(first["offset"]),
            "rows": "members",
            "trusted": all(each.get("calibration", {}).get("trusted") for each in members),
        }
    return content
