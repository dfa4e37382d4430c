import math
from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from kernwerk import Split, Step
from kernwerk.utils import validate_settings
from kernwerk_plugins.shift._baselines.cross_validation import cross_validated_residuals
from kernwerk_plugins.solvers import LeastSquares


class AnchorRegression(LeastSquares):
    """Anchor regression (Rothenhäusler et al. 2021), with the samples' groups as the anchor.

    With residuals R and the projection P on the group indicators, it minimises |(I − P)R|² + γ|PR|² + α|W|².

    Args:
        gamma: The weight γ of the groups' mean residuals. 1 is least squares, 0 fits only the variation
            within groups, and a large value forces every group's mean residual towards 0.
        alpha: The ridge penalty α.
        validation_fraction: The fraction of the training samples that is held out for validation.
    """

    needs_groups = True

    @validate_settings
    def __init__(
        self,
        gamma: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 4.0,
        alpha: float = 0.0,
        validation_fraction: float = 0.0,
    ) -> None:
        super().__init__(alpha, validation_fraction)
        self.gamma = gamma

    @torch.no_grad()
    def step(self, batch: Split) -> Step:
        assert batch.groups is not None, "the framework refuses data without groups"
        x, y = (
            _anchor_transform(v, batch.groups, self.gamma) for v in (batch.inputs.flatten(1), batch.targets)
        )
        return replace(super().step(Split(x, y, batch.groups)), objective=self.problem.objective(batch))

    def held_out_residuals(self) -> tuple[Tensor, Tensor]:
        return cross_validated_residuals(self)


def _anchor_transform(values: Tensor, groups: Tensor, gamma: float) -> Tensor:
    """Move each group's mean to √γ times its distance from the overall mean."""
    counts = groups.bincount().clamp_min(1)[:, None]
    means = values.new_zeros(len(counts), values.shape[1]).index_add_(0, groups, values) / counts
    return values + (math.sqrt(gamma) - 1) * (means[groups] - values.mean(0))
