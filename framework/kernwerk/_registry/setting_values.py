"""Instantiates and validates the values of settings that are not components."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from kernwerk._errors import KernwerkError, suggestion
from kernwerk._instantiate import check_keywords, instantiate, is_target, targets_in


def plain_value(annotation: Any, value: Any, path: str, recursive: bool) -> Any:
    """A `Callable` becomes a partial. An untyped setting is instantiated only if `recursive`, as in Hydra."""
    value = _instantiated(annotation, value, path, recursive)
    if isinstance(value, partial):
        check_keywords(value.func, value.keywords, path)
    return _validated(annotation, value, path)


def _instantiated(annotation: Any, value: Any, path: str, recursive: bool) -> Any:
    options = list(_options(annotation))
    if not any(targets_in(value)) or any(map(_is_config, options)) or (Any in options and not recursive):
        return value
    if is_target(value):
        is_partial = any((get_origin(option) or option) is Callable for option in options)
        return instantiate(value, path, _partial_=is_partial)
    if isinstance(value, Mapping):
        inner = next((get_args(option)[-1] for option in options if get_args(option)), Any)
        return {key: _instantiated(inner, item, f"{path}.{key}", recursive) for key, item in value.items()}
    inner = next((get_args(option)[0] for option in options if get_args(option)), Any)
    return [_instantiated(inner, item, f"{path}.{i}", recursive) for i, item in enumerate(value)]


def _options(annotation: Any) -> Iterator[Any]:
    if get_origin(annotation) is Annotated:
        yield from _options(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, UnionType):
        for option in get_args(annotation):
            yield from _options(option)
    else:
        yield annotation


def _is_config(annotation: Any) -> bool:
    """A setting annotated `dict[str, Any]` takes the config itself, and the component instantiates it."""
    untyped = get_args(annotation)[1:] in ((), (Any,))
    return untyped and (get_origin(annotation) or annotation) in (dict, Mapping)


def _validated(annotation: Any, value: Any, path: str) -> Any:
    from pydantic import ConfigDict, TypeAdapter, ValidationError

    rules = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    try:
        # Inside a list, because pydantic takes no rules for a bare dataclass or model.
        return TypeAdapter(list[annotation], config=rules).validate_python([value])[0]
    except ValidationError as error:
        words = list(_literals(annotation))
        reasons = dict.fromkeys(e["msg"].removeprefix("Input should be ") for e in error.errors())
        near = suggestion(value, words) if words and isinstance(value, str) else ""
        hint = f" {near}" if near.startswith("Did") else ""
        raise KernwerkError(f"{path} is {value!r}, but must be {' or '.join(reasons)}.{hint}") from error


def _literals(annotation: Any) -> Iterator[object]:
    for part in get_args(annotation):
        yield from [part] if get_origin(annotation) is Literal else _literals(part)
