import math
from typing import Annotated, Any

import torch
from pydantic import Field, NonNegativeFloat

from kernwerk import Loss, Model, Problem, Solver, Split, Step
from kernwerk.utils import validate_settings


class Reweighted(Solver):
    """Iteratively reweighted least squares, which minimises a robust loss + penalty |weight|² / 2."""

    default_loss = "huber"

    @validate_settings
    def __init__(
        self, penalty: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1e-4, tol: NonNegativeFloat = 1e-6
    ) -> None:
        self.penalty, self.tol, self.previous = penalty, tol, math.inf

    def objection(self, model: type[Model], loss: Loss) -> str | None:
        if not hasattr(model, "features"):
            return "it fits linear maps of fixed features only"
        return None if hasattr(loss, "row_weights") else "it needs a loss that has row_weights"

    def epochs(self, steps_per_epoch: int) -> int:
        return 100

    def start(self, problem: Problem) -> None:
        super().start(problem)
        problem.model.prepare(problem.train)

    @torch.no_grad()
    def step(self, batch: Split) -> Step:
        model, loss = self.problem.model, self.problem.loss
        x, y = model.features(batch.inputs).double(), batch.targets.double()
        weights = loss.row_weights(y - x @ model.weight.double()) / y.numel()
        ridge = self.penalty * torch.eye(x.shape[1]).to(x)
        for output in range(y.shape[1]):
            weighted = x.T * weights[:, output]
            model.weight[:, output] = torch.linalg.solve(weighted @ x + ridge, weighted @ y[:, output])
        weight = model.weight.double()
        objective = loss(x @ weight, y, batch.inputs) + self.penalty * weight.square().sum() / 2
        gain, self.previous = self.previous - objective.item(), objective.item()
        return Step(objective, done=gain <= self.tol * self.previous)

    def state_dict(self) -> dict[str, Any]:
        return {"previous": self.previous}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.previous = state["previous"]
