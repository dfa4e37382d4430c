from typing import Annotated, cast

from torch import Tensor

from kernwerk import Kernel, KernwerkError, Loss, Ranks, align
from kernwerk_plugins.hsic._statistic import MIN_ROWS, Estimator, Way, as_rows, check_settings, estimate
from kernwerk_plugins.kernels import RBF

# HSIC falls again once residuals outgrow the bandwidth. At the plain median an untrained model sits
# near that peak, and descent often runs off on the wrong side.
_RESIDUAL_FACTOR = 2.0
_ALONE = Ranks()


class HSICLoss(Loss):
    """HSIC between the inputs and the residuals, unscaled.

    It cannot see a constant added to the predictions: after training, fit an `Offset`. The default
    kernels are RBFs: with the median bandwidth on the inputs, and twice that on the residuals. Such
    bandwidths are fitted on the first batch, or in `fit`, and kept in `state_dict`. With integer class
    labels the residuals are one-hot targets minus the scores.

    In your own DDP loop, pass `ranks=Ranks.current()` and give each rank its own rows. The value is then
    that of all ranks' rows together, and DDP's averaged gradient is that of one process.
    """

    spans_batch = True
    offset_free = True
    saturates = True
    _row_ranks = _tile_ranks = _ALONE
    rank, fused = cast(int | None, None), False

    def __init__(
        self,
        input_kernel: Annotated[Kernel | None, "rbf"] = None,
        residual_kernel: Annotated[
            Kernel | None, {"_name_": "rbf", "median_factor": _RESIDUAL_FACTOR}
        ] = None,
        estimator: Estimator = "biased",
        *,
        rank: int | None = None,
        fused: bool = False,
        ranks: Ranks = _ALONE,
    ) -> None:
        super().__init__()
        #: The ranks over which the rows are spread, and those among which the tiles are divided.
        self._row_ranks = self._tile_ranks = ranks
        if residual_kernel is None:
            residual_kernel = RBF(median_factor=_RESIDUAL_FACTOR)
        self.input_kernel, self.residual_kernel = check_settings(input_kernel, residual_kernel)
        Way(estimator, rank, fused)  # Refuses bad settings now, and not at the first step.
        self.estimator, self.rank, self.fused = estimator, rank, fused
        self.min_batch_size = MIN_ROWS[estimator]

    def forward(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> Tensor:
        way = Way(self.estimator, self.rank, self.fused, self._tile_ranks, ("the inputs", "the residuals"))
        rows = self._inputs_and_residuals(prediction, target, inputs)
        return estimate(*rows, self.input_kernel, self.residual_kernel, way)

    def fit(self, prediction: Tensor, target: Tensor, inputs: Tensor) -> None:
        inputs, residuals = self._inputs_and_residuals(prediction, target, inputs)
        self.input_kernel.fit(as_rows(inputs))
        self.residual_kernel.fit(residuals)

    def divide_among(self, ranks: Ranks) -> None:
        self._row_ranks, self._tile_ranks = _ALONE, ranks

    def _inputs_and_residuals(self, *batch: Tensor) -> tuple[Tensor, Tensor]:
        if self._row_ranks.count > 1 and len(set(map(len, batch))) > 1:  # Gathering could hide this.
            raise KernwerkError(f"HSIC needs paired rows, but this rank has {[*map(len, batch)]} of each.")
        prediction, target, inputs = map(self._row_ranks.gather, batch)
        prediction, target = align(prediction, target)
        return inputs, target - prediction
