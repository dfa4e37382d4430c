"""What a model does beyond the training period: it goes on with a trend that held up, or it levels off."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from kernwerk._arrays import paired_tensors
from kernwerk._data.dependence import step_columns
from kernwerk._data.pilot import Pilot, check_matrix
from kernwerk._prediction.centroids import rounded_range

# The trend up to each of these shares of the rows is tried on the rows up to the next.
_CUTS = (3 / 6, 4 / 6, 5 / 6, 1.0)
# The share of the rows before a cut that gives the level there.
_LAST_SHARE = 0.1
# Of the change that the trend forecasts, so much must come true for it to go on at all, and in full.
_MIN_REALISED, _FULLY_REALISED = 0.5, 0.8
_MIN_Z, _MIN_TREND_ROWS, _MAX_TREND_ROWS = 3.0, 12, 20_000


class Trend(nn.Module):
    """Holds the time at the edge of the training period, and adds a straight line for the time beyond it.

    Kernels and trees fall back to a constant outside their data, and a network goes on in any direction.
    A model that has no linear terms of its own may also mistake the trend for a season. It is then fitted to
    the targets less `inside`, which is added back.

    Make one with `of`. Call it with a function of (n, d) inputs, and the inputs.

    Args:
        state: The `state_dict` of a fitted one.

    Attributes:
        slopes: (d, outputs), each output's change with each input, beyond the period.
    """

    #: (2, d): the least and the greatest value of each time, and ∓∞ for the other inputs.
    limits: Tensor
    slopes: Tensor
    #: (d, outputs) and (d,): the slopes that are taken out of the targets, and where they give 0.
    removed: Tensor
    centre: Tensor

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        super().__init__()
        for name, value in state.items():
            self.register_buffer(name, value)

    @classmethod
    def of(
        cls,
        inputs: Tensor,
        targets: Tensor,
        dates: Sequence[int],
        raw: Tensor | None = None,
        remove: bool = False,
    ) -> Self | None:
        """Keep the part of a linear trend that held-out later rows bear out.

        Args:
            inputs: The training rows, (n, d), as the model sees them.
            targets: (n, outputs), likewise, with NaN where one is missing.
            dates: The inputs that hold dates. Without a trend, the model levels off along them.
            raw: The inputs in their own units. Without dates, a column that counts whole steps down the rows
                is then tried as the time. If it has no trend, it is left to the model.
            remove: Whether the model will be fitted to the targets less the trend.

        Returns:
            The trend, or None if it would change nothing or the rows are too few to test it.
        """
        inputs, targets, raw = paired_tensors(inputs=inputs, targets=targets, raw=raw)
        times = [*dates] or ([] if raw is None else step_columns(raw.cpu()))
        if not times or len(inputs) < _MIN_TREND_ROWS:
            return None
        inputs = check_matrix("inputs", inputs)
        targets = check_matrix("targets", targets, rows=len(inputs), allow_nan=True)
        limits = rounded_range(inputs[:, times].double().cpu())
        x, y = (each[:: -(-len(inputs) // _MAX_TREND_ROWS)].double().cpu() for each in (inputs, targets))
        others = x[:, [k for k in range(x.shape[1]) if k not in times]]
        pilot = Pilot.fit(others) if others.shape[1] else None
        found = {k: _validated_slopes(pilot, x[:, k], y) for k in times}
        best = max(times, key=lambda k: (found[k] * x[:, k].std()).square().sum())
        slopes = y.new_zeros(x.shape[1], y.shape[1])
        slopes[best] = found[best]
        held = [*dates, best] if found[best].any() else list(dates)
        if not held:
            return None
        bounds = y.new_tensor([[-torch.inf], [torch.inf]]).repeat(1, x.shape[1])
        bounds[:, held] = limits[:, [times.index(k) for k in held]]
        return cls({"limits": bounds, "slopes": slopes, "removed": slopes * remove, "centre": x.mean(0)})

    def inside(self, inputs: Tensor) -> Tensor:
        """Compute the (n, outputs) part of the targets that is taken out before the model is fitted."""
        inputs = _as_floats(inputs)
        return ((inputs.double() - self.centre) @ self.removed).to(inputs.dtype)

    def forward(self, model: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        inputs = _as_floats(inputs)
        inside = inputs.clamp(*self.limits.to(inputs))
        outputs = model(inside)
        return outputs + self.inside(inside) + ((inputs - inside).double() @ self.slopes).to(outputs)


def _as_floats(inputs: Any) -> Tensor:
    (inputs,) = paired_tensors(inputs=inputs)
    return inputs if inputs.is_floating_point() else inputs.double()


def _validated_slopes(others: Pilot | None, t: Tensor, y: Tensor) -> Tensor:
    """(outputs,), with 0 where a trend is not clear or did not hold up."""
    # By Frisch and Waugh, the slope among these residuals is that of a fit with all inputs.
    t_rest, y_rest = (
        each - each.nanmean(0) if others is None else others.residuals(each) for each in (t[:, None], y)
    )
    slope, standard_error = _fit_line(t_rest, y_rest)
    # The targets less what the other inputs explain, in time order.
    partial_residuals = y_rest + slope * (t[:, None] - t_rest)
    t, order = t.sort()
    u, t = partial_residuals[order], t[:, None]

    agreement, size = _backtest(t, u)
    realised = agreement.sum(0) / size.sum(0)
    # A curve that has just turned flat must not go on for its past.
    noise = (u - slope * t - (u - slope * t).nanmean(0)).diff(dim=0).square().nanmean(0).sqrt()
    is_recent = agreement[-1] + 2 * noise * size[-1].sqrt() > _MIN_REALISED * size[-1]
    continues = (slope.abs() > _MIN_Z * standard_error) & (realised > _MIN_REALISED) & is_recent
    return (slope * realised.where(realised < _FULLY_REALISED, 1)).where(continues, 0)


def _backtest(t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """(cuts, outputs): the sums of forecast · observed and of forecast², for the changes after each cut."""
    agreement, size = [], []
    for cut, end in pairwise(round(share * len(t)) for share in _CUTS):
        last = slice(cut - max(round(_LAST_SHARE * cut), 3), cut)
        forecast = _fit_line(t[:cut], y[:cut])[0] * (t[cut:end] - t[last].mean())
        observed = y[cut:end] - y[last].nanmean(0)
        agreement.append((forecast * observed).nansum(0))
        size.append(forecast.square().masked_fill(observed.isnan(), 0).nansum(0))
    return torch.stack(agreement), torch.stack(size)


def _fit_line(t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The (outputs,) slopes of y on the (n, 1) times, and their standard errors."""
    t = t + 0 * y  # NaN where the target is.
    t, y = t - t.nanmean(0), y - y.nanmean(0)
    squares = t.square().nansum(0).clamp_min(1e-300)
    slope = (t * y).nansum(0) / squares
    return slope, ((y - slope * t).square().nanmean(0) / squares).sqrt()
