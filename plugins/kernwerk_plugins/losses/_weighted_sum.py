from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from kernwerk import KernwerkError, Loss, Split
from kernwerk.utils import check_settings
from kernwerk_plugins.losses._arguments import extra_arguments

_Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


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
        self, losses: Sequence[Loss], weights: Sequence[_Weight] | Literal["auto"] | None = "auto"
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
            loss(prediction, target, inputs, **extra_arguments(loss, groups=groups, features=features))
            for loss in self.losses
        )
        return cast(Tensor, sum(weight * value for weight, value in zip(self.weights, values, strict=True)))

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor, features: Tensor | None = None) -> None:
        for loss in self.losses:
            loss.fit(prediction, target, inputs, **extra_arguments(loss, features=features))
        if self._unmatched and self.saturates:
            rows = Split(inputs, target, inputs.new_zeros(len(inputs), dtype=torch.long), features)
            self._match([t.matching_weight(prediction, rows) if t.saturates else 1.0 for t in self.losses])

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
