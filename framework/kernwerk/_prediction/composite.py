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
from kernwerk._prediction.correction import Correction
from kernwerk._prediction.trend import Trend

#: The name in a stack's config. No component is built from it.
STACK = "stack"
# What all members of a stack have in common, or what the first one decides.
_SHARED = ("format_version", "shape", "encoding", "images", "target_columns", "targets", "dtype")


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

    def __init__(self, model: Model, checkpoint: Mapping[str, Any], device: torch.device) -> None:
        super().__init__(model.shape)
        self.model, self.trend = model, checkpoint.get("trend") and Trend(checkpoint["trend"]).to(device)
        stored = checkpoint.get("corrections", ())
        self.corrections = nn.ModuleList(Correction(dict(each)) for each in stored).to(device)

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = (self.trend(self.model, inputs) if self.trend else self.model(inputs)).double()
        for correction in self.corrections:
            outputs = outputs + correction(outputs, inputs)
        return outputs

    def for_export(self) -> nn.Module:
        self.model = cast(Model, self.model.for_export())
        return self


def relative_to(own: Scaler, stack: Scaler) -> Scaler:
    """A member's scaler, for values that the stack has standardised. An ignored input has the scale ∞."""
    scale = (own.scale / stack.scale).where(own.scale.isfinite(), own.scale)
    return Scaler((own.mean - stack.mean) / stack.scale, scale)


def stacked_checkpoint(members: Sequence[dict[str, Any]], given: Any) -> dict[str, Any]:
    weights = as_tensor(given, "weights").detach().to("cpu", torch.float64).reshape(-1)
    if not (len(weights) == len(members) > 0 and (weights >= 0).all() and abs(weights.sum() - 1) < 1e-6):
        raise KernwerkError(
            "A stack needs a weight for each member. None may be negative, and they sum to 1."
        )
    first = members[0]
    if any(each.get(key) != first.get(key) for each in members for key in ("shape", "encoding", "images")):
        raise KernwerkError("The members of a stack must have the same columns and targets. Fit them alike.")
    targets, means = Scaler(**first["targets"]), []
    for each in members:
        means.append(Scaler(**each["targets"]).undo(each["mean_output"] + each["offset"]))
    ranges = [each["range"] for each in members if each.get("range") is not None]
    content = {key: first.get(key) for key in _SHARED} | {
        "members": [
            {key: value for key, value in each.items() if key not in ("intervals", "known")}
            for each in members
        ],
        "weights": weights,
        # The least scale, so that the stack ignores an input only if all members do.
        "inputs": first["inputs"]
        | {"scale": reduce(torch.minimum, (each["inputs"]["scale"] for each in members))},
        "model": {},
        "config": {"model": {"_name_": STACK, "members": [each["config"]["model"] for each in members]}},
        "packages": sorted({name for each in members for name in each["packages"]}),
        "range": torch.stack(torch.cat(ranges).aminmax(dim=0)) if ranges else None,
        "offset": torch.zeros_like(first["offset"]),
        "mean_output": targets.apply(weights @ torch.stack(means), torch.float64),
    }
    if first["shape"]["classification"]:
        trusted = all(each.get("calibration", {}).get("trusted") for each in members)
        identity = {"slopes": weights.new_tensor([1, 0]), "shift": torch.zeros_like(first["offset"])}
        content["calibration"] = identity | {"rows": "members", "trusted": trusted}
    return content
