"""Kernel regression that withstands outliers in the target."""

from kernwerk import hookimpl
from kernwerk_robust.data import Spoiled
from kernwerk_robust.kernel import Matern
from kernwerk_robust.loss import Huber
from kernwerk_robust.model import Nystrom
from kernwerk_robust.solver import Reweighted
from kernwerk_robust.task import Breakdown


@hookimpl
def register_kernels() -> dict[str, type]:
    # Kernwerk has a kernel "matern" too. Runs that stored ours under that name need it to open.
    return {"matern32": Matern, "matern": Matern}


@hookimpl
def register_losses() -> dict[str, type]:
    return {"huber": Huber}


@hookimpl
def register_models() -> dict[str, type]:
    return {"nystrom": Nystrom}


@hookimpl
def register_solvers() -> dict[str, type]:
    return {"reweighted": Reweighted}


@hookimpl
def register_datasets() -> dict[str, type]:
    return {"spoiled": Spoiled}


@hookimpl
def register_tasks() -> dict[str, type]:
    return {"breakdown": Breakdown}
