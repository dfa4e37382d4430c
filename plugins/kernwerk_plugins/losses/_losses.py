"""Per-sample losses, their weighted sum, and group DRO."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import add
from typing import Annotated, Any, Literal, Self, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from kernwerk import KernwerkError, Loss, Split, align
from kernwerk.utils import check_settings, validate_settings

_NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_Stacked = Callable[..., Tensor]


class SquaredError(Loss):
    """Mean squared error; for classes, of the scores against one-hot targets.

    It has no parameters. Call it with (n, outputs) predictions, and targets of that shape or (n,) integer
    class labels.
    """

    is_squared_error = True

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None) -> Tensor:
        return functional.mse_loss(*align(prediction, target))

    @classmethod
    def stack(cls, losses: Sequence[Self]) -> _Stacked:
        return _masked_mean(lambda prediction, target: (prediction - target).square().mean(2))


class AbsoluteError(Loss):
    """Mean absolute error; for classes, of the scores against one-hot targets.

    It has no parameters. Call it with (n, outputs) predictions, and targets of that shape or (n,) integer
    class labels.
    """

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None) -> Tensor:
        return functional.l1_loss(*align(prediction, target))

    @classmethod
    def stack(cls, losses: Sequence[Self]) -> _Stacked:
        return _masked_mean(lambda prediction, target: (prediction - target).abs().mean(2))


class CrossEntropy(Loss):
    """Cross-entropy of logits against class labels or one-hot targets.

    It has no parameters. Call it with (n, classes) logits, and (n,) integer labels or (n, classes) targets.
    """

    needs_classes = True

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None) -> Tensor:
        prediction, target = align(prediction, target)
        if prediction.shape[1] < 2:
            raise KernwerkError("Cross-entropy of one logit is always 0. Give a logit for each class.")
        return functional.cross_entropy(prediction, target)

    @classmethod
    def stack(cls, losses: Sequence[Self]) -> _Stacked:
        return _masked_mean(lambda prediction, target: -(prediction.log_softmax(2) * target).sum(2))


class BinaryCrossEntropy(Loss):
    """The mean cross-entropy of a logit for each label, where a sample may have any number of labels.

    It has no parameters. Call it with (n, labels) logits, and targets of that shape from 0 to 1.
    """

    needs_labels = True

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None) -> Tensor:
        return functional.binary_cross_entropy_with_logits(*align(prediction, target))

    @classmethod
    def stack(cls, losses: Sequence[Self]) -> _Stacked:
        return _masked_mean(lambda logits, target: (functional.softplus(logits) - logits * target).mean(2))


def _masked_mean(of_rows: Callable[[Tensor, Tensor], Tensor]) -> _Stacked:
    def stacked(prediction: Tensor, target: Tensor, inputs: Tensor, groups: Tensor, mask: Tensor) -> Tensor:
        return (of_rows(prediction, target) * (mask / mask.sum(-1, keepdim=True).clamp_min(1))).sum(-1)

    return stacked


class WeightedSum(Loss):
    """A weighted sum of any losses. A term of weight 0 is left out.

    Args:
        losses: The terms.
        weights: One non-negative weight per term. With "auto" all are 1, until `fit` gives each saturating
            term, such as HSIC, its `Loss.matching_weight`. With None they stay 1.

    Attributes:
        weights: The weights in use. Those that `fit` has set are kept in `state_dict`.
    """

    def __init__(
        self, losses: Sequence[Loss], weights: Sequence[_NonNegative] | Literal["auto"] | None = "auto"
    ) -> None:
        super().__init__()
        if not isinstance(weights, str | None):
            weights = list(weights)  # They may come as a tensor.
        check_settings(WeightedSum, {"weights": weights})
        self._unmatched = weights == "auto"
        if weights is None or isinstance(weights, str):
            weights = [1.0] * len(losses)
        if len(weights) != len(losses):
            raise KernwerkError(f"There are {len(losses)} losses but {len(weights)} weights. Give one each.")
        if not any(weights):
            raise KernwerkError(f"weights={weights} needs a positive weight.")
        terms = [loss for loss, weight in zip(losses, weights, strict=True) if weight]
        self.losses = cast(Sequence[Loss], nn.ModuleList(terms))
        self.weights = [weight for weight in weights if weight]
        self.spans_batch = any(loss.spans_batch for loss in terms)
        self.offset_free = all(loss.offset_free for loss in terms)
        self.min_batch_size = max(loss.min_batch_size for loss in terms)
        self.needs_classes = any(loss.needs_classes for loss in terms)
        self.needs_groups = any(loss.needs_groups for loss in terms)
        self.needs_features = any(loss.needs_features for loss in terms)
        self.monitored = next((loss.monitored for loss in terms if loss.monitored), None)
        self.is_squared_error = all(loss.is_squared_error for loss in terms)
        self.saturates = any(loss.saturates for loss in terms)
        self._matched = False

    @property
    def needs_labels(self) -> bool:  # type: ignore[override]
        return any(loss.needs_labels for loss in self.losses)

    @classmethod
    def resumed_settings(cls, stored: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Restore the defaults with which an earlier release started a run, so that it can be resumed."""
        had_unit_weights = stored["weights"] is None and given["weights"] == "auto"
        return given | {"weights": None} if had_unit_weights else given

    def forward(
        self,
        prediction: Tensor,
        target: Tensor,
        inputs: Tensor,
        groups: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Tensor:
        values = (
            self.record(
                loss,
                loss(prediction, target, inputs, **_extra_arguments(loss, groups=groups, features=features)),
            )
            for loss in self.losses
        )
        return cast(Tensor, sum(weight * value for weight, value in zip(self.weights, values, strict=True)))

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor, features: Tensor | None = None) -> None:
        for loss in self.losses:
            loss.fit(prediction, target, inputs, **_extra_arguments(loss, features=features))
        if self._unmatched and self.saturates:
            rows = Split(inputs, target, inputs.new_zeros(len(inputs), dtype=torch.long), features)
            self._match([t.matching_weight(prediction, rows) if t.saturates else 1.0 for t in self.losses])

    @classmethod
    def stack(cls, losses: Sequence[Self]) -> _Stacked | None:
        terms = [term.stack([each.losses[k] for each in losses]) for k, term in enumerate(losses[0].losses)]
        if None in terms:
            return None
        weights = torch.tensor([each.weights for each in losses], dtype=torch.float64).T

        def stacked(prediction: Tensor, *others: Tensor) -> Tensor:
            nonlocal weights
            weights = weights.to(prediction)
            pairs = zip(weights, cast(list[_Stacked], terms), strict=True)
            return reduce(add, (weight * term(prediction, *others) for weight, term in pairs))

        return stacked

    def _match(self, weights: list[float]) -> None:
        self.weights, self._unmatched, self._matched = weights, False, True

    # Only matched weights are stored, so that a state without them loads too.
    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._matched:
            destination[f"{prefix}weights"] = torch.tensor(self.weights, dtype=torch.float64)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}weights" in state_dict:
            self._match(state_dict.pop(f"{prefix}weights").tolist())
        super()._load_from_state_dict(state_dict, prefix, *rest)


