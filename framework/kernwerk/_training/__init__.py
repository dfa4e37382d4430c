"""The task `train`. It is registered through an entry point, like any other."""

from kernwerk._hooks import hookimpl
from kernwerk._interfaces.task import Task
from kernwerk._training.task import Train


@hookimpl
def register_tasks() -> dict[str, type[Task]]:
    return {"train": Train}
