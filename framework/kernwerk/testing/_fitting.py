"""A few steps of a solver, with the calls that a run makes, but without Lightning."""

from typing import Any

import torch
from torch import Tensor

from kernwerk._checkpoint import restore
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.solver import Problem, Solver, Step
from kernwerk.testing._samples import cast, split_of
from kernwerk.testing._subject import Subject
from kernwerk.testing._tools import require, require_tensor, stored

_MOST_STEPS = 200


@torch.no_grad()
def predict(model: Model, inputs: Tensor) -> Tensor:
    outputs = model.eval()(inputs)
    model.train()
    return outputs


def accepted_loss(solver: Subject, model: Subject, shape: Shape) -> Subject | None:
    """A loss under which the solver takes that model: its default, or else the squared error, or any."""
    instance, losses = solver.make(), solver.partners("loss")
    for name in dict.fromkeys([instance.default_loss or "mse", "mse", *losses]):
        if name in losses:
            loss = losses[name].make()
            if (shape.classification or not loss.needs_classes) and not instance.objection(model.cls, loss):
                return losses[name]
    return None


class Fit:
    def __init__(
        self,
        solver: Subject,
        model: Subject,
        loss: Subject,
        shape: Shape,
        dtype: torch.dtype = torch.float64,
        earlier: dict[str, Any] | None = None,
    ) -> None:
        torch.default_generator.manual_seed(0)
        self.train = split_of(shape, dtype)
        self.model, self.loss = cast(model.make(shape), dtype), cast(loss.make(), dtype)
        self.solver: Solver = solver.make()
        self._size = min(self.solver.batch_size or len(self.train), len(self.train))
        self._per_epoch = len(self.train) // self._size
        total = self.solver.epochs(self._per_epoch) * self._per_epoch
        self._limit, self.steps, self._done = min(total, _MOST_STEPS), 0, False
        self.solver.start(Problem(self.model, self.loss, self.train, seed=0))
        self._descent = self.solver.optimizer(total)
        if earlier is not None:
            self._resume(earlier)
        elif self._descent:
            self.loss.fit(predict(self.model, self.train.inputs), self.train.targets, self.train.inputs)

    @property
    def ended(self) -> bool:
        return self._done or self.steps >= self._limit

    def advance(self, steps: int) -> None:
        for _ in range(steps):
            if self.ended:
                return
            start = self.steps % self._per_epoch * self._size
            step = self.solver.step(self.train[start : start + self._size])
            require(isinstance(step, Step), f"step gave {type(step).__name__}, not a Step.")
            require_tensor(step.objective, (), "A step's objective")
            if self._descent:
                optimizer, schedule = self._descent
                optimizer.zero_grad()
                step.objective.backward()
                optimizer.step()
                schedule.step()
            self.steps, self._done = self.steps + 1, step.done

    def outputs(self) -> Tensor:
        return predict(self.model, self.train.inputs)

    def state(self) -> dict[str, Any]:
        parts = [self.model, self.loss, self.solver, *(self._descent or ())]
        position = self.steps, bool(self._done), torch.get_rng_state()
        return stored({"parts": [part.state_dict() for part in parts], "position": position})

    def _resume(self, state: dict[str, Any]) -> None:
        model, loss, *others = state["parts"]
        restore(self.model, model)
        restore(self.loss, loss)
        parts: list[Any] = [self.solver, *(self._descent or ())]
        for part, part_state in zip(parts, others, strict=True):
            part.load_state_dict(part_state)
        self.steps, self._done, random = state["position"]
        torch.set_rng_state(random)
