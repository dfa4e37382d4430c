"""A checkpoint's torch modules: the restored model, and its stacked, corrected and exportable forms."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor, nn

from kernwerk._arrays import as_tensor
from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError
from kernwerk._instantiate import targets_in
from kernwerk._interfaces.data import Inputs, Key, Shape
from kernwerk._interfaces.model import Model, ModelFactory, ModuleAdapter, cast_model, device_of, restore
from kernwerk._prediction.calibration import Calibration
from kernwerk._prediction.corrections import Correction, Trend
from kernwerk._prediction.predict_step import StepAdapter
from kernwerk._prediction.tracing import call_for_any_rows, traceable
from kernwerk._registry.components import build
from kernwerk._registry.configs import objects_in
from kernwerk._registry.objects import ModuleFactory
from kernwerk._registry.stored import upgrade_model_config
from kernwerk._storage.checkpoint import Checkpoint

# torch lists every mismatched key. About two lines of that are enough for a message.
_MAX_REASON_LENGTH = 200

# The name in a stack's config. No component is built from it.
_STACK = "stack"
# What all members of a stack have in common, or what the first one decides.
_SHARED_KEYS = ("format_version", "shape", "encoding", "images", "target_columns", "targets", "dtype")


def restore_model(checkpoint: Checkpoint, dtype: torch.dtype, given: Any, trust: bool) -> Model:
    """The stored weights in the `given` model, or without one in the model that the config describes."""
    factory = _stored_factory(checkpoint, trust) if given is None else build("model", given)
    shape, step = Shape(**checkpoint["shape"]), checkpoint.get("predict_step")
    with torch.random.fork_rng(devices=[]):  # Loading must not disturb the caller's random numbers.
        if step and isinstance(factory, ModuleFactory) and factory.cls is ModuleAdapter:
            model: Model = StepAdapter(
                shape, cast(nn.Module, factory.make(shape)), factory.feature_layer, step
            )
        else:
            model = factory.for_restoring(shape)
    model = cast_model(model, dtype)
    try:
        restore(model, checkpoint["model"])
    except RuntimeError as error:
        reason = " ".join(str(error).split("\n", 1)[-1].split())[:_MAX_REASON_LENGTH].rstrip(". ")
        raise KernwerkError(
            f"The stored weights do not fit the model: {reason}. Give it the layers that it was trained with."
        ) from error
    return model


def _stored_factory(checkpoint: Checkpoint, trust: bool) -> ModelFactory:
    config = checkpoint["config"]["model"]
    for name in objects_in(config):
        raise KernwerkError(
            f"This run's model was made from the Python object {name!r}, which a checkpoint does not hold. "
            "Build the model again, and use load(run, model=...)."
        )
    require_trust(config, trust, "model", " Or build the model yourself, and use load(run, model=...).")
    try:
        config = upgrade_model_config(config, checkpoint["format_version"], checkpoint["packages"])
        return build("model", config)
    except KernwerkError as error:
        needed = ", ".join(checkpoint["packages"])
        raise KernwerkError(f"This run needs these packages installed: {needed}. {error}") from error


def require_trust(config: Any, trust: bool, what: str, alternative: str = "") -> None:
    """Refuse a stored config with a `_target_`, which could call anything that is installed."""
    named = dict.fromkeys(targets_in(config))
    if named and trust is not True:  # `is`, because the text "false" would count as true.
        raise KernwerkError(
            f"This run's {what} would import and call {', '.join(map(repr, named))}. If you trust the file, "
            f"use load(run, trust=True), or trust=true on the command line.{alternative}"
        )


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


class ScaledModel(nn.Module):
    """Maps (n, *shape.inputs) in original units to (n, outputs) scores or calibrated probabilities."""

    input_mean: Tensor
    input_scale: Tensor
    output_scale: Tensor
    output_shift: Tensor
    slopes: Tensor | None
    shift: Tensor | None

    def __init__(
        self,
        model: Model,
        dtype: torch.dtype,
        inputs: Scaler,
        targets: Scaler,
        offset: Tensor,
        calibration: Calibration | None,
    ) -> None:
        super().__init__()
        self.model, self._dtype, self._sample = traceable(model), dtype, tuple(model.shape.inputs)
        self._calibration = Calibration if calibration is None else type(calibration)
        buffers = {
            "input_mean": inputs.mean,
            "input_scale": inputs.scale,
            "output_scale": targets.scale,
            "output_shift": targets.undo(offset),
            "slopes": None if calibration is None else calibration.slopes,
            "shift": None if calibration is None else calibration.shift,
        }
        for name, value in buffers.items():
            self.register_buffer(name, None if value is None else value.clone())
        self._scales_inputs = bool(inputs.mean.any() or (inputs.scale != 1).any())

    def _standardise(self, inputs: Tensor | Inputs) -> Tensor | Inputs:
        if isinstance(inputs, Inputs):
            return inputs.map(lambda each: each.to(self._dtype) if each.is_floating_point() else each)
        if inputs.shape[1:] != self._sample:  # The scaling would broadcast a single column or channel.
            expected = ", ".join(map(str, ("rows", *self._sample)))
            raise KernwerkError(f"The rows have shape {tuple(inputs.shape)}, but must have ({expected}).")
        if self._scales_inputs:  # In float64, as in `predict`, so that a large mean costs no digits.
            inputs = (inputs.to(self.input_mean.dtype) - self.input_mean) / self.input_scale
        return inputs.to(self._dtype)

    def forward(self, inputs: Tensor | Inputs) -> Tensor:
        outputs = call_for_any_rows(self.model, self._standardise(inputs)).to(self.output_scale.dtype)
        outputs = outputs * self.output_scale + self.output_shift
        if self.slopes is not None and self.shift is not None:
            outputs = self._calibration(self.slopes, self.shift).probabilities(outputs)
        dtype = self._dtype if isinstance(inputs, Inputs) else inputs.dtype
        return outputs.to(torch.promote_types(dtype, torch.float32))


def with_named_inputs(module: nn.Module, keys: Mapping[str, Key]) -> nn.Module:
    """For a module of `Inputs`, one with a parameter of each name. `torch.export` cannot name **kwargs."""
    graph = torch.fx.Graph()
    graph.output(graph.call_module("model", tuple(map(graph.placeholder, keys))))
    return torch.fx.GraphModule({"model": _OfTensors(module, [*keys.values()])}, graph)


class _OfTensors(nn.Module):
    def __init__(self, module: nn.Module, keys: Sequence[Key]) -> None:
        super().__init__()
        self.module, self._keys = module, keys

    def forward(self, *tensors: Tensor) -> Tensor:
        return self.module(Inputs(dict(zip(self._keys, tensors, strict=True))))


class StackedModel(Model):
    """A weighted mean of modules. For classes they give probabilities, and it gives their logarithms."""

    weights: Tensor

    def __init__(self, shape: Shape, members: Sequence[nn.Module], weights: Tensor) -> None:
        super().__init__(shape)
        self.members = nn.ModuleList(members)
        self.register_buffer("weights", weights.clone())

    def forward(self, inputs: Tensor | Inputs) -> Tensor:
        wide = inputs if isinstance(inputs, Inputs) else inputs.double()
        mean = torch.stack([member(wide).double() for member in self.members], -1) @ self.weights
        outputs = mean.clamp_min(1e-30).log() if self.shape.classification else mean
        return outputs if isinstance(inputs, Inputs) else outputs.to(inputs.dtype)


def stack_checkpoints(members: Sequence[Mapping[str, Any]], weights: Any) -> dict[str, Any]:
    """The checkpoint of the members' weighted mean."""
    weights = as_tensor(weights, "weights").detach().to("cpu", torch.float64).reshape(-1)
    if not (len(weights) == len(members) > 0 and (weights >= 0).all() and abs(weights.sum() - 1) < 1e-6):
        raise KernwerkError(
            "A stack needs a weight for each member. None may be negative, and they sum to 1."
        )
    first = members[0]
    if first["shape"].get("multilabel"):
        raise KernwerkError("Multi-label models cannot be stacked. Average their probabilities.")
    forms = [(Shape(**each["shape"]), each["encoding"], each["images"]) for each in members]
    if any(form != forms[0] for form in forms):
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
        "batch_layout": first.get("batch_layout"),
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


def relative_scaler(own: Scaler, stack: Scaler) -> Scaler:
    """A member's scaler, for values that the stack has standardised. An ignored input has the scale ∞."""
    scale = (own.scale / stack.scale).where(own.scale.isfinite(), own.scale)
    return Scaler((own.mean - stack.mean) / stack.scale, scale)
