import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from kernwerk import Kernel
from kernwerk.utils import validate_settings


class Matern(Kernel):
    """The Matérn kernel of order 3/2, for functions that are rougher than a Gaussian kernel's.

    k(x, z) = (1 + r) exp(-r), with r = √3 |x - z| / length. The length is `scale` times the root mean
    square distance between the rows that the kernel is fitted to.
    """

    length: Tensor
    shift_free = True

    @validate_settings
    def __init__(self, scale: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0) -> None:
        super().__init__()
        self.register_buffer("length", torch.tensor(scale, dtype=torch.float64))

    def adapt(self, x: Tensor) -> None:
        distance = (2 * x.double().var(0, correction=0).sum()).sqrt()
        if distance > 0:
            self.length = self.length * distance

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        r = torch.cdist(x, z) * (math.sqrt(3) / self.length)
        return (1 + r) * (-r).exp()
