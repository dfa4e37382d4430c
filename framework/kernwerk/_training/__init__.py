"""The tasks `train`, `predict` and `export`. They are registered through an entry point, like any other."""

from kernwerk._interfaces.task import Task
from kernwerk._prediction.export import Export
from kernwerk._prediction.task import Predict
from kernwerk._registry.hooks import hookimpl
from kernwerk._training.task import Train


@hookimpl
def register_tasks() -> dict[str, type[Task]]:
    return {"train": Train, "predict": Predict, "export": Export}
