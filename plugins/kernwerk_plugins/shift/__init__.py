"""The task `compare`, which evaluates models under a shift, and its baselines."""

from kernwerk import Model, Solver, Task, hookimpl
from kernwerk_plugins.shift._baselines import AnchorRegression, Boosting, Trees
from kernwerk_plugins.shift._task import Compare
from kernwerk_plugins.shift._weighting import kernel_mean_matching

__all__ = ["AnchorRegression", "Boosting", "Trees", "kernel_mean_matching"]


@hookimpl
def register_models() -> dict[str, type[Model]]:
    return {"trees": Trees}


@hookimpl
def register_solvers() -> dict[str, type[Solver]]:
    return {"anchor": AnchorRegression, "boosting": Boosting}


@hookimpl
def register_tasks() -> dict[str, type[Task]]:
    return {"compare": Compare}
