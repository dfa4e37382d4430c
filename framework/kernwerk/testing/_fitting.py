"""A few steps of a solver, on the same Lightning code as a run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernwerk._data.scaling import Scaler
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Run
from kernwerk._storage.checkpoint import FORMAT_VERSION, read_checkpoint
from kernwerk._training.options import TrainerOptions
from kernwerk.testing._assertions import checkpoint_round_trip
from kernwerk.testing._samples import cast, make_split
from kernwerk.testing._subject import Subject
from kernwerk_conf import EXAMPLE_COMPONENTS

# A solver must make progress within this many steps.
_MAX_STEPS = 200


@torch.no_grad()
def predict(model: Model, inputs: Tensor) -> Tensor:
    outputs = model.eval()(inputs)
    model.train()
    return outputs


def find_accepted_loss(solver: Subject, model: Subject, shape: Shape) -> Subject | None:
    """A loss under which the solver takes that model: its default, or else the squared error, or any."""
    instance, losses = solver.make(), solver.partners("loss")
    fallback = EXAMPLE_COMPONENTS["loss"][0]
    for name in dict.fromkeys([instance.default_loss or fallback, fallback, *losses]):
        if name in losses:
            loss = losses[name].make()
            if (shape.classification or not loss.needs_classes) and not instance.objection(model.cls, loss):
                return losses[name]
    return None


class TrialFit:
    """A model, a loss and a solver on synthetic data, to be trained once."""

    def __init__(
        self, solver: Subject, model: Subject, loss: Subject, shape: Shape, dtype: torch.dtype = torch.float64
    ) -> None:
        torch.default_generator.manual_seed(0)
        self.train, self._dtype = make_split(shape, dtype), dtype
        self.model, self.loss = cast(model.make(shape), dtype), cast(loss.make(), dtype)
        self.solver: Solver = solver.make()
        self.metrics: dict[str, float] = {}

    def run(
        self, steps: int = _MAX_STEPS, until: Callable[[], bool] = lambda: False, file: Path | None = None
    ) -> "TrialFit":
        """Train to step `steps`, or until `until()` holds. With `file`, resume from it and save to it."""
        from pytorch_lightning.callbacks import LambdaCallback

        from kernwerk._training.loop import train

        def stop_in_time(trainer: Any, *_: Any) -> None:
            if file:
                checkpoint_round_trip(self.solver.state_dict())
            trainer.should_stop |= trainer.global_step >= steps or (trainer.global_step % 2 == 0 and until())

        keys = {"accelerator": "cpu", "precision": 64 if self._dtype == torch.float64 else 32}
        options = TrainerOptions.checked(
            keys | {"callbacks": LambdaCallback(on_train_batch_end=stop_in_time)}
        )
        run = Run(Path(), 0, {}, False, lambda *_: None, lambda *_: None)
        self.metrics = train(
            *(self.model, self.loss, self.solver, self.train, None, options, run),
            metrics={},
            target_scaler=Scaler.identity(),
            metadata={"format_version": FORMAT_VERSION},
            file=file,
            resume_from=read_checkpoint(file) if file and file.exists() else None,
        ).solver_metrics
        return self

    def outputs(self) -> Tensor:
        return predict(self.model, self.train.inputs)
