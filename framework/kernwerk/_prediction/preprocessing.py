"""The entries of a checkpoint that describe its inputs and targets."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from kernwerk._data.images import ImagePreprocessing
from kernwerk._data.scaling import Scaler
from kernwerk._interfaces.data import Shape
from kernwerk._registry.objects import to_primitives

DTYPES = {"float32": torch.float32, "float64": torch.float64}

# New samples from the training distribution often exceed its range slightly. A round fraction of the range.
_RANGE_MARGIN = 0.05
# Every forecast lies after the training dates, so only one this many times their span away is marked.
_DATE_MARGIN = 2
# Format 1 stores no range. This many standard deviations hold all but 1 in 16,000 normal values.
_FALLBACK_RANGE_STDS = 4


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


def is_outside_range(checkpoint: Mapping[str, Any], inputs: Tensor, times: Sequence[int]) -> Tensor:
    """For each of the (n, d) encoded inputs, of which those at `times` are elapsed times."""
    scaler, known = Scaler(**checkpoint["inputs"]), checkpoint.get("range")
    spread = _FALLBACK_RANGE_STDS * scaler.scale
    low, high = (scaler.mean - spread, scaler.mean + spread) if known is None else known
    margin = _RANGE_MARGIN * (high - low)
    margin[[*times]] = _DATE_MARGIN * (high - low)[[*times]]
    return (inputs < low - margin) | (inputs > high + margin)
