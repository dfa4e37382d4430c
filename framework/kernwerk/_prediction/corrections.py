"""What is added to a model's outputs: an offset, a trend in time, and a new site's correction."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from kernwerk._arrays import as_tensor, check_matrix, paired_tensors
from kernwerk._data.dependence import step_columns
from kernwerk._data.pilot import Pilot
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.kernel import Float64Module
from kernwerk._interfaces.loss import align
from kernwerk._prediction.centroids import centroids, rounded_range

# For `Trend`: the line up to each of these shares of the rows is tried on the rows up to the next.
_CUTS = (3 / 6, 4 / 6, 5 / 6, 1.0)
# The share of the rows before a cut that gives the level there.
_LAST_SHARE = 0.1
# Of the change that the trend forecasts, so much must come true for it to go on at all, and in full.
_MIN_REALISED, _FULLY_REALISED = 0.5, 0.8
_MIN_Z, _MIN_TREND_ROWS, _MAX_TREND_ROWS = 3.0, 12, 20_000

# For `Correction`: the prior variances of its three parts, over the noise's. For each, 0 has half the prior
# probability, and each further value half that of the one before.
_OFFSETS = (0.0, 0.1, 0.3, 1.0, 3.0, 10.0, 100.0, 1e4)
_SLOPES = (0.0, 0.1, 1.0, 10.0)
_SURFACES = (0.0, 0.3, 3.0, 30.0)
# Bounds the work and what a checkpoint stores.
_MAX_CENTROIDS, _RANDOM_LANDMARKS = 128, 384
# In the rows' standard deviations: wide enough for the random landmarks to surround the outermost rows.
_RANDOM_REACH = 1.3
# In robust standard deviations from their median: residuals beyond it are clipped, as by Huber's estimator.
_MAX_DEVIATION = 3.0
_TINY = 1e-300
# Of its trace, on the diagonal of the landmarks' Gram matrix: some hundred times its rounding error.
_JITTER = 1e-13


class Offset(Float64Module):
    """A constant that is added to predictions, for losses such as HSIC that ignore a constant error.

    Args:
        outputs: The number of outputs.

    Attributes:
        value: The offset, an (outputs,) float64 buffer. It is zero until it is fitted. Apple's MPS has no
            float64, so it stays on the CPU when the module is moved there.

    Examples:
        >>> offset = Offset().fit(torch.tensor([0.0, 1.0]), torch.tensor([5.0, 6.0]))
        >>> offset(torch.tensor([2.0]))
        tensor([7.])
    """

    value: Tensor

    def __init__(self, outputs: int = 1) -> None:
        super().__init__()
        self.register_buffer("value", torch.zeros(outputs, dtype=torch.float64))

    def forward(self, prediction: Tensor) -> Tensor:
        """Add the offset to (n, outputs) or (n,) predictions, in their shape and floating-point dtype."""
        if not isinstance(prediction, Tensor):  # A tensor skips this, so that the call can be compiled.
            (prediction,) = paired_tensors(prediction=prediction)
        self._check_width(prediction)
        dtype = prediction.dtype if prediction.is_floating_point() else torch.float64
        return prediction + self.value.to(dtype).to(prediction.device).reshape(prediction.shape[1:])

    def fit(self, prediction: Tensor, target: Tensor) -> Self:
        """Set the offset to the mean residual, and return it.

        Args:
            prediction: Predictions without the offset, (n, outputs) or (n,).
            target: The targets, in any form that `align` takes.
        """
        prediction, target = paired_tensors(prediction=prediction, target=target)
        prediction, target = align(prediction.detach().cpu(), target.detach().cpu())
        return self.match_mean(prediction, target.double().mean(0))

    def match_mean(self, prediction: Tensor, mean: float | Sequence[float] | Tensor) -> Self:
        """Set the offset so that these predictions get a known mean, and return it.

        Args:
            prediction: Predictions without the offset, (n, outputs) or (n,).
            mean: The wanted mean of each output.
        """
        (prediction,) = paired_tensors(prediction=prediction)
        self._check_width(prediction)
        wanted = as_tensor(mean, "mean").detach().cpu().double().reshape(-1)
        if len(wanted) != len(self.value):
            raise KernwerkError(f"Give a mean for each of the {len(self.value)} outputs, not {len(wanted)}.")
        value = wanted - prediction.detach().cpu().double().mean(0).reshape(-1)
        if not value.isfinite().all():
            raise KernwerkError("The offset is not finite. Check the predictions and targets for NaN.")
        self.value.copy_(value)
        return self

    def _check_width(self, prediction: Tensor) -> None:
        width = prediction.shape[1:].numel()
        if width != len(self.value):
            raise KernwerkError(f"These predictions have {width} outputs. Use Offset(outputs={width}).")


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
                is then tried as the time. If its trend has levelled off, so does the model. If it never had
                one, or still bends, it is left to the model.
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
        found, held = {}, set(dates)
        for k in times:
            found[k], has_levelled_off = _validated_slopes(pilot, x[:, k], y)
            if has_levelled_off:
                held.add(k)
        best = max(times, key=lambda k: (found[k] * x[:, k].std()).square().sum())
        slopes = y.new_zeros(x.shape[1], y.shape[1])
        slopes[best] = found[best]
        if found[best].any():
            held.add(best)
        if not held:
            return None
        bounds = y.new_tensor([[-torch.inf], [torch.inf]]).repeat(1, x.shape[1])
        bounds[:, list(held)] = limits[:, [times.index(k) for k in held]]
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


def _validated_slopes(others: Pilot | None, t: Tensor, y: Tensor) -> tuple[Tensor, bool]:
    """(outputs,), with 0 where a trend is not clear or did not hold up; and whether a clear one has ended."""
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
    is_clear = slope.abs() > _MIN_Z * standard_error
    continues = is_clear & (realised > _MIN_REALISED) & is_recent
    slopes = (slope * realised.where(realised < _FULLY_REALISED, 1)).where(continues, 0)

    latest = slice(round(_CUTS[-2] * len(t)), None)
    is_flat = _fit_line(t[latest], u[latest])[0].abs() < _MIN_REALISED * slope.abs()
    return slopes, bool((is_clear & is_flat & ~continues).any())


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


def _as_floats(inputs: Any) -> Tensor:
    (inputs,) = paired_tensors(inputs=inputs)
    return inputs if inputs.is_floating_point() else inputs.double()


class Correction(nn.Module):
    """An additive correction of a regression, learned from its residuals on a few labelled rows.

    It is a Gaussian process with three parts: a constant offset, a slope on the prediction, and a linear plus
    a Gaussian kernel on the inputs. Their sizes are averaged over by their marginal likelihood, for each
    output apart. So a few rows correct only a clear offset, and more rows correct more. Beyond the labelled
    rows' range it stays constant.

    Make one with `of`. Call it with the (n, outputs) predictions and the (n, d) inputs, for what to add.

    Args:
        state: The `state_dict` of a fitted correction.

    Attributes:
        offset: (outputs,), the constant part.

    Examples:
        >>> predictions = torch.arange(10.0)[:, None]
        >>> correction, _ = Correction.of(predictions, 3 + 0.01 * (-1) ** predictions)
        >>> correction(predictions[:1]).round(decimals=2)
        tensor([[3.]], dtype=torch.float64)
    """

    offset: Tensor
    slope: Tensor
    #: The labelled rows' mean prediction and mean input, and their inputs' root mean square distance from it.
    pivot: Tensor
    centre: Tensor
    radius: Tensor
    landmarks: Tensor
    coefficients: Tensor
    #: (2, outputs) and (2, d): the least and the greatest labelled prediction, and transformed input.
    prediction_range: Tensor
    input_range: Tensor

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__()
        for name, value in state.items():
            self.register_buffer(name, value)

    @classmethod
    def of(cls, predictions: Tensor, residuals: Tensor, inputs: Tensor | None = None) -> tuple[Self, Tensor]:
        """Fit to labelled rows.

        Args:
            predictions: (n, outputs), in standard deviations of the targets.
            residuals: The targets less the predictions, (n, outputs), with NaN where a target is missing.
            inputs: The rows' standardised inputs, (n, d). With None, only offset and slope are corrected.

        Returns:
            The correction, and each row's (n, outputs) residual under a correction from the other rows.

        Raises:
            KernwerkError: If the shapes differ, or an output has fewer than 3 residuals.
        """
        predictions, residuals, inputs = paired_tensors(
            predictions=predictions, residuals=residuals, inputs=inputs
        )
        predictions, residuals = (each.detach().to("cpu", torch.float64) for each in (predictions, residuals))
        x = (predictions[:, :0] if inputs is None else inputs.detach().to(predictions)).asinh()
        if residuals.ndim != 2 or residuals.shape != predictions.shape or len(x) != len(residuals):
            raise KernwerkError("Give predictions and residuals of (n, outputs), and inputs of (n, d).")
        fewest = int((~residuals.isnan()).sum(0).min())
        if fewest < 3:
            raise KernwerkError(f"A target has {fewest} labelled rows, but adapting needs 3. Label more.")
        centre = x.mean(0)
        radius = (x - centre).square().sum(1).mean().sqrt()
        radius = radius.where(radius > 1e-9, 1)
        x = (x - centre) / radius
        landmarks = _landmarks(x)
        gram = _kernel(landmarks, landmarks)
        gram.diagonal().add_(_JITTER * gram.trace().clamp_min(1))
        root = torch.linalg.cholesky(gram).T
        features = torch.linalg.solve_triangular(root, _kernel(x, landmarks), upper=True, left=False)
        mean, pivot = features.mean(0), predictions.mean(0)
        lines, weights = pivot.new_zeros(len(pivot), 2), pivot.new_zeros(len(landmarks), len(pivot))
        held_out, clipped = torch.full_like(residuals, torch.nan), _clip_outliers(residuals)
        for j, known in enumerate(~residuals.isnan().T):
            columns = torch.stack([x.new_ones(len(x)), predictions[:, j] - pivot[j]], 1)
            lines[j], weights[:, j], held_out[known, j] = _posterior_mean(
                columns[known], (features - mean)[known], clipped[known, j]
            )
        state = {
            "offset": lines[:, 0] - mean @ weights,
            "slope": lines[:, 1].clone(),
            "pivot": pivot,
            "centre": centre,
            "radius": radius,
            "landmarks": landmarks,
            "prediction_range": torch.stack(predictions.aminmax(dim=0)),
            "input_range": rounded_range(x),
            "coefficients": torch.linalg.solve_triangular(root, weights, upper=True),
        }
        return cls(state), held_out + residuals - clipped

    def forward(self, predictions: Tensor, inputs: Tensor | None = None) -> Tensor:
        """Compute what to add, in float64. `inputs` is ignored if the correction was fitted without any."""
        predictions, inputs = paired_tensors(predictions=predictions, inputs=inputs)
        predictions = predictions.to(self.pivot).clamp(*self.prediction_range)
        added = self.offset + self.slope * (predictions - self.pivot)
        if not self.centre.numel():
            return added
        if inputs is None:
            raise KernwerkError("This correction depends on the inputs. Pass the rows' inputs too.")
        x = (inputs.to(self.centre).asinh() - self.centre) / self.radius
        return added + _kernel(x.clamp(*self.input_range), self.landmarks) @ self.coefficients


def _posterior_mean(columns: Tensor, features: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The coefficients of the (n, 2) columns and of the features, and the leave-one-out residuals.

    The covariance is σ²(I + c·ΦΦᵀ + U·diag(a, b)·Uᵀ), and σ has Jeffreys' prior. One decomposition of Φ
    serves all c, and Woodbury's identity all a and b.
    """
    # Φ along its principal axes, from the smaller Gram matrix, which takes under half the time of an SVD.
    is_wide = len(features) < features.shape[1]
    sizes, axes = torch.linalg.eigh(features @ features.T if is_wide else features.T @ features)
    sizes = sizes.clamp_min(0)
    left = axes * sizes.sqrt() if is_wide else features @ axes
    pairs = torch.cartesian_prod(y.new_tensor(_OFFSETS), y.new_tensor(_SLOPES))
    roots, priors = pairs.sqrt()[:, None], (_log_prior(_OFFSETS)[:, None] + _log_prior(_SLOPES)).flatten()
    # The first axis is that of c, and the second that of the pairs (a, b).
    surfaces, both = y.new_tensor(_SURFACES)[:, None, None], torch.cat([columns, y[:, None]], 1)
    signals = surfaces * sizes
    shrinkage = surfaces / (1 + signals)
    solved = (both - left @ (shrinkage.mT * (left.T @ both)))[:, None]
    scaled = solved[..., :2] * roots
    core = torch.eye(2).to(y) + (columns * roots).mT @ scaled
    spread = scaled @ torch.linalg.inv(core)
    duals = solved[..., 2] - (spread @ (scaled.mT @ y)[..., None])[..., 0]
    diagonal = 1 - shrinkage @ left.square().T - (spread * scaled).sum(3)
    log_weights = priors + _log_prior(_SURFACES)[:, None] - (signals.log1p().sum(2) + core.logdet()) / 2
    parts = duals, diagonal, log_weights, surfaces * duals, pairs.expand(len(surfaces), -1, -1)
    duals, diagonal, log_weights, scaled_duals, variances = (each.flatten(0, 1) for each in parts)
    squares, diagonal = duals @ y, diagonal.clamp_min(1e-12)
    weights = (log_weights - len(y) / 2 * squares.clamp_min(_TINY).log()).softmax(0)
    # The same without each row, so that a row has no say in the weights that predict it.
    others = (squares[:, None] - duals.square() / diagonal).clamp_min(_TINY)
    without = (log_weights[:, None] - diagonal.log() / 2 - (len(y) - 1) / 2 * others.log()).softmax(0)
    return (
        weights @ (variances * (duals @ columns)),
        weights @ scaled_duals @ features,
        (without * duals / diagonal).sum(0),
    )


