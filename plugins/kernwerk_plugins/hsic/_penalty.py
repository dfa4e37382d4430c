"""HSIC as a regulariser on named layers of any module."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from difflib import get_close_matches
from typing import Annotated, Any, Literal, cast

import torch
from pydantic import Field
from torch import Tensor, nn

from kernwerk import Kernel, KernwerkError, Ranks
from kernwerk.utils import as_list, validate_settings
from kernwerk_plugins.hsic._autograd import Estimator, HSICOptions
from kernwerk_plugins.hsic._cka import cka
from kernwerk_plugins.hsic._groups import (
    Attribute,
    GroupPenalty,
    checked_groups,
    continuous_columns,
    penalty_kernels,
    standardise,
)
from kernwerk_plugins.hsic._statistic import DELTA, SINGLE_RANK, as_rows, holds_codes
from kernwerk_plugins.kernels import RBF


class HSICPenalty(nn.Module):
    """HSIC of the outputs of named layers, to add to the loss of any training loop.

    It records the layers' outputs whenever the model runs. Call it once after each such pass, in one of
    three ways. Each gives a sum over the layers, whose outputs are flattened and standardised.

    | Settings | Call | Value for a layer |
    | --- | --- | --- |
    | the defaults | `penalty(groups)` | HSIC(layer, groups), as in `GroupHSICLoss` |
    | `given="target"` | `penalty(groups, target)` | the same among rows of like targets |
    | `beta` | `penalty(inputs=x, target=y)` | CKA(layer, inputs) − beta × CKA(layer, target) |

    The last is the HSIC bottleneck. The model is no submodule of the penalty, so the penalty may be an
    attribute of the model. Its `state_dict` holds the kernels' bandwidths.

    Args:
        model: Any module.
        layers: Names from `model.named_modules()`; "" is the model itself. Of a tuple or dictionary of
            outputs the first counts, and of several calls of one layer the last.
        given: "target" asks for independence from the groups given the target, as equalised odds does.
        beta: The bottleneck's weight on the target.
        attribute: What the groups are, for all their columns or for each. "auto" takes floats as
            "continuous", and integers as "categorical".
        feature_kernel: The kernel of which each layer gets a copy. By default an RBF whose median bandwidth
            follows the layer, with momentum 0.1. It must not be learnable.
        estimator: "biased" for tr(KHLH)/(n−1)², or "unbiased" for the U-statistic, which can be negative.
        rank: The maximum number of Nyström features for each kernel, for time linear in n. None is exact.
            The bottleneck takes none.
        ranks: Under DDP, pass `Ranks.current()` or set the attribute `ranks` to it. The value is then that of
            all ranks' samples together, and DDP's averaged gradient is that of one process.

    Examples:
        >>> model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
        >>> penalty = HSICPenalty(model, layers=["1"], given="target")
        >>> x, y, sex = torch.randn(64, 3), torch.randint(2, (64,)), torch.randint(2, (64,))
        >>> loss = nn.functional.cross_entropy(model(x), y) + 100 * penalty(sex, y)
        >>> loss.backward()
        >>> penalty.remove()
    """

    @validate_settings
    def __init__(
        self,
        model: nn.Module,
        layers: str | Sequence[str],
        given: Literal["target"] | None = None,
        *,
        beta: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None,
        attribute: Attribute | Sequence[Attribute] = "auto",
        feature_kernel: Kernel | None = None,
        estimator: Estimator = "unbiased",
        rank: int | None = None,
        ranks: Ranks = SINGLE_RANK,
    ) -> None:
        super().__init__()
        HSICOptions(estimator, rank)  # Validates the settings before the first step.
        if beta is not None and (given or rank):
            raise KernwerkError(
                "The HSIC bottleneck (beta) does not work with given or rank. Leave out beta, or those two."
            )
        self.given, self.beta, self.attribute = given, beta, attribute
        self.estimator, self.rank, self.ranks = estimator, rank, ranks
        found = _find_layers(model, as_list(layers))
        kernel, self._group_kernel = penalty_kernels(feature_kernel)
        self.feature_kernels = cast(Sequence[Kernel], nn.ModuleList(deepcopy(kernel) for _ in found))
        self.input_kernel, self.target_kernel = RBF(), RBF()
        self._recorders = [_Recorder(name) for name in found]
        self._hooks = [*map(nn.Module.register_forward_hook, found.values(), self._recorders)]

    def forward(
        self, groups: Tensor | None = None, target: Tensor | None = None, inputs: Tensor | None = None
    ) -> Tensor:
        """Compute the penalty of the model's latest pass over n rows.

        Args:
            groups: (n,) or (n, k), the groups or sensitive attributes.
            target: (n,) integer class labels, or (n, ...) one-hot classes, 0/1 labels or floats.
            inputs: (n, ...), the model's inputs. In place of tokens, give their embeddings.
        """
        self._check_call(groups=groups, target=target, inputs=inputs)
        outputs = [recorder.take(needs_gradient=self.training) for recorder in self._recorders]
        for recorder, output in zip(self._recorders, outputs, strict=True):
            for rows in (groups, target, inputs):
                if rows is not None and len(rows) != len(output):  # Gathering could hide this.
                    raise KernwerkError(
                        f"HSIC needs paired rows, but the layer {recorder.name!r} gave {len(output)} for a "
                        f"batch of {len(rows)}. Choose a layer whose first dimension is the batch."
                    )
        groups = None if groups is None else checked_groups(groups, len(groups))
        groups, target, inputs = (
            None if rows is None else self.ranks.gather(as_rows(rows.detach()))
            for rows in (groups, target, inputs)
        )
        layers = zip(map(self.ranks.gather, outputs), self.feature_kernels, strict=True)
        if groups is None:
            assert inputs is not None
            assert target is not None
            return torch.stack([self._bottleneck(*layer, inputs, target) for layer in layers]).sum()
        options = HSICOptions(self.estimator, self.rank, ranks=self.ranks, names=("a layer", "the groups"))
        continuous = continuous_columns(groups, self.attribute, groups.is_floating_point())
        penalty = GroupPenalty(groups, continuous, target, self._group_kernel, options)
        return torch.stack([penalty(*layer) for layer in layers]).sum()

    def remove(self) -> None:
        """Take the penalty's hooks off the model, as before saving or exporting the whole model."""
        for hook, recorder in zip(self._hooks, self._recorders, strict=False):
            hook.remove()
            recorder.output = None
        self._hooks = []

    def _check_call(self, **arguments: Any) -> None:
        if not self._hooks:
            raise KernwerkError("This penalty was removed from its model. Make another.")
        wanted = ["target", "inputs"] if self.beta is not None else ["groups", *filter(None, [self.given])]
        if wanted != [name for name, value in arguments.items() if value is not None]:
            raise KernwerkError(
                f"With given={self.given!r} and beta={self.beta}, the penalty takes {' and '.join(wanted)}, "
                "and nothing else."
            )
        for name in wanted:
            if not (isinstance(arguments[name], Tensor) and arguments[name].ndim):
                raise KernwerkError(f"The penalty takes its {name} as a tensor, with a row for each sample.")

    def _bottleneck(self, features: Tensor, kernel: Kernel, inputs: Tensor, target: Tensor) -> Tensor:
        if holds_codes(inputs):
            raise KernwerkError("The inputs are integers, such as tokens. Give their embeddings, or floats.")
        features, target_kernel = (
            standardise(features),
            self.target_kernel if target.is_floating_point() else DELTA,
        )
        kept = cka(features, inputs, kernel, self.input_kernel, self.estimator)
        return kept - cast(float, self.beta) * cka(features, target, kernel, target_kernel, self.estimator)


