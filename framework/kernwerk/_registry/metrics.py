"""Users' own metrics: torchmetrics' objects, or functions of (predictions, targets)."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor

from kernwerk._errors import KernwerkError
from kernwerk._instantiate import instantiate, is_target

Metrics = Mapping[str, Callable[[Tensor, Tensor], Any]]

_RESERVED_NAMES = ("loss", "error", "rows", "held_out")


def build_metrics(given: Mapping[str, Any] | None) -> Metrics:
    """From objects, or from configs with a `_target_`. A null switches a metric off."""
    metrics = {
        name: _build_metric(each, f"metrics.{name}")
        for name, each in (given or {}).items()
        if each is not None
    }
    for name in metrics.keys() & _RESERVED_NAMES:
        raise KernwerkError(f"Kernwerk logs a {name!r} of its own. Give metrics.{name} another name.")
    return metrics


def _build_metric(given: Any, path: str) -> Callable[[Tensor, Tensor], Any]:
    metric = instantiate(given, path, _partial_=True) if is_target(given) else given
    if is_target(given) and isinstance(metric, partial) and isinstance(metric.func, type):
        metric = instantiate(given, path)
    if isinstance(metric, type) or not callable(metric):
        raise KernwerkError(
            f"{path} must be a torchmetrics object, a function of (predictions, targets), or their _target_."
        )
    return metric


def compute_metrics(metrics: Metrics, outputs: Tensor, targets: Tensor) -> dict[str, float]:
    """Compute the metrics on samples without missing targets. One target is passed as (n,) vectors."""
    if not metrics:
        return {}
    if targets.is_floating_point():
        complete = ~targets.reshape(len(targets), -1).isnan().any(1)
        outputs, targets = outputs[complete], targets[complete]
    if outputs.shape[1:] == (1,):
        outputs, targets = outputs[:, 0], targets.reshape(-1)
    return {name: _compute(name, metric, outputs.cpu(), targets.cpu()) for name, metric in metrics.items()}


def _compute(name: str, metric: Callable[[Tensor, Tensor], Any], outputs: Tensor, targets: Tensor) -> float:
    from torchmetrics import Metric  # It takes seconds to import.

    try:
        if not isinstance(metric, Metric):
            return float(metric(outputs, targets))
        fresh = deepcopy(metric).cpu()
        for part in fresh.modules():
            if isinstance(part, Metric):  # Every rank has all samples already.
                part.distributed_available_fn = lambda: False
        fresh.reset()
        fresh.update(outputs, targets)
        return float(fresh.compute())
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        message = (
            f"The metric {name!r} must return one number for predictions {tuple(outputs.shape)} and targets "
            f"{tuple(targets.shape)}: {' '.join(str(error).split()).removesuffix('.')}."
        )
        if outputs.shape[1:] == (2,):
            message += " Two classes have two scores as well, so use task=multiclass."
        raise KernwerkError(message) from error
