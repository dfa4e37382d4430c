"""The length of a run, which schedules and the warm start need before the Trainer exists."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.solver import Solver


@dataclass(frozen=True)
class TrainingPlan:
    #: The batches of an epoch, after Lightning's limits.
    batches: int
    #: Optimiser steps, in an epoch and at most in all.
    steps_per_epoch: int
    steps: int
    #: There is a validation set, and the limits leave some of it.
    validates: bool

    @classmethod
    def of(cls, keys: Mapping[str, Any], solver: Solver, batches: int, has_validation: bool) -> Self:
        """`keys` are those of the Trainer, and `batches` those of an epoch without limits."""
        dev_batches = int(keys.get("fast_dev_run", 0))
        shared_limit = dev_batches or keys.get("overfit_batches")
        used = apply_limit(batches, shared_limit or keys.get("limit_train_batches", 1.0))
        if used == 0:
            raise KernwerkError("The trainer keys allowed no step. Raise their limits.")
        per_epoch = math.ceil(used / keys.get("accumulate_grad_batches", 1))
        if keys.keys() & {"max_epochs", "max_steps"}:
            steps = min(keys.get("max_epochs", math.inf) * per_epoch, keys.get("max_steps", math.inf))
        else:
            epochs = max(solver.epochs(batches), keys.get("min_epochs", 0))
            steps = max(epochs * per_epoch, keys.get("min_steps", 0))
        validates = has_validation and bool(shared_limit or keys.get("limit_val_batches", 1.0))
        return cls(used, per_epoch, per_epoch if dev_batches else int(steps), validates)


def apply_limit(batches: int, limit: int | float) -> int:
    """Apply a batch limit as Lightning does: an integer is a count, and a float a fraction."""
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)
