"""What a model implements, how any `nn.Module` becomes one, and how one is run, restored and tapped."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Inputs, Shape, Split, tensors_of
from kernwerk.report import Block
from kernwerk.utils import is_outdated

# Limits on a chunk. A convolutional network's activations are some 20 times as large as its images.
_MAX_CHUNK_SAMPLES, _MAX_CHUNK_VALUES = 1024, 2**22

# A token becomes a vector, and a transformer holds several of those for it.
_VALUES_OF_A_TOKEN = 256
_CALL_ERRORS = (RuntimeError, TypeError, ValueError, IndexError, AssertionError)

_TAP = "_feature_tap"
_ARITHMETIC = {"add", "sub", "rsub", "mul", "neg", "pow", "square", "diff", "matmul"}


class Model(nn.Module):
    """Base class of models: a module whose constructor takes the data's shape first.

    A parameter or buffer whose size depends on the training data should start empty. It takes the stored size
    when a checkpoint is loaded.

    A subclass may set optional attributes. `feature_layer` is a layer, or its name, whose output goes to
    a loss that needs learned features; by default, the loss gets the input of the last `nn.Linear` that runs.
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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if is_outdated(cls, "stacked_layers", "forward"):
            cls.stacked_layers = Model.stacked_layers  # type: ignore[method-assign]

    @classmethod
    def for_restoring(cls, shape: Shape, **settings: Any) -> Self:
        """Build a model to load a checkpoint into. Override to skip downloading pretrained weights."""
        return cls(shape, **settings)

    def forward(self, inputs: Tensor) -> Tensor:
        """Map (n, *shape.inputs) inputs to (n, shape.n_outputs) outputs, both in standardised units."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(inputs)")

    def stacked_layers(self) -> Iterable[nn.Module] | None:
        """Override if `forward` only applies these layers in turn, so that `fit_many` can stack the model.

        It does so if they are `nn.Linear` layers with a bias, and torch's usual activations. A subclass that
        overrides `forward` does not inherit this method.
        """
        return None

    def for_export(self) -> nn.Module:
        """Override to return an equivalent module that `torch.export` can trace.

        That is needed if `forward` branches on a tensor's value. It is called on a copy of the trained model,
        which it may modify.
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
        """Override to initialise from the standardised training samples, before the first gradient step.

        If they are read on demand, `train` is a subsample.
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

    @property
    def module_class(self) -> type | None:
        """The class of the user's own module, if it is known before the module is built."""
        return None

    def for_restoring(self, shape: Shape) -> Model:
        """Build the model with `Model.for_restoring`, to load a checkpoint into."""
        return self.cls.for_restoring(shape, **self.arguments)


