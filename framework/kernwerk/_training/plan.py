"""How long a run is. Schedules and the warm start need to know before the Trainer exists."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.solver import Solver


@dataclass(frozen=True)
class Plan:
    #: The training rows.
    rows: int
    #: The batches of an epoch, after Lightning's limits.
    batches: int
    #: Optimiser steps, in an epoch and at most in all.
    steps_per_epoch: int
    steps: int
    #: There are validation rows, and the limits leave some.
    validates: bool

    @classmethod
    def of(
        cls, keys: Mapping[str, Any], solver: Solver, rows: int, batches: int, has_validation: bool
    ) -> Self:
        """`keys` are those of the Trainer, and `batches` those of an epoch without limits."""
        trial = int(keys.get("fast_dev_run", 0))
        for_both = trial or keys.get("overfit_batches")
        used = limited(batches, for_both or keys.get("limit_train_batches", 1.0))
        if used == 0:
            raise KernwerkError("The trainer keys allowed no step. Raise their limits.")
        per_epoch = math.ceil(used / keys.get("accumulate_grad_batches", 1))
        if keys.keys() & {"max_epochs", "max_steps"}:
            steps = min(keys.get("max_epochs", math.inf) * per_epoch, keys.get("max_steps", math.inf))
        else:
            epochs = max(solver.epochs(batches), keys.get("min_epochs", 0))
            steps = max(epochs * per_epoch, keys.get("min_steps", 0))
        validates = has_validation and bool(for_both or keys.get("limit_val_batches", 1.0))
        return cls(rows, used, per_epoch, per_epoch if trial else int(steps), validates)


def limited(batches: int, limit: int | float) -> int:
    """As Lightning reads a limit: an integer is a count, and a float a share."""
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)
