"""What a solver gets of rows that are read on demand."""

import logging
import warnings

import torch

from kernwerk._data.lazy import LazySplit
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Run
from kernwerk._training.preparation import on_device


def rows_for(
    solver: Solver, rows: Split | LazySplit, run: Run, device: torch.device
) -> tuple[Split | LazySplit, Split]:
    """The rows that the batches come from, and those of `Problem.train`."""
    if isinstance(rows, Split):
        return rows, rows
    if solver.batch_size is None:
        loaded = on_device(rows.load(run.ranks), device)
        if rows._source.items.augmented is not rows._source.items.dataset:
            message = "This solver takes all rows at once, so they are not augmented."
            warnings.warn(message, KernwerkWarning, stacklevel=2)
        return loaded, loaded
    if rows._sampling is not None:
        _take_batch_size(solver, rows._sampling.batch_size, run)
    return rows, on_device(rows.sample(run.seed, run.ranks), device)


def _take_batch_size(solver: Solver, size: int, run: Run) -> None:
    asked = run.config["solver"].get("batch_size")
    if isinstance(asked, int) and asked != size:
        raise KernwerkError(
            f"The DataLoader has batch_size={size}, and solver.batch_size is {asked}. Set the loader's alone."
        )
    logging.getLogger("kernwerk").info(f"Batches have {size} rows, as the DataLoader's do.")
    solver.batch_size = size
