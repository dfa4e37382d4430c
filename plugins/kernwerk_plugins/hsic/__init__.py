"""The Hilbert-Schmidt independence criterion, as a function, a loss and a test."""

import sys

from kernwerk import Loss, Offset, hookimpl
from kernwerk_plugins.hsic._group_loss import GroupHSICLoss
from kernwerk_plugins.hsic._independence.hsic_test import HSICTestResult, hsic_test
from kernwerk_plugins.hsic._loss import FeatureHSICLoss, HSICLoss
from kernwerk_plugins.hsic._statistic import hsic

__all__ = ["FeatureHSICLoss", "GroupHSICLoss", "HSICLoss", "HSICTestResult", "Offset", "hsic", "hsic_test"]

# Where pickles of earlier releases look for `HSICTestResult`.
sys.modules[f"{__name__}._test"] = sys.modules[HSICTestResult.__module__]


@hookimpl
def register_losses() -> dict[str, type[Loss]]:
    return {"hsic": HSICLoss, "feature_hsic": FeatureHSICLoss, "group_hsic": GroupHSICLoss}
