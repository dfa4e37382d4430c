"""Rebuilds a checkpoint's model, without importing anything that the caller has not trusted."""

from typing import Any

import torch

from kernwerk._errors import KernwerkError
from kernwerk._instantiate import targets_in
from kernwerk._interfaces.data import Shape
from kernwerk._interfaces.model import Model, ModelFactory
from kernwerk._interfaces.outputs import cast_model
from kernwerk._interfaces.state import restore
from kernwerk._registry.components import build, build_stored
from kernwerk._registry.objects import objects_in
from kernwerk._storage.checkpoint import Checkpoint

# torch lists every mismatched key. About two lines of that are enough for a message.
_MAX_REASON_LENGTH = 200


def restore_model(checkpoint: Checkpoint, dtype: torch.dtype, given: Any, trust: bool) -> Model:
    """The stored weights in the `given` model, or without one in the model that the config describes."""
    factory = _stored_factory(checkpoint, trust) if given is None else build("model", given)
    with torch.random.fork_rng(devices=[]):  # Loading must not disturb the caller's random numbers.
        model = cast_model(factory.for_restoring(Shape(**checkpoint["shape"])), dtype)
    try:
        restore(model, checkpoint["model"])
    except RuntimeError as error:
        reason = " ".join(str(error).split("\n", 1)[-1].split())[:_MAX_REASON_LENGTH].rstrip(". ")
        raise KernwerkError(
            f"The stored weights do not fit the model: {reason}. Give it the layers that it was trained with."
        ) from error
    return model


def require_trust(config: Any, trust: bool, what: str, alternative: str = "") -> None:
    """Refuse a stored config with a `_target_`, which could call anything that is installed."""
    named = dict.fromkeys(targets_in(config))
    if named and trust is not True:  # `is`, because the text "false" would count as true.
        raise KernwerkError(
            f"This run's {what} would import and call {', '.join(map(repr, named))}. If you trust the file, "
            f"use load(run, trust=True), or trust=true on the command line.{alternative}"
        )


def _stored_factory(checkpoint: Checkpoint, trust: bool) -> ModelFactory:
    config = checkpoint["config"]["model"]
    for name in objects_in(config):
        raise KernwerkError(
            f"This run's model was made from the Python object {name!r}, which a checkpoint does not hold. "
            "Build the model again, and use load(run, model=...)."
        )
    require_trust(config, trust, "model", " Or build the model yourself, and use load(run, model=...).")
    try:
        return build_stored("model", config, checkpoint["packages"])
    except KernwerkError as error:
        needed = ", ".join(checkpoint["packages"])
        raise KernwerkError(f"This run needs these packages installed: {needed}. {error}") from error
