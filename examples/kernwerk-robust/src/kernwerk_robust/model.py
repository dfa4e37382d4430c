from typing import Annotated

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from kernwerk import Kernel, Model, Shape, Split
from kernwerk.utils import validate_settings


class Nystrom(Model):
    """A linear map of any kernel's Nyström features, whose landmarks are training rows."""

    points: Tensor
    whitening: Tensor
    holds_rows = True

    @validate_settings
    def __init__(
        self, shape: Shape, kernel: Annotated[Kernel, "matern32"], landmarks: PositiveInt = 200
    ) -> None:
        super().__init__(shape)
        self.kernel, self.landmarks = kernel, landmarks
        self.register_buffer("points", torch.empty(0))
        self.register_buffer("whitening", torch.empty(0))
        self.weight = nn.Parameter(torch.empty(0))

    @torch.no_grad()
    def prepare(self, train: Split) -> None:
        x = train.inputs.flatten(1).double()
        self.points = x[torch.linspace(0, len(x) - 1, min(self.landmarks, len(x))).long()]
        values, vectors = torch.linalg.eigh(self.kernel.fit(x)(self.points, self.points))
        kept = values > 1e-8 * values[-1]
        self.whitening = vectors[:, kept] / values[kept].sqrt()
        self.weight.data = train.inputs.new_zeros(self.whitening.shape[1] + 1, self.shape.n_outputs)

    def features(self, inputs: Tensor) -> Tensor:
        """The last one is a constant."""
        features = self.kernel(inputs.flatten(1).double(), self.points) @ self.whitening
        return nn.functional.pad(features, (0, 1), value=1).to(inputs.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.features(inputs) @ self.weight
