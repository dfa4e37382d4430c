"""Ends a solver's warm start."""

from functools import partial
from typing import Any

from pytorch_lightning import Callback, Trainer

from kernwerk._training.callbacks.best_model import BestModel
from kernwerk._training.module import SolverModule
from kernwerk._training.sharding import broadcast_state
from kernwerk.lightning._distributed import fsdp_root, with_full_params
from kernwerk.utils import warn


class WarmStart(Callback):
    """Switches to the loss after the warm start's epochs, or once the warm start stops improving."""

    def __init__(self, best: BestModel) -> None:
        self._best = best

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if module.solver.warm_start_epochs == 0:
            self._end(module)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        epochs = module.solver.warm_start_epochs
        if epochs is not None and (module.epochs_done >= epochs or self._best.out_of_patience):
            self._end(module)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if module.in_warm_start:
            warn(
                "Training was stopped during the warm start, so the loss has had no part in this model. "
                "Train for longer, or set solver.warm_start=false."
            )

    def _end(self, module: SolverModule) -> None:
        if not module.plan.validates:
            module.evaluate_subsample()  # Raises if the model has diverged, before the loss is fitted to it.
        self._best.end_warm_start()
        with_full_params(module, partial(module.solver.end_warm_start, module.subsample))
        broadcast_state(module if fsdp_root(module) is None else module.loss, module.problem.ranks)