def _log_prior(variances: tuple[float, ...]) -> Tensor:
    halvings = 0.5 ** torch.arange(len(variances) - 1, dtype=torch.float64)
    return torch.cat([halvings[:1], halvings / halvings.sum()]).log()


def _landmarks(x: Tensor) -> Tensor:
    """Centroids, and never a row. They span few directions, so random points among the rows join them."""
    if not x.shape[1]:
        return x[:1]
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(_RANDOM_LANDMARKS, x.shape[1], generator=generator, dtype=x.dtype)
    return torch.cat([centroids(x, _MAX_CENTROIDS), _RANDOM_REACH * normal * x.square().mean(0).sqrt()])


def _clip_outliers(residuals: Tensor) -> Tensor:
    median = residuals.nanquantile(0.5, 0)
    # The normal distribution's three-quarter quantile of the absolute value is 1.15.
    limit = _MAX_DEVIATION * (residuals - median).abs().nanquantile(0.75, 0) / 1.15
    return residuals.clamp(median - limit, median + limit).where(limit > 0, residuals)


def _kernel(x: Tensor, z: Tensor) -> Tensor:
    """It is part of the checkpoint format. Without columns it is 0."""
    if not x.shape[1]:
        return x @ z.T
    exponents = (x.square().sum(1, keepdim=True) + z.square().sum(1)).addmm_(x, z.T, beta=-0.5)
    return torch.addmm(exponents.exp_(), x, z.T, beta=0.5, alpha=0.5)
