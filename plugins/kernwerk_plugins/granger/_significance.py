"""The tests: of each edge, of each link within one step, and of an edge's stability over time.

An edge gets a p-value given the past of all other nodes. It is the F test of the cause's features, which is
exact for normal noise of constant size. As far as the residuals are larger in the rows that carry the
evidence, it turns into a score test with a robust (sandwich) variance. So heavy tails, changing noise and
rare events cost power and not validity. The features do not depend on any effect, so nothing that was fitted
or selected biases it.

A link within one step is what two nodes' innovations share, given those of all other nodes.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kernwerk_plugins.granger._design import Controls, Design, orthonormal_basis, possible_edges, product
from kernwerk_plugins.granger._messages import Messages
from kernwerk_plugins.granger._regression import (
    Causes,
    NullFit,
    Regression,
    squared_z,
    two_sided_p_value,
    variance_inflation,
)

# The share of the level for products. The rest is halved between the first kernel's features and all.
_PRODUCT_SHARE = 0.1
# The conventional level, for any chance product in the whole graph. Each product counts for both factors.
_INTERACTION_LEVEL = 0.05
# The variance stays constant until the robust one is this many standard errors above it.
_TOLERATED_ERRORS = 1.5
# Heuristic: prewhitening starts at the first persistence, and is complete after a further rise by the second.
_HARMLESS_PERSISTENCE, _PERSISTENCE_RAMP = 0.02, 0.15
# A whitened residual variance below this is rounding.
_MIN_NOISE = 0.1
# Bounds one batch of robust variances to 16 MB an array.
_CHUNK_ENTRIES = 2_000_000

# A rule of thumb: the residual degrees of freedom that the same-step test needs.
_MIN_SAME_STEP_DEGREES = 10
# It keeps a covariance invertible where groups overlap.
_RIDGE = 1e-6


@dataclass(frozen=True)
class EdgeTests:
    #: (causes, effects) on the CPU, or None where the series are too short.
    p_values: Tensor | None
    #: The effects in which causes were found to act in products. The joint kernel is tried on them.
    interacting: list[int]
    #: The nodes whose features were truncated for lack of rows.
    truncated: list[int]
    #: The nodes whose past follows, in part, from that of the others.
    collinear: list[int]


def edge_tests(regression: Regression) -> EdgeTests:
    """Test each cause of each effect."""
    design, local, products = regression.design, regression.design.local, regression.products
    if not regression.is_complete:
        return EdgeTests(None, [], [], [])
    instruments, persistence = _prewhiten(regression.columns, design.rows, regression.kept)
    instruments, allowance = design.controls.project_out(instruments), 1 + persistence.item()
    rest, tails = regression.residualise(instruments), _heavy_tails(regression.residuals)
    p_values = torch.ones(local.allowed.shape, dtype=torch.float64)
    for causes in regression.batches():
        kept = regression.kept[causes.columns[0]]
        first = regression.is_first[causes.columns[0]][kept]
        tested = causes.given_others(instruments, rest, kept)
        sets = [tested] if first.all() else [tested[:, :, first], tested]
        by_set = _p_values(regression, causes, sets, tails, allowance)
        p_values[causes.nodes.cpu()] = len(sets) * by_set.amin(0)  # Bonferroni
    of_products = _of_products(regression)
    if products.candidates.any():
        p_values = (p_values / (1 - _PRODUCT_SHARE)).minimum(of_products / _PRODUCT_SHARE)
    p_values = torch.where(local.allowed.cpu(), p_values.clamp_max(1), 1)
    # Among many effects the search finds some product by chance, and each would cost a joint fit.
    is_clear = (of_products * design.nodes**2 / 2 <= _INTERACTION_LEVEL).any(0)
    interacting = design.ranks.collect(
        (design.share.start + (products.is_mixed.any(1).cpu() & is_clear).nonzero()[:, 0]).tolist()
    )
    cut = regression.cause[~regression.kept & regression.is_first & regression.candidates[regression.cause]]
    return EdgeTests(
        design.gather(p_values),
        [i for part in interacting for i in part],
        cut.unique().tolist(),
        regression.collinear_nodes(),
    )


def _p_values(
    regression: Regression, causes: Causes, sets: list[Tensor], tails: Tensor, allowance: float
) -> Tensor:
    """(sets of columns, causes, effects). The statistics are divided by `allowance`."""
    from scipy.special import fdtrc

    local = regression.design.local
    inflation = variance_inflation(regression.leverage - causes.basis.square().sum(2, keepdim=True))[:, None]
    sets = [_with_offset_correction(orthonormal_basis(each), regression.design.controls) for each in sets]
    found = inflation.new_empty(3, len(sets), len(causes.nodes), len(local.effect))
    for fit in regression.null_fits(causes):
        for index, each in enumerate(sets):
            parts = _statistic(orthonormal_basis(fit.residualise(each)), fit, inflation, tails[fit.outputs])
            found[:, index, :, fit.outputs] = torch.stack(
                [*map(fit.by_output, torch.broadcast_tensors(*parts))]
            )
    # An effect of several outputs gets Hotelling and Lawley's trace, in its approximation by F.
    total, tested, spare = local.by_effect(found).cpu()
    outputs = local.effect.bincount(minlength=local.nodes).cpu()
    spare, tested = (spare / outputs).clamp_min(outputs + 1), tested.round().clamp_min(1)
    ratio = total * (spare - outputs + 1) / (spare * tested * allowance)
    return torch.from_numpy(fdtrc(tested.numpy(), (spare - outputs + 1).numpy(), ratio.numpy()))


def _statistic(
    basis: Tensor, fit: NullFit, inflation: Tensor, tails: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The explained squares over the noise's variance, and the degrees of freedom of both."""
    residuals, leverage = fit.residuals, basis.square().sum(3, keepdim=True)
    scores, tested = basis.mT @ residuals, leverage.sum(2)
    explained, spare = scores.square().sum(2), (fit.degrees - tested).clamp_min(1)
    noise = ((residuals.square().sum(2) - explained) / spare).clamp_min(_MIN_NOISE)
    fitted = product(basis, scores)
    # A row's residual from a fit on the other rows: a true effect is not in it, but one coincidence is.
    left_out = torch.addcmul(residuals, residuals, leverage).sub_(fitted).square_()
    weights = fitted.square_().mul_(inflation).div_(explained.clamp_min(1e-30)[:, :, None])
    excess = torch.linalg.vecdot(weights, left_out, dim=2) / noise - 1
    error = (2 * torch.linalg.vecdot(weights, weights, dim=2)).sqrt()
    share = _robust_share(excess, error).maximum(tails.view(excess.shape[1:]))
    # A statistic below its mean is far from significant with either variance.
    constant = explained / noise
    share *= constant > tested
    robust = constant.clone()
    for cause, own, output in (
        part.T for part in share.nonzero().split(_CHUNK_ENTRIES // basis[0, 0].numel() + 1)
    ):
        terms = basis[cause, own] * residuals[cause, own, :, output, None] * inflation[cause, 0].sqrt()
        variances, axes = torch.linalg.eigh(terms.mT @ terms)
        squares = (scores[cause, own, None, :, output] @ axes)[:, 0].square()
        robust[cause, own, output] = (squares / variances.maximum(noise[cause, own, output, None])).sum(1)
    return _blend(constant, robust, share), tested, spare


def _heavy_tails(residuals: Tensor) -> Tensor:
    """For each column, the least share of the robust variance. Noise of changing size has heavy tails."""
    kurtosis = residuals.pow(4).mean(0) / residuals.square().mean(0).square().clamp_min(1e-300)
    return _robust_share(kurtosis - 3, kurtosis.new_tensor(24 / len(residuals)).sqrt())


def _robust_share(excess: Tensor, error: Tensor) -> Tensor:
    """Breiman's garrote, on how far the variance exceeds the constant one, and the standard error of that."""
    return (1 - (_TOLERATED_ERRORS * error / excess.clamp_min(1e-9)).square()).clamp_min(0) * (excess > 0)


def _blend(constant: Tensor, robust: Tensor, share: Tensor) -> Tensor:
    """Of two statistics, by mixing the variances that they are divided by."""
    return constant * robust / torch.lerp(robust, constant, share).clamp_min(1e-300)


def _of_products(regression: Regression) -> Tensor:
    """For each factor of an effect's products, the Bonferroni p-value of its best, given the others'."""
    local, products = regression.design.local, regression.products
    p_values = torch.ones_like(local.allowed, dtype=torch.float64)
    for pairs in regression.product_pairs():
        z = squared_z(
            pairs.columns, pairs.columns.square(), pairs.residuals, variance_inflation(regression.leverage)
        )
        tests = products.candidates[pairs.cause] * pairs.is_output.sum(1)
        p_values[pairs.cause, pairs.effect] = two_sided_p_value(z.amax((1, 2))) * tests
    return p_values.cpu()


def _prewhiten(x: Tensor, rows: Tensor, kept: Tensor) -> tuple[Tensor, Tensor]:
    """The instruments that are tested in place of the features, and the persistence to allow for.

    Autocorrelated series have few effective samples, so a regression on many of them finds spurious links.
    The larger their total persistence per row, the more each feature is replaced by its AR(1) innovations.
    That leaves a bias of about this persistence in the statistic. The features have mean 0 and norm 1.
    """
    follows = (rows.diff() == 1).nonzero()[:, 0] + 1
    now, before = x[follows], x[follows - 1]
    sizes = (now.square().sum(0) * before.square().sum(0)).sqrt().clamp_min(1e-12)
    autocorrelation = ((now * before).sum(0) / sizes).clamp(-0.99, 0.99)
    persistence = (autocorrelation.square() / (1 - autocorrelation.square()))[kept].sum() / len(x)
    persistence = (persistence - _HARMLESS_PERSISTENCE).clamp(0, _PERSISTENCE_RAMP)
    shares = autocorrelation * (persistence / _PERSISTENCE_RAMP).sqrt()
    filtered = x * (1 - shares.square()).sqrt()  # For rows that have none before them.
    filtered[follows] = now - shares * before
    return filtered, persistence


def _with_offset_correction(basis: Tensor, controls: Controls) -> Tensor:
    """Undo most of the O(1/length) bias that arises because a trial's mean includes its future."""
    trial, counts, corrected = controls.level, controls.counts, basis.clone()
    for lead in range(1, min(int(counts.median()) // 3, 12) + 1 if trial.any() else 0):
        corrected[:, :-lead] += basis[:, lead:] * (trial[lead:] == trial[:-lead])[:, None] / counts[:-lead]
    return corrected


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
    tails = _heavy_tails(u)
    share = _robust_share(excess, error).maximum(tails.minimum(tails[:, None]))
    constant = spare * r.square() / rest
    robust = constant / (rows * products / rest**3).clamp_min(1)
    total = _by_pair(design, _blend(constant, robust, share)).cpu()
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


def edge_stability(design: Design, windows: int, fdr: float, messages: Messages) -> np.ndarray:
    """(causes, effects): the share of the windows, each of half the rows, in which an edge is significant.

    The windows start at even distances and wrap round, so each row is in half of them. They keep the features
    and lags of the whole series.
    """
    rows, shares = design.rows.cpu().numpy(), np.zeros(design.allowed.shape)
    for index in range(windows):
        messages.progress(f"window {index + 1} of {windows}")
        window = np.sort(np.roll(rows, -index * len(rows) // windows)[: len(rows) // 2])
        p_values = edge_tests(Regression(design.series.design(design.lags, window))).p_values
        if p_values is None:
            messages.warn("Half the rows are too few for a test, so the edges have no stability.")
            return np.full(shares.shape, np.nan)
        shares += q_values(p_values.numpy(), possible_edges(design)) <= fdr
    return shares / windows


def q_values(p_values: np.ndarray, tested: np.ndarray) -> np.ndarray:
    """Benjamini and Hochberg's, among the tested entries. The others get 1."""
    from scipy.stats import false_discovery_control

    found = np.ones(p_values.shape)
    found[tested] = false_discovery_control(p_values[tested])
    return found
