"""What the core does for runs that were stored in an earlier checkpoint format.

Other code reads only the current format. What needs the registry, the earlier names and defaults of
components, is in `_registry/stored.py`.
"""

import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any, cast

import torch
from torch import Tensor

from kernwerk._errors import KernwerkError
from kernwerk._storage.checkpoint import Checkpoint
from kernwerk.utils import as_list

#: The `timezone` of a resumed run of format 2, whose table is read as it was then.
FORMAT_2 = "format_2"
#: The `cv` of a resumed run that began in format 3 or earlier, which keeps its split and its encoding.
FORMAT_3 = "format_3"
#: With the number, the first line of a run's `config.yaml`.
FORMAT_COMMENT = "# format_version:"
# Format 1 stores no range. This many standard deviations hold all but 1 in 16,000 normal values.
_RANGE_IN_STANDARD_DEVIATIONS = 4


def upgrade_model(stored: Mapping[str, Any]) -> Checkpoint:
    """A copy of a checkpoint of any format, with the entries that predicting needs in their current form."""
    checkpoint: dict[str, Any] = {"encoding": None, "images": None, "range": None, **stored}
    shape = checkpoint["shape"]
    if not stored.get("target_columns"):  # Earlier formats name a column of classes only in their config.
        data = stored["config"].get("data")
        is_named = shape["classification"] and isinstance(data, Mapping)
        checkpoint["target_columns"] = tuple(map(str, as_list(data.get("target")))) if is_named else ()
    # A stack or an adapted run may hold intervals of formats 3 and 4 together.
    for key in ("intervals", "adapted_intervals"):
        if key in stored and stored[key].get("standardised", True) and not shape["classification"]:
            scores = stored[key]["scores"] * stored["targets"]["scale"]
            checkpoint[key] = stored[key] | {"scores": scores, "standardised": False, "by_level": True}
    return cast(Checkpoint, checkpoint)


def input_range(checkpoint: Checkpoint) -> Tensor:
    """(2, d): the least and the greatest value of each input, which for format 1 is an estimate."""
    if checkpoint["range"] is not None:
        return checkpoint["range"]
    mean, spread = checkpoint["inputs"]["mean"], _RANGE_IN_STANDARD_DEVIATIONS * checkpoint["inputs"]["scale"]
    return torch.stack([mean - spread, mean + spread])


def upgrade_training_state(stored: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint that Lightning can resume from. Formats 1 and 2 lack Lightning's keys."""
    if stored["format_version"] > 2:
        if "state_dict" not in stored:
            raise KernwerkError("This checkpoint comes from kernwerk.fit, and holds no state to resume from.")
        return stored
    old = stored["training"]
    optimizer, scheduler, scaler = [*old["descent"], None, None, None][:3]
    weights = {f"{part}.{name}": value for part in ("model", "loss") for name, value in old[part].items()}
    return stored | {
        "format_version": 3,
        "pytorch-lightning_version": version("pytorch-lightning"),
        "epoch": old["epoch"],
        "global_step": old["steps"],
        "state_dict": weights | {"offset": stored["offset"]},
        "optimizer_states": [optimizer] if optimizer else [],
        "lr_schedulers": [scheduler] if scheduler else [],
        **({"MixedPrecision": scaler} if scaler else {}),
        "callbacks": {"BestModel": _best_model_state(stored)},
        "training": {
            **{key: old[key] for key in ("steps", "solver", "solved", "history", "random", "cuda_random")},
            "position": (old["epoch"], old["steps_in_epoch"]),
            "objectives": old.get("objectives", []),
        },
    }


def _best_model_state(stored: dict[str, Any]) -> dict[str, Any]:
    """The state of the callback `BestModel`, from the `monitor` of formats 1 and 2."""
    monitor, history = stored["training"]["monitor"], stored["training"]["history"]
    state = {key: monitor[key] for key in ("ceiling", "holds_warm_start") if key in monitor}
    if "least_smooth_error" in monitor:
        state["least_squared_error"] = monitor["least_smooth_error"]
    return state | {
        "monitor": "validation_error",  # Whatever the loss, so the run ends as it began.
        "improved_at": (history[-1]["epoch"] if history else 0) - monitor["stale_epochs"],
        "best": monitor["best"] and monitor["best"] | {key: stored[key] for key in ("offset", "mean_output")},
    }


def format_of_config(text: str) -> int:
    """The format of the run that wrote this `config.yaml`. Those of formats 1 to 3 look alike."""
    found = re.search(rf"^{FORMAT_COMMENT} (\d+)", text, re.MULTILINE)
    return int(found[1]) if found else 3


def drop_new_keys(settings: Any, stored: Any) -> Any:
    """A sweep job's settings without the keys, at any depth, that those of an earlier release lack."""
    if isinstance(settings, dict) and isinstance(stored, dict):
        return {key: drop_new_keys(part, stored[key]) for key, part in settings.items() if key in stored}
    if isinstance(settings, list) and isinstance(stored, list) and len(settings) == len(stored):
        return [drop_new_keys(*pair) for pair in zip(settings, stored, strict=True)]
    return settings


def same_overrides(stored: list[str], given: list[str]) -> bool:
    """Compare two sweep jobs if the earlier stored no settings. Its keys may have needed a `+` then."""
    return [text.lstrip("+") for text in stored] == [text.lstrip("+") for text in given]
