"""What a loss implements, and how a torch loss or any function of (prediction, target) becomes one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split, as_one_tensor
from kernwerk.utils import is_one_hot, is_outdated

# The batches that `matching_weight` averages over. The weight need only be rough.
_BATCHES_TO_MATCH = 16
# Prevents a division by zero when the inputs are constant.
_MIN_RMS = 1e-20

_TAKE_INDICES = (nn.CrossEntropyLoss, nn.NLLLoss, nn.MultiMarginLoss)
_FUNCTIONS_OF_INDICES = (functional.cross_entropy, functional.nll_loss, functional.multi_margin_loss)
_NON_NEGATIVE_FUNCTIONS = (
    functional.binary_cross_entropy,
    functional.binary_cross_entropy_with_logits,
    functional.poisson_nll_loss,
)
_CALL_ERRORS = (RuntimeError, TypeError, ValueError, IndexError)


class _OfBase:
    """An attribute that is that of the loss's `base`, until the loss or its class sets it."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loss: "Loss | None", owner: type) -> bool:
        if loss is None:
            return False
        base = loss._modules.get("base")
        return vars(loss).get(self._name, isinstance(base, Loss) and getattr(base, self._name))

    def __set__(self, loss: "Loss", value: bool) -> None:
        vars(loss)[self._name] = value


