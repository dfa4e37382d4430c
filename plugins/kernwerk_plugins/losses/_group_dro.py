from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from kernwerk import KernwerkError, Loss
from kernwerk.utils import validate_settings
from kernwerk_plugins.losses._arguments import extra_arguments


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
    def __init__(
        self,
        base: Annotated[Loss, "mse"],
        step_size: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.01,
    ) -> None:
        super().__init__()
        if base.spans_batch:
            raise KernwerkError("base must be a mean over rows, such as mse, mae or cross_entropy.")
        self.base, self.step_size = base, step_size
        self.needs_classes, self.needs_features = base.needs_classes, base.needs_features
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

        def group_loss(rows: Tensor) -> Tensor:
            extra = extra_arguments(self.base, features=None if features is None else features[rows])
            return self.base(prediction[rows], target[rows], inputs[rows], **extra)

        losses = torch.stack([group_loss(rows) for rows in order.split(counts.tolist())])
        new_groups = int(present[-1]) + 1 - len(self.log_weights)
        if new_groups > 0:
            self.log_weights = torch.cat([self.log_weights, self.log_weights.new_zeros(new_groups)])
        if self.training and torch.is_grad_enabled():
            # Centred, so that a group that is absent from this batch neither gains nor loses weight.
            excess = (losses - losses.mean()).detach().to(self.log_weights)
            self.log_weights[present] += self.step_size * excess
        return self.log_weights[present].softmax(0).to(losses) @ losses

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor, features: Tensor | None = None) -> None:
        self.base.fit(prediction, target, inputs, **extra_arguments(self.base, features=features))
