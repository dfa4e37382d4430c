"""Linear kernels, for which HSIC needs no more memory than the rows themselves take."""

from collections.abc import Iterable

from torch import Tensor

from kernwerk import Kernel
from kernwerk_plugins.hsic._centring import augment_features, centred, feature_terms
from kernwerk_plugins.kernels import Linear


def are_linear(kernels: Iterable[Kernel]) -> bool:
    return all(type(kernel) is Linear for kernel in kernels)


def linear_hsic(
    rows: tuple[Tensor, Tensor], unbiased: bool, pairs: Iterable[tuple[int, int]]
) -> list[Tensor]:
    """Σ K̃∘L̃ for these pairs of arguments: from Gram matrices, or from covariances if those are smaller."""
    m = len(rows[0])
    shifted = [x.double() - x[0].detach().double() for x in rows]  # Makes a constant exactly zero.
    x, y = (each - each.mean(0) for each in shifted)
    if m <= max(x.shape[1], y.shape[1]):
        grams = [centred(each @ each.T, unbiased) for each in (x, y)]
        return [(grams[a] * grams[b]).sum() for a, b in pairs]
    if not unbiased:
        return [((x, y)[a].T @ (x, y)[b]).square().sum() for a, b in pairs]
    features = augment_features(x), augment_features(y)
    return [feature_terms(features[a].T @ features[b], m)[0] for a, b in pairs]
