from typing import Any, Self

import torch
from torch import Tensor, nn


class Kernel(nn.Module):
    """A positive semi-definite kernel. A subclass needs only `forward`; hosts do the blocking."""

    fitted: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fitted", torch.tensor(False))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A new formula must not inherit the fast path of the old one.
        if "forward" in vars(cls) and "gaussian_features" not in vars(cls):
            cls.gaussian_features = Kernel.gaussian_features  # type: ignore[method-assign]

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        """The Gram block: (a, d), (b, d) -> (a, b), in the dtype of its arguments."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(x, z)")

    def fit(self, x: Tensor) -> Self:
        """Adapt to the rows of `x`, unless that has happened before."""
        if not self.fitted:
            with torch.no_grad():
                self.adapt(x.detach())
            # Not in place: the first call may come under inference mode.
            with torch.inference_mode(False):
                self.fitted = torch.tensor(True, device=self.fitted.device)
        return self

    def adapt(self, x: Tensor) -> None:
        """Override to take something from the data, once. Keep it in a buffer, so that it is stored."""
        for child in self.children():
            if isinstance(child, Kernel):
                child.fit(x)

    def gaussian_features(self, x: Tensor) -> Tensor | None:
        """An optional fast path: u(x), (a, d) -> (a, e), such that k(x, z) = exp(−|u(x) − u(z)|² / 2)."""
        return None