class Loss(nn.Module):
    """Base class of training losses.

    A subclass defines `forward`, and overrides the attributes that apply to it. In a run, predictions and
    targets are (n, outputs), and classes are one-hot.

    Attributes:
        spans_batch: The value is not a mean over samples, so it cannot be computed on parts of the batch.
        offset_free: The loss ignores a constant added to the predictions, so the framework fits an offset.
        min_batch_size: The fewest samples on which it is defined. A smaller last batch joins the one before.
        needs_classes: The loss is for classification only.
        needs_labels: The loss takes a logit and a 0/1 target for each output. A run then leaves numeric
            targets unscaled, as labels. A loss that holds another as `base` takes these two from it.
        needs_groups: `forward` takes a further argument `groups`, the (n,) group index of each sample.
        continuous_groups: Set by a run: whether those indices number the values of a continuous attribute in
            rising order, so that close ones are alike.
        attributes: Set by a run whose data has k sensitive attributes: their (groups, k) values for each
            group index. `continuous_groups` is then a tuple of k. Otherwise None.
        coded_inputs: Set in training: whether the model's inputs are codes such as tokens. A loss that spans
            the batch then gets the model's features, detached, as its `inputs`.
        multilabel: Set in training: whether each target is a 0/1 label of its own.
        terms: Set in training to a list, which `record` fills. Otherwise None.
        needs_features: `forward` and `fit` take a further argument `features`, the model's (n, features)
            representation.
        monitored: The default metric for early stopping, "validation_loss" or "validation_error". None means
            the loss if it is a mean over samples, and otherwise the prediction error.
        is_squared_error: The loss is a multiple of the squared error, which has closed-form solvers.
        saturates: The loss flattens far from the optimum and has no natural scale. Such a loss gets a warm
            start, and in a sum its `matching_weight`.
        anneal_steps: The training batches after which the loss takes its final form. Early stopping waits.
    """

    spans_batch: bool = False
    offset_free: bool = False
    min_batch_size: int = 1
    needs_classes: bool = cast(bool, _OfBase())
    needs_labels: bool = cast(bool, _OfBase())
    needs_groups: bool = False
    continuous_groups: bool | tuple[bool, ...] = False
    attributes: Tensor | None = None
    coded_inputs: bool = False
    multilabel: bool = False
    terms: "list[tuple[Loss | str, Tensor]] | None" = None
    needs_features: bool = False
    monitored: str | None = None
    is_squared_error: bool = False
    saturates: bool = False
    anneal_steps: int = 0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if is_outdated(cls, "stack", "forward", "fit"):
            cls.stack = vars(Loss)["stack"]  # type: ignore[method-assign]

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> Tensor:
        """Compute the scalar to minimise, from (n, outputs) predictions and targets, and (n, ...) inputs."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(prediction, target, inputs)")

    # With both kinds of further argument, type checkers accept an override with or without `features`.
    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor, *_: Any, **others: Any) -> None:
        """Override to adapt to a subsample of the training set, before the first step on this loss.

        The arguments are those of `forward`. A loss that `needs_features` also gets `features=`, (n, ...).
        """

    def record(self, term: "Loss | str", value: Tensor) -> Tensor:
        """In `forward`, have a term logged under a name or an inner loss's name, and return its value."""
        if self.terms is not None:
            self.terms.append((term, value.detach()))
        return value

    @classmethod
    def stack(cls, losses: Sequence[Self]) -> Callable[..., Tensor] | None:
        """Override to compute the losses of many fits at once, so that `fit_many` can stack them.

        A subclass that overrides `forward` or `fit` does not inherit this method.

        Args:
            losses: One for each of f fits, all with the same settings. The call is repeated whenever one is
                fitted or leaves.

        Returns:
            A function from `(prediction, target, inputs, groups, mask)` to the (f,) values of `forward`, or
                None if these settings allow none. Each argument is a batch for each fit, as (f, n, ...).
                `mask` is (f, n), and is 0 for the rows that only pad a batch and 1 for the others. Unless the
                loss `spans_batch`, a mask of (k, f, n) must give (k, f) values, and 0 for no rows.
        """
        return None

    @torch.no_grad()
    def matching_weight(self, prediction: Tensor, rows: Split, batch_size: int = 128) -> float:
        """Find the weight that gives this loss the same curvature as the mean squared error.

        The curvature is a second difference along seeded random linear functions of the inputs, scaled to
        half of a typical residual.

        Args:
            prediction: The model's outputs, (n, outputs), around which the loss is probed.
            rows: The n samples that these outputs belong to.
            batch_size: The number of samples in each evaluation of the loss.

        Returns:
            The weight, or 1 if there is no curvature to match.
        """
        prediction, target = align(prediction, rows.targets)
        residuals = target - prediction
        size = (residuals - residuals.quantile(0.5, 0)).square().mean(1).quantile(0.5).sqrt() / 2
        generator = torch.Generator().manual_seed(0)
        curvature = mse_curvature = 0.0
        for _ in range(_BATCHES_TO_MATCH):
            chosen = torch.randperm(len(rows), generator=generator)[:batch_size]
            batch, centre = rows[chosen], prediction[chosen]
            inputs = batch.inputs.reshape(len(batch), -1).to(centre)
            slopes = torch.randn(inputs.shape[1], centre.shape[1], generator=generator).to(centre)
            delta = (inputs - inputs.mean(0)) @ slopes
            delta *= size / delta.square().mean().sqrt().clamp_min(_MIN_RMS)
            down, middle, up = (loss_on(self, centre + side * delta, batch).item() for side in (-1, 0, 1))
            curvature += abs((down + up) / 2 - middle)
            mse_curvature += delta.square().mean().item()
        return mse_curvature / curvature if curvature > 0 and mse_curvature > 0 else 1.0

    def divide_among(self, ranks: Ranks) -> None:
        """Override to share the work among ranks that will all call `forward` with the same whole batch.

        By default, inner losses are told.
        """
        pending = list(self.children())
        while pending:
            part = pending.pop()
            if isinstance(part, Loss):
                part.divide_among(ranks)
            else:
                pending += part.children()


def loss_on(loss: Loss, prediction: Tensor, batch: Split) -> Tensor:
    """Evaluate the loss, passing `groups` and `features` if it needs them."""
    groups = {"groups": batch.groups} if loss.needs_groups else {}
    return loss(prediction, batch.targets, batch.inputs, **groups, **_features_for(loss, batch))


