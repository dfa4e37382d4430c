"""Finds out what a module that its own steps have trained predicts with, and whether that is the target.

`choose_output` has the steps. A step may transform its inputs, its targets or the network's output, so an
output counts as a prediction of the target only if the steps, or else the training rows, show it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kernwerk._data.batches import ONE_TENSOR, BatchLayout, leaves_of
from kernwerk._data.dataset import defines
from kernwerk._data.reading import CPU, seeded, wrap_user_error
from kernwerk._data.scaling import Scaler
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Shape, Split
from kernwerk._interfaces.model import Model, evaluating, outputs_of
from kernwerk._interfaces.task import Run
from kernwerk._prediction.predict_step import by_key, call_step, form_of, scores_in
from kernwerk._storage.checkpoint import StepEntry
from kernwerk._training.preparation import PreparedData
from kernwerk.utils import permutation, warn

_MAX_ROWS = 2048
# How far targets are moved from the predictions, in their standard deviations. A greater error is noticed.
_NUDGE = 0.01
# The share by which another scale, or another numbering of the classes, may fit the training rows better.
_MAX_GAIN = 0.1

_NOT_THE_TARGET = (
    "Its training_step does not compare the output of forward with the targets, or it first changes those or "
    "the inputs. Give it a predict_step that returns predictions in the targets' units."
)
_UNMEASURED = (
    "The output of predict_step does not match the training targets. Does it undo your transform of them? "
    "This run has no intervals, and only the metrics that the module logs."
)


@dataclass(frozen=True)
class Output:
    #: How to call `predict_step`, or None for `forward`.
    step: StepEntry | None
    #: Why it is not to be compared with the targets, if so.
    unmeasured: str | None = None


def choose_output(
    module: nn.Module,
    batches: Sequence[Any],
    data: PreparedData,
    restore: Callable[[StepEntry | None], Model],
    run: Run,
) -> Output:
    """`module` is as training has left it, and `restore` builds a model from the checkpoint, as `load` will.

    Raises:
        KernwerkError: If there is nothing to predict with.
    """
    evidence, name = _Evidence(module, batches, data, run), type(module).__name__
    if not defines(module, "predict_step"):
        evidence.require_forward(restore(None))
        return Output(None)

    found, reason = _outputs_of_step(evidence, restore)
    for step, model in found:
        with suppress(Exception):  # Forward's scores say more than the classes that were picked from them.
            if evidence.are_picked_from(model, forward := restore(None)):
                evidence.require_forward(forward)
                return Output(None)
        if evidence.shows_target(model, is_stated=True):
            return Output(step)
    if len(found) == 1 and not data.shape.has_probabilities:
        return Output(found[0][0], _UNMEASURED)

    reason = "The training rows do not show that its predict_step gives their targets." if found else reason
    try:
        evidence.require_forward(restore(None))
    except Exception:
        raise KernwerkError(reason) from None
    warn(f"Kernwerk predicts with {name}.forward, which its steps compare with the targets. {reason}")
    return Output(None)


def input_places(module: nn.Module, batch: Any) -> tuple[int, ...]:
    """The positions in a tuple batch of the tensors that a step gives `forward`, where that is certain."""
    found: list[tuple[int, ...]] = [()]

    def locate(module: nn.Module, passed: tuple[Any, ...], named: Any) -> None:
        places = [[place for place, part in enumerate(batch) if part is each] for each in passed]
        if not named and all(len(each) == 1 for each in places):
            found.append(tuple(each[0] for each in places))

    if isinstance(batch, tuple | list):
        batch = deepcopy(batch)
        with module.register_forward_pre_hook(locate, with_kwargs=True), torch.no_grad():
            for step in ("training_step", "validation_step"):
                _losses_of(module, step, batch)
    return found[-1]


def _outputs_of_step(
    evidence: "_Evidence", restore: Callable[[StepEntry | None], Model]
) -> tuple[list[tuple[StepEntry, Model]], str]:
    """Each item of `predict_step`'s result that a loaded model gives from the inputs alone; or why none."""
    batch, shape = evidence.batches[0], evidence.shape
    tensors = by_key(evidence.layout.pick(batch)[0])
    # It may be written for the batches of a predict_dataloader, which need no targets.
    bare = [*tensors.values()]
    found, errors = [], []
    for given in (batch, bare[0], bare):
        try:
            with evaluating(evidence.module), seeded(0), torch.no_grad():
                result = leaves_of(call_step(evidence.module.predict_step, deepcopy(given)))
        except Exception as error:
            errors.append(f"{str(wrap_user_error(error, 'Its predict_step')).removesuffix('.')}.")
            continue
        reason = "Its predict_step returns no tensor with a value for each row and target, or class."
        for path, item in result.items():
            expected = scores_in(item, shape)
            if expected is None:
                continue
            reason = (
                "Its predict_step needs more than the inputs and the checkpoint. Name all that it reads of a "
                "batch in data.inputs, and keep what it reads of the module in buffers."
            )
            step = StepEntry(batch=form_of(given, tensors), item=path)
            with suppress(Exception):
                if _are_close(evidence.predict(model := restore(step), batch), expected):
                    found.append((step, model))
        # Scores come before the classes that were picked from them.
        return sorted(found, key=lambda each: _are_picked(evidence.predict(each[1], batch))), reason
    return [], errors[0]


