from typing import Annotated

from torch import Tensor

from kernwerk import Kernel, Loss, align
from kernwerk_plugins.hsic._statistic import MIN_ROWS, Estimator, as_rows, check_settings, estimate
from kernwerk_plugins.kernels import RBF

# HSIC falls again once residuals outgrow the bandwidth. At the plain median an untrained model sits
# near that peak, and descent often runs off on the wrong side.
_RESIDUAL_FACTOR = 2.0


class HSICLoss(Loss):
    """HSIC between the inputs and the residuals, unscaled.

    It cannot see a constant added to the predictions: after training, fit an `Offset`. The default
    kernels are RBFs: with the median bandwidth on the inputs, and twice that on the residuals. Such
    bandwidths are fitted on the first batch, or in `fit`, and kept in `state_dict`. With integer class
    labels the residuals are one-hot targets minus the scores.
    """

    spans_batch = True
    offset_free = True

    def __init__(
        self,
        input_kernel: Annotated[Kernel | None, "rbf"] = None,
        residual_kernel: Annotated[
            Kernel | None, {"_name_": "rbf", "median_factor": _RESIDUAL_FACTOR}
        ] = None,
        estimator: Estimator = "biased",
    ) -> None:
        super().__init__()
        if residual_kernel is None:
            residual_kernel = RBF(median_factor=_RESIDUAL_FACTOR)
        self.input_kernel, self.residual_kernel = check_settings(input_kernel, residual_kernel, estimator)
        self.estimator = estimator
        self.min_batch_size = MIN_ROWS[estimator]

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> Tensor:
        prediction, target = align(prediction, target)
        kernels = self.input_kernel, self.residual_kernel
        return estimate(
            inputs, target - prediction, *kernels, self.estimator, ("the inputs", "the residuals")
        )

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> None:
        prediction, target = align(prediction, target)
        self.input_kernel.fit(as_rows(inputs))
        self.residual_kernel.fit(target - prediction)
