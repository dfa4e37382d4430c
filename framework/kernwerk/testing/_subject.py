"""What the contracts share: the class under test, synthetic data, assertions, and a trial fit."""

import io
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import torch
from torch import Tensor, nn

from kernwerk._data.scaling import Scaler
from kernwerk._interfaces.data import Shape, Split
from kernwerk._interfaces.model import Model, restore
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Run
from kernwerk._registry.catalogue import PROJECT, Setting, is_required
from kernwerk._registry.components import validate_arguments
from kernwerk._registry.configs import fill_defaults
from kernwerk._registry.discovery import components
from kernwerk._registry.hooks import annotations, settings
from kernwerk._storage.checkpoint import FORMAT_VERSION, read_checkpoint
from kernwerk._training.options import TrainerOptions
from kernwerk_conf import EXAMPLE_COMPONENTS

# What a required setting gets when no example gives it.
_EXAMPLE_VALUES: dict[Any, Any] = {bool: False, int: 2, float: 0.5, str: "example", Path: "example"}

_COLUMNS = 4
_NAMES = tuple("abcd")
SHAPES = {
    "two targets": Shape((_COLUMNS,), ("y", "z"), columns=_NAMES),
    "one target": Shape((_COLUMNS,), ("y",), columns=_NAMES),
    "classes": Shape((_COLUMNS,), (0, 1, 2), classification=True, columns=_NAMES),
    "images": Shape((1, 8, 8), (0, 1, 2), classification=True),
}
#: For a model that refuses all of those, since it needs a target for each column.
FIELD = Shape((_COLUMNS,), tuple("wxyz"), columns=_NAMES)

# Far above float64's rounding, and far below the effect of a wrong formula.
RTOL, ATOL = 1e-6, 1e-12

# A solver must make progress within this many steps.
_MAX_STEPS = 200


@dataclass(frozen=True, eq=False)
class Subject:
    kind: str
    cls: type
    given: Any

    def make(self, *shape: Any) -> Any:
        """A new instance, with its settings converted as in a run. A model takes its shape."""
        return self.cls(*shape, **self.arguments())

    def arguments(self) -> dict[str, Any]:
        if not isinstance(self.given, Mapping):
            raise ContractViolation("example_settings must be a list of dictionaries.")
        values = deepcopy(dict(self.given))
        for key, setting in settings(self.cls).items():
            if is_required(values.get(key, setting.default)):
                values[key] = _example_value(key, setting, annotations(self.cls).get(key))
        return validate_arguments(self.cls, fill_defaults(settings(self.cls), values, ""), "")

    def partners(self, kind: str) -> dict[str, "Subject"]:
        """Components to try this one with: those of its own package, and then the built-in ones."""
        home = self.cls.__module__.partition(".")[0]
        entries = components(kind).values()
        own = [entry for entry in entries if entry.cls.__module__.partition(".")[0] == home]
        chosen = [*own, *(entry for entry in entries if entry.package == PROJECT)]
        return {entry.name: Subject(kind, entry.cls, [*examples_of(entry.cls), {}][0]) for entry in chosen}


def examples_of(cls: type) -> list[Any]:
    examples = getattr(cls, "example_settings", [])
    return list(examples) if isinstance(examples, list | tuple) else [examples]


def _example_value(key: str, setting: Setting, annotation: Any) -> Any:
    if setting.kind:
        return EXAMPLE_COMPONENTS[setting.kind] if setting.many else EXAMPLE_COMPONENTS[setting.kind][0]
    value = _value_of(annotation)
    if value is None:
        raise ContractViolation(f"{key} is required, and its annotation suggests no value.")
    return value


def _value_of(annotation: Any) -> Any:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return parts[0]
    if origin in (Annotated, Union, UnionType):
        return _value_of(parts[0])
    if origin in (list, tuple, Sequence) and parts:
        item = _value_of(parts[0])
        return None if item is None else [item]
    return _EXAMPLE_VALUES.get(annotation)


def random_rows(count: int, *sample: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, *(sample or [_COLUMNS]), dtype=torch.float64, generator=generator)


def make_split(shape: Shape, dtype: torch.dtype = torch.float64, count: int = 64) -> Split:
    """Samples as a solver sees them, with targets that are nearly linear in the inputs."""
    inputs = random_rows(count, *shape.inputs)
    scores = inputs.flatten(1) @ random_rows(shape.n_features, shape.n_outputs, seed=1)
    scores = (scores - scores.mean(0)) / scores.std(0) + 0.1 * random_rows(count, shape.n_outputs, seed=2)
    targets = nn.functional.one_hot(scores.argmax(1), shape.n_outputs) if shape.classification else scores
    return Split(inputs.to(dtype), targets.to(dtype), torch.arange(count) % 3)


