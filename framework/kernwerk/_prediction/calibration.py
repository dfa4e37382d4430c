"""From a classifier's scores to probabilities.

Under HSIC or the squared error, scores approach the probabilities themselves; under cross-entropy, their
logarithms. So the logits are a·s + b·log s + shift. With a, b ≥ 0 and no shift, the best class stays first.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_LEAST_SCORE = 0.02
_LEAST_SLOPE = 1e-3
_MOST_ROWS = 20_000


@dataclass(frozen=True)
class Calibration:
    slopes: Tensor
    shift: Tensor

    @classmethod
    def of(cls, scores: Tensor, labels: Tensor, may_shift: bool) -> "Calibration":
        """By maximum likelihood. Each class gets a shift only if the data calls for that, by BIC."""
        step = math.ceil(len(labels) / _MOST_ROWS)
        scores, labels = scores[::step].double(), labels[::step]
        plain, loss = _fitted(scores, labels, shifted=False)
        if not may_shift:
            return plain
        shifted, less = _fitted(scores, labels, shifted=True)
        return shifted if 2 * (loss - less) > (scores.shape[1] - 1) * math.log(len(labels)) else plain

    def logits(self, scores: Tensor) -> Tensor:
        return self.slopes[0] * scores + self.slopes[1] * scores.clamp_min(_LEAST_SCORE).log() + self.shift


def _fitted(scores: Tensor, labels: Tensor, shifted: bool) -> tuple[Calibration, float]:
    from scipy.optimize import minimize

    rows, classes = scores.shape
    # Platt's soft targets: were every row classified rightly, the slopes would grow without end.
    targets = (torch.nn.functional.one_hot(labels, classes) * rows + 1 / classes) / (rows + 1)

    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.enable_grad():
            values = torch.tensor(point, requires_grad=True)
            logits = Calibration(values[:2], values[2:]).logits(scores)
            loss = -(targets * logits.log_softmax(1)).sum()
            return loss.item(), torch.autograd.grad(loss, values)[0].numpy()

    bounds = [(_LEAST_SLOPE, None), (0, None), *[(None, None) if shifted else (0, 0)] * classes]
    found = minimize(loss_and_gradient, np.r_[1.0, np.zeros(classes + 1)], jac=True, bounds=bounds)
    return Calibration(torch.tensor(found.x[:2]), torch.tensor(found.x[2:])), float(found.fun)
