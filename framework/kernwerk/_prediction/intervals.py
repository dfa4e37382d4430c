"""From held-out residuals to prediction intervals, by normalised split conformal prediction."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from kernwerk._errors import KernwerkError, KernwerkWarning, check_number
from kernwerk._prediction.neighbours import Neighbours

# For each output. With this many, the coverage of a 90% interval has a standard error below 0.005.
MAX_RESIDUALS = 4096
# The ranks of the scores that are kept, with 1 for the largest: all up to 100, and then 1% apart.
_RANKS = torch.tensor(sorted({int(1.01**k) for k in range(int(math.log(MAX_RESIDUALS, 1.01)) + 1)}))
# Above 0, so that intervals widen even where the held-out rows show no need; at most linear growth.
_EXPONENTS = torch.linspace(0.25, 1, 7, dtype=torch.float64)
# In float64, (1 − 0.9) · 10 falls just short of 1.
_RANK_ATOL = 1e-9


@dataclass(frozen=True)
class _DistanceScale:
    """(1 + distance / typical) ** exponent up to the farthest held-out row, and linear growth beyond it."""

    typical: float
    farthest: float
    #: (outputs,).
    exponents: Tensor
    #: Nearer rows count as this far. Neither the noise nor a new group's offset shrinks with the distance.
    nearest: float = 0.0

    @classmethod
    def of(cls, distances: Tensor, sizes: Tensor) -> Self:
        """Choose each output's exponent by the Laplace likelihood of its absolute residuals."""
        positive = distances[distances > 0]
        typical = positive.median().item() if len(positive) else 1.0
        logs, known = (distances / typical).log1p(), (~sizes.isnan()).double()
        totals = (-_EXPONENTS[:, None] * logs).exp() @ sizes.nan_to_num()
        losses = known.sum(0) * totals.log() + _EXPONENTS[:, None] * (logs @ known)
        return cls(typical, max(distances.max().item(), typical), _EXPONENTS[losses.argmin(0)])

    def __call__(self, distances: Tensor) -> Tensor:
        within = (1 + distances.clamp(self.nearest, self.farthest) / self.typical)[:, None] ** self.exponents
        return within * (distances / self.farthest).clamp_min(1)[:, None]


