"""The synthetic data that the contracts run on."""

from typing import Any

import torch
from torch import Tensor, nn

from kernwerk._interfaces.data import Shape, Split

_COLUMNS = 4
_NAMES = tuple("abcd")
SHAPES = {
    "two targets": Shape((_COLUMNS,), ("y", "z"), columns=_NAMES),
    "one target": Shape((_COLUMNS,), ("y",), columns=_NAMES),
    "classes": Shape((_COLUMNS,), (0, 1, 2), classification=True, columns=_NAMES),
    "images": Shape((1, 8, 8), (0, 1, 2), classification=True),
}
#: For a model that refuses all of those, since it needs a target for each column.
FIELD = Shape((_COLUMNS,), tuple("wxyz"), columns=_NAMES)


def random_rows(count: int, *sample: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(count, *(sample or [_COLUMNS]), dtype=torch.float64, generator=generator)


def make_split(shape: Shape, dtype: torch.dtype = torch.float64, count: int = 64) -> Split:
    """Samples as a solver sees them, with targets that are nearly linear in the inputs."""
    inputs = random_rows(count, *shape.inputs)
    scores = inputs.flatten(1) @ random_rows(shape.n_features, shape.n_outputs, seed=1)
    scores = (scores - scores.mean(0)) / scores.std(0) + 0.1 * random_rows(count, shape.n_outputs, seed=2)
    targets = nn.functional.one_hot(scores.argmax(1), shape.n_outputs) if shape.classification else scores
    return Split(inputs.to(dtype), targets.to(dtype), torch.arange(count) % 3)


def cast(module: Any, dtype: torch.dtype) -> Any:
    """As in a run, which leaves float64 buffers alone under float32."""
    return module.double() if dtype == torch.float64 else module
