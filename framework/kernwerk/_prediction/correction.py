"""What a few labelled rows from a new site say of a regression's errors there."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from kernwerk._arrays import paired_tensors
from kernwerk._errors import KernwerkError
from kernwerk._prediction.centroids import centroids, rounded_range

# The prior variances of the three parts, over the noise's. For each, 0 has half the prior probability,
# and each further value half that of the one before.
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
        values, vectors = torch.linalg.eigh(_kernel(landmarks, landmarks))
        projection = vectors * torch.where(values > 1e-13 * values[-1], values.rsqrt(), 0)
        features, pivot = _kernel(x, landmarks) @ projection, predictions.mean(0)
        mean = features.mean(0)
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
            "coefficients": projection @ weights,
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
    inner = x @ z.T
    distances = x.square().sum(1, keepdim=True) + z.square().sum(1) - 2 * inner
    return (inner + (-distances / 2).exp()) / 2 if x.shape[1] else inner


def _log_prior(variances: tuple[float, ...]) -> Tensor:
    halvings = 0.5 ** torch.arange(len(variances) - 1, dtype=torch.float64)
    return torch.cat([halvings[:1], halvings / halvings.sum()]).log()


def _posterior_mean(columns: Tensor, features: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The coefficients of the (n, 2) columns and of the features, and the leave-one-out residuals.

    The covariance is σ²(I + c·ΦΦᵀ + U·diag(a, b)·Uᵀ), and σ has Jeffreys' prior. One decomposition of Φ
    serves all c, and Woodbury's identity all a and b.
    """
    left, values, _ = torch.linalg.svd(features, full_matrices=False)
    pairs = torch.cartesian_prod(y.new_tensor(_OFFSETS), y.new_tensor(_SLOPES))
    roots, priors = pairs.sqrt()[:, None], (_log_prior(_OFFSETS)[:, None] + _log_prior(_SLOPES)).flatten()
    parts = []
    for surface, prior in zip(_SURFACES, _log_prior(_SURFACES), strict=True):
        shrinkage = 1 - 1 / (1 + surface * values.square())
        both = torch.cat([columns, y[:, None]], 1)
        solved = both - left @ (shrinkage[:, None] * (left.T @ both))
        scaled = solved[:, :2] * roots
        core = torch.eye(2).to(y) + (columns * roots).mT @ scaled
        spread = scaled @ torch.linalg.inv(core)
        duals = solved[:, 2] - (spread @ (scaled.mT @ y)[..., None])[..., 0]
        diagonal = 1 - left.square() @ shrinkage - (spread * scaled).sum(2)
        log_determinant = (surface * values.square()).log1p().sum() + core.logdet()
        parts.append((duals, diagonal, priors + prior - log_determinant / 2, surface * duals, pairs))
    duals, diagonal, log_weights, scaled_duals, variances = map(torch.cat, zip(*parts, strict=True))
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
