"""Every installed component with its settings, and every YAML file, from entry points and `register`."""

import inspect
import sys
import typing
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.resources import files
from itertools import takewhile
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import pluggy

from kernwerk._errors import KernwerkError, check_choice
from kernwerk._interfaces.model import Model, ModelFactory
from kernwerk._registry import hooks
from kernwerk._registry.hooks import KINDS, PROJECT
from kernwerk.utils import warn

CONFIG_PACKAGE = "kernwerk_conf"
REQUIRED = "???"  # OmegaConf's mark for a value that the user must give

# The annotations that make a setting a component. A model arrives as a factory, and a task is no setting.
_KIND_OF = {interface: kind for kind, (_, interface) in KINDS.items() if kind not in ("task", "model")}
_KIND_OF[ModelFactory] = "model"

_registered: dict[tuple[str, str], "Entry"] = {}


@dataclass(frozen=True)
class Entry:
    """A component's class, under its registered name."""

    kind: str
    name: str
    cls: type
    package: str

    @property
    def description(self) -> str:
        return inspect.cleandoc(self.cls.__doc__ or "").partition("\n")[0]


@dataclass(frozen=True)
class Setting:
    """A parameter of a component's constructor."""

    annotation: Any
    default: Any
    #: Set where the value is itself a component, or with `many` a list of them.
    kind: str | None = None
    many: bool = False


@dataclass(frozen=True)
class YamlFile:
    """A config file of Kernwerk's or of a plugin's."""

    path: Path
    package: str

    @property
    def description(self) -> str:
        """The first sentence of the comment at the top."""
        lines = self.path.read_text(encoding="utf-8", errors="replace").splitlines()
        comment = (line.lstrip("# ") for line in takewhile(lambda line: line.startswith("#"), lines))
        sentence, stop, _ = " ".join(line for line in comment if not line.startswith("@")).partition(". ")
        return sentence + stop.strip()


@dataclass
class Installed:
    """What the built-in and the installed plugins offer."""

    components: dict[str, dict[str, Entry]]
    #: YAML files by their name in Hydra, such as experiment/bike.
    files: dict[str, YamlFile]
    #: Components whose name another package has, by kind and `package:name`. They go by that, unless they
    #: have a second name.
    shadowed: dict[tuple[str, str], Entry] = field(default_factory=dict)
    #: The plugins' conf folders in the order of search, each with its package.
    folders: dict[Path, str] = field(default_factory=dict)
    #: For each message about a plugin that did not load in full, the package at fault.
    load_errors: dict[str, str] = field(default_factory=dict)

    def warn_of(self, message: str, package: str) -> None:
        self.load_errors[message] = package
        warn(message)

    def warn_of_conflict(self, first: str, second: str, what: str, advice: str) -> None:
        self.warn_of(f"Both {first} and {second} register {what}. That of {first} is used; {advice}.", second)

    def shadowed_by(self, owner: Entry) -> list[Entry]:
        """The other components that were registered under its name."""
        return [
            entry
            for (kind, qualified), entry in self.shadowed.items()
            if (kind, qualified) == (owner.kind, f"{entry.package}:{owner.name}")
        ]


def lookup(kind: str, name: object) -> Entry:
    check_choice("kind of component", kind, KINDS)
    if (kind, str(name)) in installed().shadowed:
        return installed().shadowed[kind, str(name)]
    check_choice("data set" if kind == "data" else kind, name, components(kind))
    return components(kind)[str(name)]


def components(kind: str) -> dict[str, Entry]:
    return installed().components[kind]


@cache
def installed() -> Installed:
    """Load every plugin. One that fails is skipped with a warning."""
    built_in_files = _find_yaml_files(Path(str(files(CONFIG_PACKAGE))), PROJECT)
    found = Installed({kind: {} for kind in KINDS}, built_in_files)
    folders = {}
    # Our own entry points go first, so that a package cannot change what a built-in name means.
    points = sorted(entry_points(group=PROJECT), key=lambda p: (_package(p) != PROJECT, p.name))
    for point in points:
        package = _package(point)
        try:
            entries, folder = _load_plugin(point)
        except (Exception, SystemExit) as error:  # One broken plugin must not break the others.
            found.warn_of(f"Skipped the plugin {point.name!r} of {package}: {error_text(error)}", package)
            continue
        if folder:
            folders[folder] = package
        _add_components(found, entries)
    for entry in _registered.values():
        found.components[entry.kind].setdefault(entry.name, entry)
    found.components = {kind: dict(sorted(named.items())) for kind, named in found.components.items()}
    for folder, package in folders.items():
        _add_folder(found, folder, package)
    return found


def register(plugin: object) -> None:
    """Add a plugin's components to this process without installing it, as from a notebook.

    Registering a name again replaces its class, so a cell can be edited and run again. The name of a
    built-in or installed component is refused, and then nothing is added.

    Args:
        plugin: A module, object or class with functions marked `@hookimpl`, such as `register_kernels`.

    Raises:
        KernwerkError: If the plugin offers no valid component, or a name is taken.
    """
    package = (getattr(plugin, "__module__", None) or getattr(plugin, "__name__", "__main__")).split(".")[0]
    try:
        entries = _call_hooks(plugin() if isinstance(plugin, type) else plugin, package)
    except Exception as error:
        raise KernwerkError(f"Cannot register {plugin!r}: {error_text(error)}") from error
    if not entries:
        raise KernwerkError(
            f"{plugin!r} offers no component. Give a module or object whose hooks, such as register_kernels, "
            "are marked with @hookimpl and return {name: class}."
        )
    for entry in entries:
        first = components(entry.kind).get(entry.name, entry)
        if first.cls is not entry.cls and first is not _registered.get((entry.kind, entry.name)):
            raise KernwerkError(f"{first.package} has a {entry.kind} {entry.name!r}. Choose another name.")
    _registered.update({(entry.kind, entry.name): entry for entry in entries})
    installed.cache_clear()


