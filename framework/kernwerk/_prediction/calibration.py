"""From a classifier's scores to probabilities.

Under HSIC or the squared error, scores approach the probabilities themselves; under cross-entropy, their
logarithms. So the logits are a·s + b·log s + shift. With a, b ≥ 0 and no shift, the best class stays first.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kernwerk._arrays import as_labels, as_tensor, check_matrix, pair_rows, paired_tensors
from kernwerk._errors import KernwerkError
from kernwerk._prediction.centroids import synthesise_points

# Scores near or below 0 are clamped to this before the logarithm. Heuristic.
_MIN_SCORE = 0.02
# Any small positive a keeps the logits strictly increasing in the score, also below the clamp.
_MIN_SLOPE = 1e-3
# Bounds the cost, and is ample for two slopes and a shift for each class.
_MAX_SAMPLES = 20_000
# A mean probability over this many random rows has a standard error below 0.01.
_MAX_SUMMARISED_ROWS = 10_240
# Shares that were rounded to two digits need not add up to 1.
_SHARES_ATOL = 0.02
# The prior standard deviations of a new site's shifts. Together they are as likely as no shift.
_SHIFT_WIDTHS = (0.5, 1.5, 4.0)


@dataclass(frozen=True)
class Calibration:
    """Turns a classifier's scores into probabilities: the softmax of a·s + b·log s + shift.

    Attributes:
        slopes: (2,), a and b. Neither is negative, so without a shift the best class stays first.
        shift: (classes,).
    """

    slopes: Tensor
    shift: Tensor

    def __post_init__(self) -> None:
        vars(self).update(slopes=as_tensor(self.slopes, "slopes"), shift=as_tensor(self.shift, "shift"))

    @classmethod
    def of(cls, scores: Tensor, labels: Tensor, allow_shift: bool) -> "Calibration":
        """Fit by maximum likelihood.

        Args:
            scores: (n, classes), of held-out rows.
            labels: (n,), their classes, from 0 up.
            allow_shift: Whether each class may get a shift. Those are kept only if they improve the BIC.
        """
        scores, labels = _labelled_scores(scores, labels)
        step = math.ceil(len(labels) / _MAX_SAMPLES)
        scores, labels = scores[::step], labels[::step]
        plain, loss = _fit_likelihood(scores, labels, shifted=False)
        if not allow_shift:
            return plain
        shifted, shifted_loss = _fit_likelihood(scores, labels, shifted=True)
        return shifted if 2 * (loss - shifted_loss) > (scores.shape[1] - 1) * math.log(len(labels)) else plain

    def logits(self, scores: Tensor) -> Tensor:
        """Compute the logarithms of the (n, classes) probabilities, up to a constant for each row."""
        (scores,) = paired_tensors(scores=scores)
        slopes, shift = self.slopes, self.shift
        if scores.device != shift.device:  # Not always, since an exported program would keep the device.
            slopes, shift = slopes.to(scores.device), shift.to(scores.device)
        return slopes[0] * scores + slopes[1] * self._link(scores) + shift

    @staticmethod
    def _link(scores: Tensor) -> Tensor:
        """The logits of scores that are probabilities."""
        return scores.clamp_min(_MIN_SCORE).log()

    def probabilities(self, scores: Tensor) -> Tensor:
        """Compute the (n, classes) probabilities."""
        return self.logits(scores).softmax(1)

    def adapted(self, scores: Tensor, labels: Tensor) -> "Calibration":
        """Make a new calibration, shifted towards a few labelled rows as far as they give evidence for it.

        The shifts have a normal prior, whose width is averaged over by Laplace's approximation.

        Args:
            scores: (n, classes).
            labels: (n,), their classes, from 0 up.
        """
        scores, labels = _labelled_scores(scores, labels)
        logits = self.logits(scores)
        evidence = [logits.log_softmax(1).gather(1, labels[:, None]).sum() + math.log(len(_SHIFT_WIDTHS))]
        shifts = [torch.zeros_like(self.shift)]
        for width in _SHIFT_WIDTHS:
            shift, log_posterior, precision = _posterior_mode(logits, labels, width)
            evidence.append(log_posterior - (precision * width**2).logdet() / 2)
            shifts.append(shift)
        return Calibration(self.slopes, self.shift + torch.stack(evidence).softmax(0) @ torch.stack(shifts))

    def with_shares(self, scores: Tensor, shares: Tensor) -> "Calibration":
        """Make a new calibration, shifted so that the classes get given shares.

        Args:
            scores: (n, classes).
            shares: (classes,), the mean probabilities that these rows are to have.
        """
        from scipy.optimize import minimize

        (scores,) = paired_tensors(scores=scores)
        scores = check_matrix("scores", scores, columns=len(self.shift)).cpu()
        shares = as_tensor(shares, "shares").detach().to("cpu", torch.float64)
        if shares.shape != self.shift.shape:
            raise KernwerkError(f"Give a share for each of the {len(self.shift)} classes.")
        if not ((shares >= 0).all() and abs(shares.sum() - 1) <= _SHARES_ATOL):
            raise KernwerkError(
                f"The classes' shares are {shares.tolist()}. Give fractions that add up to 1."
            )
        if not len(scores):
            raise KernwerkError("There are no rows. Give some, or leave the argument out.")
        logits, shares = self.logits(scores), shares / shares.sum()

        def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
            """A convex function, whose gradient is the error in the shares."""
            shift = torch.tensor(point)
            loss = (logits + shift).logsumexp(1).mean() - shares @ shift
            return loss.item(), ((logits + shift).softmax(1).mean(0) - shares).numpy()

        until_stalled = {"ftol": 0, "gtol": 1e-10, "maxls": 100}
        start = np.zeros(len(shares))
        found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=until_stalled)
        return Calibration(self.slopes, self.shift + torch.tensor(found.x))


class LabelCalibration(Calibration):
    """For several labels a sample: each one's probability is the sigmoid of a·s + b·logit s + shift."""

    @classmethod
    def of(cls, scores: Tensor, labels: Tensor, allow_shift: bool) -> "LabelCalibration":
        """Both are (n, labels). The labels share one shift, unless their own improve the BIC."""
        step = math.ceil(len(labels) / _MAX_SAMPLES)
        scores, labels = (each[::step].to("cpu", torch.float64) for each in (scores, labels))
        is_known, (n, count) = ~labels.isnan(), labels.shape
        targets = (labels.nan_to_num() * n + 0.5) / (n + 1)  # As for classes, after Platt.
        are_picked = bool(((scores == 0) | (scores == 1)).all())  # They are labels, and must stay those.

        def fit(shifts: int) -> tuple[LabelCalibration, float]:
            def loss(values: Tensor) -> Tensor:
                logits = cls(values[:2], values[2:]).logits(scores)
                return ((functional.softplus(logits) - targets * logits) * is_known).sum()

            values, least = _minimise(loss, [(0, 0) if are_picked else (None, None)] * shifts)
            return cls(values[:2], values[2:].expand(count).clone()), least

        shared, least = fit(1)
        if not allow_shift or count == 1:
            return shared
        own, own_least = fit(count)
        return own if 2 * (least - own_least) > (count - 1) * math.log(n) else shared

    def probabilities(self, scores: Tensor) -> Tensor:
        return self.logits(scores).sigmoid()

    @staticmethod
    def _link(scores: Tensor) -> Tensor:
        shares = scores.clamp(_MIN_SCORE, 1 - _MIN_SCORE)
        return (shares / (1 - shares)).log()


