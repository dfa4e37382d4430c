"""The value that each setting left at "auto" or "median" took in a run, for its report and its loggers."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from kernwerk._data.lazy import LazySplit
from kernwerk._interfaces.task import Result, Run
from kernwerk._training.preparation import PreparedData
from kernwerk._training.refitting import Fitted
from kernwerk.report import Table

_AUTOMATIC = ("auto", "median")


def with_chosen(
    result: Result, run: Run, fitted: Fitted, data: PreparedData, components: Mapping[str, Any]
) -> Result:
    """Loggers get them as the hyperparameters `auto.KEY`, and the report as a table."""
    shape, dependence = data.shape, data.dependence
    task = "classification" if shape.classification else "multilabel" if shape.multilabel else "regression"
    known = {f"solver.{name}": value for name, value in fitted.predictor.solver_figures.items()} | {
        **fitted.settled,
        "data.task": task,
        "data.cv": dependence.kind if dependence else "rows",
    }
    if isinstance(train := data.splits["train"], LazySplit):
        known["data.workers"] = train._spec.workers
    chosen: dict[str, Any] = {}
    for kind, component in {**components, "model": fitted.predictor.model, "trainer": None}.items():
        for key, value in _of_component(run.config.get(kind), component, kind, known):
            value = value.tolist() if isinstance(value, Tensor) else value
            if isinstance(value, list | tuple):
                chosen |= {f"{key}.{index}": each for index, each in enumerate(value)}
            elif isinstance(value, str | int | float | None) and value not in _AUTOMATIC:
                chosen[key] = value
    for logger in run.loggers:
        logger.log_hyperparams({f"auto.{key}": value for key, value in chosen.items()})
    rows = [[key, json.dumps(v) if v is None or isinstance(v, bool) else v] for key, v in chosen.items()]
    table = Table("Settings that were chosen automatically", ["setting", "value"], rows)
    return replace(result, blocks=[*result.blocks, table]) if chosen else result


def _of_component(
    config: Any, component: Any, path: str, known: Mapping[str, Any]
) -> Iterator[tuple[str, Any]]:
    """A setting's value is the component's attribute of that name, unless its `chosen_settings` has it."""
    if isinstance(config, list) and hasattr(component, "__len__") and len(config) == len(component):
        for index, (each, part) in enumerate(zip(config, component, strict=True)):
            yield from _of_component(each, part, f"{path}.{index}", known)
    if not isinstance(config, Mapping):
        return
    own = component.chosen_settings() if hasattr(component, "chosen_settings") else {}
    for name, given in config.items():
        key = f"{path}.{name}"
        value = known.get(key, own.get(name, getattr(component, name, "auto")))
        if given in _AUTOMATIC and getattr(component, "fitted", True):  # A kernel may have had no use.
            yield key, value
        else:
            yield from _of_component(given, value, key, known)
