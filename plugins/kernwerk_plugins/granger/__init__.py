"""Non-linear Granger-causal graphs, with false edges under control."""

from kernwerk import Task, hookimpl
from kernwerk_plugins.granger._analysis import granger
from kernwerk_plugins.granger._result import GrangerResult
from kernwerk_plugins.granger._task import Granger

__all__ = ["GrangerResult", "granger"]


@hookimpl
def register_tasks() -> dict[str, type[Task]]:
    return {"granger": Granger}
