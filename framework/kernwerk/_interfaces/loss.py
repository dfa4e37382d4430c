import torch
from torch import Tensor, nn

from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split

_BATCHES_TO_MATCH = 16


class Loss(nn.Module):
    """A training criterion. In a run, prediction and target are (rows, outputs); classes are one-hot."""

    #: The value is no mean over rows, so it cannot be computed on a part of the batch.
    spans_batch: bool = False
    #: The loss cannot see a constant added to the predictions, so the host fits that constant.
    offset_free: bool = False
    #: A last batch with fewer rows than this joins the one before it.
    min_batch_size: int = 1
    #: The loss is meaningless for a numeric target.
    needs_classes: bool = False
    #: `forward` takes one more argument, `groups`: the number of each row's group.
    needs_groups: bool = False
    #: `forward` and `fit` take one more argument, `features`: the model's (rows, features) representation.
    needs_features: bool = False
    #: What early stopping follows by default: "validation_loss" or "validation_error". With None, that is
    #: the loss itself if it is a mean over rows, and otherwise the prediction error.
    monitored: str | None = None
    #: The loss is a multiple of the squared error, which some solvers minimise in closed form.
    is_squared_error: bool = False
    #: The loss levels off far from the truth and has no natural size. So it gets a warm start and a weight.
    saturates: bool = False

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> Tensor:
        """A scalar to minimise."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(prediction, target, inputs)")

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> None:
        """Override to adapt to a sample of the training rows before the first step on this loss."""

    @torch.no_grad()
    def matching_weight(self, prediction: Tensor, rows: Split, batch_size: int = 128) -> float:
        """The factor at which this loss rises as much as the squared error when `prediction` is tilted.

        The tilts are seeded linear functions of the inputs, half as large as a typical residual.
        """
        prediction, target = align(prediction, rows.targets)
        residuals = target - prediction
        size = (residuals - residuals.quantile(0.5, 0)).square().mean(1).quantile(0.5).sqrt() / 2
        generator = torch.Generator().manual_seed(0)
        own = squared = 0.0
        for _ in range(_BATCHES_TO_MATCH):
            chosen = torch.randperm(len(rows), generator=generator)[:batch_size]
            batch, centre = rows[chosen], prediction[chosen]
            inputs = batch.inputs.reshape(len(batch), -1).to(centre)
            slopes = torch.randn(inputs.shape[1], centre.shape[1], generator=generator).to(centre)
            tilt = (inputs - inputs.mean(0)) @ slopes
            tilt *= size / tilt.square().mean().sqrt().clamp_min(1e-20)
            down, level, up = (loss_on(self, centre + side * tilt, batch).item() for side in (-1, 0, 1))
            own += abs((down + up) / 2 - level)
            squared += tilt.square().mean().item()
        return squared / own if own > 0 and squared > 0 else 1.0

    def divide_among(self, ranks: Ranks) -> None:
        """Override to share the work of `forward`. All these ranks will call it with the same whole batch."""
        pending = list(self.children())
        while pending:
            if isinstance(part := pending.pop(), Loss):
                part.divide_among(ranks)
            else:
                pending += part.children()


def loss_on(loss: Loss, prediction: Tensor, rows: Split) -> Tensor:
    """The loss's value, with those further arguments that it asks for."""
    groups = {"groups": rows.groups} if loss.needs_groups else {}
    return loss(prediction, rows.targets, rows.inputs, **groups, **_features_for(loss, rows))


def fit_loss(loss: Loss, prediction: Tensor, rows: Split) -> None:
    loss.fit(prediction, rows.targets, rows.inputs, **_features_for(loss, rows))


def _features_for(loss: Loss, rows: Split) -> dict[str, Tensor | None]:
    return {"features": rows.features} if loss.needs_features else {}


def align(prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Both as (rows, outputs) in one dtype, float32 at least, so that nothing can broadcast.

    A vector is one column. Integer labels beside several columns of scores become one-hot.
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
        if labels.min() < 0 or labels.max() >= outputs:
            raise KernwerkError(f"With {outputs} scores a row, class labels must be 0 to {outputs - 1}.")
        target = nn.functional.one_hot(labels, outputs)
    if prediction.shape != target.shape or not same_layout:
        raise KernwerkError(
            f"The {shapes} do not match. Give a target for each output, or class labels as integers."
        )
    dtype = torch.float64 if torch.float64 in (prediction.dtype, target.dtype) else torch.float32
    return prediction.to(dtype), target.to(dtype)
