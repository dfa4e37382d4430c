from typing import ClassVar

import torch

from kernwerk import Data, Dataset, KernwerkError, Shape, Split


class Spoiled(Dataset):
    """A sine wave, with a share of its training targets far too high."""

    example_settings: ClassVar = [{}]

    def __init__(self, rows: int = 200, share: float = 0.1) -> None:
        if rows < 10 or not 0 <= share < 1:
            raise KernwerkError("rows must be at least 10, and share must lie in [0, 1).")
        self.rows, self.share = rows, share

    def load(self, seed: int) -> Data:
        generator = torch.Generator().manual_seed(seed)
        x = 4 * torch.rand(2 * self.rows, 1, generator=generator) - 2
        y = x.sin() + 0.1 * torch.randn(x.shape, generator=generator)
        y[: round(self.share * self.rows)] += 10
        rows = Split(x, y)
        return Data(Shape((1,), ("y",), columns=("x",)), rows[: self.rows], source=rows[self.rows :])
