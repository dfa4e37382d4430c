"""The Hilbert-Schmidt independence criterion, as a function, a loss, a regulariser and a test; and CKA."""

from typing import TYPE_CHECKING, Any

from kernwerk import Loss, Offset, hookimpl
from kernwerk_plugins.hsic._cka import cka
from kernwerk_plugins.hsic._independence.hsic_test import HSICTestResult, hsic_test
from kernwerk_plugins.hsic._losses import FeatureHSICLoss, GroupHSICLoss, HSICLoss
from kernwerk_plugins.hsic._penalty import HSICPenalty
from kernwerk_plugins.hsic._statistic import hsic

if TYPE_CHECKING:
    from kernwerk_plugins.hsic._cka_metric import CKA

__all__ = [
    "CKA",
    "FeatureHSICLoss",
    "GroupHSICLoss",
    "HSICLoss",
    "HSICPenalty",
    "HSICTestResult",
    "Offset",
    "cka",
    "hsic",
    "hsic_test",
]


def __getattr__(name: str) -> Any:
    # Every command imports this package, and torchmetrics would add seconds to each.
    if name == "CKA":
        from kernwerk_plugins.hsic._cka_metric import CKA

        return CKA
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


@hookimpl
def register_losses() -> dict[str, type[Loss]]:
    return {"hsic": HSICLoss, "feature_hsic": FeatureHSICLoss, "group_hsic": GroupHSICLoss}
