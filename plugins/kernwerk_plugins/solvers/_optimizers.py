"""Makes the gradient solver's optimiser and scheduler, from a name or from the user's own function."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from torch import optim
from torch.optim.lr_scheduler import CyclicLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from kernwerk import KernwerkError

T = TypeVar("T")
_Groups = list[dict[str, Any]]


def _make_named_optimizer(name: str, groups: _Groups, lr: float, momentum: float) -> optim.Optimizer:
    if name == "sgd":
        return optim.SGD(groups, lr=lr, momentum=momentum)
    return (optim.AdamW if name == "adamw" else optim.Adam)(groups, lr=lr, fused=True)


def _make_custom_optimizer(
    make: Callable[..., optim.Optimizer], groups: _Groups, lr: float
) -> optim.Optimizer:
    # L-BFGS takes one group only.
    return _build("optimizer", optim.Optimizer, make, [group for group in groups if group["params"]], lr=lr)


def _make_custom_scheduler(
    make: Callable[..., LRScheduler], optimizer: optim.Optimizer, total_steps: int
) -> LRScheduler:
    length = {} if "epochs" in _partial_keywords(make) else {"total_steps": total_steps}
    return _build("scheduler", LRScheduler, make, optimizer, **length)


def _choose_interval(scheduler: LRScheduler, given: str) -> str:
    """Lightning's default is each epoch, but torch defines these two schedules in steps."""
    if given == "step" and isinstance(scheduler, ReduceLROnPlateau):
        raise KernwerkError("ReduceLROnPlateau looks at each epoch's metric. Leave out solver.interval.")
    by_default = "step" if isinstance(scheduler, OneCycleLR | CyclicLR) else "epoch"
    return by_default if given == "auto" else given


def _partial_keywords(make: object) -> dict[str, Any]:
    """The arguments that a `partial` has been given."""
    return getattr(make, "keywords", {})


def _build(setting: str, kind: type[T], make: Callable[..., T], first: Any, **offered: Any) -> T:
    """Call `make(first)`, adding those `offered` arguments that it accepts and has not been given."""
    open_parameters = inspect.signature(make).parameters.keys() - _partial_keywords(make).keys()
    try:
        built = make(first, **{name: value for name, value in offered.items() if name in open_parameters})
    except (TypeError, ValueError) as error:
        raise KernwerkError(f"solver.{setting} cannot be built: {' '.join(str(error).split())}") from error
    if not isinstance(built, kind):
        raise KernwerkError(
            f"solver.{setting} must make a torch {kind.__name__}, not a {type(built).__name__}."
        )
    return built
