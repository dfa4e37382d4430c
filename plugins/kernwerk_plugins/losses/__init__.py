"""Per-sample losses, ways to combine or reweight other losses, and penalties for domain generalisation."""

from kernwerk import Loss, hookimpl
from kernwerk_plugins.losses._domains import (
    CORAL,
    FEATURE_MOMENTUM,
    IRM,
    MMD,
    DefaultLoss,
    FeatureKernel,
    VREx,
    kernel_on_features,
)
from kernwerk_plugins.losses._losses import (
    AbsoluteError,
    BinaryCrossEntropy,
    CrossEntropy,
    GroupDRO,
    SquaredError,
    WeightedSum,
)

__all__ = [
    "CORAL",
    "FEATURE_MOMENTUM",
    "IRM",
    "MMD",
    "AbsoluteError",
    "BinaryCrossEntropy",
    "CrossEntropy",
    "DefaultLoss",
    "FeatureKernel",
    "GroupDRO",
    "SquaredError",
    "VREx",
    "WeightedSum",
    "kernel_on_features",
]


@hookimpl
def register_losses() -> dict[str, type[Loss]]:
    return {
        "mse": SquaredError,
        "mae": AbsoluteError,
        "cross_entropy": CrossEntropy,
        "binary_cross_entropy": BinaryCrossEntropy,
        "sum": WeightedSum,
        "group_dro": GroupDRO,
        "coral": CORAL,
        "mmd": MMD,
        "irm": IRM,
        "vrex": VREx,
    }
