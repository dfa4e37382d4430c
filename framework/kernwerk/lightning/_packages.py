"""Lightning comes as two packages, `pytorch_lightning` and `lightning.pytorch`, which copy each other's code.

A Trainer knows only the classes of its own package. Kernwerk is written against the first, which is always
installed, and this file makes it work with the second too. Neither package is changed.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from importlib import import_module
from importlib.metadata import distribution
from inspect import getmembers, isfunction
from typing import TYPE_CHECKING, Any, TypeVar, cast

from pytorch_lightning import LightningDataModule, LightningModule, Trainer

#: A package: the module of its Trainer, and that of the Fabric classes which it builds on.
Package = tuple[str, str]
REQUIRED, OPTIONAL = ("pytorch_lightning", "lightning_fabric"), ("lightning.pytorch", "lightning.fabric")

T = TypeVar("T")


def _installed() -> tuple[Package, ...]:
    with suppress(ImportError):
        distribution("lightning")  # Or a file of the user's with that name would be run.
        import_module(OPTIONAL[0])
        return REQUIRED, OPTIONAL
    return (REQUIRED,)


PACKAGES = _installed()


@cache
def namesake(cls: type[T], package: Package) -> type[T]:
    """That package's version of one of Lightning's classes. Any other class stays as it is."""
    for other in PACKAGES:
        for old, new in zip(other, package, strict=True):
            if cls.__module__.startswith(f"{old}."):
                with suppress(ImportError, AttributeError):  # The packages are of different versions.
                    return getattr(import_module(new + cls.__module__.removeprefix(old)), cls.__name__)
    return cls


@cache
def either(cls: type[T]) -> tuple[type[T], ...]:
    """Each installed package's version of a class, for `isinstance`."""
    return tuple(dict.fromkeys(namesake(cast(Any, cls), package) for package in PACKAGES))


def package_of(module: LightningModule) -> Package:
    """The package whose Trainer takes this module."""
    return REQUIRED if isinstance(module, LightningModule) else OPTIONAL


@contextmanager
def converted(objects: Iterable[Any], package: Package) -> Iterator[None]:
    """Inside the block, each callback, logger, data module or plugin is built on that package's classes.

    The objects keep their identity and their state, since their owner may read them afterwards.
    """
    with ExitStack() as stack:
        for each in objects:
            given, needed = type(each), _built_on(package, type(each))  # type: ignore[arg-type]
            if needed is not given:
                each.__class__ = needed
                stack.callback(setattr, each, "__class__", given)
        yield


@cache
def _built_on(package: Package, cls: type) -> type:
    """A subclass in whose method order Lightning's classes have given their places to their namesakes.

    They follow at the end, so that `isinstance` holds for both packages. No list of bases gives that order.
    """
    order = [namesake(base, package) for base in cls.__mro__[:-1]]
    if {*order} <= {*cls.__mro__}:
        return cls

    class Reordering(type(cls)):  # type: ignore[misc]
        def mro(self) -> list[type]:
            bases: list[Any] = [self, *order, *cls.__mro__]
            return list(dict.fromkeys(bases))

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (cls,), self.__getstate__()  # pickle finds only the given class by its name.

    # A checkpoint stores an object's state under the name of its class.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return Reordering(cls.__name__, (cls,), {**names, "__reduce_ex__": reduce})


class _InheritedMethod:
    """Is the method of the attached Trainer's package.

    A Trainer compares a hook's code with its own, and would take the other package's for an override.
    """

    def __init__(self, name: str, cls: type, trainer_attribute: str) -> None:
        self._versions = {package: getattr(namesake(cls, package), name) for package in PACKAGES}
        self._trainer_attribute, self._optional_trainer = trainer_attribute, namesake(Trainer, OPTIONAL)

    def __get__(self, instance: Any, owner: type) -> Any:
        trainer = None if instance is None else vars(instance).get(self._trainer_attribute)
        package = OPTIONAL if isinstance(trainer, self._optional_trainer) else REQUIRED
        return self._versions[package].__get__(instance, owner)


def _of_either_package(cls: type, trainer_attribute: str) -> type:
    """A base class whose instances the Trainers of both packages take."""
    if OPTIONAL not in PACKAGES:
        return cls
    theirs = dict(getmembers(namesake(cls, OPTIONAL), isfunction))
    methods = {
        name: _InheritedMethod(name, cls, trainer_attribute)
        for name, method in getmembers(cls, isfunction)
        if name in theirs and method.__code__ != theirs[name].__code__ and not name.startswith("_")
    }
    return type(cls.__name__, either(cls), {"__module__": cls.__module__, **methods})


if TYPE_CHECKING:
    BaseModule = LightningModule
    BaseDataModule = LightningDataModule
else:
    BaseModule = _of_either_package(LightningModule, "_trainer")
    BaseDataModule = _of_either_package(LightningDataModule, "trainer")
