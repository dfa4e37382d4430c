from collections.abc import Callable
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
    #: While the fit is provisional: the buffers as they were before it.
    _unfitted_buffers: dict[str, Tensor] | None = None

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
        """Adapt to the rows of `x`, unless that has happened before. See also `ensure_fitted`."""
        if self._unfitted_buffers is not None and self.training:
            with torch.inference_mode(False):
                for name, before in self._unfitted_buffers.items():
                    setattr(self, name, before.to(self.get_buffer(name), copy=True))
            self._unfitted_buffers = None
        if not self.fitted:
            with torch.no_grad():
                self.adapt(x.detach())
            # Not in place: the first call may come under inference mode.
            with torch.inference_mode(False):
                self.fitted = torch.tensor(True, device=self.fitted.device)
        return self

    def ensure_fitted(self, *blocks: Tensor) -> Self:
        """`fit`, for code that meets rows in a forward pass.

        In evaluation mode the fit is provisional: it holds until the kernel is first used in training mode.
        So Lightning's sanity check, which comes before training, fixes nothing.

        Args:
            blocks: One or more of shape (rows, d), which count as one sample.
        """
        if self.fitted and not (self.training and self._unfitted_buffers is not None):
            return self
        x = blocks[0] if all(block is blocks[0] for block in blocks) else torch.cat(blocks)
        if self.training:
            return self.fit(x)
        kernels: list[Kernel] = [self, *_inner(self)]
        with torch.inference_mode(False):
            before = {
                kernel: {name: buffer.clone() for name, buffer in kernel.named_buffers(recurse=False)}
                for kernel in kernels
                if not kernel.fitted
            }
        self.fit(x)
        for kernel, buffers in before.items():
            kernel._unfitted_buffers = buffers
        return self

    def adapt(self, x: Tensor) -> None:
        """Override to take something from the data, once. Keep it in a buffer, so that it is stored.

        By default, each kernel inside this one is fitted to what `forward` hands it.
        """
        _visit_inner(self, _inner(self), x, lambda kernel, rows: kernel.fit(rows))

    def update(self, x: Tensor) -> None:
        """Override to follow data that drifts, and give the kernel a positive attribute `momentum`.

        HSIC calls it with the (rows, d) of each training batch, once the kernel is fitted. Keep the result
        in a buffer. By default, each kernel inside this one that has a `momentum` is updated with what
        `forward` hands it.
        """
        moving = [kernel for kernel in _inner(self) if getattr(kernel, "momentum", 0)]
        if moving:
            with torch.no_grad():
                _visit_inner(self, moving, x.detach(), lambda kernel, rows: kernel.update(rows))

    def gaussian_features(self, x: Tensor) -> Tensor | None:
        """An optional fast path: u(x), (a, d) -> (a, e), such that k(x, z) = exp(−|u(x) − u(z)|² / 2)."""
        return None

    def gaussian_bandwidth(self) -> float | None:
        """A faster one still, where u(x) = x/σ and σ is not being learned: that σ."""
        return None

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}fitted" in state_dict:
            self._unfitted_buffers = None
        super()._load_from_state_dict(state_dict, prefix, *rest)


def _inner(outer: Kernel) -> list[Kernel]:
    if not outer._modules:  # Most kernels, at every training step.
        return []
    return [module for module in outer.modules() if isinstance(module, Kernel) and module is not outer]


def _visit_inner(
    outer: Kernel, inner: list[Kernel], x: Tensor, visit: Callable[[Kernel, Tensor], object]
) -> None:
    """Call `visit` with each inner kernel and the rows that `outer` makes of `x` for it."""
    if not inner:
        return

    def hook(kernel: Kernel, arguments: tuple[Any, ...]) -> None:
        if arguments:
            visit(kernel, arguments[0])

    dtype = next((parameter.dtype for parameter in outer.parameters()), torch.float64)
    sample = x[:: -(-len(x) // _SAMPLE_ROWS)].to(dtype)
    with ExitStack() as hooks:
        for kernel in inner:
            hooks.enter_context(kernel.register_forward_pre_hook(hook))
        outer(sample, sample[:2])