def _load_plugin(point: EntryPoint) -> tuple[list[Entry], Path | None]:
    plugin = point.load()
    entries, folder = _call_hooks(plugin, _package(point)), _conf_folder_of(point.module)
    if entries is None and not folder:
        raise KernwerkError(f"{point.value} has no function marked with @hookimpl")
    return entries or [], folder


def _package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.module


def _call_hooks(plugin: object, package: str) -> list[Entry] | None:
    """The components that the plugin's hooks offer, or None if it has no hook."""
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(hooks)
    manager.register(plugin)
    manager.check_pending()
    if not manager.get_hookcallers(plugin):
        return None
    entries = []
    for kind, (hook, interface) in KINDS.items():
        for offered in getattr(manager.hook, hook)():
            if not (isinstance(offered, Mapping) and all(isinstance(name, str) for name in offered)):
                raise KernwerkError(f"{hook} must return {{name: class}}, not {offered!r}")
            for name, cls in offered.items():
                if not (isinstance(cls, type) and issubclass(cls, interface)):
                    raise KernwerkError(f"{name!r} is not a subclass of kernwerk.{interface.__name__}")
                entries.append(Entry(kind, name, cls, package))
    for entry in entries:  # Every command reads every signature, so an unreadable one must fail here.
        settings(entry.cls)
    return entries


def _add_components(found: Installed, entries: list[Entry]) -> None:
    """Add one plugin's components. A name stays with the package that had it first."""
    for entry in entries:
        found.components[entry.kind].setdefault(entry.name, entry)
    for entry in entries:
        named = found.components[entry.kind]
        first = named[entry.name]
        if first.cls is entry.cls:
            continue
        qualified = f"{entry.package}:{entry.name}"
        reachable = next((other for other in named.values() if other.cls is entry.cls), None)
        if reachable is None:
            reachable = named[qualified] = replace(entry, name=qualified)
            what = f"the {entry.kind} {entry.name!r}"
            found.warn_of_conflict(first.package, entry.package, what, f"the other goes by {qualified}")
        found.shadowed[entry.kind, qualified] = replace(reachable, package=entry.package)


def _conf_folder_of(module_name: str) -> Path | None:
    module = sys.modules[module_name]
    # A module outside any package lies in site-packages, where a folder conf would be someone else's.
    if not (module.__package__ and module.__file__):
        return None
    folder = Path(module.__file__).resolve().with_name("conf")
    return folder if folder.is_dir() else None


def _find_yaml_files(folder: Path, package: str) -> dict[str, YamlFile]:
    paths = sorted(folder.rglob("*.yaml"))
    return {path.relative_to(folder).with_suffix("").as_posix(): YamlFile(path, package) for path in paths}


def _add_folder(found: Installed, folder: Path, package: str) -> None:
    offered = _find_yaml_files(folder, package)
    # Hydra prefers any file to a schema, so such a file would change what the component's name means.
    for named in found.components.values():
        for entry in named.values():
            name = f"task_{entry.name}" if entry.kind == "task" else f"{entry.kind}/{entry.name}"
            if name in offered:
                message = (
                    f"Skipped the conf folder of {package}: its {name}.yaml would replace the {entry.kind} "
                    f"{entry.name!r} of {entry.package}. Rename that file."
                )
                found.warn_of(message, package)
                return
    found.folders[folder] = package
    for name, file in offered.items():
        first = found.files.setdefault(name, file)
        if first is not file:
            group, _, option = name.rpartition("/")
            what = f"the {group or 'config'} {option!r}"
            found.warn_of_conflict(first.package, package, what, "rename the other to reach it")


def error_text(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


@cache
def settings(cls: type) -> dict[str, Setting]:
    """A component's settings, read from its constructor."""
    constructor = inspect.getattr_static(cls, "__init__")
    try:
        hints = typing.get_type_hints(constructor, include_extras=True)
    except NameError:  # Names imported only for type checking; the constructor is left to check its values.
        hints = {}
    first = 2 if issubclass(cls, Model) else 1  # After self, and after a model's shape.
    found = {}
    for parameter in list(inspect.signature(constructor).parameters.values())[first:]:
        default = REQUIRED if parameter.default is parameter.empty else parameter.default
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.kind is parameter.POSITIONAL_ONLY and default is REQUIRED:
            raise TypeError(
                f"{cls.__name__} takes {parameter.name} by position only, but settings go by name"
            )
        if _is_plain(default):  # Other defaults cannot be written in YAML, so they are not settings.
            found[parameter.name] = _read_setting(hints.get(parameter.name, Any), default)
    return found


def _read_setting(annotation: Any, default: Any) -> Setting:
    default = list(default) if isinstance(default, tuple) else default
    inner, *marks = get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
    if get_origin(inner) in (Union, UnionType):
        options = [option for option in get_args(inner) if option is not type(None)]
        inner = options[0] if len(options) == 1 else inner
    many = get_origin(inner) in (list, tuple, Sequence) and bool(get_args(inner))
    kind = _KIND_OF.get(get_args(inner)[0] if many else inner)
    if kind is None:
        return Setting(annotation, default)
    names = [mark for mark in marks if isinstance(mark, str | dict)]  # As in Annotated[Kernel, "rbf"].
    if names:
        default = names if many else names[0]
    return Setting(annotation, default, kind, many)


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(map(_is_plain, value.values()))
    return value is None or type(value) in (bool, int, float, str)


def is_required(value: Any) -> bool:
    return isinstance(value, str) and value == REQUIRED
