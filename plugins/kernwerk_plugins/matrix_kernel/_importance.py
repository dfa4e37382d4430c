"""How much each output's prediction depends on each column."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kernwerk_plugins.matrix_kernel._expansion import Expansion
from kernwerk_plugins.matrix_kernel._targets.targets import Targets

MAX_SAMPLE_ROWS = 512
# Wide tables get fewer rows, so that the work stays near this many differences, or a second or two.
_MAX_WORK, _MIN_ROWS = 2e9, 16
# Rows × the share of the variance that is explained. In simulations, about 1% of noise outputs exceeded the
# first on held-out rows. Those that exceeded the second in a fit had been given functions of their own.
_HELD_OUT_EVIDENCE, _FITTED_EVIDENCE = 6, 10
# No row's squared error counts for more variances than this.
_WILD = 25
# Well above the share of points that pass by chance.
_SHARE_OF_A_CURVE = 0.1


def sample_of(x: Tensor) -> Tensor:
    return x[
        torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:MAX_SAMPLE_ROWS].to(x.device)
    ]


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
    averaged, found = expansion.averaged(sample), []
    scopes = [set(term.columns.tolist()) for term in expansion.terms]
    for index, columns in enumerate(groups):
        changed = sample.clone()
        changed[:, columns] = sample.roll(1 + index % max(len(sample) - 1, 1), 0)[:, columns]
        terms = [j for j, own in enumerate(scopes) if not own.isdisjoint(columns)]
        own = expansion.part(changed, terms) - expansion.part(sample, terms)
        found.append((own + expansion.averaged(changed) - averaged).square().mean(0) / 2)
    return (torch.stack(found) / variances).where(variances > 0, 0)


@torch.no_grad()
def outputs_with_signal(targets: Targets, y: Tensor, fitted: Callable[[], Tensor]) -> Tensor:
    """(outputs,), on the CPU: whether the fit explains more of an output than it would of noise.

    `y` has the standardised targets. Without held-out rows, `fitted()` gives predictions for some of theirs.
    """
    variances = targets.variances.cpu()
    if targets.rows is None or targets.residuals is None:
        found = len(y) * fitted().cpu().var(0, correction=0) > _FITTED_EVIDENCE * variances
    else:
        residuals, y = targets.residuals.cpu(), y.cpu()
        deviations = (y[targets.rows.cpu()] - y.nanmean(0)).where(~residuals.isnan(), torch.nan)
        before, after = (
            each.square().minimum(_WILD * variances).nansum(0) for each in (deviations, residuals)
        )
        found = (~residuals.isnan()).sum(0) * (before / after).log() > _HELD_OUT_EVIDENCE
    # A curve's points borrow their functions from their neighbours, so they stand or fall together.
    return found if targets.curves is None else (found.double().mean() > _SHARE_OF_A_CURVE).expand_as(found)


def correlation(output_kernel: Tensor, has_signal: Tensor | None = None) -> Tensor:
    """An output without a share in the kernel, or without signal, is correlated with no other.

    A kernel of low rank gives noise a tiny multiple of some function, which would scale up to ±1.
    """
    if has_signal is not None:
        output_kernel = output_kernel * (has_signal[:, None] & has_signal).to(output_kernel)
    scales = output_kernel.diagonal().clamp_min(1e-12 * output_kernel.trace() + 1e-300).rsqrt()
    return (scales * output_kernel * scales[:, None]).clamp(-1, 1).fill_diagonal_(1)
