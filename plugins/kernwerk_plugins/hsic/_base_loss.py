"""The options and the distributed logic that the HSIC losses share."""

from typing import Annotated

from torch import Tensor

from kernwerk import Kernel, KernwerkError, Loss, Ranks
from kernwerk_plugins.hsic._options import MIN_ROWS, SINGLE_RANK, Estimator, HSICOptions
from kernwerk_plugins.hsic._statistic import as_rows, estimate

#: Learned features change their scale throughout training, so their bandwidth follows them.
FEATURE_MOMENTUM = 0.1
FeatureKernel = Annotated[Kernel | None, {"_name_": "rbf", "momentum": FEATURE_MOMENTUM}]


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

    def _hsic(self, x: Tensor, y: Tensor, kernels: tuple[Kernel, Kernel], names: tuple[str, str]) -> Tensor:
        """HSIC of the gathered batch. Every rank updates its kernels from the same samples, so they agree."""
        options = HSICOptions(self.estimator, self.rank, self.fused, self._tile_ranks, names)
        return estimate(x, y, *kernels, options)

    def _require_features(self, features: Tensor | None) -> Tensor:
        if features is None:
            raise KernwerkError(
                f"{type(self).__name__} needs the model's (rows, features) as features=. A solver passes "
                "them on by calling problem.objective(batch)."
            )
        return as_rows(features)
