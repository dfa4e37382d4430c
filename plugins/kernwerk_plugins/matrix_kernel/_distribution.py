"""The methods by which a regressor gives its predictive distribution."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernwerk import IntervalCalibration


class PredictiveDistribution:
    """Intervals, quantiles and draws, which all come from one `IntervalCalibration`."""

    def _query_calibration(self, X: Any, method: Callable[..., Tensor], *arguments: Any) -> np.ndarray:
        """What this method of the calibration gives for the rows: (n, m, outputs), or (n, m) for a vector."""
        raise NotImplementedError

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """Predict intervals: the quantiles at (1 ∓ level) / 2. They widen away from the training rows.

        They are calibrated on the held-out residuals, so they hold for new rows or for new groups, whichever
        were held out.

        Args:
            X: The n rows, as in `predict`.
            level: The share of each output's new targets that they should cover.

        Returns:
            The lower and the upper bounds, each shaped as the result of `predict`.
        """
        found = self._query_calibration(X, _stack_bounds, level)
        return found[:, 0], found[:, 1]

    def predict_quantiles(self, X: Any, levels: Any) -> np.ndarray:
        """Predict quantiles of each row's targets. They never cross.

        Args:
            X: The n rows, as in `predict`.
            levels: Numbers between 0 and 1, such as [0.1, 0.5, 0.9].

        Returns:
            (n, levels, outputs), or (n, levels) where `predict` gives a vector.
        """
        return self._query_calibration(X, IntervalCalibration.quantiles, levels)

    def sample(self, X: Any, draws: int = 1, random_state: Any = None) -> np.ndarray:
        """Draw from the distribution of each row's targets, jointly over the outputs.

        Args:
            X: The n rows, as in `predict`.
            draws: How many to draw for each row.
            random_state: A seed, or a NumPy `Generator` or `RandomState`. With None, each call differs.

        Returns:
            (n, draws, outputs), or (n, draws) where `predict` gives a vector.
        """
        return self._query_calibration(X, IntervalCalibration.sample, draws, random_state)


def _stack_bounds(calibration: IntervalCalibration, *arguments: Any, **named: Any) -> Tensor:
    return torch.stack(calibration.bounds(*arguments, **named), 1)
