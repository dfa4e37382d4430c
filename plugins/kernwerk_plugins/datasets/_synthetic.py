from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt

from kernwerk import Data, Dataset, Shape, Split
from kernwerk.utils import validate_settings

_NOISES = {
    "gaussian": lambda random, rows: random.normal(size=rows),
    "laplace": lambda random, rows: random.laplace(size=rows),
    "exponential": lambda random, rows: 1 - random.exponential(size=rows),
}


class Synthetic(Dataset):
    """Greenfeld and Shalit's linear task: Gaussian inputs to train on, uniform ones as the shift.

    y = β·x + noise, with β drawn from N(0, 0.1²).

    Args:
        noise: The noise distribution. It has mean 0 and variance 1, or variance 2 for "laplace".
        n: The number of training samples.
        features: The dimension of x.
        test_rows: The number of samples in each of the two test sets.
    """

    @validate_settings
    def __init__(
        self,
        noise: Literal["gaussian", "laplace", "exponential"] = "exponential",
        n: PositiveInt = 1024,
        features: PositiveInt = 100,
        test_rows: PositiveInt = 20_000,
    ) -> None:
        self.noise, self.n, self.features, self.test_rows = noise, n, features, test_rows

    def load(self, seed: int) -> Data:
        random = np.random.default_rng(seed)
        beta = random.normal(scale=0.1, size=self.features)

        def label(inputs: np.ndarray) -> Split:
            targets = inputs @ beta + _NOISES[self.noise](random, len(inputs))
            return Split(torch.from_numpy(inputs), torch.from_numpy(targets[:, None]))

        return Data(
            Shape((self.features,), ("y",), columns=tuple(f"x{i}" for i in range(self.features))),
            train=label(random.normal(size=(self.n, self.features))),
            source=label(random.normal(size=(self.test_rows, self.features))),
            target=label(random.uniform(-1, 1, size=(self.test_rows, self.features))),
        )