class ModuleAdapter(Model):
    """Holds the user's own `module`, and checks that its outputs fit the data."""

    def __init__(self, shape: Shape, module: nn.Module, feature_layer: str | None = None) -> None:
        super().__init__(shape)
        self.module, self._feature_layer = module, feature_layer
        #: How a single input of integers or booleans reaches the module.
        self._form: str | torch.dtype | None = None
        if shape.input_dtype and not shape.parts:
            self._choose_dtype(getattr(torch, shape.input_dtype))
        elif not shape.parts:
            self.try_on(self._zeros())
        elif len(shape.parts) == 1 and "int" in shape.parts[0][1]:
            self._choose_form(Inputs({shape.parts[0][0]: self._zeros().long()}))

    @property
    def feature_layer(self) -> nn.Module | None:
        return _find_layer(self.module, self._feature_layer or getattr(self.module, "feature_layer", None))

    @property
    def default_lr(self) -> float | None:
        return getattr(self.module, "default_lr", None)

    def forward(self, inputs: Tensor | Inputs) -> Tensor:
        if self._form and isinstance(inputs, Inputs):
            inputs = inputs.map(
                lambda x: x.squeeze(1) if self._form == "vector" else x.to(self._like().dtype)
            )
        elif isinstance(self._form, torch.dtype) and isinstance(inputs, Tensor):
            narrow = inputs.to(self._form)
            inputs = narrow if torch.compiler.is_exporting() or (narrow == inputs).all() else inputs
        outputs, width = self._call(inputs), self.shape.n_outputs
        if width == 1 and outputs.ndim == 1:
            outputs = outputs[:, None]
        if outputs.shape[1:] != (width,) or outputs.shape[0] != tensors_of(inputs)[0].shape[0]:
            each = "class" if self.shape.classification else "label" if self.shape.multilabel else "target"
            if each == "class" and width == 2:
                each += ", or for a single logit set data.task=multilabel"
            raise KernwerkError(
                f"{type(self.module).__name__} gives outputs of shape {tuple(outputs.shape)} for "
                f"{len(inputs)} samples, not {(len(inputs), width)}. Give its last layer one output for "
                f"each {each}."
            )
        return outputs

    def stacked_layers(self) -> Iterable[nn.Module] | None:
        is_sequence = type(self.module).forward is nn.Sequential.forward
        return cast(nn.Sequential, self.module) if is_sequence else [self.module]

    @torch.no_grad()
    def try_on(self, inputs: Tensor | Inputs) -> None:
        """Initialise lazy layers before an optimiser sees them, and detect a mismatch early."""
        try:
            with evaluating(self):
                self(inputs.to(self._like().device))
        except KernwerkError:
            raise
        except _CALL_ERRORS as error:
            expected = f"inputs of shape ({', '.join(map(str, ('samples', *self.shape.inputs)))})"
            advice = "Size its first layer for them, or use a lazy one such as torch.nn.LazyLinear."
            if isinstance(inputs, Inputs):
                parts = (f"{k}: {each.dtype} of {tuple(each.shape)}" for k, each in inputs.tensors.items())
                expected = f"the inputs {{{', '.join(parts)}}}"
                advice = "data.inputs chooses among a batch's items." if isinstance(error, TypeError) else ""
            elif has_embedding(self):
                advice = "These inputs are no int32 or int64, so call inputs.long()."
            raise KernwerkError(
                f"{type(self.module).__name__} must take {expected}, but gave: "
                f"{' '.join(str(error).split()).removesuffix('.')}. {advice}".rstrip()
            ) from error

    def _call(self, inputs: Tensor | Inputs) -> Tensor:
        return call_module(self.module, inputs)

    def _choose_form(self, zeros: Inputs) -> None:
        """An embedding may want one index a sample as a vector, and a linear layer wants floats."""
        for self._form in (None, "vector", "floats"):
            with suppress(KernwerkError):
                return self.try_on(zeros)
        self._form = None

    def _choose_dtype(self, dtype: torch.dtype) -> None:
        """Keep it for a module that needs it or asks for it. Others get floats, which never wrap around."""
        try:
            with _DtypeUse(dtype) as use:
                self.try_on(self._zeros().to(dtype))
        except KernwerkError:
            return self.try_on(self._zeros())
        with suppress(KernwerkError):
            if use.wraps or not use.is_read:
                return self.try_on(self._zeros())
        self._form = dtype

    def _like(self) -> Tensor:
        return next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))

    def _zeros(self) -> Tensor:
        return torch.zeros(2, *self.shape.inputs, dtype=self._like().dtype, device=self._like().device)


