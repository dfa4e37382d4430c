from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import Tensor, nn

_SAMPLE_ROWS = 2000
_HALF = (torch.float16, torch.bfloat16)


class Kernel(nn.Module):
    """A positive semi-definite kernel. A subclass needs only `forward`; hosts do the blocking."""

    fitted: Tensor
    #: Shifting all rows alike leaves the centred Gram matrix as it is, so a host may centre the rows.
    shift_free: bool = False

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fitted", torch.tensor(False))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A new formula must not inherit the fast path of the old one.
        if "forward" in vars(cls):
            for capability in {"gaussian_features", "shift_free"} - vars(cls).keys():
                setattr(cls, capability, getattr(Kernel, capability))
        if {"forward", "gaussian_features", "sigma"} & vars(cls).keys() and "gaussian_bandwidth" not in vars(
            cls
        ):
            cls.gaussian_bandwidth = Kernel.gaussian_bandwidth  # type: ignore[method-assign]

    def __call__(self, *blocks: Any, **named: Any) -> Tensor:
        """Under mixed precision a kernel still works in float32: bfloat16 leaves a distance two digits."""
        device = blocks[0].device.type if blocks and isinstance(blocks[0], Tensor) else "cpu"
        if not (torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)):
            return super().__call__(*blocks, **named)
        with torch.autocast(device, enabled=False):
            wide = (block.float() if getattr(block, "dtype", None) in _HALF else block for block in blocks)
            return super().__call__(*wide, **named)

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
        """Override to take something from the data, once. Keep it in a buffer, so that it is stored.

        By default, each kernel inside this one is fitted to what `forward` hands it.
        """
        inner = [module for module in self.modules() if isinstance(module, Kernel) and module is not self]
        if not inner:
            return
        dtype = next((parameter.dtype for parameter in self.parameters()), torch.float64)
        sample = x[:: -(-len(x) // _SAMPLE_ROWS)].to(dtype)
        with ExitStack() as hooks:
            for kernel in inner:
                hooks.enter_context(kernel.register_forward_pre_hook(_fit_to_first_argument))
            self(sample, sample[:2])

    def gaussian_features(self, x: Tensor) -> Tensor | None:
        """An optional fast path: u(x), (a, d) -> (a, e), such that k(x, z) = exp(−|u(x) − u(z)|² / 2)."""
        return None

    def gaussian_bandwidth(self) -> float | None:
        """A faster one still, where u(x) = x/σ and σ is not being learned: that σ."""
        return None


def _fit_to_first_argument(kernel: Kernel, arguments: tuple[Any, ...]) -> None:
    if arguments:
        kernel.fit(arguments[0])