def reads_features(loss: Loss) -> bool:
    return loss.needs_features or (loss.coded_inputs and loss.spans_batch)


def for_loss(loss: Loss, batch: Split, features: Tensor | None) -> Split:
    """The batch with the model's features, and with one tensor as its inputs."""
    if features is None and isinstance(batch.inputs, Tensor):
        return batch
    if features is None or not (loss.coded_inputs and loss.spans_batch):
        return replace(batch, inputs=as_one_tensor(batch.inputs), features=features)
    if len(features) != len(batch):
        raise KernwerkError(
            f"On tokens, this loss compares the model's features, but those have {len(features)} rows for "
            f"{len(batch)} samples. Set the model's feature_layer to a layer that gives one row for each."
        )
    return replace(batch, inputs=features.detach(), features=features)


def tell_losses(loss: Loss, **facts: Any) -> None:
    """Set attributes of the loss, and of each loss inside it."""
    for part in loss.modules():
        if isinstance(part, Loss):
            vars(part).update(facts)


def fit_loss(loss: Loss, prediction: Tensor, batch: Split) -> None:
    loss.fit(prediction, batch.targets, batch.inputs, **_features_for(loss, batch))


def _features_for(loss: Loss, batch: Split) -> dict[str, Tensor | None]:
    return {"features": batch.features} if loss.needs_features else {}


