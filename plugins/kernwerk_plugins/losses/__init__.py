"""Per-sample losses, and two ways to combine or reweight other losses."""

from kernwerk import Loss, hookimpl
from kernwerk_plugins.losses._group_dro import GroupDRO
from kernwerk_plugins.losses._pointwise import AbsoluteError, CrossEntropy, SquaredError
from kernwerk_plugins.losses._weighted_sum import WeightedSum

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