def _labelled_scores(scores: Any, labels: Any) -> tuple[Tensor, Tensor]:
    """A user's (n, classes) scores in float64 and (n,) classes, both on the CPU."""
    scores, labels = pair_rows(scores=scores, labels=labels)
    (scores,) = paired_tensors(scores=scores)
    scores = check_matrix("scores", scores).to("cpu", torch.float64)
    labels = as_labels(labels, "labels", len(scores)).cpu()
    if not len(labels) or labels.min() < 0 or labels.max() >= scores.shape[1]:
        raise KernwerkError(f"Give one or more rows, each with a class from 0 to {scores.shape[1] - 1}.")
    return scores, labels


def _fit_likelihood(scores: Tensor, labels: Tensor, shifted: bool) -> tuple[Calibration, float]:
    """The calibration, with or without shifts, and its negative log likelihood."""
    n, classes = scores.shape
    # Platt's soft targets keep the slopes finite when every sample is classified correctly.
    targets = (functional.one_hot(labels, classes) * n + 1 / classes) / (n + 1)

    def loss(values: Tensor) -> Tensor:
        return -(targets * Calibration(values[:2], values[2:]).logits(scores).log_softmax(1)).sum()

    values, least = _minimise(loss, [(None, None) if shifted else (0, 0)] * classes)
    return Calibration(values[:2].clone(), values[2:].clone()), least


def _minimise(loss: Callable[[Tensor], Tensor], shift_bounds: list[Any]) -> tuple[Tensor, float]:
    """The two slopes and the shifts at which a loss is least, and that loss."""
    from scipy.optimize import minimize

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            value = loss(values := torch.tensor(point, requires_grad=True))
            return value.item(), torch.autograd.grad(value, values)[0].numpy()

    bounds = [(_MIN_SLOPE, None), (0, None), *shift_bounds]
    found = minimize(loss_and_gradient, np.r_[1.0, np.zeros(len(bounds) - 1)], jac=True, bounds=bounds)
    return torch.tensor(found.x), float(found.fun)


def _posterior_mode(logits: Tensor, labels: Tensor, width: float) -> tuple[Tensor, float, Tensor]:
    """The likeliest shifts, their log posterior up to a constant, and its negative Hessian."""
    from scipy.optimize import minimize

    counts = labels.bincount(minlength=logits.shape[1]).double()
    fitted = logits.gather(1, labels[:, None]).sum()

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        shift = torch.tensor(point)
        loss = (logits + shift).logsumexp(1).sum() - fitted - counts @ shift + shift @ shift / (2 * width**2)
        return loss.item(), ((logits + shift).softmax(1).sum(0) - counts + shift / width**2).numpy()

    found = minimize(loss_and_gradient, np.zeros(len(counts)), jac=True, method="L-BFGS-B")
    shares = (logits + torch.tensor(found.x)).softmax(1)
    return torch.tensor(found.x), -found.fun, (shares.sum(0) + width**-2).diag() - shares.T @ shares


def synthesise_outputs(outputs: Tensor) -> Tensor:
    """Made-up points that are distributed like a classifier's (n, classes) outputs, within each class.

    A row's own outputs could be turned into its inputs, and centroids are less confident than their rows.
    """
    highest, classes = outputs.max(1)
    order = highest.argsort(stable=True)
    order = order[classes[order].argsort(stable=True)]
    count = min(len(order), _MAX_SUMMARISED_ROWS)
    evenly = order[(2 * torch.arange(count) + 1) * len(order) // (2 * count)]
    return synthesise_points(outputs[evenly], classes[evenly]).to(outputs.dtype)
