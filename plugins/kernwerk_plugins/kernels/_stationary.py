"""Kernels of the distance between two rows, and the median rule for their bandwidths."""

import math
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from kernwerk import ClosedForm, Kernel, KernwerkError
from kernwerk.utils import Positive, permutation, validate_settings
from kernwerk_plugins.linalg import gaussian_gram

# An update runs at every step, and the running mean averages its sampling error away.
_UPDATE_ROWS = 256

NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]

#: Pairwise distances take quadratic time, so the median is taken on a subsample. A conventional size.
MEDIAN_ROWS = 1000
# SciPy's pdist is faster than torch's only on few columns.
_MAX_SCIPY_COLUMNS = 64
# Below this, torch lists all distances as quickly as any other way finds their median.
_MANY_ROWS = 500
# As many as a GPU's tile has: 134 MB in float64.
_MAX_BACKWARD_ENTRIES = 2**24


class _Stationary(Kernel):
    bandwidth: Tensor

    @validate_settings
    def __init__(
        self,
        sigma: Positive | Literal["median"] = "median",
        learnable: bool = False,
        median_factor: Positive = 1.0,
        momentum: Share = 0.0,
    ) -> None:
        super().__init__()
        start = 1.0 if isinstance(sigma, str) else float(sigma)
        self.register_buffer("bandwidth", torch.tensor(start, dtype=torch.float64))
        self.fitted.fill_(not isinstance(sigma, str))
        self._was_fitted = not isinstance(sigma, str)  # A kernel made in a compiled graph cannot read it.
        self.uses_median, self.median_factor = isinstance(sigma, str), float(median_factor)
        self.momentum = float(momentum) if isinstance(sigma, str) else 0.0
        # Learning a factor leaves the parameter in place when the median rule sets the start later.
        self.log_factor = nn.Parameter(torch.zeros(())) if learnable else None

    @property
    def sigma(self) -> Tensor:
        """The bandwidth in use."""
        return self.bandwidth if self.log_factor is None else self.bandwidth * self.log_factor.double().exp()

    def adapt(self, x: Tensor) -> None:
        # On constant data every bandwidth gives the same Gram matrix.
        self._set_bandwidth((self._median_rule(x, MEDIAN_ROWS) or 1.0) * self.median_factor)

    def update(self, x: Tensor) -> None:
        if not (self.momentum and self.training):
            return
        median = self.fit(x)._median_rule(x.detach(), _UPDATE_ROWS)
        if median:
            # A geometric mean follows a scale that shrinks as fast as one that grows.
            old = self.bandwidth.item()
            self._set_bandwidth(old * (median * self.median_factor / old) ** self.momentum)

    def _set_bandwidth(self, value: float) -> None:
        # Not in place: the graph of an earlier batch may still hold the old one.
        with torch.inference_mode(False):
            self.bandwidth = self.bandwidth.new_tensor(value)

    def _median_rule(self, x: Tensor, max_rows: int) -> float | None:
        raise NotImplementedError

    def _fit_block(self, x: Tensor, z: Tensor) -> None:
        check_block(x, z)
        self.ensure_fitted(x, z)

    def extra_repr(self) -> str:
        return f"sigma={self.sigma.item():.4g}" if self.fitted else "sigma='median'"


class RBF(_Stationary):
    """The Gaussian kernel exp(−|x − z|² / 2σ²).

    It maps samples of shapes (a, d) and (b, d) to an (a, b) Gram block.

    Args:
        sigma: The bandwidth σ. "median" is the median non-zero distance over √2, in the first data that the
            kernel sees in training mode.
        learnable: Whether gradient steps learn a factor on σ.
        median_factor: Multiplies the median. It has no effect on a given σ.
        momentum: The weight of a new batch in a running geometric mean of the median, which `update` keeps.
            As in batch normalisation, 0 holds σ and 1 follows each batch. It has no effect on a given σ.

    Attributes:
        bandwidth: The given or fitted σ, before any learned factor. `sigma` includes that factor.
        log_factor: The logarithm of the learned factor, or None unless `learnable`.

    Examples:
        >>> RBF(sigma=2.0)(torch.zeros(1, 1), torch.tensor([[0.0], [2.0]]))
        tensor([[1.0000, 0.6065]])
    """

    shift_free = True

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        self._fit_block(x, z)
        return gaussian_gram(x, z, self.sigma)

    def closed_form(self, x: Tensor) -> ClosedForm:
        return ClosedForm("squared_distance", x, self.sigma, rate=0.5)

    def gaussian_features(self, x: Tensor) -> Tensor:
        return x / self.sigma

    def gaussian_bandwidth(self) -> float | None:
        bandwidth = self.bandwidth
        return bandwidth.item() if self.log_factor is None and not bandwidth.requires_grad else None

    def _median_rule(self, x: Tensor, max_rows: int) -> float | None:
        distance = median_distance(x, 2, max_rows)
        return distance and distance / math.sqrt(2)


