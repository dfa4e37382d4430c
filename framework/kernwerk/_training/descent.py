"""One step of a solver's optimiser.

Lightning's automatic optimisation would do the same, but its hooks cost more than a small model's whole step.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from kernwerk._interfaces.solver import Problem, Step
from kernwerk._training.division import average_gradients, divided_forward
from kernwerk._training.options import TrainerOptions


class Descent:
    def __init__(
        self, optimizer: Optimizer, schedule: LRScheduler, problem: Problem, options: TrainerOptions
    ) -> None:
        self._optimizer, self._schedule, self._problem, self._options = optimizer, schedule, problem, options
        self._device = problem.train.inputs.device.type
        self._scaler = torch.amp.GradScaler(self._device, enabled=options.mixed == torch.float16)

    def step(self, forward: Callable[[], Step]) -> Step:
        steps: list[Step] = []

        def closure() -> Any:  # An optimiser such as L-BFGS calls it several times.
            self._optimizer.zero_grad()
            steps.append(self._in_context(forward))
            self._backward(steps[-1].objective)
            return steps[-1].objective

        if self._scaler.is_enabled():
            closure()
            self._scaler.step(self._optimizer)
            self._scaler.update()
        else:
            self._optimizer.step(closure)
        self._schedule.step()
        return steps[0]

    def _in_context(self, forward: Callable[[], Step]) -> Step:
        model, ranks, mixed = self._problem.model, self._problem.ranks, self._options.mixed
        with (
            torch.autocast(self._device, mixed) if mixed else nullcontext(),
            divided_forward(model, ranks) if ranks.count > 1 else nullcontext(),
        ):
            return forward()

    def _backward(self, objective: Tensor) -> None:
        self._scaler.scale(objective).backward()
        parameters = [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
        if self._problem.ranks.count > 1:
            average_gradients(parameters, self._problem.ranks)
        for group in self._optimizer.param_groups:
            if group.get("rounding"):
                _drop_rounding(group["params"], group["rounding"])
        if self._options.clip:
            self._scaler.unscale_(self._optimizer)
            clip = nn.utils.clip_grad_value_ if self._options.clip_by == "value" else nn.utils.clip_grad_norm_
            clip(parameters, self._options.clip)

    def state(self) -> list[dict[str, Any]]:
        return [self._optimizer.state_dict(), self._schedule.state_dict(), self._scaler.state_dict()]

    def restore(self, state: list[dict[str, Any]]) -> None:
        self._optimizer.load_state_dict(state[0])
        self._schedule.load_state_dict(state[1])
        if state[2:] and state[2]:
            self._scaler.load_state_dict(state[2])


def _drop_rounding(parameters: list[Tensor], share: float) -> None:
    """Under a loss that is blind to an offset, the bias of an always active unit has no gradient.

    Adam would blow its rounding up to whole steps, and runs on different devices would drift apart.
    """
    for gradient in (p.grad for p in parameters if p.ndim == 1 and p.grad is not None and len(p) > 1):
        limit = gradient.abs().max() * share
        gradient -= gradient.clamp(-limit, limit)
