"""Adapts a lazy split to a solver: loaded whole, or read in batches with a subsample in memory."""

import logging
import warnings

import torch

from kernwerk._data.lazy import LazySplit
from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.solver import Solver
from kernwerk._interfaces.task import Run
from kernwerk._training.preparation import on_device


def splits_for_solver(
    solver: Solver, split: Split | LazySplit, run: Run, device: torch.device
) -> tuple[Split | LazySplit, Split]:
    """The split that batches come from, and the in-memory one for `Problem.train`."""
    if isinstance(split, Split):
        return split, split
    if solver.batch_size is None:
        loaded = on_device(split.load(run.ranks), device)
        if split._source.items.augmented is not split._source.items.dataset:
            message = "This solver takes all rows at once, so they are not augmented."
            warnings.warn(message, KernwerkWarning, stacklevel=2)
        return loaded, loaded
    if split._sampling is not None:
        _take_batch_size(solver, split._sampling.batch_size, run)
    return split, on_device(split.sample(run.seed, run.ranks), device)


def _take_batch_size(solver: Solver, size: int, run: Run) -> None:
    asked = run.config["solver"].get("batch_size")
    if isinstance(asked, int) and asked != size:
        raise KernwerkError(
            f"The DataLoader has batch_size={size}, and solver.batch_size is {asked}. Set the loader's alone."
        )
    logging.getLogger("kernwerk").info(f"Batches have {size} rows, as the DataLoader's do.")
    solver.batch_size = size