class Laplacian(_Stationary):
    """The Laplacian kernel exp(−|x − z|₁ / σ).

    It maps samples of shapes (a, d) and (b, d) to an (a, b) Gram block.

    Args:
        sigma: The bandwidth σ. "median" is the median non-zero l₁ distance, in the first data that the kernel
            sees in training mode.
        learnable: Whether gradient steps learn a factor on σ.
        median_factor: Multiplies the median. It has no effect on a given σ.
        momentum: The weight of a new batch in a running geometric mean of the median, which `update` keeps.
            As in batch normalisation, 0 holds σ and 1 follows each batch. It has no effect on a given σ.

    Attributes:
        bandwidth: The given or fitted σ, before any learned factor. `sigma` includes that factor.
        log_factor: The logarithm of the learned factor, or None unless `learnable`.

    Examples:
        >>> Laplacian(sigma=2.0)(torch.zeros(1, 2), torch.ones(1, 2))
        tensor([[0.3679]])
    """

    shift_free = True

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        self._fit_block(x, z)
        return (l1_distances(x, z) / -self.sigma).exp()

    def closed_form(self, x: Tensor) -> ClosedForm:
        return ClosedForm("l1_distance", x, self.sigma, rate=1.0)

    def _median_rule(self, x: Tensor, max_rows: int) -> float | None:
        return median_distance(x, 1, max_rows)


class Matern(_Stationary):
    """Matérn's kernel, whose functions have ⌊ν⌋ derivatives. It lies between exp(−r) and the Gaussian.

    With r = √(2ν)·|x − z|/σ, it is exp(−r) times 1, 1 + r or 1 + r + r²/3, for ν = 0.5, 1.5 and 2.5. It maps
    samples of shapes (a, d) and (b, d) to an (a, b) Gram block.

    Args:
        sigma: The bandwidth σ. "median" is the median non-zero distance, in the first data that the kernel
            sees in training mode.
        learnable: Whether gradient steps learn a factor on σ.
        median_factor: Multiplies the median. It has no effect on a given σ.
        momentum: The weight of a new batch in a running geometric mean of the median, which `update` keeps.
            As in batch normalisation, 0 holds σ and 1 follows each batch. It has no effect on a given σ.
        nu: The smoothness ν: 0.5, 1.5 or 2.5.

    Attributes:
        bandwidth: The given or fitted σ, before any learned factor. `sigma` includes that factor.
        log_factor: The logarithm of the learned factor, or None unless `learnable`.

    Examples:
        >>> Matern(sigma=5.0, nu=0.5)(torch.zeros(1, 2), torch.tensor([[3.0, 4.0]]))
        tensor([[0.3679]])
    """

    shift_free = True

    def __init__(
        self,
        sigma: Positive | Literal["median"] = "median",
        learnable: bool = False,
        median_factor: Positive = 1.0,
        momentum: Share = 0.0,
        nu: float = 2.5,
    ) -> None:
        super().__init__(sigma, learnable, median_factor, momentum)
        if nu not in (0.5, 1.5, 2.5):  # Literal takes no floats.
            raise KernwerkError(f"nu must be 0.5, 1.5 or 2.5, not {nu!r}. For a smoother kernel, use rbf.")
        self.nu = nu

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        self._fit_block(x, z)
        r = l2_distances(x, z, exact=self.nu == 0.5) * (math.sqrt(2 * self.nu) / self.sigma)
        factor = 1 if self.nu == 0.5 else 1 + r if self.nu == 1.5 else torch.addcmul(1 + r, r, r, value=1 / 3)
        return (factor * (-r).exp()).to(x.dtype)

    def closed_form(self, x: Tensor) -> ClosedForm:
        rate = math.sqrt(2 * self.nu)
        return ClosedForm("distance", x, self.sigma, (1.0, rate, rate**2 / 3)[: math.ceil(self.nu)], rate)

    def _median_rule(self, x: Tensor, max_rows: int) -> float | None:
        return median_distance(x, 2, max_rows)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, nu={self.nu}"


