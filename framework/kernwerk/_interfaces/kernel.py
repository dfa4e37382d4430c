"""What a kernel implements, and how it is fitted to the data on first use."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from kernwerk._errors import KernwerkError
from kernwerk.utils import is_outdated

# Inner kernels are fitted on at most this many samples, which bounds the cost.
_MAX_FIT_SAMPLES = 2000
_HALF_DTYPES = (torch.float16, torch.bfloat16)
_MEASURES: dict[str, Callable[[Tensor], Tensor]] = {
    "squared_distance": lambda u: (u[:, None] - u).square().sum(2),
    "distance": lambda u: torch.cdist(u, u, compute_mode="donot_use_mm_for_euclid_dist"),
    "l1_distance": lambda u: torch.cdist(u, u, p=1),
    "mismatches": lambda u: (u[:, None] != u).sum(2, dtype=u.dtype),
    "dot": lambda u: u @ u.T,
}


@dataclass
class ClosedForm:
    """A kernel as a function of one distance or dot product, which HSIC computes without calling `forward`.

    With t the measure between two of the rows over σ, the kernel is polynomial(t)·exp(−rate·t). For a finite
    α it is polynomial(t)·(1 + rate·t/α)^−α, which includes the rational quadratic kernel.

    Attributes:
        measure: The Euclidean distance, its square, the l₁ distance, the number of columns that differ, or
            the dot product.
        rows: (n, e), the samples or any features of them. Gradients flow through these.
        sigma: The length σ that divides the rows: a number, or a tensor with one for all columns or one for
            each. Gradients flow through it.
        polynomial: The coefficients, from the constant term up.
        rate: How fast the kernel decays. It must be 0 for a dot product.
        alpha: The positive power α of the tail.

    Examples:
        >>> rows = torch.tensor([[0.0], [2.0]])
        >>> ClosedForm("squared_distance", rows, sigma=2.0, rate=1, alpha=1).gram()  # 1 / (1 + d²/σ²)
        tensor([[1.0000, 0.5000],
                [0.5000, 1.0000]])
    """

    measure: Literal["squared_distance", "distance", "l1_distance", "mismatches", "dot"]
    rows: Tensor
    sigma: float | Tensor = 1.0
    polynomial: tuple[float, ...] = (1.0,)
    rate: float = 0.0
    alpha: float = math.inf

    def __post_init__(self) -> None:
        if self.measure not in _MEASURES:
            raise KernwerkError(f"measure is {self.measure!r}, but must be one of {', '.join(_MEASURES)}.")
        if self.rate < 0 or self.alpha <= 0 or not self.polynomial or (self.rate and self.measure == "dot"):
            raise KernwerkError(
                "A ClosedForm needs a coefficient, alpha > 0, and rate ≥ 0, which must be 0 for dot."
            )
        if not isinstance(sum(self.polynomial) + self.rate + self.alpha, float | int):
            raise KernwerkError("A ClosedForm takes plain numbers. Only its rows and sigma can be tensors.")

    def profile(self, t: Any) -> Any:
        """The kernel where the measure is t, a number or a tensor."""
        value = self.polynomial[-1]
        for coefficient in self.polynomial[-2::-1]:
            value = value * t + coefficient
        if self.alpha == math.inf:
            return value * math.e ** (-self.rate * t)
        return value * (1 + self.rate / self.alpha * t) ** -self.alpha

    def gram(self) -> Tensor:
        """The (n, n) Gram matrix, by the plainest formula."""
        return self.profile(_MEASURES[self.measure](self.rows / self.sigma))


class Float64Module(nn.Module):
    """A module that stays on the CPU when it is moved to Apple's MPS, which has no float64."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return self if fn(torch.empty(0, dtype=torch.float32)).is_mps else super()._apply(fn, recurse)


