"""Losses that make the residuals independent of the inputs, or of the learned features."""

from typing import Annotated

from torch import Tensor

from kernwerk import Kernel, Ranks, align
from kernwerk_plugins.hsic._base_loss import FEATURE_MOMENTUM, BaseHSICLoss, FeatureKernel
from kernwerk_plugins.hsic._codes import holds_codes
from kernwerk_plugins.hsic._options import SINGLE_RANK, Estimator
from kernwerk_plugins.hsic._statistic import DELTA, as_rows, resolve_kernels
from kernwerk_plugins.kernels import RBF

# HSIC falls again once residuals outgrow the bandwidth. At the plain median an untrained model sits
# near that peak, and descent often runs off on the wrong side.
_RESIDUAL_FACTOR = 2.0
_ResidualKernel = Annotated[Kernel | None, {"_name_": "rbf", "median_factor": _RESIDUAL_FACTOR}]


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
            to `Delta` on integer inputs such as tokens.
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
        return self._hsic(inputs, residuals, kernels, ("the inputs", "the residuals"))

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> None:
        inputs, residuals = self._with_residuals(inputs, prediction, target)
        self._kernel_on(inputs).fit(inputs)
        self.residual_kernel.fit(residuals)

    def _kernel_on(self, inputs: Tensor) -> Kernel:
        """Codes have no distances, so the default RBF is never fitted to them."""
        kernel = self.input_kernel
        are_codes = self.coded_inputs or holds_codes(inputs)
        return DELTA if are_codes and type(kernel) is RBF and kernel.needs_fit() else kernel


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
        return self._hsic(*rows, kernels, ("the features", "the residuals"))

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
