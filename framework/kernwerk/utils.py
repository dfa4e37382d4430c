"""Small helpers that the core and plugins share: checks of settings, warnings, lists and seeded orders."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache, wraps
from typing import Annotated, Any, Literal, ParamSpec, TypeVar, get_args, get_origin, get_type_hints

import numpy as np
import torch
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError
from torch import Tensor

from kernwerk._errors import KernwerkError, list_some, suggestion, warn

__all__ = [
    "Positive",
    "as_list",
    "check_settings",
    "is_one_hot",
    "list_some",
    "permutation",
    "validate_settings",
    "warn",
]

P = ParamSpec("P")
R = TypeVar("R")

#: The annotation of a setting that is above 0 and finite. pydantic's `PositiveFloat` allows infinity.
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


def as_list(value: Any) -> list[Any]:
    """A setting that takes one value or several, as a list. None gives an empty list."""
    if value is None:
        return []
    is_one = isinstance(value, str | Mapping) or not np.iterable(value)
    return [value] if is_one else list(value)


def is_outdated(cls: type, shortcut: str, *methods: str) -> bool:
    """Whether a class inherits a shortcut for some methods from before one of them was overridden."""
    nearest = next(vars(base) for base in cls.__mro__ if {shortcut, *methods} & vars(base).keys())
    return shortcut not in nearest


def is_one_hot(target: Tensor) -> bool:
    """Whether (n, outputs) targets mark one of two or more classes in each row."""
    return target.shape[1] > 1 and bool(((target == 0) | (target == 1)).all() & (target.sum(1) == 1).all())


def permutation(count: int, seed: int = 0) -> Tensor:
    """The numbers below `count` in a random order, on the CPU. The global generator is left alone."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(int(seed)))


def check_settings(owner: Callable[..., Any], values: Mapping[str, Any]) -> None:
    """Check values against the `Literal` and pydantic `Field` annotations of a function or a constructor.

    Values with other annotations are not checked, and none is converted. NumPy's numbers, arrays and tensors
    count as Python's numbers and lists.

    Raises:
        KernwerkError: If a value is not allowed. The message names the setting, and the closest choice.

    Examples:
        >>> def fit(route: Literal["exact", "low_rank"] = "exact"): ...
        >>> check_settings(fit, {"route": "exakt"})
        Traceback (most recent call last):
        kernwerk._errors.KernwerkError: route is 'exakt', but must be 'exact' or 'low_rank'. Did you mean 'exact'?
    """  # noqa: E501
    for name, (annotation, adapter, sequence) in _constraints(owner).items():
        if name in values:
            _validate(adapter, annotation, _to_python(values[name], sequence), name, strict=True)


def validate_settings(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a function or an `__init__`, so that each call runs `check_settings` on its arguments."""
    names = inspect.getfullargspec(function).args

    @wraps(function)
    def validated(*args: P.args, **kwargs: P.kwargs) -> R:
        if not torch.compiler.is_compiling():  # It cannot trace pydantic.
            check_settings(function, dict(zip(names, args, strict=False)) | kwargs)
        return function(*args, **kwargs)

    return validated


def parse_setting(annotation: Any, value: Any, name: str) -> Any:
    """Convert a value from a config to the annotated type, or refuse it as `check_settings` does."""
    return _validate(_adapter(annotation), annotation, value, name, strict=False)


@cache
def _constraints(owner: Callable[..., Any]) -> dict[str, tuple[Any, Any, type]]:
    """For each constrained setting: its annotation, its validator, and the kind of sequence that it takes."""
    hints = get_type_hints(owner.__init__ if isinstance(owner, type) else owner, include_extras=True)  # type: ignore[misc]
    hints.pop("return", None)
    return {
        name: (hint, _adapter(hint), tuple if _takes_tuples(hint) else list)
        for name, hint in hints.items()
        if _is_constrained(hint)
    }


def _is_constrained(annotation: Any) -> bool:
    if get_origin(annotation) is Annotated:  # A name or a dict is a component's default, and no constraint.
        return not isinstance(get_args(annotation)[1], str | dict)
    return get_origin(annotation) is Literal or any(map(_is_constrained, get_args(annotation)))


def _adapter(annotation: Any) -> Any:
    # Inside a list, because pydantic takes no rules for a bare dataclass or model.
    rules = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return TypeAdapter(list[annotation], config=rules)


def _validate(adapter: Any, annotation: Any, value: Any, name: str, strict: bool) -> Any:
    try:
        return adapter.validate_python([value], strict=strict or None)[0]
    except ValidationError as error:
        messages = (each["msg"].removeprefix("Input should be ") for each in error.errors())
        reasons = dict.fromkeys(message.partition(", unable to")[0] for message in messages)
        near = suggestion(value, _literals(annotation)) if isinstance(value, str) else ""
        hint = f" {near}" if near.startswith("Did") else ""
        raise KernwerkError(f"{name} is {value!r}, but must be {' or '.join(reasons)}.{hint}") from None


def _literals(annotation: Any) -> Iterator[object]:
    for part in get_args(annotation):
        yield from [part] if get_origin(annotation) is Literal else _literals(part)


def _takes_tuples(annotation: Any) -> bool:
    return get_origin(annotation) is tuple or any(map(_takes_tuples, get_args(annotation)))


def _to_python(value: Any, sequence: type) -> Any:
    """The value in the types that a strict check expects, since callers may give any kind of sequence."""
    if isinstance(value, np.generic | np.ndarray | Tensor):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return sequence(_to_python(item, sequence) for item in value)
    return value