def cast(module: Any, dtype: torch.dtype) -> Any:
    """As in a run, which leaves float64 buffers alone under float32."""
    return module.double() if dtype == torch.float64 else module


class ContractViolation(Exception):
    """A contract failed. The message says what was observed."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise ContractViolation(message)


def require_close(found: Tensor, expected: Tensor, what: str, tolerance: float = RTOL) -> None:
    """Within `tolerance` of the largest expected value, or of rounding where that is zero."""
    require(found.shape == expected.shape, f"{what} in shape.")
    gap, size = (found.detach() - expected.detach()).abs().max(), expected.detach().abs().max()
    require(gap <= tolerance * size + ATOL, f"{what} by {gap:.2g}.")


def require_tensor(value: Any, shape: tuple[int, ...], what: str) -> None:
    found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
    require(found == shape, f"{what} gave {found}, not a tensor of shape {shape}.")
    require(value.isfinite().all(), f"{what} gave NaN or infinity.")


def finite_gradients(value: Tensor, sources: Iterable[Tensor], where: str) -> list[Tensor]:
    """Require finite gradients, and return those that exist."""
    sources = [source for source in sources if source.requires_grad]
    if not (value.requires_grad and sources):
        return []
    found = [g for g in torch.autograd.grad(value, sources, allow_unused=True) if g is not None]
    require(all(gradient.isfinite().all() for gradient in found), f"A gradient is NaN or infinite {where}.")
    return found


def checkpoint_round_trip(state: Any) -> Any:
    """Save and load the state as a checkpoint would."""
    file = io.BytesIO()
    try:
        torch.save(state, file)
        file.seek(0)
        return torch.load(file, weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise ContractViolation(
            "Its state_dict holds something other than tensors and primitives."
        ) from error


def reload_into(original: nn.Module, fresh: nn.Module) -> Any:
    restore(fresh, checkpoint_round_trip(original.state_dict()))
    return fresh


@torch.no_grad()
def predict(model: Model, inputs: Tensor) -> Tensor:
    outputs = model.eval()(inputs)
    model.train()
    return outputs


def find_accepted_loss(solver: Subject, model: Subject, shape: Shape) -> Subject | None:
    """A loss under which the solver takes that model: its default, or else the squared error, or any."""
    instance, losses = solver.make(), solver.partners("loss")
    fallback = EXAMPLE_COMPONENTS["loss"][0]
    for name in dict.fromkeys([instance.default_loss or fallback, fallback, *losses]):
        if name in losses:
            loss = losses[name].make()
            if (shape.classification or not loss.needs_classes) and not instance.objection(model.cls, loss):
                return losses[name]
    return None


class TrialFit:
    """A model, a loss and a solver on synthetic data, to be trained once."""

    def __init__(
        self, solver: Subject, model: Subject, loss: Subject, shape: Shape, dtype: torch.dtype = torch.float64
    ) -> None:
        torch.default_generator.manual_seed(0)
        self.train, self._dtype = make_split(shape, dtype), dtype
        self.model, self.loss = cast(model.make(shape), dtype), cast(loss.make(), dtype)
        self.solver: Solver = solver.make()
        self.metrics: dict[str, float] = {}

    def run(
        self, steps: int = _MAX_STEPS, until: Callable[[], bool] = lambda: False, file: Path | None = None
    ) -> "TrialFit":
        """Train to step `steps`, or until `until()` holds. With `file`, resume from it and save to it."""
        from pytorch_lightning.callbacks import LambdaCallback

        from kernwerk._training.loop import make_module, train

        def stop_in_time(trainer: Any, *_: Any) -> None:
            if file:
                checkpoint_round_trip(self.solver.state_dict())
            trainer.should_stop |= trainer.global_step >= steps or (trainer.global_step % 2 == 0 and until())

        keys = {"accelerator": "cpu", "precision": 64 if self._dtype == torch.float64 else 32}
        options = TrainerOptions.parse(keys | {"callbacks": LambdaCallback(on_train_batch_end=stop_in_time)})
        run = Run(Path(), 0, {}, False, lambda *_: None, lambda *_: None)
        resume_from = read_checkpoint(file) if file and file.exists() else None
        module = make_module(
            self.model,
            self.loss,
            self.solver,
            self.train,
            None,
            options,
            run,
            metrics={},
            target_scaler=Scaler.identity(),
            metadata={"format_version": FORMAT_VERSION},
            resume_from=resume_from,
        )
        self.metrics = train(module, options, run, file, resume_from).solver_metrics
        return self

    def outputs(self) -> Tensor:
        return predict(self.model, self.train.inputs)
