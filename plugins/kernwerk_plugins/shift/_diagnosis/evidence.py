"""What the diagnoses of the recommended method work from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from kernwerk import Encoding, Scaler
from kernwerk_plugins.datasets import TableRows
from kernwerk_plugins.shift._compare.folds import FoldPlan, sample
from kernwerk_plugins.shift._compare.outcome import MethodOutcome


@dataclass(frozen=True)
class Evidence:
    rows: TableRows
    plan: FoldPlan
    outcome: MethodOutcome
    #: Of all rows. It serves only to compare inputs, so no target leaks through it.
    encoding: Encoding
    seed: int

    @cached_property
    def inputs(self) -> Tensor:
        """(rows, d), encoded and standardised."""
        encoded = self.encoding.apply(self.rows.frame, warn=False)
        return Scaler.of(encoded).apply(encoded, torch.float64)

    def sample(self, numbers: np.ndarray, most: int) -> np.ndarray:
        return sample(numbers, most, self.seed)

    def in_time_order(self, numbers: np.ndarray) -> np.ndarray:
        dates = self.rows.dates
        return numbers if dates is None else numbers[np.argsort(dates[numbers], kind="stable")]
