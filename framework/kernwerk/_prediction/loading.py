"""The function `load`."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from kernwerk._prediction.predictor import Predictor
from kernwerk._storage.checkpoint import read_checkpoint
from kernwerk.utils import warn


def load(
    run: str | Path,
    *,
    device: str | torch.device | None = None,
    trust: bool = False,
    model: nn.Module | Callable[..., nn.Module] | None = None,
) -> Predictor:
    """Load a run's model. Nothing that the file names is imported, unless you trust it.

    Args:
        run: A run folder, or a checkpoint file.
        device: Where to predict, such as "cuda"; "auto" is a GPU if one works. By default the CPU, or the
            device of `model`.
        trust: Whether to import and call the stored config's `_target_`s, which can run any code.
        model: A module to load the weights into, in place, or a function that makes one. The stored config's
            model is then not built.

    Returns:
        The model with its preprocessing.

    Raises:
        KernwerkError: If there is no readable checkpoint, or its model needs `trust` or `model`.
    """
    checkpoint = read_checkpoint(Path(run).expanduser())
    if not checkpoint.get("finished", True):
        warn(
            f"The run in {run} had not finished at step {checkpoint['training']['steps']}, when this model "
            "was stored. Repeat its command with resume=true to finish it."
        )
    return Predictor(checkpoint, device=device, trust=trust, model=model)
