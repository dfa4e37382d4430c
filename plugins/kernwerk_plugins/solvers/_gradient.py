import math
from collections.abc import Callable
from typing import Literal

from torch import optim
from torch.optim.lr_scheduler import LambdaLR

from kernwerk import KernwerkError, Loss, Model, Problem, Solver, Split, Step, check_choice

_SCHEDULES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
_DEFAULT_EPOCHS = 100
# A small table has few steps an epoch, and needs more epochs for the weights to get anywhere.
_DEFAULT_STEPS = 5000


class Gradient(Solver):
    """Mini-batch gradient steps, with early stopping on the validation rows' prediction error.

    `momentum` applies to SGD. `weight_decay` is decoupled under AdamW, and an l₂ penalty otherwise.
    """

    def __init__(
        self,
        optimizer: Literal["adamw", "adam", "sgd"] = "adamw",
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.9,
        schedule: Literal["constant", "linear", "cosine"] = "constant",
        batch_size: int = 32,
        patience: int | None = 15,
        validation_fraction: float = 0.1,
    ) -> None:
        check_choice("optimizer", optimizer, ["adamw", "adam", "sgd"])
        check_choice("schedule", schedule, _SCHEDULES)
        for name, value in {"lr": lr, "batch_size": batch_size, "patience": patience}.items():
            if value is not None and not 0 < value < math.inf:
                raise KernwerkError(f"{name} must be positive, not {value}.")
        if not (0 <= weight_decay < math.inf and 0 <= momentum < 1):
            raise KernwerkError("weight_decay must not be negative, and momentum must lie in [0, 1).")
        self._optimizer, self._schedule = optimizer, _SCHEDULES[schedule]
        self._lr, self._weight_decay, self._momentum = lr, weight_decay, momentum
        self.batch_size, self.patience, self.validation_fraction = batch_size, patience, validation_fraction

    def objection(self, model: type[Model], loss: Loss) -> str | None:
        if self.batch_size is not None and self.batch_size < loss.min_batch_size:
            return f"the loss needs a batch_size of at least {loss.min_batch_size}"
        return None

    def epochs(self, steps_per_epoch: int) -> int:
        return max(_DEFAULT_EPOCHS, math.ceil(_DEFAULT_STEPS / steps_per_epoch))

    def start(self, problem: Problem) -> None:
        super().start(problem)
        problem.model.prepare(problem.train)

    def optimizer(self, total_steps: int) -> tuple[optim.Optimizer, LambdaLR]:
        groups = [
            {"params": list(self.problem.model.parameters()), "weight_decay": self._weight_decay},
            {"params": list(self.problem.loss.parameters()), "weight_decay": 0.0},
        ]
        optimizer: optim.Optimizer
        if self._optimizer == "sgd":
            optimizer = optim.SGD(groups, lr=self._lr, momentum=self._momentum)
        else:
            adam = optim.AdamW if self._optimizer == "adamw" else optim.Adam
            optimizer = adam(groups, lr=self._lr, fused=True)
        return optimizer, LambdaLR(optimizer, lambda step: self._schedule(min(step / total_steps, 1.0)))

    def step(self, batch: Split) -> Step:
        return Step(self.problem.objective(batch))
