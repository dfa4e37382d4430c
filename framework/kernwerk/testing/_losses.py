"""The contracts of a loss, on which the training loop and the solvers rely."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.loss import Loss, fit_loss, loss_on
from kernwerk.testing._assertions import (
    ATOL,
    RTOL,
    finite_gradients,
    reload_into,
    require,
    require_close,
    require_tensor,
)
from kernwerk.testing._samples import SHAPES, cast, make_split, random_rows
from kernwerk.testing._subject import Subject


@dataclass(frozen=True)
class _LossCase:
    name: str
    loss: Loss
    prediction: Tensor
    batch: Split

    def value(self, prediction: Tensor, chosen: Tensor | slice = slice(None)) -> Tensor:
        torch.default_generator.manual_seed(1)  # A loss may draw random numbers.
        return loss_on(self.loss, prediction[chosen], self.batch[chosen])


def _loss_cases(subject: Subject, dtype: torch.dtype = torch.float64) -> Iterator[_LossCase]:
    """The fitted loss on each kind of data that it does not refuse."""
    errors = []
    shapes = {n: s for n, s in SHAPES.items() if s.classification or not subject.make().needs_classes}
    for name, shape in shapes.items():
        loss = cast(subject.make(), dtype)
        batch = make_split(shape, dtype, max(64, 2 * loss.min_batch_size))
        if loss.needs_features:
            batch = replace(batch, features=random_rows(len(batch), 5, seed=4).relu().to(dtype))
        sample = batch[torch.arange(len(batch))]  # A copy.
        if batch.features is not None:
            batch.features.requires_grad_()
        case = _LossCase(name, loss, random_rows(len(batch), shape.n_outputs, seed=3).to(dtype), batch)
        try:
            fit_loss(loss, case.prediction.clone(), sample)
            case.value(case.prediction.clone(), torch.arange(len(batch)))
        except KernwerkError as error:
            errors.append(error)
        else:
            yield case
    if len(errors) == len(shapes):
        raise errors[0]


def loss_scalar(subject: Subject) -> None:
    """forward must give one finite number, as a tensor, and leave its arguments alone.

    It gets one or several outputs, and inputs that may be images; a KernwerkError refuses any of these.
    """
    for case in _loss_cases(subject):
        given = [case.prediction, *(part for part in vars(case.batch).values() if part is not None)]
        before = [tensor.clone() for tensor in given]
        require_tensor(case.value(case.prediction), (), f"With {case.name}, it")
        require(all(map(torch.equal, given, before)), "It changed an argument in place.")


def loss_gradients(subject: Subject) -> None:
    """Do not detach the prediction, and clamp before a root or a logarithm."""
    for case in _loss_cases(subject):
        duplicated = torch.arange(len(case.batch)) // 2
        prediction, exact = case.prediction.requires_grad_(), case.batch.targets.clone().requires_grad_()
        found = finite_gradients(case.value(prediction), [prediction], f"with {case.name}")
        require(found and found[0].any(), "No gradient reaches the prediction.")
        sources = [prediction, exact, *case.loss.parameters()]
        if case.batch.features is not None:
            sources.append(case.batch.features)
        finite_gradients(case.value(prediction, duplicated), sources, "on duplicate rows")
        finite_gradients(case.value(exact), sources, "where the prediction is exact")


def loss_dtypes(subject: Subject) -> None:
    """Compute in the dtype of the prediction, and bring your own tensors to it with .to(prediction)."""
    for dtype in (torch.float32, torch.float64):
        for case in _loss_cases(subject, dtype):
            value = case.value(case.prediction)
            require(value.dtype in (dtype, torch.float64), f"Rows in {dtype} gave a value in {value.dtype}.")
            require(value.isfinite(), f"Rows in {dtype} gave NaN or infinity.")


def loss_reload(subject: Subject) -> None:
    """Keep what fit finds, and anything random, in buffers. One that the data sizes starts empty."""
    for case in _loss_cases(subject):
        again = _LossCase(
            case.name, reload_into(case.loss, subject.make().double()), case.prediction, case.batch
        )
        other = 2 * case.prediction
        require_close(again.value(other), case.value(other), "The reloaded loss differs from the stored one")


def loss_offset_free(subject: Subject) -> None:
    """Set offset_free = True if, and only if, the loss cannot see a constant added to each output."""
    invariant = []
    for case in _loss_cases(subject):
        shift = 1 + torch.arange(case.prediction.shape[1])
        before, after = case.value(case.prediction), case.value(case.prediction + shift)
        invariant.append(torch.isclose(after, before, rtol=RTOL, atol=ATOL))
    if subject.make().offset_free:
        require(all(invariant), "A constant added to the predictions changes the value.")
    else:
        require(not all(invariant), "It is blind to a constant, so a run's predictions would be off by one.")


def loss_spans_batch(subject: Subject) -> None:
    """Take the mean over the samples, or set spans_batch = True."""
    for case in _loss_cases(subject):
        if not case.loss.spans_batch:
            count, cut = len(case.batch), max(20, case.loss.min_batch_size)
            first, second = (case.value(case.prediction, part) for part in (slice(cut), slice(cut, None)))
            mean = (cut * first + (count - cut) * second) / count
            require_close(mean, case.value(case.prediction), "The mean over two parts differs from the whole")


def loss_min_batch_size(subject: Subject) -> None:
    """Set min_batch_size to the fewest samples on which the loss is defined."""
    for case in _loss_cases(subject):
        fewest = case.loss.min_batch_size
        require_tensor(case.value(case.prediction, slice(fewest)), (), f"A batch of {fewest}")


def loss_is_squared_error(subject: Subject) -> None:
    """Set is_squared_error = False."""
    for case in _loss_cases(subject):
        if case.loss.is_squared_error:
            predictions = [factor * case.prediction for factor in (0.1, 1, 100)]
            ratios = torch.stack(
                [case.value(p) / (p - case.batch.targets).square().mean() for p in predictions]
            )
            constant = ratios.min() > 0 and ratios.max() <= (1 + RTOL) * ratios.min()
            require(constant, "It is no positive multiple of the squared error.")


LOSS_CONTRACTS = [
    loss_scalar,
    loss_gradients,
    loss_dtypes,
    loss_reload,
    loss_offset_free,
    loss_spans_batch,
    loss_min_batch_size,
    loss_is_squared_error,
]