class GroupDRO(Loss):
    """Another loss, weighted towards the groups on which it is worst.

    This is the online algorithm of Sagawa et al. (2020): at each step, a group's weight is multiplied by
    exp(`step_size` × its loss). Call it like the base loss, with `groups=`, an (n,) tensor of integers from 0
    up.

    Args:
        base: A loss that is a mean over samples, such as the squared error.
        step_size: The learning rate of the group weights. With 0, all groups count equally.

    Attributes:
        log_weights: (groups,), the unnormalised log weights. They are kept in `state_dict`.
    """

    spans_batch = True
    needs_groups = True
    log_weights: Tensor

    @validate_settings
    def __init__(self, base: Annotated[Loss, "mse"], step_size: _NonNegative = 0.01) -> None:
        super().__init__()
        if base.spans_batch:
            raise KernwerkError("base must be a mean over rows, such as mse, mae or cross_entropy.")
        self.base, self.step_size, self.needs_features = base, step_size, base.needs_features
        self.register_buffer("log_weights", torch.empty(0))

    def forward(
        self,
        prediction: Tensor,
        target: Tensor,
        inputs: Tensor,
        groups: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Tensor:
        if groups is None or groups.shape != (len(prediction),) or groups.is_floating_point():
            raise KernwerkError(
                "Group DRO needs a whole number for each row, as groups=. A solver passes them on by "
                "calling problem.objective(batch)."
            )
        ordered, order = groups.sort(stable=True)
        present, counts = ordered.unique_consecutive(return_counts=True)
        _check_groups(present)

        def group_loss(rows: Tensor) -> Tensor:
            extra = _extra_arguments(self.base, features=None if features is None else features[rows])
            return self.base(prediction[rows], target[rows], inputs[rows], **extra)

        losses = torch.stack([group_loss(rows) for rows in order.split(counts.tolist())])
        log_weights = _padded(self.log_weights, int(present[-1]) + 1)
        own = log_weights[present]
        value = self._weigh(own, losses, torch.ones_like(present, dtype=torch.bool))
        if self.training and torch.is_grad_enabled():
            self.log_weights = log_weights.index_put_((present,), own)
        return value

    @classmethod
    def stack(cls, losses: Sequence[Self]) -> _Stacked | None:
        first, log_weights = losses[0], torch.empty(0, 0)
        base = first.base.stack([each.base for each in losses])
        if base is None:
            return None

        def stacked(
            prediction: Tensor, target: Tensor, inputs: Tensor, groups: Tensor, mask: Tensor
        ) -> Tensor:
            nonlocal log_weights
            present = groups.unique()
            _check_groups(present)
            if (count := int(present[-1]) + 1) > log_weights.shape[1]:
                count = max(count, *(len(each.log_weights) for each in losses))
                log_weights = torch.stack([_padded(each.log_weights, count) for each in losses])
                for each, row in zip(losses, log_weights, strict=True):
                    each.log_weights = row  # A view, so that each loss has its own weights at any time.
            masks = mask * (groups == present[:, None, None])
            # In float64, so that the other fits' groups do not change even the rounding.
            by_group = base(prediction, target, inputs, groups, masks).T.double()
            own = log_weights[:, present]
            values = first._weigh(own, by_group, masks.any(2).T)
            log_weights[:, present] = own
            return values.to(prediction.dtype)

        return stacked

    def _weigh(self, log_weights: Tensor, losses: Tensor, is_present: Tensor) -> Tensor:
        """Average (..., groups) losses by their log weights, which a training step updates in place."""
        if self.training and torch.is_grad_enabled():
            # Centred, so that a group that is absent from this batch neither gains nor loses weight.
            values = losses.detach()
            mean = values.sum(-1, keepdim=True) / is_present.sum(-1, keepdim=True)
            log_weights += self.step_size * ((values - mean) * is_present).to(log_weights)
        return (log_weights.to(losses).where(is_present, -math.inf).softmax(-1) * losses).sum(-1)

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor, features: Tensor | None = None) -> None:
        self.base.fit(prediction, target, inputs, **_extra_arguments(self.base, features=features))


def _check_groups(present: Tensor) -> None:
    if present[0] < 0:
        raise KernwerkError(f"Group DRO got the group {int(present[0])}. Number the groups from 0.")


def _padded(log_weights: Tensor, groups: int) -> Tensor:
    return functional.pad(log_weights, (0, max(groups - len(log_weights), 0)))


def _extra_arguments(loss: Loss, **given: Tensor | None) -> dict[str, Tensor | None]:
    """Keep `groups` and `features` only if this loss takes them."""
    needs = {"groups": loss.needs_groups, "features": loss.needs_features}
    return {name: value for name, value in given.items() if needs[name]}
