"""Per-sample losses, and two ways to combine or reweight other losses."""

from kernwerk import Loss, hookimpl
from kernwerk_plugins.losses._losses import AbsoluteError, CrossEntropy, GroupDRO, SquaredError, WeightedSum

__all__ = ["AbsoluteError", "CrossEntropy", "GroupDRO", "SquaredError", "WeightedSum"]


@hookimpl
def register_losses() -> dict[str, type[Loss]]:
    return {
        "mse": SquaredError,
        "mae": AbsoluteError,
        "cross_entropy": CrossEntropy,
        "sum": WeightedSum,
        "group_dro": GroupDRO,
    }
