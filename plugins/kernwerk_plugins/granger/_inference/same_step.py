"""Links that are faster than the sampling: what two nodes' innovations share, given all other nodes'."""

import torch
from torch import Tensor

from kernwerk_plugins.granger._data.design import Design
from kernwerk_plugins.granger._inference.regression import Regression
from kernwerk_plugins.granger._inference.significance import blend, heavy_tails, robust_share

# A rule of thumb: the residual degrees of freedom that the test needs.
_MIN_SAME_STEP_DEGREES = 10
# It keeps a covariance invertible where groups overlap.
_RIDGE = 1e-6


def same_step_scores(design: Design, residuals: Tensor) -> Tensor:
    """(nodes, nodes) on the CPU: the size of the partial correlation, of residuals from all ranks.

    The correlations are shrunk by the share of the rows that their number uses up.
    """
    residuals = _normalise(design, residuals)
    rows, outputs = residuals.shape
    partial = _partial_correlations(design, residuals, outputs / (rows + outputs))[0]
    return _by_pair(design, partial.square()).sqrt().cpu()


def same_step_p_values(regression: Regression) -> Tensor | None:
    """(nodes, nodes) on the CPU, by the test of the edges. None where the rows are too few."""
    from scipy.special import fdtrc

    design = regression.design
    residuals = _normalise(design, design.gather(regression.residuals))
    rows, outputs = residuals.shape
    spare = design.ranks.first(regression.degrees.item()) - outputs + 1
    if not regression.is_complete or spare < _MIN_SAME_STEP_DEGREES:
        return None
    r, u = _partial_correlations(design, residuals, _RIDGE)
    r = r.clamp(-1 + 1e-9, 1 - 1e-9)
    # Given the rest, a is uₐ + r·uᵦ and b is uᵦ + r·uₐ, up to scale. So the sums are moments of u.
    m22, m31, m40 = u.square().T @ u.square(), u.pow(3).T @ u, u.pow(4).sum(0)[:, None]
    both = m22 + r * (2 * m31 + r * m40)  # Σ (uᵦ + r·uₐ)²·uₐ²
    products = r**2 * (m40 + m40.T) + 2 * r * (1 + r**2) * (m31 + m31.T) + (1 + 4 * r**2 + r**4) * m22
    rest = 1 - r.square()
    # In units of the variance that is left of one node once the other is known.
    excess = rows * (both + both.T) / (2 * rest) - 1
    error = (2 * m40.maximum(m40.T)).sqrt()
    tails = heavy_tails(u)
    share = robust_share(excess, error).maximum(tails.minimum(tails[:, None]))
    constant = spare * r.square() / rest
    robust = constant / (rows * products / rest**3).clamp_min(1)
    total = _by_pair(design, blend(constant, robust, share)).cpu()
    tested = _by_pair(design, torch.ones_like(r)).cpu()
    return torch.from_numpy(fdtrc(tested.numpy(), spare, (total / tested).numpy()))


def _normalise(design: Design, residuals: Tensor) -> Tensor:
    """To norm 1. A constant becomes 0, and so does a combination of others, which would hide their links."""
    residuals = residuals - residuals.mean(0)
    norms = residuals.square().sum(0).sqrt()
    has_inputs = torch.tensor([*map(bool, design.series.cleaned.inputs.values())], device=norms.device)
    return residuals / norms.clamp_min(1e-4) * (has_inputs[design.effect] & (norms > 1e-4))


def _partial_correlations(design: Design, residuals: Tensor, shrinkage: float) -> tuple[Tensor, Tensor]:
    """Between outputs; and what is left of each given the other nodes, orthonormal within a node."""
    identity = torch.eye(residuals.shape[1]).to(residuals)
    precision = torch.linalg.inv((1 - shrinkage) * residuals.T @ residuals + shrinkage * identity)
    factor = torch.linalg.cholesky(precision * (design.effect == design.effect[:, None]))
    whitened = torch.linalg.solve_triangular(factor, precision, upper=False)
    partial = -torch.linalg.solve_triangular(factor, whitened.T, upper=False)
    return partial * (design.effect != design.effect[:, None]), residuals @ whitened.T


def _by_pair(design: Design, values: Tensor) -> Tensor:
    return design.by_effect(design.by_effect(values).T)
