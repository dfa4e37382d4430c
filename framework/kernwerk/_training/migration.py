"""Brings the training state of formats 1 and 2 into the Lightning checkpoint of the later ones."""

from importlib.metadata import version
from typing import Any

from kernwerk._errors import KernwerkError


def migrated(stored: dict[str, Any]) -> dict[str, Any]:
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
        "callbacks": {"BestModel": _best_model(stored)},
        "training": {
            **{key: old[key] for key in ("steps", "solver", "solved", "history", "random", "cuda_random")},
            "position": (old["epoch"], old["steps_in_epoch"]),
            "objectives": old.get("objectives", []),
        },
    }


def _best_model(stored: dict[str, Any]) -> dict[str, Any]:
    monitor, history = stored["training"]["monitor"], stored["training"]["history"]
    state = {key: monitor[key] for key in ("ceiling", "holds_warm_start") if key in monitor}
    if "least_smooth_error" in monitor:
        state["least_squared_error"] = monitor["least_smooth_error"]
    return state | {
        "monitor": "validation_error",  # Whatever the loss, so the run ends as it began.
        "improved_at": (history[-1]["epoch"] if history else 0) - monitor["stale_epochs"],
        "best": monitor["best"] and monitor["best"] | {key: stored[key] for key in ("offset", "mean_output")},
    }
