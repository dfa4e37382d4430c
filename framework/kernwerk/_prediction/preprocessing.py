"""The entries of a checkpoint that describe its inputs and targets."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from kernwerk._data.images import ImagePreprocessing
from kernwerk._data.scaling import Scaler
from kernwerk._interfaces.data import Shape
from kernwerk._registry.objects import to_primitives

DTYPES = {"float32": torch.float32, "float64": torch.float64}

# New samples from the training distribution often exceed its range slightly, by up to this fraction.
_RANGE_MARGIN = 0.05
# Every forecast lies after the training dates, so only one this many times their span away is marked.
_DATE_MARGIN = 2


def describe_preprocessing(
    shape: Shape,
    inputs: Scaler,
    targets: Scaler,
    dtype: torch.dtype,
    images: ImagePreprocessing | None = None,
) -> dict[str, Any]:
    """The checkpoint's entries that `Predictor` rebuilds the preprocessing from."""
    names = {value: name for name, value in DTYPES.items()}
    return {
        "shape": asdict(shape),
        "inputs": asdict(inputs),
        "targets": asdict(targets),
        "dtype": names[dtype],
        "images": images and to_primitives(asdict(images)),
    }


def is_outside_range(inputs: Tensor, limits: Tensor, times: list[int]) -> Tensor:
    """For each of the (n, d) encoded inputs, given their (2, d) range. Those at `times` are elapsed times."""
    low, high = limits
    margin = _RANGE_MARGIN * (high - low)
    margin[times] = _DATE_MARGIN * (high - low)[times]
    return (inputs < low - margin) | (inputs > high + margin)
