"""The task `train`: prepare the data, fit, evaluate and report."""

from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any

from kernwerk._data.batches import ONE_TENSOR, Forward
from kernwerk._data.dataset import Dataset, open_data
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.loss import Loss
from kernwerk._interfaces.model import Model, ModelFactory
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Result, Run, Task
from kernwerk._registry.components import build
from kernwerk._registry.configs import name_of
from kernwerk._registry.metrics import build_metrics
from kernwerk._registry.objects import forward_of
from kernwerk._storage.folder import CHECKPOINT
from kernwerk._storage.upgrade import FORMAT_3
from kernwerk._training.chosen import with_chosen
from kernwerk._training.evaluation import evaluate
from kernwerk._training.fitting import Components, fit_prepared
from kernwerk._training.options import TrainerOptions, check_compatible
from kernwerk._training.own_steps import OWN_KEYS, may_have_own_steps, train_own_steps, try_module
from kernwerk._training.preparation import prepare
from kernwerk._training.report import make_result
from kernwerk._training.resuming import checkpoint_to_resume, finish_checkpoint, restore_earlier_defaults


class Train(Task):
    """Fit a model, and evaluate it on in-distribution and shifted test data.

    Args:
        data: The data set.
        model: The model, which is built once the data's shape is known.
        loss: The training loss.
        solver: What fits the model.
        trainer: Arguments of Lightning's `Trainer`, and `compile`.
        callbacks: Lightning callbacks by name, each a config with a `_target_`.
        metrics: Further metrics by name, each a config with a `_target_`.
    """

    divisible = True
    lists_all_files = True
    identity_keys = (*Task.identity_keys, "trainer.precision")
    # The last ones are what a module with its own steps is likely to log.
    objectives = (*Task.objectives, "val_loss", "val/loss", "validation_loss")

    def __init__(
        self,
        data: Dataset,
        model: ModelFactory,
        loss: Loss,
        solver: Solver,
        trainer: dict[str, Any],
        callbacks: dict[str, Any] | None = None,
        metrics: dict[str, Any] | None = None,
    ) -> None:
        check_compatible(model.cls, loss, solver)
        if callbacks and trainer.get("callbacks"):
            raise KernwerkError(
                "Both callbacks and trainer.callbacks are set. Name them all under callbacks."
            )
        self._keys = trainer | ({"callbacks": callbacks} if callbacks else {})
        # Whether these keys have an effect is known only once the model is.
        undecided = OWN_KEYS if may_have_own_steps(model) else ()
        self._options = TrainerOptions.parse({k: v for k, v in self._keys.items() if k not in undecided})
        self._dataset, self._components = data, Components(model, loss, solver, build_metrics(metrics))

    def run(self, run: Run) -> Result:
        ranks, file = run.ranks, run.folder / CHECKPOINT
        stated = deepcopy(run.config)
        is_format_3, began_with_forward = restore_earlier_defaults(run)
        dataset, parts = (self._dataset, self._components) if run.config == stated else self._rebuilt(run)
        forward = ONE_TENSOR if is_format_3 else forward_of(parts.factory)
        with ExitStack() as stack:
            load = cache(lambda: stack.enter_context(open_data(dataset, run.seed, ranks, forward)))
            module = try_module(parts.factory, load, run, began_with_forward)
            if module is not None and run.config["model"].get("own_steps"):
                keys = {key: self._keys[key] for key in OWN_KEYS if self._keys.get(key) is not None}
                options = replace(self._options, keys=self._options.keys | keys)
                return train_own_steps(module, dataset, load, parts, options, run)
            # If a function has made the module, only now is its forward known.
            if module is not None and forward.names is None:
                forward = ONE_TENSOR if isinstance(module, Model) else Forward.of(type(module))
            del module
            options = TrainerOptions.parse(self._keys) if may_have_own_steps(parts.factory) else self._options

            # 1. Check the data, hold out validation rows, and fit the scalers.
            given = replace(load(), cv=FORMAT_3) if is_format_3 else load()
            data = prepare(given, parts.loss, parts.solver, options.dtype, run.seed, ranks)

            # 2. Build the model, train it under Lightning, and calibrate it.
            resume_from = ranks.first(checkpoint_to_resume(run, data) if ranks.index == 0 else None)
            fitted = fit_prepared(data, parts, options, run, file, resume_from)
            if ranks.index == 0:
                finish_checkpoint(file, fitted.content)

            # 3. Measure it on each split, and report.
            evaluation = evaluate(fitted, data, parts.metrics, run)
            names = {kind: name_of(run.config[kind]) for kind in ("model", "data", "loss")}
            title = "{model} on {data}, trained with {loss}".format(**names)
            result = make_result(title, fitted, data, evaluation, parts.solver)
            return with_chosen(
                result, run, fitted, data, {"data": dataset, "loss": parts.loss, "solver": parts.solver}
            )

    def _rebuilt(self, run: Run) -> tuple[Dataset, Components]:
        """For a resumed run, which keeps the defaults that it began with."""
        kinds = "data", "model", "loss", "solver"
        dataset, factory, loss, solver = (build(kind, run.config[kind]) for kind in kinds)
        return dataset, Components(factory, loss, solver, self._components.metrics)
