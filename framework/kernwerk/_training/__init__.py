"""The tasks `train` and `predict`. They are registered through an entry point, like any other."""

from kernwerk._hooks import hookimpl
from kernwerk._interfaces.task import Task
from kernwerk._predicting import Predict
from kernwerk._training.task import Train


@hookimpl
def register_tasks() -> dict[str, type[Task]]:
    return {"train": Train, "predict": Predict}
