"""HSIC as a loss: on the residuals, and as a penalty on what the features tell of the groups.

Each loss chooses two sets of rows and their kernels for `estimate` in _statistic.py. The group penalty does
so in _groups.py.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field
from torch import Tensor

from kernwerk import Kernel, KernwerkError, Loss, Ranks, align
from kernwerk.utils import validate_settings
from kernwerk_plugins.hsic._autograd import MIN_ROWS, Estimator, HSICOptions
from kernwerk_plugins.hsic._backends.whole import padded_hsic
from kernwerk_plugins.hsic._groups import (
    Attribute,
    GroupPenalty,
    checked_groups,
    continuous_columns,
    penalty_kernels,
    standardise,
)
from kernwerk_plugins.hsic._statistic import (
    DELTA,
    SINGLE_RANK,
    as_rows,
    estimate,
    holds_codes,
    resolve_kernels,
)
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.losses import FEATURE_MOMENTUM, DefaultLoss, FeatureKernel

# HSIC falls again once residuals outgrow the bandwidth. At the plain median an untrained model sits
# near that peak, and descent often runs off on the wrong side.
_RESIDUAL_FACTOR = 2.0
_ResidualKernel = Annotated[Kernel | None, {"_name_": "rbf", "median_factor": _RESIDUAL_FACTOR}]


class BaseHSICLoss(Loss):
    spans_batch = True

    def __init__(self, estimator: Estimator, rank: int | None, fused: bool, ranks: Ranks) -> None:
        super().__init__()
        HSICOptions(estimator, rank, fused)  # Validates the settings before the first step.
        self.estimator, self.rank, self.fused = estimator, rank, fused
        #: The ranks over which the rows are spread, and those among which the tiles are divided.
        self._row_ranks = self._tile_ranks = ranks
        self.min_batch_size = MIN_ROWS[estimator]

    def divide_among(self, ranks: Ranks) -> None:
        self._row_ranks, self._tile_ranks = SINGLE_RANK, ranks
        super().divide_among(ranks)

    def _gather(self, *batch: Tensor) -> list[Tensor]:
        if self._row_ranks.count > 1 and len(set(map(len, batch))) > 1:  # Gathering could hide this.
            raise KernwerkError(f"HSIC needs paired rows, but this rank has {[*map(len, batch)]} of each.")
        return [self._row_ranks.gather(rows) for rows in batch]

    def _options(self, first: str, second: str) -> HSICOptions:
        """For the gathered batch. Every rank updates its kernels from the same samples, so they agree."""
        return HSICOptions(self.estimator, self.rank, self.fused, self._tile_ranks, (first, second))

    def _require_features(self, features: Tensor | None) -> Tensor:
        if features is None:
            raise KernwerkError(
                f"{type(self).__name__} needs the model's (rows, features) as features=. A solver passes "
                "them on by calling problem.objective(batch)."
            )
        return as_rows(features)


class _ResidualLoss(BaseHSICLoss):
    offset_free = True
    saturates = True

    def _with_residuals(self, rows: Tensor, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        prediction, target, rows = self._gather(prediction, target, rows)
        prediction, target = align(prediction, target)
        return as_rows(rows), target - prediction


class HSICLoss(_ResidualLoss):
    """HSIC between the inputs and the residuals, unscaled.

    Call it with (n, outputs) predictions, their targets, and (n, ...) inputs. With integer class labels the
    residuals are one-hot targets minus the scores. A constant added to the predictions does not change it, so
    fit an `Offset` after training.

    Median bandwidths are fitted on the first batch in training mode, or in `fit`, and kept in `state_dict`.

    Args:
        input_kernel: The kernel on the inputs. By default an RBF with the median bandwidth, which gives way
            to `Delta` on integers. For tokens, a run or a `KernwerkModule` passes the model's features as the
            inputs, and the median then follows them.
        residual_kernel: The kernel on the residuals. By default an RBF with twice the median bandwidth.
        estimator: "biased" for tr(KHLH)/(n−1)², or "unbiased" for the U-statistic, which can be negative.
        rank: The maximum number of Nyström features for each kernel, for time linear in n. None is exact.
        fused: Whether to compute two Gaussian kernels with Triton, on an NVIDIA GPU. It excludes `rank`.
        ranks: In your own DDP loop, pass `Ranks.current()` and give each rank its own samples. The value is
            then that of all ranks' samples together, and DDP's averaged gradient is that of one process.
    """

    def __init__(
        self,
        input_kernel: Annotated[Kernel | None, "rbf"] = None,
        residual_kernel: _ResidualKernel = None,
        estimator: Estimator = "biased",
        *,
        rank: int | None = None,
        fused: bool = False,
        ranks: Ranks = SINGLE_RANK,
    ) -> None:
        super().__init__(estimator, rank, fused, ranks)
        self.input_kernel, self.residual_kernel = resolve_kernels(input_kernel, _or_default(residual_kernel))

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> Tensor:
        inputs, residuals = self._with_residuals(inputs, prediction, target)
        kernels = self._kernel_on(inputs), self.residual_kernel
        return estimate(inputs, residuals, *kernels, self._options("the inputs", "the residuals"))

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> None:
        inputs, residuals = self._with_residuals(inputs, prediction, target)
        self._kernel_on(inputs).fit(inputs)
        self.residual_kernel.fit(residuals)

    @classmethod
    def stack(cls, losses: Sequence[Self]) -> Callable[..., Tensor] | None:
        first, pairs = losses[0], [(each.input_kernel, each.residual_kernel) for each in losses]
        is_plain = first.estimator == "biased" and first.rank is None and not first.fused
        if not is_plain or any(
            type(k) is not RBF or k.momentum or k.log_factor is not None for k in pairs[0]
        ):
            return None
        sigmas = torch.stack([kernel.get_buffer("bandwidth") for pair in pairs for kernel in pair])
        input_sigmas, residual_sigmas = sigmas.view(-1, 2, 1, 1).unbind(1)

        def stacked(
            prediction: Tensor, target: Tensor, inputs: Tensor, groups: Tensor, mask: Tensor
        ) -> Tensor:
            residuals = (target - prediction) / residual_sigmas  # The bandwidths make both float64.
            return padded_hsic(inputs / input_sigmas, residuals, mask).to(prediction.dtype)

        return stacked

    def _kernel_on(self, inputs: Tensor) -> Kernel:
        """Codes have no distances, so the default RBF is never fitted to them."""
        kernel = self.input_kernel
        if type(kernel) is not RBF:
            return kernel
        if self.coded_inputs and kernel.uses_median and not kernel.momentum:  # The inputs are features.
            kernel.momentum = FEATURE_MOMENTUM
        return DELTA if holds_codes(inputs) and kernel.needs_fit() else kernel


class FeatureHSICLoss(_ResidualLoss):
    """HSIC between the model's learned features and the residuals, unscaled.

    It is `HSICLoss` with `features=`, of shape (n, features), in place of the inputs. The features are
    detached: the network could otherwise lower the loss by collapsing them, whatever its residuals.

    Args:
        feature_kernel: The kernel on the features. By default an RBF whose median bandwidth follows them,
            with momentum 0.1.
        residual_kernel: The kernel on the residuals. By default an RBF with twice the median bandwidth.
        estimator: "biased" for tr(KHLH)/(n−1)², or "unbiased" for the U-statistic, which can be negative.
        rank: The maximum number of Nyström features for each kernel, for time linear in n. None is exact.
        fused: Whether to compute two Gaussian kernels with Triton, on an NVIDIA GPU. It excludes `rank`.
        ranks: In your own DDP loop, pass `Ranks.current()` and give each rank its own samples. The value is
            then that of all ranks' samples together, and DDP's averaged gradient is that of one process.
    """

    needs_features = True

    def __init__(
        self,
        feature_kernel: FeatureKernel = None,
        residual_kernel: _ResidualKernel = None,
        estimator: Estimator = "biased",
        *,
        rank: int | None = None,
        fused: bool = False,
        ranks: Ranks = SINGLE_RANK,
    ) -> None:
        super().__init__(estimator, rank, fused, ranks)
        self.feature_kernel, self.residual_kernel = resolve_kernels(
            RBF(momentum=FEATURE_MOMENTUM) if feature_kernel is None else feature_kernel,
            _or_default(residual_kernel),
        )

    def forward(
        self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None, features: Tensor | None = None
    ) -> Tensor:
        rows = self._with_residuals(self._require_features(features).detach(), prediction, target)
        kernels = self.feature_kernel, self.residual_kernel
        return estimate(*rows, *kernels, self._options("the features", "the residuals"))

    def fit(
        self, prediction: Tensor, target: Tensor, inputs: Tensor | None = None, features: Tensor | None = None
    ) -> None:
        features, residuals = self._with_residuals(
            self._require_features(features).detach(), prediction, target
        )
        self.feature_kernel.fit(features)
        self.residual_kernel.fit(residuals)


def _or_default(residual_kernel: Kernel | None) -> Kernel:
    return RBF(median_factor=_RESIDUAL_FACTOR) if residual_kernel is None else residual_kernel


class GroupHSICLoss(BaseHSICLoss):
    """Another loss, plus weight × HSIC between the learned features and the groups.

    It serves fairness and domain invariance. Call it like the base loss, with `features=`, (n, features), and
    `groups=`, which is (n,), or (n, k) for several sensitive attributes. Categories are compared by the delta
    kernel, so their numbers are only labels. A continuous attribute is compared by an RBF on its ranks within
    the batch. Several attributes get the sum of their kernels, plus their product. Each feature is
    standardised within the batch, so its scale cannot lower the penalty. A batch with one group has none.

    Args:
        base: The loss on the predictions. By default, cross-entropy if the first targets are class labels or
            one-hot, binary cross-entropy for a multi-label task, and otherwise the squared error.
        weight: The factor on HSIC. With 0, this is the base loss.
        feature_kernel: The kernel on the features. By default an RBF whose median bandwidth follows them,
            with momentum 0.1. It must not be learnable.
        estimator: "biased" for tr(KHLH)/(n−1)², or "unbiased" for the U-statistic, which can be negative.
        rank: The maximum number of Nyström features for each kernel, for time linear in n. None is exact.
        fused: Whether to compute two Gaussian kernels with Triton, on an NVIDIA GPU. It excludes `rank`.
        ranks: In your own DDP loop, pass `Ranks.current()` and give each rank its own samples. The value is
            then that of all ranks' samples together, and DDP's averaged gradient is that of one process.
        attribute: What the groups are, for all attributes or for each. "auto" takes floats, and a table's
            column of measurements, as "continuous", and all else as "categorical".
        given: "target" asks for independence given the target, as equalised odds does. HSIC is then averaged
            over the classes, or over strata of like numbers or 0/1 labels.
    """

    needs_groups = True
    needs_features = True
    # The prediction error is lowest before the penalty takes effect, so it would stop training too early.
    monitored = "validation_loss"

    @validate_settings
    def __init__(
        self,
        base: Loss | None = None,
        weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 100.0,
        feature_kernel: FeatureKernel = None,
        estimator: Estimator = "unbiased",
        *,
        rank: int | None = None,
        fused: bool = False,
        ranks: Ranks = SINGLE_RANK,
        attribute: Attribute | Sequence[Attribute] = "auto",
        given: Literal["target"] | None = None,
    ) -> None:
        super().__init__(estimator, rank, fused, ranks)
        base = DefaultLoss() if base is None else base
        if not isinstance(base, Loss) or base.saturates:
            # A run would fall back on its warm start, which has no penalty.
            raise KernwerkError("base must be a loss that needs no warm start, such as cross_entropy or mse.")
        self.base, self.weight, self.attribute, self.given = base, weight, attribute, given
        self.feature_kernel, self._group_kernel = penalty_kernels(feature_kernel)
        self.offset_free = base.offset_free
        self.min_batch_size = max(self.min_batch_size, base.min_batch_size)

    @classmethod
    def resumed_settings(cls, stored: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        """Keep the groups categorical in a run that began so."""
        if given.get("given") and "given" not in stored:
            raise KernwerkError("This run began without loss.given. Leave it out, or start a new run.")
        stays = stored.get("attribute", "categorical") == "categorical" and given["attribute"] == "auto"
        return given | {"attribute": "categorical"} if stays else given

    def forward(
        self,
        prediction: Tensor,
        target: Tensor,
        inputs: Tensor,
        groups: Tensor | None = None,
        features: Tensor | None = None,
    ) -> Tensor:
        features = self._require_features(features)
        if len(features) != len(prediction):
            raise KernwerkError(
                f"HSIC needs paired rows, but found {len(features)} of features and {len(prediction)} of "
                "predictions. Choose a feature_layer that gives one row for each."
            )
        groups = checked_groups(groups, len(features))
        if self.weight and self.training and prediction.requires_grad and not features.requires_grad:
            raise KernwerkError(
                "The group penalty cannot act, because no trained layer comes before the features. Use a "
                "network such as model=mlp, and neither freeze nor detach its features."
            )
        prediction, target, inputs, groups, features = self._gather(
            prediction, target, inputs, groups, features
        )
        wanted = {"groups": groups} if self.base.needs_groups else {}
        value = self.record(
            "base", self.base(prediction, target, inputs, **wanted, **self._for_base(features))
        )
        if not self.weight:
            return value
        return value + self.weight * self.record("penalty", self._penalty(features, groups, target))

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor, features: Tensor | None = None) -> None:
        *batch, features = self._gather(prediction, target, inputs, self._require_features(features))
        self.base.fit(*batch, **self._for_base(features))
        self.feature_kernel.fit(standardise(features))

    def _for_base(self, features: Tensor) -> dict[str, Tensor]:
        return {"features": features} if self.base.needs_features else {}

    def _penalty(self, features: Tensor, groups: Tensor, target: Tensor) -> Tensor:
        found = groups.is_floating_point() or self.continuous_groups
        if self.attributes is not None and groups.ndim == 1 and not groups.is_floating_point():
            groups = self.attributes[groups.to(self.attributes.device)]
        continuous = continuous_columns(groups, self.attribute, found)
        options = self._options("the features", "the groups")
        penalty = GroupPenalty(
            groups, continuous, target if self.given else None, self._group_kernel, options
        )
        return penalty(features, self.feature_kernel)