class _Evidence:
    """The trained module with a few of its batches, and a sample of the training rows."""

    def __init__(self, module: Any, batches: Sequence[Any], data: PreparedData, run: Run) -> None:
        self.module, self.batches, self.shape, self._dtype = module, batches, data.shape, data.dtype
        self.layout = data.given._layout or BatchLayout(forward=ONE_TENSOR)
        rows = data.standardise("train", CPU).sample(run.seed, run.ranks)
        self._rows = rows[permutation(len(rows), run.seed)[:_MAX_ROWS]]

    def predict(self, model: Model, batch: Any) -> Tensor:
        with seeded(0):
            return outputs_of(model, Scaler.identity().apply(self.layout.split(batch).inputs, self._dtype))

    def are_picked_from(self, model: Model, other: Model) -> bool:
        """Whether one model gives just the classes or labels that the other's scores point to."""
        if not (self.shape.has_probabilities and _are_picked(picked := outputs_of(model, self._rows.inputs))):
            return False
        return picked.equal(_pick(outputs_of(other, self._rows.inputs), self.shape).to(picked))

    def require_forward(self, model: Model) -> None:
        if not self.shows_target(model, is_stated=False):
            raise KernwerkError(_NOT_THE_TARGET)

    def shows_target(self, model: Model, is_stated: bool) -> bool:
        """`is_stated` says that the user calls this output a prediction, by `predict_step`."""
        is_computed, is_compared = self._observe("training_step", model)
        if is_compared:
            return True
        is_computed_later, is_validated = self._observe("validation_step", model)
        if is_validated and not is_computed:  # Training has augmented its inputs.
            return True
        # Calibration undoes whatever a step does to a classifier's scores, but not to its labels.
        has_scores = self.shape.has_probabilities and (is_computed or is_computed_later)
        return (is_stated or is_validated or has_scores) and _fits_as_it_is(model, self._rows, self.shape)

    def _observe(self, step: str, model: Model) -> tuple[bool, bool]:
        """Whether a step computes the model's outputs, and whether it compares them with the targets."""
        is_computed = is_compared = True
        for batch in self.batches:
            outputs, targets = self.predict(model, batch), self.layout.pick(batch)[1]
            assert targets is not None
            with torch.no_grad(), _Watch(outputs, targets, self.shape) as watch:
                _losses_of(self.module, step, deepcopy(batch))
            is_computed &= watch.has_outputs
            if self.shape.has_probabilities:
                is_compared &= watch.has_both
            else:
                is_compared = is_compared and self._is_least_at(outputs, step, batch)
        return is_computed, is_compared

    def _is_least_at(self, outputs: Tensor, step: str, batch: Any) -> bool:
        """Whether one of a step's losses is least if the outputs are the targets.

        Its slope by each target then changes sign there, whatever the step makes of both on the way.
        """
        known = self._rows.targets
        spread = (known - known.nanmean(0)).square().nanmean(0).sqrt()
        nudge = _NUDGE * spread + 16 * torch.finfo(outputs.dtype).eps * outputs.abs()
        sides = []
        for side in (-1, 1):
            moved = (outputs + side * nudge).requires_grad_()
            with torch.enable_grad():
                losses = _losses_of(self.module, step, self._with_targets(batch, moved))
                sides.append([side * _slope(loss, moved) for loss in losses])
        # A step may mask some targets, or take the logarithm of one that was moved below 0.
        slopes = map(torch.stack, zip(*sides, strict=False))
        return any((each > 0).all(0).any(0).all() and not (each < 0).any() for each in slopes)

    def _with_targets(self, batch: Any, targets: Tensor) -> Any:
        """A copy of a batch with other (n, outputs) targets, which may be spread over several items."""
        keys = self.layout.target
        items: list[Any] = [batch[key] for key in keys] if len(keys) > 1 else [self.layout.pick(batch)[1]]
        parts = targets.split([item[0].numel() for item in items], 1)
        copies = {
            id(item): part.reshape(item.shape).to(item if item.is_floating_point() else part, copy=True)
            for item, part in zip(items, parts, strict=True)
        }
        return deepcopy(batch, copies)