def _find_layers(model: nn.Module, names: list[str]) -> dict[str, nn.Module]:
    if not (isinstance(model, nn.Module) and names):
        raise KernwerkError("HSICPenalty takes a torch module, and the names of one or more of its layers.")
    layers = dict(model.named_modules(remove_duplicate=False))
    for name in names:
        if name not in layers:
            closest = ", ".join(map(repr, get_close_matches(str(name), layers, cutoff=0)))
            raise KernwerkError(f"The model has no layer {name!r}. The closest names are {closest}.")
    return {name: layers[name] for name in names}


class _Recorder:
    """A forward hook that keeps its layer's latest output. Unlike a closure, it is copied with its model."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.output: Any = None

    def __call__(self, layer: nn.Module, arguments: Any, output: Any) -> None:
        while isinstance(output, Mapping | tuple | list) and output:
            output = next(iter(output.values() if isinstance(output, Mapping) else output))
        # The next layer may work in place.
        self.output = output.clone() if isinstance(output, Tensor) else type(output).__name__

    def take(self, needs_gradient: bool) -> Tensor:
        """The output as (n, features), which is then forgotten, so that it cannot meet another batch."""
        output, self.output = self.output, None
        if output is None:
            raise KernwerkError(
                f"The layer {self.name!r} has not run since the last penalty. Call the model first, and name "
                "a layer that it calls."
            )
        if not (isinstance(output, Tensor) and output.ndim):
            raise KernwerkError(f"The layer {self.name!r} gives no tensor with a row for each sample.")
        if needs_gradient and torch.is_grad_enabled() and not output.requires_grad:
            raise KernwerkError(
                f"The penalty cannot act on {self.name!r}, because no gradient reaches that layer. Unfreeze "
                "it, or call the penalty under torch.no_grad()."
            )
        return as_rows(output)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "output": None}  # A tensor in a graph cannot be copied.