class Kernel(Float64Module):
    """Base class of positive semi-definite kernels k(x, z).

    A subclass needs only `forward`; callers split large Gram matrices into blocks themselves. A kernel
    that is moved to Apple's MPS stays on the CPU, and computes the blocks of MPS samples there.

    Attributes:
        fitted: A boolean buffer that says whether `adapt` has run.
        shift_free: Whether shifting all samples by one vector leaves the centred Gram matrix unchanged, so
            that a caller may centre the samples. It is reset in a subclass that overrides `forward`.
    """

    fitted: Tensor
    shift_free: bool = False
    #: The buffers from before a provisional fit; None if there is no such fit.
    _unfitted_buffers: dict[str, Tensor] | None = None
    #: What `fitted` held when it was last read, for `torch.compile`, and that tensor with its version.
    _was_fitted = False
    _read_from: tuple[Tensor, int] | None = None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fitted", torch.tensor(False))

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A subclass with another formula must not inherit its parent's fast paths.
        own = set(vars(cls))
        for capability in ("closed_form", "gaussian_features", "gaussian_bandwidth", "shift_free"):
            if is_outdated(cls, capability, "forward"):
                setattr(cls, capability, getattr(Kernel, capability))
        if {"gaussian_features", "sigma"} & own and "gaussian_bandwidth" not in own:
            cls.gaussian_bandwidth = Kernel.gaussian_bandwidth  # type: ignore[method-assign]

    def __call__(self, *blocks: Any, **named: Any) -> Tensor:
        """Call `forward` with autocast off, since bfloat16 keeps only two digits of a distance."""
        if blocks and isinstance(blocks[0], Tensor) and blocks[0].is_mps:
            on_cpu = (block.cpu() if isinstance(block, Tensor) else block for block in blocks)
            return self(*on_cpu, **named).to(blocks[0].device)
        device = blocks[0].device.type if blocks and isinstance(blocks[0], Tensor) else "cpu"
        has_autocast = device in ("cpu", "cuda") or torch.amp.is_autocast_available(device)  # Not traceable.
        if not (has_autocast and torch.is_autocast_enabled(device)):
            return super().__call__(*blocks, **named)
        with torch.autocast(device, enabled=False):
            wide = (
                block.float() if getattr(block, "dtype", None) in _HALF_DTYPES else block for block in blocks
            )
            return super().__call__(*wide, **named)

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        """Compute the (a, b) Gram block of (a, d) and (b, d) samples, in their dtype."""
        raise NotImplementedError(f"{type(self).__name__} must define forward(x, z)")

    def fit(self, x: Tensor) -> Self:
        """Call `adapt` on (n, d) samples, unless the kernel is fitted already. See also `ensure_fitted`."""
        if self._unfitted_buffers is not None and self.training:
            with torch.inference_mode(False):
                for name, before in self._unfitted_buffers.items():
                    setattr(self, name, before.to(self.get_buffer(name), copy=True))
            self._unfitted_buffers = None
        if not self.fitted:
            with torch.no_grad():
                self.adapt(x.detach().cpu() if x.is_mps else x.detach())
            # Not in place: the first call may come under inference mode.
            with torch.inference_mode(False):
                self.fitted = torch.tensor(True, device=self.fitted.device)
        self._was_fitted = True
        return self

    def needs_fit(self) -> bool:
        """Whether this kernel, or one inside it, has its own `adapt` and is not fitted.

        In training mode, a provisional fit counts as none. It can be traced by `torch.compile`.
        """
        adapts = type(self).adapt is not Kernel.adapt
        if self.training and self._unfitted_buffers is not None:
            return adapts or bool(_inner_kernels(self))
        if self._is_fitted():
            return False
        return adapts or any(inner.needs_fit() for inner in _inner_kernels(self))

    def _is_fitted(self) -> bool:
        """Reading the buffer would break a compiled graph, and wait for a GPU at each step."""
        if torch.compiler.is_compiling():
            return self._was_fitted
        fitted, last = self.fitted, self._read_from
        if not isinstance(fitted, Tensor):  # A copy for export has a plain flag.
            return bool(fitted)
        if last is None or last[0] is not fitted or last[1] != fitted._version:
            is_stale = not fitted.is_meta
        else:  # A write through `.data` leaves the version as it was. On the CPU it costs nothing to look.
            is_stale = fitted.is_cpu and bool(fitted) != self._was_fitted
        if is_stale:
            flags = torch.func.debug_unwrap(fitted)  # Under vmap, those of a whole ensemble.
            self._was_fitted = bool(flags.all())
            self._read_from = None if flags.is_inference() else (flags, flags._version)
        return self._was_fitted

    def ensure_fitted(self, *blocks: Tensor) -> Self:
        """Fit the kernel to these (n, d) blocks together on first use, from inside a forward pass.

        In evaluation mode the fit is provisional: it is redone when the kernel is first used in training
        mode. So Lightning's sanity check, which runs before training, does not fix the bandwidth.
        """
        is_provisional = self.training and self._unfitted_buffers is not None
        if self._is_fitted() and not is_provisional:
            return self
        if torch.compiler.is_compiling():
            if not self.needs_fit():
                return self
            torch._dynamo.graph_break(
                msg="A kernel must be fitted before it is compiled. Call its fit first."
            )
            return torch.compiler.disable(self.ensure_fitted)(*blocks)
        x = blocks[0] if all(block is blocks[0] for block in blocks) else torch.cat(blocks)
        if self.training:
            return self.fit(x)
        kernels: list[Kernel] = [self, *_inner_kernels(self)]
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
        """Override to estimate something from (n, d) samples once, such as a bandwidth.

        Keep the result in a buffer, so that it is stored. By default, each inner kernel is fitted to the
        inputs that `forward` passes to it.
        """
        _visit_inner(self, _inner_kernels(self), x, lambda kernel, rows: kernel.fit(rows))

    def update(self, x: Tensor) -> None:
        """Override to track drifting (n, d) batches, and give the kernel a positive attribute `momentum`.

        HSIC calls it on each training batch once the kernel is fitted. Keep the result in a buffer. By
        default, each inner kernel with a `momentum` is updated with the inputs that `forward` passes to it.
        """
        moving = [kernel for kernel in _inner_kernels(self) if getattr(kernel, "momentum", 0)]
        if moving:
            with torch.no_grad():
                _visit_inner(self, moving, x.detach(), lambda kernel, rows: kernel.update(rows))

    def closed_form(self, x: Tensor) -> ClosedForm | None:
        """Override to give HSIC the kernel's formula on (n, d) samples, for its fused back end on the CPU.

        Return None if the kernel has no such form.
        """
        return None

    def gaussian_features(self, x: Tensor) -> Tensor | None:
        """Override to enable the fast path for kernels k(x, z) = exp(−|u(x) − u(z)|² / 2).

        Return the (n, e) features u(x) of (n, d) samples, or None if the kernel does not have this form.
        """
        return None

    def gaussian_bandwidth(self) -> float | None:
        """Override to return σ if u(x) = x/σ and σ is not being learned, for a still faster path."""
        return None

    def __getstate__(self) -> dict[str, Any]:
        # A copy's versions start again, and could meet the noted one by chance.
        return {**super().__getstate__(), "_read_from": None}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if f"{prefix}fitted" in state_dict:
            self._unfitted_buffers = None
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._is_fitted()


def _inner_kernels(outer: Kernel) -> list[Kernel]:
    if not outer._modules:  # A shortcut for the common case, since this runs in every training step.
        return []
    return [module for module in outer.modules() if isinstance(module, Kernel) and module is not outer]


def _visit_inner(
    outer: Kernel, inner: list[Kernel], x: Tensor, visit: Callable[[Kernel, Tensor], object]
) -> None:
    """Run `outer` on `x`, and call `visit` with each inner kernel and the inputs that it receives."""
    if not inner:
        return

    def hook(kernel: Kernel, arguments: tuple[Any, ...]) -> None:
        if arguments:
            visit(kernel, arguments[0])

    dtype = next((parameter.dtype for parameter in outer.parameters()), torch.float64)
    sample = x[:: -(-len(x) // _MAX_FIT_SAMPLES)].to(dtype)
    with ExitStack() as hooks:
        for kernel in inner:
            hooks.enter_context(kernel.register_forward_pre_hook(hook))
        outer(sample, sample[:2])