class _Watch(TorchFunctionMode):
    """Sees whether any of torch's functions is given these outputs, and whether with these targets."""

    def __init__(self, outputs: Tensor, targets: Tensor, shape: Shape) -> None:
        super().__init__()
        self._outputs, self._targets, self._shape = outputs, targets.flatten(), shape
        self.has_outputs = self.has_both = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, second = [*args, None, None][:2]
        if isinstance(first, Tensor) and first.is_floating_point() and first.numel() == self._outputs.numel():
            pairs = product(self._forms(first.reshape(self._outputs.shape)), self._forms(self._outputs))
            if any(_are_close(*pair) for pair in pairs):
                self.has_outputs = True
                self.has_both |= isinstance(second, Tensor) and second.flatten().equal(self._targets)
        return func(*args, **(kwargs or {}))

    def _forms(self, scores: Tensor) -> Iterator[Tensor]:
        yield scores
        if self._shape.has_probabilities:
            yield scores.sigmoid() if self._shape.multilabel else scores.softmax(1)


def _losses_of(module: Any, step: str, batch: Any) -> list[Tensor]:
    """The scalars that a step returns, logs or differentiates, in evaluation mode and without an update."""
    found: list[Any] = []

    def backward(loss: Tensor, *_: Any, **__: Any) -> None:
        found.append(loss)
        raise StopIteration

    if defines(module, step):
        buffers = [(each, each.clone()) for each in module.buffers() if not each.is_inference()]
        vars(module).update(log=lambda name, value, *_, **__: found.append(value), manual_backward=backward)
        with suppress(Exception), evaluating(module), seeded(0):  # It may need what only a loop provides.
            found += leaves_of(call_step(getattr(module, step), batch)).values()
        del module.log, module.manual_backward
        for buffer, value in buffers:
            buffer.data = value
    return [each for each in found if isinstance(each, Tensor) and each.numel() == 1]


def _slope(loss: Tensor, targets: Tensor) -> Tensor:
    with suppress(RuntimeError):  # The loss does not depend on them, or has no derivative.
        return torch.autograd.grad(loss, targets, retain_graph=True)[0]
    return torch.zeros_like(targets)


def _fits_as_it_is(model: Model, rows: Split, shape: Shape) -> bool:
    """Whether the outputs predict the rows' targets, and would hardly gain from another scale or order."""
    rows = rows[~rows.targets.isnan().any(1)]
    outputs, targets = outputs_of(model, rows.inputs).double(), rows.targets.double()
    centred = targets - targets.mean(0)
    if shape.has_probabilities:
        from scipy.optimize import linear_sum_assignment

        agreement = (_pick(outputs, shape).double().T @ centred).numpy()
        best = agreement[linear_sum_assignment(agreement, maximize=True)].sum()
        return bool(agreement.trace() > (1 - _MAX_GAIN) * best)
    errors, variances = (outputs - targets).square().mean(0), centred.square().mean(0)
    correlations = functional.cosine_similarity(outputs - outputs.mean(0), centred, dim=0)
    rescaled = variances * (1 - correlations.square())
    return bool((((1 - _MAX_GAIN) * errors <= rescaled) & (errors < (1 - _MAX_GAIN) * variances)).all())


def _pick(scores: Tensor, shape: Shape) -> Tensor:
    """(n, outputs): the class, or the labels, that logits or probabilities point to."""
    if shape.classification:
        return functional.one_hot(scores.argmax(1), shape.n_outputs)
    return scores > (0.5 if ((scores >= 0) & (scores <= 1)).all() else 0)


def _are_picked(scores: Tensor) -> bool:
    return bool(((scores == 0) | (scores == 1)).all())


def _are_close(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.allclose(second.to(first), rtol=1e-4, atol=1e-5)
