"""Every installed component by kind and name, collected from entry points and from `register`."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import pluggy

from kernwerk._errors import KernwerkError, check_choice
from kernwerk._registry import hooks
from kernwerk._registry.hooks import KINDS
from kernwerk._registry.signatures import settings
from kernwerk._registry.yaml_files import YamlFile, built_in_files, conf_folder_of, find_yaml_files
from kernwerk.utils import warn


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


@dataclass
class Installed:
    """What the built-in and the installed plugins offer."""

    components: dict[str, dict[str, Entry]]
    #: YAML files by their name in Hydra, such as experiment/bike.
    files: dict[str, YamlFile]
    #: Components whose name another package has, by kind and `package:name`. Stored runs may need them.
    shadowed: dict[tuple[str, str], Entry] = field(default_factory=dict)
    #: The plugins' conf folders in the order of search, each with its package.
    folders: dict[Path, str] = field(default_factory=dict)
    #: For each message about a plugin that did not load in full, the package at fault.
    load_errors: dict[str, str] = field(default_factory=dict)

    def warn_of(self, message: str, package: str) -> None:
        self.load_errors[message] = package
        warn(message)


_registered: dict[tuple[str, str], Entry] = {}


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


def components(kind: str) -> dict[str, Entry]:
    return installed().components[kind]


def lookup(kind: str, name: object) -> Entry:
    check_choice("kind of component", kind, KINDS)
    if (kind, str(name)) in installed().shadowed:
        return installed().shadowed[kind, str(name)]
    check_choice("data set" if kind == "data" else kind, name, components(kind))
    return components(kind)[str(name)]


@cache
def installed() -> Installed:
    """Load every plugin. One that fails is skipped with a warning."""
    found = Installed({kind: {} for kind in KINDS}, built_in_files())
    folders = {}
    # Our own entry points go first, so that a package cannot change what a built-in name means.
    points = sorted(entry_points(group=hooks.PROJECT), key=lambda p: (_package(p) != hooks.PROJECT, p.name))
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
        found.shadowed[entry.kind, qualified] = replace(entry, name=qualified)
        if not any(other.cls is entry.cls for other in named.values()):  # Else it has a second name.
            what = f"the {entry.kind} {entry.name!r}"
            found.warn_of(_conflict_message(first.package, entry.package, what), entry.package)


def error_text(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _load_plugin(point: EntryPoint) -> tuple[list[Entry], Path | None]:
    plugin = point.load()
    entries, folder = _call_hooks(plugin, _package(point)), conf_folder_of(point.module)
    if entries is None and not folder:
        raise KernwerkError(f"{point.value} has no function marked with @hookimpl")
    return entries or [], folder


def _call_hooks(plugin: object, package: str) -> list[Entry] | None:
    """The components that the plugin's hooks offer, or None if it has no hook."""
    manager = pluggy.PluginManager(hooks.PROJECT)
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


def _add_folder(found: Installed, folder: Path, package: str) -> None:
    files = find_yaml_files(folder, package)
    # Hydra prefers any file to a schema, so such a file would change what the component's name means.
    for named in found.components.values():
        for entry in named.values():
            name = f"task_{entry.name}" if entry.kind == "task" else f"{entry.kind}/{entry.name}"
            if name in files:
                message = (
                    f"Skipped the conf folder of {package}: its {name}.yaml would replace the {entry.kind} "
                    f"{entry.name!r} of {entry.package}. Rename that file."
                )
                found.warn_of(message, package)
                return
    found.folders[folder] = package
    for name, file in files.items():
        first = found.files.setdefault(name, file)
        if first is not file:
            group, _, option = name.rpartition("/")
            found.warn_of(
                _conflict_message(first.package, package, f"the {group or 'config'} {option!r}"), package
            )


def _conflict_message(first: str, second: str, what: str) -> str:
    return (
        f"Both {first} and {second} register {what}. That of {first} is used; rename the other to reach it."
    )


def _package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.module
