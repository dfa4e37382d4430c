"""Instantiates and validates the values of settings that are not components."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from kernwerk._instantiate import check_keywords, instantiate, is_target, targets_in
from kernwerk.utils import parse_setting


def plain_value(annotation: Any, value: Any, path: str, recursive: bool) -> Any:
    """A `Callable` becomes a partial. An untyped setting is instantiated only if `recursive`, as in Hydra."""
    value = _instantiated(annotation, value, path, recursive)
    if isinstance(value, partial):
        check_keywords(value.func, value.keywords, path)
    return parse_setting(annotation, value, path)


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
