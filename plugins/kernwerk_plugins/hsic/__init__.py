"""The Hilbert-Schmidt independence criterion, as a function and as a loss."""

from kernwerk import Loss, Offset, hookimpl
from kernwerk_plugins.hsic._loss import HSICLoss
from kernwerk_plugins.hsic._statistic import hsic

__all__ = ["HSICLoss", "Offset", "hsic"]


@hookimpl
def register_losses() -> dict[str, type[Loss]]:
    return {"hsic": HSICLoss}
