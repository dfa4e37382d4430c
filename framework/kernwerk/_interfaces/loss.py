from typing import Any

import torch
from torch import Tensor, nn

from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split

# The batches that `matching_weight` averages over. The weight need only be rough.
_BATCHES_TO_MATCH = 16
# Prevents a division by zero when the inputs are constant.
_MIN_RMS = 1e-20


class Loss(nn.Module):
    """Base class of training losses.

    A subclass defines `forward`, and overrides the attributes that apply to it. In a run, predictions and
    targets are (n, outputs), and classes are one-hot.

    Attributes:
        spans_batch: The value is not a mean over samples, so it cannot be computed on parts of the batch.
        offset_free: The loss ignores a constant added to the predictions, so the framework fits an offset.
        min_batch_size: The fewest samples on which it is defined. A smaller last batch joins the one before.
        needs_classes: The loss is for classification only.
        needs_groups: `forward` takes a further argument `groups`, the (n,) group index of each sample.
        continuous_groups: Set by a run: whether those indices number the values of a continuous attribute in
            rising order, so that close ones are alike.
        coded_inputs: Set by a run: whether the inputs, which it gives as floats, are codes such as tokens.
        needs_features: `forward` and `fit` take a further argument `features`, the model's (n, features)
            representation.
        monitored: The default metric for early stopping, "validation_loss" or "validation_error". None means
            the loss if it is a mean over samples, and otherwise the prediction error.
        is_squared_error: The loss is a multiple of the squared error, which has closed-form solvers.
        saturates: The loss flattens far from the optimum and has no natural scale. Such a loss gets a warm
            start, and in a sum its `matching_weight`.
    """

    spans_batch: bool = False
    offset_free: bool = False
    min_batch_size: int = 1
    needs_classes: bool = False
    needs_groups: bool = False
    continuous_groups: bool = False
    coded_inputs: bool = False
    needs_features: bool = False
    monitored: str | None = None
    is_squared_error: bool = False
    saturates: bool = False

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> Tensor:
        """Compute the loss on a batch.

        Args:
            prediction: The model's outputs, (n, outputs).
            target: The targets, (n, outputs).
            inputs: The model's inputs, (n, ...).

        Returns:
            A scalar to minimise.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(prediction, target, inputs)")

    # With both kinds of further argument, type checkers accept an override with or without `features`.
    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor, *_: Any, **others: Any) -> None:
        """Override to adapt to a subsample of the training set, before the first step on this loss.

        Args:
            prediction: The model's current outputs, (n, outputs).
            target: The targets, (n, outputs).
            inputs: The model's inputs, (n, ...).
            **others: Further arguments by name.

        Other Parameters:
            features (Tensor): The model's features, (n, ...). Only a loss that `needs_features` gets them.
        """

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
        """Override to share the work of `forward` among ranks. By default, inner losses are told.

        Args:
            ranks: The ranks that will all call `forward` with the same whole batch.
        """
        pending = list(self.children())
        while pending:
            if isinstance(part := pending.pop(), Loss):
                part.divide_among(ranks)
            else:
                pending += part.children()


def loss_on(loss: Loss, prediction: Tensor, batch: Split) -> Tensor:
    """Evaluate the loss, passing `groups` and `features` if it needs them."""
    groups = {"groups": batch.groups} if loss.needs_groups else {}
    return loss(prediction, batch.targets, batch.inputs, **groups, **_features_for(loss, batch))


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