class _DtypeUse(TorchFunctionMode):
    """Sees whether code asks a tensor of a narrow dtype for its dtype, and whether it calculates in that."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype, self.is_read, self.wraps = dtype, False, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "").strip("_")
        self.is_read |= result is self._dtype or (name == "is_floating_point" and not result)
        self.wraps |= name in _ARITHMETIC and getattr(result, "dtype", None) == self._dtype
        return result


def call_module(module: nn.Module, inputs: Tensor | Inputs) -> Tensor:
    """Any module's outputs. Of a result with `logits`, as Hugging Face's models give, it is those."""
    outputs = (
        inputs.call(module)
        if isinstance(inputs, Inputs) and not isinstance(module, Model)
        else module(inputs)
    )
    if isinstance(outputs, Tensor):
        return outputs
    logits = outputs.get("logits") if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)
    if not isinstance(logits, Tensor):
        raise KernwerkError(
            f"{type(module).__name__} returns a {type(outputs).__name__}. Make it return one tensor."
        )
    return logits


def has_embedding(model: nn.Module) -> bool:
    return any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())


def takes_codes(model: nn.Module, inputs: Tensor | Inputs) -> bool:
    """Whether some input holds codes such as tokens, which the model looks up and which have no distances."""
    tensors = (each for each in tensors_of(inputs) if each.dtype != torch.bool)
    return has_embedding(model) and any(bool((each % 1 == 0).all()) for each in tensors)


def rows_in_a_chunk(inputs: Tensor | Inputs) -> int:
    """How many of these samples a forward pass outside training may take at once."""
    sizes = (
        each[0].numel() * (1 if each.is_floating_point() else _VALUES_OF_A_TOKEN)
        for each in tensors_of(inputs)
    )
    return max(min(_MAX_CHUNK_VALUES // max(sum(sizes), 1), _MAX_CHUNK_SAMPLES), 1)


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


def cast_model(model: Model, dtype: torch.dtype) -> Model:
    if isinstance(model, ModuleAdapter) and {p.dtype for p in model.parameters()} == {torch.float64}:
        return model.to(dtype)
    # A cast to float32 would round the buffers that are float64 on purpose, such as bandwidths.
    return model.double() if dtype == torch.float64 else model


def device_of(model: Model) -> torch.device:
    return next((t.device for t in chain(model.parameters(), model.buffers())), torch.device("cpu"))


@torch.no_grad()
def outputs_of(model: Model, inputs: Tensor, device: torch.device | None = None) -> Tensor:
    """The outputs in evaluation mode, on the device of `inputs`. One chunk at a time goes to `device`."""
    if len(inputs) == 0:
        return tensors_of(inputs)[0].new_empty(0, model.shape.n_outputs)
    size = rows_in_a_chunk(inputs)
    chunks = (inputs[start : start + size] for start in range(0, len(inputs), size))
    with evaluating(model):
        parts = [model(part.to(device or inputs.device)).to(inputs.device) for part in chunks]
    outputs = torch.cat(parts)
    expected = (len(inputs), model.shape.n_outputs)
    if outputs.shape != expected:
        raise KernwerkError(f"{type(model).__name__} gave outputs of {tuple(outputs.shape)}, not {expected}.")
    return outputs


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


def restore(module: nn.Module, state: Mapping[str, Tensor]) -> None:
    """`load_state_dict`, also for a module that learns the size of some tensors from the data."""
    resize_empty(module, state)
    module.load_state_dict(state)


def resize_empty(module: nn.Module, state: Mapping[str, Tensor], prefix: str = "") -> None:
    """Give each empty parameter or buffer the stored size and dtype."""
    for name, tensor in module.state_dict(prefix=prefix, keep_vars=True).items():
        if name in state and isinstance(tensor, Tensor) and tensor.numel() == 0:
            tensor.data = torch.empty_like(state[name], device=tensor.device)


class _Tap:
    """A forward hook that keeps what it saw last. It stays on, as `torch.compile` misses changes of hooks."""

    def __init__(self, model: nn.Module, lacking: str) -> None:
        self.seen: Tensor | None = None
        layers, self._reads_output = _feature_layers(model, lacking)
        self.handles = [layer.register_forward_hook(self) for layer in layers]

    def __call__(self, layer: nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
        self.seen = output if self._reads_output else arguments[0] if arguments else None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "seen": None}  # A tensor inside a graph cannot be copied.


def tap_features(model: nn.Module, lacking: str = "This loss needs learned features, but") -> None:
    """Install the hook for `take_features`. `lacking` begins the refusal of a model that has none."""
    if _TAP not in vars(model):
        setattr(model, _TAP, _Tap(model, lacking))


def untap_features(model: nn.Module) -> None:
    for handle in vars(model).pop(_TAP).handles if _TAP in vars(model) else ():
        handle.remove()


def take_features(model: nn.Module) -> Tensor:
    """The (n, features) of the last forward pass."""
    tap = vars(model)[_TAP]
    features, tap.seen = tap.seen, None
    if not isinstance(features, Tensor):
        raise KernwerkError(
            f"The feature layer of {type(model).__name__} did not run, or gave no tensor. Set the model's "
            "feature_layer to the name of a layer that it calls."
        )
    return features.reshape(len(features), -1)


@contextmanager
def recording_features(model: nn.Module) -> Iterator[list[Tensor]]:
    """Give a list, to which each forward pass adds its (n, features), on the CPU."""
    found: list[Tensor] = []

    def record(model: nn.Module, _: Any, outputs: Tensor) -> None:
        found.append(take_features(model).to("cpu", copy=True))  # A view would keep all of its base.
        if found[-1].shape != (len(outputs), found[0].shape[1]):
            raise KernwerkError(
                "The feature layer gives no vector of one size for each row. Set the model's feature_layer "
                "to a layer after the pooling."
            )

    was_tapped = _TAP in vars(model)
    tap_features(model, "There are no features, since")
    try:
        with model.register_forward_hook(record):
            yield found
    finally:
        if not was_tapped:
            untap_features(model)


def _find_layer(model: nn.Module, chosen: nn.Module | str | None) -> nn.Module | None:
    try:
        return model.get_submodule(chosen) if isinstance(chosen, str) else chosen
    except AttributeError as error:
        raise KernwerkError(f"feature_layer={chosen} names no layer of the model: {error}.") from error


def _feature_layers(model: nn.Module, lacking: str) -> tuple[list[nn.Module], bool]:
    """The layers to hook, and whether the features are the output (True) or the input of the last to run."""
    # Not an attribute of `Model`, where it would hide a subclass's layer of that name.
    chosen = _find_layer(model, getattr(model, "feature_layer", None))
    if chosen is not None:
        return [chosen], True
    linear = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    embeddings = [layer for layer in model.modules() if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    if embeddings and not linear:
        return [*embeddings], True
    if not linear:
        raise KernwerkError(
            f"{lacking} {type(model).__name__} has no linear layer whose input could serve. "
            "Use model=mlp, or give your model a feature_layer."
        )
    # Features are read before the noise of a dropout that stands just before a layer.
    pairs = (
        pair for stack in model.modules() if isinstance(stack, nn.Sequential) for pair in pairwise(stack)
    )
    dropouts = {layer: before for before, layer in pairs if isinstance(before, nn.Dropout)}
    return [dropouts.get(layer, layer) for layer in linear], False
