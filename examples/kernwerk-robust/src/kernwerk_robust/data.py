from typing import Annotated, ClassVar

import torch
from pydantic import Field

from kernwerk import Data, Dataset, Shape, Split
from kernwerk.utils import validate_settings


class Spoiled(Dataset):
    """A sine wave, with a share of its training targets far too high."""

    example_settings: ClassVar = [{}]

    @validate_settings
    def __init__(
        self, rows: Annotated[int, Field(ge=10)] = 200, share: Annotated[float, Field(ge=0, lt=1)] = 0.1
    ) -> None:
        self.rows, self.share = rows, share

    def load(self, seed: int) -> Data:
        generator = torch.Generator().manual_seed(seed)
        x = 4 * torch.rand(2 * self.rows, 1, generator=generator) - 2
        y = x.sin() + 0.1 * torch.randn(x.shape, generator=generator)
        y[: round(self.share * self.rows)] += 10
        rows = Split(x, y)
        return Data(Shape((1,), ("y",), columns=("x",)), rows[: self.rows], source=rows[self.rows :])
