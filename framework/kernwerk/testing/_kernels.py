"""The contracts of a kernel, on which the HSIC loss, the matrix-kernel learner and Granger graphs rely."""

import torch
from torch import Tensor

from kernwerk._interfaces.kernel import Kernel
from kernwerk.testing._assertions import (
    RTOL,
    finite_gradients,
    reload_into,
    require,
    require_close,
    require_tensor,
)
from kernwerk.testing._samples import cast, random_rows
from kernwerk.testing._subject import Subject

# Above 25, where torch.cdist switches to a matrix product, so that both of its paths are tested.
_N_SAMPLES = 48
# For comparisons with float32 or a finite difference, which are far less exact than float64.
_LOOSE_RTOL = 1e-3


def _fit_kernel(subject: Subject, dtype: torch.dtype = torch.float64) -> tuple[Kernel, Tensor]:
    x = random_rows(_N_SAMPLES).to(dtype)
    return cast(subject.make(), dtype).fit(x), x


def kernel_shape(subject: Subject) -> None:
    """forward must take (a, d) and (b, d) to (a, b), for any a and b, and leave its arguments alone."""
    kernel, x = _fit_kernel(subject)
    for a, b in ((7, 3), (1, 5), (5, 1), (1, 1)):
        require_tensor(kernel(x[:a], x[-b:]), (a, b), f"A block of {a} by {b} rows")
    require(torch.equal(x, random_rows(_N_SAMPLES)), "It changed the rows in place.")


def kernel_symmetry(subject: Subject) -> None:
    """Treat x and z alike."""
    kernel, x = _fit_kernel(subject)
    require_close(kernel(x[:9], x[9:]), kernel(x[9:], x[:9]).T, "k(x, z) differs from k(z, x)")


def kernel_positive_semi_definiteness(subject: Subject) -> None:
    """Use a formula that is an inner product of features; sums and products of kernels are."""
    kernel, x = _fit_kernel(subject)
    for spread in (0.1, 0.3, 1, 3):
        gram = kernel(spread * x, spread * x).detach().double()
        values = torch.linalg.eigvalsh((gram + gram.T) / 2)
        require(values[0] >= -RTOL * values.abs().max(), f"A Gram matrix has the eigenvalue {values[0]:.2g}.")


def kernel_blocks(subject: Subject) -> None:
    """An entry may depend on its own two rows only. Take anything else from the data in adapt."""
    kernel, x = _fit_kernel(subject)
    whole = kernel(x, x)
    pieced = torch.cat([torch.cat([kernel(a, b) for b in x.split(11)], 1) for a in x.split(20)])
    require_close(pieced, whole, "The blocks differ from the whole Gram matrix")


def kernel_gradients(subject: Subject) -> None:
    """Clamp before a root, whose slope at 0 is infinite, or use torch.cdist. Do not detach the rows."""
    for dtype in (torch.float32, torch.float64):
        kernel, x = _fit_kernel(subject, dtype)
        for duplicated in (torch.cat([x[:3], x[:3]]), torch.cat([x, x]), torch.zeros_like(x)):
            gram = kernel(duplicated.requires_grad_(), duplicated)
            finite_gradients(gram.sum(), [duplicated, *kernel.parameters()], "on duplicate rows")
    weights, direction, step = random_rows(5, _N_SAMPLES - 5, seed=1), random_rows(_N_SAMPLES, seed=2), 1e-6

    def total(points: Tensor) -> Tensor:
        return (weights * kernel(points[:5], points[5:])).sum()

    finite_difference = (total(x + step * direction) - total(x - step * direction)) / (2 * step)
    found = finite_gradients(total(x.requires_grad_()), [x], "on distinct rows")
    slope = (found[0] * direction).sum() if found else x.new_zeros(())
    require_close(slope, finite_difference, "The gradient differs from a finite difference", _LOOSE_RTOL)


def kernel_dtypes(subject: Subject) -> None:
    """Compute in the dtype of x, and bring your own tensors to it with .to(x)."""
    grams = []
    for dtype in (torch.float32, torch.float64):
        torch.default_generator.manual_seed(0)
        x = random_rows(_N_SAMPLES).to(dtype)
        # Not cast: the matrix-kernel learner hands float64 rows to the kernel as it was built.
        grams.append(subject.make().fit(x)(x[:9], x[9:]))
        require(grams[-1].dtype == dtype, f"Rows in {dtype} gave a block in {grams[-1].dtype}.")
    require_close(grams[0].double(), grams[1], "float32 differs from float64", _LOOSE_RTOL)


def kernel_reload(subject: Subject) -> None:
    """Keep what adapt finds, and anything random, in buffers. One that the data sizes starts empty."""
    kernel, x = subject.make().double().fit(3 * random_rows(_N_SAMPLES, seed=1)), random_rows(_N_SAMPLES)
    again = reload_into(kernel, subject.make().double()).fit(x)
    require_close(again(x, x), kernel(x, x), "The reloaded kernel differs from the stored one")


def kernel_update(subject: Subject) -> None:
    """With a momentum, keep what update finds in buffers, and leave the rows alone."""
    kernel, x = _fit_kernel(subject)
    if any(getattr(part, "momentum", 0) for part in kernel.modules() if isinstance(part, Kernel)):
        drifted = 3 * x
        with torch.no_grad():
            kernel.update(drifted)
        require(torch.equal(drifted, 3 * x), "It changed the rows in place.")
        again = reload_into(kernel, subject.make().double())
        require_close(again(x, x), kernel(x, x), "After update, the reloaded kernel differs")


def kernel_gaussian_features(subject: Subject) -> None:
    """Return u(x) with k(x, z) = exp(-|u(x) - u(z)|^2 / 2), or remove the method."""
    kernel, x = _fit_kernel(subject)
    left, right = kernel.gaussian_features(x[:9]), kernel.gaussian_features(x[9:])
    if left is not None and right is not None:
        fast = (-(left[:, None] - right).square().sum(2) / 2).exp()
        require_close(fast, kernel(x[:9], x[9:]), "The fast path differs from forward")
    if (sigma := kernel.gaussian_bandwidth()) is not None:
        fast = (-torch.cdist(x, x).square() / (2 * sigma**2)).exp()
        require_close(fast, kernel(x, x), "gaussian_bandwidth does not describe forward")


def kernel_shift_free(subject: Subject) -> None:
    """Set shift_free = False."""
    kernel, x = _fit_kernel(subject)
    if kernel.shift_free:
        centring, shifted = torch.eye(_N_SAMPLES, dtype=x.dtype) - 1 / _N_SAMPLES, x + random_rows(1, seed=1)
        before, after = (centring @ kernel(part, part).double() @ centring for part in (x, shifted))
        require_close(after, before, "Shifting the rows changes the centred Gram matrix")


KERNEL_CONTRACTS = [
    kernel_shape,
    kernel_symmetry,
    kernel_positive_semi_definiteness,
    kernel_blocks,
    kernel_gradients,
    kernel_dtypes,
    kernel_reload,
    kernel_update,
    kernel_gaussian_features,
    kernel_shift_free,
]