def align(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Give prediction and target one shape and dtype, so that they cannot broadcast.

    Args:
        prediction: Outputs, (n,) or (n, ...).
        target: Targets of matching shape, or (n,) integer labels. Labels become one-hot if there are several
            outputs.

    Returns:
        Both as (n, outputs), in float64 if either is float64 and otherwise in float32.

    Raises:
        KernwerkError: If the shapes do not match, or a label is out of range.
    """
    shapes = f"prediction {tuple(prediction.shape)} and target {tuple(target.shape)}"
    if min(prediction.ndim, target.ndim) == 0 or len(prediction) != len(target) or len(target) == 0:
        raise KernwerkError(f"The {shapes} must have the same number of rows, and at least one.")
    original_rank = min(prediction.ndim, target.ndim)
    same_layout = original_rank < 3 or prediction.shape == target.shape
    prediction, target = prediction.reshape(len(prediction), -1), target.reshape(len(target), -1)
    outputs = prediction.shape[1]
    if not target.is_floating_point() and target.shape[1] == 1 and outputs > 1:
        labels = target[:, 0].long()
        target = labels[:, None] == torch.arange(outputs, device=labels.device)
        message = f"With {outputs} scores a row, class labels must be 0 to {outputs - 1}."
        if torch.compiler.is_compiling():
            torch._assert_async(target.any(1).all(), message)
        elif not torch.func.debug_unwrap(target.any(1)).all():  # Under vmap, the whole batch behind it.
            raise KernwerkError(message)
    if prediction.shape != target.shape or not same_layout:
        raise KernwerkError(
            f"The {shapes} do not match. Give a target for each output, or class labels as integers."
        )
    dtype = torch.float64 if torch.float64 in (prediction.dtype, target.dtype) else torch.float32
    return prediction.to(dtype), target.to(dtype)


class LossAdapter(Loss):
    """Calls `criterion` with two (n, outputs) tensors, or with (n,) class indices if it needs those."""

    def __init__(self, criterion: Callable[..., Tensor]) -> None:
        super().__init__()
        self.criterion = criterion
        inner = criterion.func if isinstance(criterion, partial) else criterion
        options = criterion.keywords if isinstance(criterion, partial) else {}
        reduction = options.get("reduction", getattr(inner, "reduction", "mean"))
        weighted = options.get("weight", getattr(inner, "weight", None)) is not None
        self._name = getattr(inner, "__name__", type(inner).__name__)
        self._takes_indices = isinstance(inner, _TAKE_INDICES) or inner in _FUNCTIONS_OF_INDICES
        self._takes_log_probabilities = isinstance(inner, nn.NLLLoss) or inner is functional.nll_loss
        self._checked = False
        self.needs_classes = self._takes_indices
        self.needs_labels = (
            isinstance(inner, nn.BCEWithLogitsLoss) or inner is functional.binary_cross_entropy_with_logits
        )
        self.is_squared_error = (type(inner) is nn.MSELoss or inner is functional.mse_loss) and not weighted
        # With class weights, torch divides by the sum of the batch's weights.
        self.spans_batch = reduction == "sum" or (weighted and self._takes_indices)
        self.monitored = "validation_loss"

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None) -> Tensor:
        prediction, target = align(prediction, target)
        if self._takes_log_probabilities:  # Unbounded on logits; log-probabilities stay as they are.
            prediction = prediction.log_softmax(1)
        try:
            value = (
                self._value(prediction, target) if self._checked else self._first_value(prediction, target)
            )
        except RuntimeError:  # The guard may know the cause, which the first batch did not show.
            with _MisuseGuard(self._name, len(target)):
                value = self._value(prediction, target)
        if not isinstance(value, Tensor) or value.shape not in ((), (1,), target.shape[:1], target.shape):
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
            raise KernwerkError(f"The loss {self._name} must return a scalar tensor, not {found}.")
        return value.mean() if value.ndim else value

    def _value(self, prediction: Tensor, target: Tensor) -> Tensor:
        return self.criterion(prediction, target.argmax(1) if self._takes_indices else target)

    def _first_value(self, prediction: Tensor, target: Tensor) -> Tensor:
        """Call the criterion under `_MisuseGuard`, and find out whether it needs class indices."""
        try:
            with _MisuseGuard(self._name, len(target)):
                value = self._value(prediction, target)
        except KernwerkError:
            raise
        except _CALL_ERRORS as error:
            if not self._takes_indices and is_one_hot(target):
                self._takes_indices = True
                return self._first_value(prediction, target)
            raise KernwerkError(
                f"The loss {self._name} must take a prediction and a target of shape {tuple(target.shape)}, "
                f"but gave: {' '.join(str(error).split()).removesuffix('.')}. For other arguments, subclass "
                "kernwerk.Loss."
            ) from error
        self._checked = len(target) > 1
        return value


class _MisuseGuard(TorchFunctionMode):
    """Rejects torch calls that would train a wrong model with at most a warning."""

    def __init__(self, name: str, rows: int) -> None:
        super().__init__()
        self._name, self._rows = name, rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rows, kwargs = self._rows, kwargs or {}
        if func is functional.binary_cross_entropy and ((args[0] < 0) | (args[0] > 1)).any():
            raise KernwerkError(
                f"The loss {self._name} takes probabilities, but the model's outputs lie outside 0 to 1, as "
                "logits do. Use loss=binary_cross_entropy or torch.nn.BCEWithLogitsLoss."
            )
        if func in _NON_NEGATIVE_FUNCTIONS and (args[1] < 0).any():  # The loss would be unbounded below.
            raise KernwerkError(
                f"The loss {self._name} got negative targets, as a run standardises numeric ones. If they "
                "are 0/1 labels, set data.task=multilabel. To keep counts as they are, train with "
                "kernwerk.lightning.KernwerkModule."
            )
        # (rows,) against (rows, 1) compares each prediction with every target.
        shapes = {tuple(each.shape) for each in (*args, *kwargs.values()) if isinstance(each, Tensor)}
        mixed = rows > 1 and {(rows,), (rows, 1)} <= shapes
        if not (mixed and getattr(func, "__name__", "").endswith("_loss")):
            result = func(*args, **kwargs)
            if not (mixed and isinstance(result, Tensor) and result.shape == (rows, rows)):
                return result
        raise KernwerkError(
            f"The loss {self._name} broadcasts shape ({rows},) against ({rows}, 1). Prediction and target "
            "both come as (rows, outputs), so squeeze both or neither."
        )