def check_block(x: Tensor, z: Tensor, takes_codes: bool = False) -> None:
    if x.ndim != 2 or z.ndim != 2 or x.shape[1] != z.shape[1]:
        raise KernwerkError(
            f"A kernel takes (a, d) and (b, d) tensors, not {tuple(x.shape)} and {tuple(z.shape)}."
        )
    if not (takes_codes or (x.is_floating_point() and z.is_floating_point())):
        raise KernwerkError("A kernel takes floating-point tensors. Convert them with .float().")


def l1_distances(x: Tensor, z: Tensor) -> Tensor:
    """On CUDA, cdist's backward holds a number for each pair and column, so it gets the rows in parts."""
    if x.is_cpu or not (torch.is_grad_enabled() and (x.requires_grad or z.requires_grad)):
        return torch.cdist(x, z, p=1)
    rows = max(_MAX_BACKWARD_ENTRIES // max(z.numel(), 1), 1)
    return torch.cat([torch.cdist(part, z, p=1) for part in x.split(rows)])


def l2_distances(x: Tensor, z: Tensor, exact: bool) -> Tensor:
    """In float64. Unless `exact`, by a matrix product, which halves the digits of a distance near 0."""
    centre = z.detach().double().mean(0)
    x, z = x.double() - centre, z.double() - centre
    if exact:
        return torch.cdist(x, z, compute_mode="donot_use_mm_for_euclid_dist")
    squares = torch.addmm(x.square().sum(1, keepdim=True) + z.square().sum(1), x, z.T, alpha=-2)
    return squares.clamp_min(1e-30).sqrt()  # The root of 0 has no gradient.


def median_distance(x: Tensor, p: Literal[1, 2], max_rows: int) -> float | None:
    """The median non-zero l_p distance within a seeded subsample, or None if all rows are equal."""
    x = x.reshape(len(x), -1)
    sample = _subsample(x, max_rows)
    if (sample == sample[:1]).all():  # The subsample may have missed the few rows that differ.
        sample = _subsample(x.unique(dim=0), max_rows)
    if not sample.isfinite().all():
        raise KernwerkError(
            "A bandwidth cannot be fitted to NaN or infinity. Remove or fill the missing or masked cells."
        )
    sample = (sample.cpu() if sample.is_mps else sample).detach().double()
    if sample.shape[1] == 1 and len(sample) >= _MANY_ROWS and (found := _median_on_line(sample)):
        return found
    # These are the distances to the power p, which have the same order and cost no roots.
    distances = _pairwise_powers(sample, p)
    zeros = np.count_nonzero(distances == 0)
    if zeros == len(distances):
        return None
    # One partition is five times as fast as np.median, which makes several.
    upper, odd = divmod(len(distances) + zeros, 2)
    distances.partition(upper)
    lower = distances[upper] if odd else distances[:upper].max()
    return float(lower ** (1 / p) + distances[upper] ** (1 / p)) / 2


def _median_on_line(column: Tensor) -> float | None:
    """The same for one column, from only the pairs near the median. None if these miss it, as under ties."""
    values = np.sort(column.cpu().numpy().ravel())
    rows, coarse = np.arange(len(values)), values[8::16]
    low, high = np.quantile(np.abs(coarse[:, None] - coarse), [0.48, 0.53])
    firsts, starts, stops = (values.searchsorted(values + gap, "right") for gap in (0, low, high))
    count, below, sizes = (len(values) - firsts).sum(), (starts - firsts).sum(), stops - starts
    middle = [(count - 1) // 2 - below, count // 2 - below]
    if middle[0] < 0 or middle[1] >= sizes.sum():
        return None
    others = np.arange(sizes.sum()) + (stops - sizes.cumsum()).repeat(sizes)
    return float(np.sort(values[others] - values[rows.repeat(sizes)])[middle].mean())


def _pairwise_powers(x: Tensor, p: int) -> np.ndarray:
    if x.shape[1] > _MAX_SCIPY_COLUMNS or len(x) < _MANY_ROWS:
        return torch.pdist(x, p).pow_(p).cpu().numpy()
    from scipy.spatial.distance import pdist  # On a few columns, torch takes ten times as long.

    return pdist(x.cpu().numpy(), "sqeuclidean" if p == 2 else "cityblock")


def _subsample(x: Tensor, max_rows: int) -> Tensor:
    if len(x) <= max_rows:
        return x
    return x[permutation(len(x))[:max_rows]]
