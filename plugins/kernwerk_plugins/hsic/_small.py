"""Two Gaussian kernels on a small batch, where the number of operations counts and their size does not.

The formulas are those of the tiled path, on both whole matrices at once and in float64.
"""

import torch
from torch import Tensor

from kernwerk_plugins.hsic._outcome import Contrast, Outcome

_MOST_ROWS = 128
# Features are not centred here, and beyond this squared norm their distances would lose digits.
_LARGEST_NORM = 1e4


def small_gaussian(x: Tensor, y: Tensor, unbiased: bool) -> Outcome | None:
    """From float64 Gaussian features; None where they need the tiled path."""
    m = len(x)
    if m > _MOST_ROWS:
        return None
    wanted = [source.requires_grad and torch.is_grad_enabled() for source in (x, y)]
    with torch.inference_mode():  # Operations are cheaper here than under no_grad.
        products = torch.stack([x.mm(x.t()), y.mm(y.t())])
        norms = products.diagonal(0, 1, 2).unsqueeze(1)
        if not norms.max().item() < _LARGEST_NORM:
            return None
        grams = products.sub_(norms + norms.mT, alpha=0.5).clamp_min_(-300).exp_()
        if unbiased:
            grams.diagonal(0, 1, 2).zero_()
        sums = grams.sum(2, keepdim=True)
        totals = sums.sum(1, keepdim=True)
        shifts = sums.sub_(totals, alpha=0.5 / (m - 1 if unbiased else m))
        centred = torch.sub(grams, shifts + shifts.mT, alpha=1 / (m - 2 if unbiased else m))
        weights = centred.flip(0).mul_(grams)
        weight_sums = weights.sum(2, keepdim=True)
        gradients = [
            (weight_sums[side] * rows).addmm_(weights[side], rows, beta=-2, alpha=2) if wanted[side] else None
            for side, rows in enumerate((x, y))
        ]
        total = weight_sums[1].sum().item()
    means = [(each - (0 if unbiased else m)) / (m * (m - 1)) for ((each,),) in totals.tolist()]
    return Outcome(total, [x, y], gradients, [Contrast(m, mean, mean) for mean in means])
