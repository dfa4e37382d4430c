"""How much each output's prediction depends on each column."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kernwerk.utils import permutation
from kernwerk_plugins.matrix_kernel._expansion import Expansion

_IMPORTANCE_ROWS = 512
# Wide tables get fewer rows, so that the work stays near this many differences, or a second or two.
_MAX_WORK, _MIN_ROWS = 2e9, 16


def subsample(x: Tensor) -> Tensor:
    """The rows on which the importances are estimated."""
    return x[permutation(len(x))[:_IMPORTANCE_ROWS].to(x.device)]


@torch.no_grad()
def column_importances(
    expansion: Expansion, sample: Tensor, groups: Sequence[Sequence[int]], variances: Tensor
) -> Tensor:
    """(groups, outputs): the prediction's variance that a group of columns takes part in, over `variances`.

    This is Jansen's estimate of Sobol's total effect: half the mean squared change when the group's values
    are taken from another row of the shuffled `sample`.
    """
    work = len(groups) * sample.shape[1] * max(len(expansion.coefficients), 1)
    sample = sample[: max(int(_MAX_WORK / work), _MIN_ROWS)]
    averaged, found = expansion.predict_candidates(sample), []
    scopes = [set(term.columns.tolist()) for term in expansion.terms]
    for index, columns in enumerate(groups):
        changed = sample.clone()
        changed[:, columns] = sample.roll(1 + index % max(len(sample) - 1, 1), 0)[:, columns]
        terms = [j for j, own in enumerate(scopes) if not own.isdisjoint(columns)]
        own = expansion.predict_terms(changed, terms) - expansion.predict_terms(sample, terms)
        found.append((own + expansion.predict_candidates(changed) - averaged).square().mean(0) / 2)
    return (torch.stack(found) / variances).where(variances > 0, 0)


def correlation(output_kernel: Tensor, has_signal: Tensor | None = None) -> Tensor:
    """An output without a share in the kernel, or without signal, is correlated with no other.

    A kernel of low rank gives noise a tiny multiple of some function, which would scale up to ±1.
    """
    if has_signal is not None:
        output_kernel = output_kernel * (has_signal[:, None] & has_signal).to(output_kernel)
    scales = output_kernel.diagonal().clamp_min(1e-12 * output_kernel.trace() + 1e-300).rsqrt()
    return (scales * output_kernel * scales[:, None]).clamp(-1, 1).fill_diagonal_(1)
