"""From a classifier's scores to probabilities.

Under HSIC or the squared error, scores approach the probabilities themselves; under cross-entropy, their
logarithms. So the logits are a·s + b·log s + shift. With a, b ≥ 0 and no shift, the best class stays first.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

# Scores near or below 0 are clamped to this before the logarithm. A round guess.
_MIN_SCORE = 0.02
# Any small positive a keeps the logits strictly increasing in the score, also below the clamp.
_MIN_SLOPE = 1e-3
# A round limit on the cost. It is ample for two slopes and a shift for each class.
_MAX_SAMPLES = 20_000


@dataclass(frozen=True)
class Calibration:
    slopes: Tensor
    shift: Tensor

    @classmethod
    def of(cls, scores: Tensor, labels: Tensor, allow_shift: bool) -> "Calibration":
        """Fit by maximum likelihood. Per-class shifts are kept only if they improve the BIC."""
        step = math.ceil(len(labels) / _MAX_SAMPLES)
        scores, labels = scores[::step].double(), labels[::step]
        plain, loss = _fit(scores, labels, shifted=False)
        if not allow_shift:
            return plain
        shifted, shifted_loss = _fit(scores, labels, shifted=True)
        return shifted if 2 * (loss - shifted_loss) > (scores.shape[1] - 1) * math.log(len(labels)) else plain

    def logits(self, scores: Tensor) -> Tensor:
        return self.slopes[0] * scores + self.slopes[1] * scores.clamp_min(_MIN_SCORE).log() + self.shift


def _fit(scores: Tensor, labels: Tensor, shifted: bool) -> tuple[Calibration, float]:
    from scipy.optimize import minimize

    n, classes = scores.shape
    # Platt's soft targets keep the slopes finite when every sample is classified correctly.
    targets = (torch.nn.functional.one_hot(labels, classes) * n + 1 / classes) / (n + 1)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            values = torch.tensor(point, requires_grad=True)
            logits = Calibration(values[:2], values[2:]).logits(scores)
            loss = -(targets * logits.log_softmax(1)).sum()
            return loss.item(), torch.autograd.grad(loss, values)[0].numpy()

    bounds = [(_MIN_SLOPE, None), (0, None), *[(None, None) if shifted else (0, 0)] * classes]
    found = minimize(loss_and_gradient, np.r_[1.0, np.zeros(classes + 1)], jac=True, bounds=bounds)
    return Calibration(torch.tensor(found.x[:2]), torch.tensor(found.x[2:])), float(found.fun)
