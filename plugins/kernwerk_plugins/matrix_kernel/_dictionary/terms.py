"""The dictionary: named base kernels, each on some of the columns."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from kernwerk import Kernel, KernwerkError, check_choice, check_number, group_columns
from kernwerk_plugins.kernels import RBF, Linear, as_kernels
from kernwerk_plugins.linalg import NystromFeatures, kernel_block

Scope = tuple[str, list[int]]

WHOLE, WHOLE_INPUT = "all", "whole input"
# Round limits on the size of the default dictionary: beyond the first each column gets one RBF and not two,
# and beyond the second none. Stored models depend on both.
_WIDE_COLUMNS, _MAX_COLUMN_TERMS = 50, 2000


class Term(nn.Module):
    """A base kernel on some columns. Dividing them by `stretch` multiplies any kernel's bandwidth."""

    columns: Tensor
    landmarks: Tensor
    projection: Tensor

    def __init__(self, name: str, kernel: Kernel, columns: list[int], stretch: float) -> None:
        super().__init__()
        self.name, self.kernel, self.stretch = name, kernel, stretch
        #: The parts of the default dictionary that hold this term, among which cross-validation chooses.
        self.parts = [WHOLE]
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        # Set on the low-rank route, where the features are k(x, landmarks)·projection.
        self.register_buffer("landmarks", torch.empty(0, dtype=torch.float64))
        self.register_buffer("projection", torch.empty(0, dtype=torch.float64))

    def fit(self, x: Tensor) -> None:
        self.kernel.fit(x[:, self.columns].double())

    def view(self, x: Tensor) -> Tensor:
        """Select and scale the kernel's columns."""
        return x[:, self.columns].double() / self.stretch

    def is_gaussian(self, view: Tensor) -> bool:
        """A Gaussian kernel is known to be positive semi-definite, with a diagonal of 1."""
        return self.kernel.gaussian_features(view[:1]) is not None

    def gram(self, x: Tensor, z: Tensor) -> Tensor:
        """The Gram block between two results of `view`."""
        return kernel_block(self.kernel, x, z, self.name)

    def features(self, x: Tensor) -> Tensor:
        return NystromFeatures(self.gram, self.landmarks, self.projection)(self.view(x))


def make_terms(
    names: Sequence[str],
    kernels: Any,
    by: str | Sequence[str],
    groups: Mapping[str, Any] | None,
    bandwidths: Sequence[float] | None,
) -> list[Term]:
    """Make a term for each scope, kernel and bandwidth. Only the column names are used, not the data."""
    default = kernels is None
    automatic = isinstance(by, str) and by == "auto"
    if automatic:
        narrow = 1 < len(names) <= _MAX_COLUMN_TERMS
        parts = ["group"] if groups else ["column"] if default and narrow else []
        by = ["input", *parts] if default or not parts else parts
    for factor in () if bandwidths is None else _as_list(bandwidths):
        check_number("a bandwidth", factor, lambda value: 0 < value < math.inf, "a positive number")
    terms = []
    for scope in _as_list(by):
        given = [] if default else as_kernels(kernels)
        for label, columns in _scopes(scope, names, groups):
            choices = (
                _default_kernels(scope, len(names)) if default else [(deepcopy(k), [1.0]) for k in given]
            )
            for kernel, factors in choices:
                if bandwidths is not None and not (default and isinstance(kernel, Linear)):
                    factors = _as_list(bandwidths)
                own = kernel if default else kernel.double()
                for factor in factors:
                    suffix = f" ×{factor:.3g}" if len(factors) > 1 else ""
                    terms.append(Term(f"{label}: {_name(kernel)}{suffix}", own, columns, float(factor)))
    if default and automatic and not groups:
        for term in (term for term in terms if len(term.columns) == len(names)):
            term.parts += [WHOLE_INPUT, "linear"] if isinstance(term.kernel, Linear) else [WHOLE_INPUT]
    if not terms:
        raise KernwerkError("The dictionary is empty. Check kernels, by and bandwidths.")
    if groups and "group" not in _as_list(by):
        raise KernwerkError("groups has no effect unless by includes 'group'. Add it, or leave by out.")
    return _with_distinct_names(terms)


def is_default(kernels: Any, by: Any, bandwidths: Any) -> bool:
    return kernels is None and bandwidths is None and isinstance(by, str) and by == "auto"


def _default_kernels(scope: str, width: int) -> list[tuple[Kernel, list[float]]]:
    """Checkpoints store no more than `kernels: null` for these. A change needs a new name, or a migration."""
    if scope == "column":
        return [(Linear(), [1.0]), (RBF(), [2.0] if width > _WIDE_COLUMNS else [1.0, 3.0])]
    return [(Linear(), [1.0]), (RBF(), [0.5, 1.0, 2.0] if width > 4 else [0.125, 0.25, 0.5, 1.0, 2.0])]


def _scopes(scope: str, names: Sequence[str], groups: Mapping[str, Any] | None) -> list[Scope]:
    check_choice("scope", scope, ["input", "column", "group"])
    if scope == "input":
        return [("all inputs", list(range(len(names))))]
    if scope == "column":
        return [(name, [position]) for position, name in enumerate(names)]
    if not groups or not isinstance(groups, Mapping):
        raise KernwerkError("Kernels by group need groups, as a mapping from a name to its columns.")
    return [(str(label), group_columns(label, members, names)) for label, members in groups.items()]


def _name(kernel: Kernel) -> str:
    return type(kernel).__name__.lower()


def _with_distinct_names(terms: list[Term]) -> list[Term]:
    seen: dict[str, int] = {}
    for term in terms:
        seen[term.name] = count = seen.get(term.name, 0) + 1
        term.name += f" #{count}" if count > 1 else ""
    return terms


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | Mapping) else [value]