class IntervalCalibration:
    """Prediction intervals for any regression model, by normalised split conformal prediction.

    An interval is the prediction ± q·s(x). The scale s grows with the distance from x to its nearest training
    rows. For each output, q is the ⌈(n + 1)·level⌉-th smallest of the n held-out scores |residual| / s. So
    the intervals cover about `level` of new rows that are distributed like the held-out ones, on average over
    the rows and for each output apart.

    Make one with `of` or `from_state_dict`.

    Examples:
        >>> calibration = IntervalCalibration.of(torch.arange(1.0, 20.0)[:, None])
        >>> calibration.bounds(torch.tensor([[100.0]]), None, level=0.9)
        (tensor([[82.]]), tensor([[118.]]))
    """

    def __init__(
        self, _scores: Tensor, _counts: Tensor, _by_distance: tuple[Neighbours, _DistanceScale] | None
    ) -> None:
        self._scores, self._counts, self._by_distance = _scores, _counts, _by_distance

    @classmethod
    def of(
        cls,
        residuals: Tensor,
        inputs: Tensor | None = None,
        training_inputs: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Self:
        """Calibrate on held-out rows. Each output uses at most 4,096 of its residuals, chosen at random.

        Args:
            residuals: Held-out targets less their predictions, (n, outputs), with NaN where one is missing.
            inputs: Those rows' standardised inputs, (n, d). With None, the width is constant.
            training_inputs: The standardised training rows, (l, d); by default `inputs`. If they include all
                of `inputs`, as under cross-validation, no row counts as its own neighbour.
            groups: The training rows' groups, as (l,) integers, if cross-validation held out whole groups.
                Then no row of a group counts as its neighbour, since a new group will have none so near.

        Returns:
            The calibration.

        Raises:
            KernwerkError: If the shapes do not match, a value is infinite, or an output has no residual.
        """
        sizes = _matrix("residuals", residuals, None, None, gaps=True).to("cpu", torch.float64).abs()
        if not sizes.shape[1] or sizes.isnan().all(0).any():
            raise KernwerkError("An output has no held-out residual to calibrate on. Hold out more rows.")
        rows, sizes = subsample(sizes)
        by_distance = None
        if inputs is not None:
            inputs = _matrix("inputs", inputs, len(residuals), None)
            training = inputs if training_inputs is None else training_inputs
            training = _matrix("training_inputs", training, None, inputs.shape[1])
            if groups is not None:
                groups = _matrix("groups", torch.as_tensor(groups)[:, None], len(training), 1)[:, 0].cpu()
            if training.numel():
                neighbours, distances = Neighbours.of(training, inputs[rows], groups)
                scale = _DistanceScale.of(distances, sizes)
                if groups is not None:
                    scale = replace(scale, nearest=scale.typical)
                by_distance, sizes = (neighbours, scale), sizes / scale(distances)
        return cls._of_scores(sizes, by_distance)

    @classmethod
    def _of_scores(cls, sizes: Tensor, by_distance: tuple[Neighbours, _DistanceScale] | None) -> Self:
        counts = (~sizes.isnan()).sum(0)
        descending = sizes.nan_to_num().sort(0, descending=True).values
        return cls(descending[_RANKS[counts.max() >= _RANKS] - 1], counts, by_distance)

    def _renewed(self, residuals: Tensor, inputs: Tensor | None) -> Self:
        """With the same dependence on the distance, which a few new rows could not estimate."""
        rows, sizes = subsample(residuals.abs())
        if self._by_distance is not None and inputs is not None:
            neighbours, scale = self._by_distance
            sizes = sizes / scale(neighbours.distances(inputs[rows]))
        return self._of_scores(sizes, self._by_distance)

    def _has_rows_for(self, level: float) -> bool:
        return bool((int(self._counts.min()) + 1) * (1 - level) + _RANK_ATOL >= 1)

    def sets(self, probabilities: Tensor, level: float = 0.9) -> Tensor:
        """Compute a classifier's prediction sets, if this was calibrated on 1 − the true class's probability.

        Args:
            probabilities: (n, classes).
            level: The fraction of the rows whose set should hold their class.

        Returns:
            (n, classes), true for the classes that are probable enough, and always for the most probable.
        """
        limit = self.bounds(probabilities.new_zeros(1, 1, dtype=torch.float64), None, level)[1]
        return (1 - probabilities.double() <= limit) | (probabilities == probabilities.amax(1, keepdim=True))

    def bounds(self, predictions: Tensor, inputs: Tensor | None, level: float = 0.9) -> tuple[Tensor, Tensor]:
        """Compute an interval around each prediction. It does not depend on the other rows.

        A level needs at least level / (1 − level) residuals, such as 9 for 0.9. With fewer, this warns, and
        extrapolates from the largest score as if the tail were exponential.

        Args:
            predictions: (n, outputs), in the units of the residuals.
            inputs: The rows' standardised inputs, (n, d). Ignored if the calibration was made without inputs.
            level: The fraction of the targets that the intervals should cover, between 0 and 1.

        Returns:
            The lower and the upper bounds, both (n, outputs), on the device of `predictions`.

        Raises:
            KernwerkError: If the level or a shape is wrong, or a value is not finite.
        """
        check_level("level", level)
        predictions = _matrix("predictions", predictions, None, len(self._counts))
        radius = self._quantiles(float(level))
        if self._by_distance is not None:
            neighbours, scale = self._by_distance
            if inputs is None:
                raise KernwerkError("These intervals depend on the inputs. Pass the rows' inputs too.")
            inputs = _matrix("inputs", inputs, len(predictions), neighbours.columns)
            radius = radius * scale(neighbours.distances(inputs))
        radius = radius.to(predictions.device, torch.promote_types(predictions.dtype, torch.float32))
        lower, upper = predictions - radius, predictions + radius
        if not (lower.isfinite().all() and upper.isfinite().all()):
            raise KernwerkError("An interval is infinitely wide. Check the rows for extreme values.")
        return lower, upper

    def state_dict(self) -> dict[str, Any]:
        """Convert to tensors and primitives, for a checkpoint.

        Returns:
            At most 0.6 MB and 4 kB for each output. It includes up to 1,024 transformed training rows.
        """
        state: dict[str, Any] = {"scores": self._scores, "counts": self._counts}
        if self._by_distance is not None:
            neighbours, scale = self._by_distance
            state |= {"neighbours": asdict(neighbours), "scale": asdict(scale)}
        return state

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Self:
        """Rebuild a calibration.

        Args:
            state: What `state_dict` returned.

        Returns:
            The calibration.
        """
        by_distance = None
        if "neighbours" in state:
            by_distance = Neighbours(**state["neighbours"]), _DistanceScale(**state["scale"])
        return cls(state["scores"], state["counts"], by_distance)

    def _quantiles(self, level: float) -> Tensor:
        counts = self._counts.double()
        ranks = ((counts + 1) * (1 - level) + _RANK_ATOL).floor().minimum(counts).long()
        # A rank that was not kept takes the next larger score.
        kept = torch.searchsorted(_RANKS, ranks.clamp_min(1), right=True) - 1
        quantiles = self._scores.gather(0, kept[None])[0]
        if ranks.min() > 0:
            return quantiles
        fewest, needed = int(counts.min()), math.ceil((1 - _RANK_ATOL) / (1 - level)) - 1
        advice = "Lower the level" + ", or hold out more rows" * (needed <= MAX_RESIDUALS)
        message = (
            f"{100 * level:.10g}% intervals need {needed:,} held-out rows, and these were calibrated on "
            f"{fewest:,}. They are extrapolated, and may cover as little as "
            f"{math.floor(100 * fewest / (fewest + 1))}%. {advice}."
        )
        warnings.warn(message, KernwerkWarning, stacklevel=3)
        return torch.where(ranks > 0, quantiles, quantiles * -math.log1p(-level) / counts.log1p())


def set_calibration(probabilities: Tensor, labels: Tensor) -> IntervalCalibration:
    return IntervalCalibration.of(1 - probabilities.double().gather(1, labels[:, None]))


def check_level(name: str, level: Any) -> None:
    check_number(name, level, lambda value: 0 < value < 1, "between 0 and 1, such as 0.9")


def subsample(values: Tensor) -> tuple[Tensor, Tensor]:
    """Random rows, and their (rows, outputs) values with NaN beyond `MAX_RESIDUALS` for each output."""
    if len(values) <= MAX_RESIDUALS:
        return torch.arange(len(values)), values
    order = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
    known = ~values.isnan()[order]
    known &= known.cumsum(0, dtype=torch.int32) <= MAX_RESIDUALS
    used = known.any(1)
    return order[used], values[order[used]].masked_fill(~known[used], torch.nan)


def _matrix(name: str, values: Any, rows: int | None, columns: int | None, gaps: bool = False) -> Tensor:
    matrix = torch.as_tensor(values).detach()
    if matrix.ndim != 2 or rows not in (None, len(matrix)) or columns not in (None, matrix.shape[1]):
        expected = f"({'n' if rows is None else rows}, {'k' if columns is None else columns})"
        raise KernwerkError(f"{name} has shape {tuple(matrix.shape)}, but must have {expected}.")
    if matrix.isinf().any() or (not gaps and matrix.isnan().any()):
        raise KernwerkError(f"{name} holds {'NaN or ' * (not gaps)}infinity. Check for extreme values.")
    return matrix
