"""The Lightning module that runs any solver."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from kernwerk._checkpoint import restore
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model
from kernwerk._interfaces.solver import Problem, Solver, Step
from kernwerk._interfaces.task import Run
from kernwerk._outputs import outputs_of
from kernwerk._training.batches import Batches, Stretches
from kernwerk._training.descent import Descent
from kernwerk._training.division import take_first_ranks_state
from kernwerk._training.monitor import Monitor
from kernwerk._training.options import TrainerOptions
from kernwerk._training.preparation import Prepared

_SECONDS_BETWEEN_CHECKPOINTS = 2.0
# A large model is stored less often, so that storing takes no more than this share of the time.
_SHARE_FOR_CHECKPOINTS = 0.03
_STEPS_BETWEEN_LOOKS = 32


class Training(LightningModule):
    """Its state is its own and not Lightning's, so that stored runs do not depend on Lightning's format."""

    def __init__(
        self, data: Prepared, model: Model, loss: Loss, solver: Solver, options: TrainerOptions, run: Run
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.model, self.loss, self.solver = model, loss, solver
        self._data, self._options, self._run = data, options, run
        solver.adapt_to_size(len(data.splits["train"]), model, loss)
        self.batches = Batches(len(data.splits["train"]), solver.batch_size, loss, run.seed)
        epochs = options.max_epochs or (
            math.inf if options.max_steps else solver.epochs(self.batches.per_epoch)
        )
        self.total_steps = int(min(epochs * self.batches.per_epoch, options.max_steps or math.inf))
        self.steps = 0
        #: The solver said that it is done.
        self.solved = False
        #: Figures for each epoch.
        self.history: list[dict[str, float]] = []
        self._objectives: list[Tensor] = []
        self._figures: dict[str, float] = {}

    def fit(self, earlier: dict[str, Any] | None, save: Callable[[], object]) -> None:
        """Train, from the `earlier` state if there is one, and call `save` now and then."""
        self._save, self._save_at = save, time.monotonic() + _SECONDS_BETWEEN_CHECKPOINTS
        done = earlier["epoch"] if earlier else 0
        epochs = math.ceil(self.total_steps / self.batches.per_epoch) - done
        with _quiet_lightning():
            trainer = self._options.trainer(max(epochs, 0))
            self._start(trainer.strategy.root_device, earlier)
            if self.steps < self.total_steps and not (self.solved or self.monitor.out_of_patience):
                self._show_progress()
                one_by_one = self._descent is None or self._options.counts_batches
                trainer.fit(self, Stretches(self.batches, 1 if one_by_one else _STEPS_BETWEEN_LOOKS))
                self.to(self.problem.train.inputs.device)  # Lightning has moved everything to the CPU.
        if not self.history:
            raise KernwerkError("The trainer keys allowed no step. Raise their limits.")
        self._run.progress(self.steps, self.steps, self._remark())

    def _start(self, device: torch.device, earlier: dict[str, Any] | None) -> None:
        self.to(device)
        train = self._data.standardised("train", device)
        validation = (
            self._data.standardised("validation", device) if "validation" in self._data.splits else None
        )
        self.problem = Problem(self.model, self.loss, train, self._run.seed, self._run.ranks)
        self.loss.divide_among(self._run.ranks)
        self.monitor = Monitor(self.problem, validation, self.solver.patience)
        self.solver.start(self.problem)
        optimizer = self.solver.optimizer(self.total_steps)
        self._descent = None if optimizer is None else Descent(*optimizer, self.problem, self._options)
        if earlier is not None:
            self._resume(earlier)
        elif self._descent is not None:
            if self.solver.warm_start_epochs is None:
                sample = self.monitor.sample
                with torch.no_grad():
                    self.model.eval()
                    self.problem.fit_loss(*self.problem.forward(sample))
                    self.model.train()
            self._agree()
            if self.solver.warm_start_epochs == 0:
                self.monitor.observe(0)
                self._end_warm_start()

    def _agree(self) -> None:
        if self._run.ranks.count > 1:
            take_first_ranks_state(self, self._run.ranks)

    def _end_warm_start(self) -> None:
        if self.monitor.best is not None:
            restore(self.model, self.monitor.best["model"])
        self.monitor.end_warm_start(self.solver.warm_start_tolerance)
        self.solver.end_warm_start(self.monitor.sample)
        self._agree()

    def configure_optimizers(self) -> None:
        return None

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch  # It is only row numbers; the rows are on the device already.

    def on_train_batch_start(self, batch: Any, index: int) -> None:
        self._show_progress()
        if self.steps and self._run.ranks.first(time.monotonic() >= self._save_at):
            started = time.monotonic()
            self._save()
            pause = max(_SECONDS_BETWEEN_CHECKPOINTS, (time.monotonic() - started) / _SHARE_FOR_CHECKPOINTS)
            self._save_at = time.monotonic() + pause

    def training_step(self, stretch: list[Tensor | slice], index: int) -> None:
        for rows in stretch[: self.total_steps - self.steps]:
            step = self._step(self.problem.train[rows])
            self.steps += 1
            self.batches.done += 1
            self._objectives.append(step.objective.detach())
            if step.done:
                break
        self._figures, self.solved = step.figures, step.done
        self.trainer.should_stop |= self.solved or self.steps == self.total_steps

    def _step(self, batch: Split) -> Step:
        if self._descent is None:
            return self.solver.step(batch)
        try:
            return self._descent.step(lambda: self.solver.step(batch))
        except KernwerkError:
            if not outputs_of(self.model, batch.inputs).isfinite().all():
                raise self._diverged() from None
            raise

    def on_train_batch_end(self, *_: Any) -> None:
        # A solver's verdict and trainer.max_time could differ between machines.
        if self._descent is None or "max_time" in self._options.rest:
            self.solved, self.trainer.should_stop = self._run.ranks.first(
                (self.solved, self.trainer.should_stop)
            )

    def on_train_epoch_end(self) -> None:
        objectives = torch.stack([objective.to(self.device).double() for objective in self._objectives])
        figures = {"objective": objectives.mean().item(), **self._figures}
        self._objectives.clear()
        # A solver that sees all rows in each step reports its fit in the objective, and saves this pass.
        if self.solver.batch_size is not None or "validation" in self._data.splits:
            figures.update(self.monitor.observe(self.batches.epoch + 1))
        if not all(math.isfinite(figures.get(name, 0)) for name in ("objective", "train_error")):
            raise self._diverged()
        self.history.append(
            {"epoch": self.batches.epoch + self.batches.done / self.batches.per_epoch, **figures}
        )
        self._run.log(self.history[-1], self.steps)
        if self.batches.done == self.batches.per_epoch or self.steps < self.total_steps:
            self.batches.epoch, self.batches.done = self.batches.epoch + 1, 0
        warm = self.solver.warm_start_epochs
        if warm is not None and (self.batches.epoch >= warm or self.monitor.out_of_patience):
            self._end_warm_start()
        self.trainer.should_stop |= self.monitor.out_of_patience

    def state(self) -> dict[str, Any]:
        """All that a resumed run needs."""
        return {
            "model": self.model.state_dict(),
            "loss": self.loss.state_dict(),
            "solver": self.solver.state_dict(),
            "descent": self._descent.state() if self._descent else [],
            "steps": self.steps,
            "epoch": self.batches.epoch,
            "steps_in_epoch": self.batches.done,
            "objectives": [objective.cpu() for objective in self._objectives],
            "solved": self.solved,
            "history": self.history,
            "monitor": self.monitor.state(),
            "random": torch.get_rng_state(),
            "cuda_random": torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else None,
        }

    def _resume(self, state: dict[str, Any]) -> None:
        restore(self.model, state["model"])
        restore(self.loss, state["loss"])
        self.solver.load_state_dict(state["solver"])
        if self._descent is not None:
            self._descent.restore(state["descent"])
        self.steps, self.solved, self.history = state["steps"], state["solved"], state["history"]
        self.batches.epoch, self.batches.done = state["epoch"], state["steps_in_epoch"]
        self._objectives = state.get("objectives", [])
        self.monitor.restore(state["monitor"])
        torch.set_rng_state(state["random"])
        if self.device.type == "cuda" and state["cuda_random"] is not None:
            torch.cuda.set_rng_state(state["cuda_random"], self.device)

    def _show_progress(self) -> None:
        self._run.progress(self.steps, self.total_steps, self._remark())

    def _remark(self) -> str:
        last = self.history[-1] if self.history else {}
        shown = ("epoch", "validation_error" if "validation_error" in last else "objective")
        return ", ".join(f"{name.replace('_', ' ')} {last[name]:.4g}" for name in shown if name in last)

    def _diverged(self) -> KernwerkError:
        advice = "Lower solver.lr." if self._descent is not None else "Check the data for extreme values."
        return KernwerkError(f"Training diverged to NaN or infinity by step {self.steps}. {advice}")


@contextmanager
def _quiet_lightning() -> Iterator[None]:
    """Silence Lightning's banners, and its advice on things that are deliberate here."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            for pattern in (
                "configure_optimizers` returned `None",
                "LeafSpec",
                "`srun` command is available",
            ):
                warnings.filterwarnings("ignore", f".*{pattern}")
            yield
    except SystemExit as stop:  # Lightning turns Ctrl-C into an exit, which would skip our own message.
        if stop.code != 1:
            raise
        raise KeyboardInterrupt from stop
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
