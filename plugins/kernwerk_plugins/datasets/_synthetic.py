from typing import Literal

import numpy as np
import torch

from kernwerk import Data, Dataset, KernwerkError, Shape, Split, check_choice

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

    def __init__(
        self,
        noise: Literal["gaussian", "laplace", "exponential"] = "exponential",
        n: int = 1024,
        features: int = 100,
        test_rows: int = 20_000,
    ) -> None:
        check_choice("noise", noise, _NOISES)
        if min(n, features, test_rows) < 1:
            raise KernwerkError("n, features and test_rows must each be at least 1.")
        self.noise, self.n, self.features, self.test_rows = noise, n, features, test_rows

    def load(self, seed: int) -> Data:
        random = np.random.default_rng(seed)
        beta = random.normal(scale=0.1, size=self.features)

        def labelled(inputs: np.ndarray) -> Split:
            targets = inputs @ beta + _NOISES[self.noise](random, len(inputs))
            return Split(torch.from_numpy(inputs), torch.from_numpy(targets[:, None]))

        return Data(
            Shape((self.features,), ("y",), columns=tuple(f"x{i}" for i in range(self.features))),
            train=labelled(random.normal(size=(self.n, self.features))),
            source=labelled(random.normal(size=(self.test_rows, self.features))),
            target=labelled(random.uniform(-1, 1, size=(self.test_rows, self.features))),
        )
