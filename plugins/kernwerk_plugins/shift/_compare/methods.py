"""The methods that are compared, each with the settings that tuning may choose from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernwerk import Loss, build
from kernwerk_plugins.hsic import FeatureHSICLoss, GroupHSICLoss, HSICLoss

NAME = "_name_"
#: The number of settings that each method may try. It is the same for all, to keep the comparison fair.
TUNING_BUDGET = 3

# Coarse, grids that span each method's range within that budget.
_WEIGHT_DECAYS = (0.1, 1.0)
_RIDGES_PER_ROW = (1e-4, 0.03, 0.5)
_GAMMAS = (0.0, 0.5, 4.0)
_LEAVES = (31, 10, 4)
# With more training rows, the kernel learner takes so many Nyström features, to cost about a network's fit.
_FEW_ROWS, _KERNEL_RANK = 1500, 256

Config = str | dict[str, Any]


@dataclass(frozen=True)
class Method:
    name: str
    model: Config
    loss: Config
    #: The solvers to choose from, by a short description. The first is the default.
    solvers: dict[str, dict[str, Any]]
    #: "control", "loss", "baseline" or "stack".
    role: str
    uses_hsic: bool = False
    #: Its result depends on the seed.
    random: bool = True
    #: If it trains on importance weights, the name of the same method without them.
    unweighted_name: str | None = None
    #: A regression's offset is moved to the middle of the training groups, as in a stack.
    is_centred: bool = False

    @property
    def is_weighted(self) -> bool:
        return self.unweighted_name is not None


STACK = Method("stack", "", "", {}, "stack", random=False)


def loss_methods(config: dict[str, Any], classes: bool, grouped: bool) -> list[Method]:
    """The user's model under each loss. The control comes first, whether it was listed or not."""
    ordinary = "cross_entropy" if classes else "mse"
    losses = config["losses"]
    if losses is None:
        losses = [{NAME: "hsic"}, {NAME: "sum", "losses": ["hsic", "mse"]}]
        if grouped:
            losses.append({NAME: "group_dro", "base": ordinary})
        if classes:  # Under a shift, HSIC's gain over cross-entropy is often the squared error's gain too.
            losses.append({NAME: "mse"})
    solver = config["solver"]
    solvers = {"as given": solver}
    if "weight_decay" in solver:
        solvers = {
            f"weight_decay={v}": solver | {"weight_decay": v}
            for v in (solver["weight_decay"], *_WEIGHT_DECAYS)
        }
    methods: dict[str, Method] = {}
    control = config["loss"] or {NAME: ordinary}
    for loss in [control, *(loss for loss in losses if loss != control)]:
        name = _loss_name(loss)
        if name in methods:
            name += f" #{len(methods) + 1}"
        role = "loss" if methods else "control"
        methods[name] = Method(name, config["model"], loss, solvers, role, uses_hsic(build("loss", loss)))
    return list(methods.values())


def baseline_methods(names: Sequence[str], classes: bool, grouped: bool, rows: int) -> list[Method]:
    """The named baselines that apply to this data. `rows` is the size of a fold's training set."""
    validation = {"validation_fraction": 0.15 if classes else 0.0}  # To calibrate the probabilities on.
    ridges = {
        f"alpha={r * rows:.3g}": {NAME: "least_squares", "alpha": r * rows, **validation}
        for r in _RIDGES_PER_ROW
    }
    anchors = {
        f"gamma={g:g}": {NAME: "anchor", "gamma": g, "alpha": _RIDGES_PER_ROW[0] * rows} for g in _GAMMAS
    }
    boosters = {f"leaves={n}": {NAME: "boosting", "leaves": n, **validation} for n in _LEAVES}
    kernel = {NAME: "matrix_kernel", "rank": None if rows <= _FEW_ROWS else _KERNEL_RANK, "centroids": True}
    # It chooses its penalties and its mix of kernels itself, on held-out groups of its training rows.
    descent = {"cv=groups": {NAME: "block_descent", "cv": "groups", **validation}}
    methods = [
        Method("ridge", "linear", "mse", ridges, "baseline", random=False),
        Method("anchor", "linear", "mse", anchors, "baseline", random=False),
        Method("boosting", "trees", "cross_entropy" if classes else "mse", boosters, "baseline"),
        Method("kernel", kernel, "mse", descent, "baseline", random=False),
    ]
    if classes or not grouped:
        names = [name for name in names if name != "anchor"]
    return [method for method in methods if method.name in names]


def with_weights(methods: Sequence[Method]) -> list[Method]:
    """Those of the baselines that can train on importance weights, in that form."""
    able = (
        method for method in methods if build("solver", next(iter(method.solvers.values()))).takes_weights
    )
    return [replace(method, name=f"{method.name}+weights", unweighted_name=method.name) for method in able]


def _loss_name(loss: Config) -> str:
    if isinstance(loss, str):
        return loss
    return "+".join(map(_loss_name, loss["losses"])) if loss.get(NAME) == "sum" else name_of(loss)


def name_of(component: dict[str, Any]) -> str:
    return component.get(NAME) or component["_target_"].rpartition(".")[2]


def uses_hsic(loss: Loss) -> bool:
    return any(isinstance(part, HSICLoss | FeatureHSICLoss | GroupHSICLoss) for part in loss.modules())
