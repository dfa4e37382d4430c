"""Every installed component by kind and name, collected from entry points."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import pluggy

from kernwerk import _hooks
from kernwerk._config.signatures import settings
from kernwerk._errors import KernwerkError, KernwerkWarning, check_choice
from kernwerk._hooks import KINDS as KINDS
from kernwerk._plugins import yaml_files


@dataclass(frozen=True)
class Entry:
    kind: str
    name: str
    cls: type
    package: str

    @property
    def description(self) -> str:
        return inspect.cleandoc(self.cls.__doc__ or "").partition("\n")[0]


@dataclass
class Installed:
    components: dict[str, dict[str, Entry]]
    #: YAML files by their name in Hydra, such as experiment/bike.
    files: dict[str, yaml_files.YamlFile]
    #: The plugins' conf folders in the order of search, each with its package.
    folders: dict[Path, str] = field(default_factory=dict)
    #: What went wrong, each with the package at fault.
    complaints: dict[str, str] = field(default_factory=dict)

    def complain(self, message: str, package: str) -> None:
        self.complaints[message] = package
        warnings.warn(message, KernwerkWarning, stacklevel=2)


def components(kind: str) -> dict[str, Entry]:
    return installed().components[kind]


def lookup(kind: str, name: object) -> Entry:
    check_choice("kind of component", kind, KINDS)
    check_choice("data set" if kind == "data" else kind, name, components(kind))
    return components(kind)[str(name)]


@cache
def installed() -> Installed:
    found = Installed({kind: {} for kind in KINDS}, yaml_files.built_in())
    folders = {}
    # Our own entry points go first, so that installing a package never changes what a built-in name means.
    points = sorted(entry_points(group=_hooks.PROJECT), key=lambda p: (_package(p) != _hooks.PROJECT, p.name))
    for point in points:
        package = _package(point)
        try:
            entries, folder = _contents(point)
        except (Exception, SystemExit) as error:  # One broken plugin must not take the others with it.
            found.complain(f"Skipped the plugin {point.name!r} of {package}: {one_line(error)}", package)
            continue
        if folder:
            folders[folder] = package
        for entry in entries:
            first = found.components[entry.kind].setdefault(entry.name, entry)
            if first.cls is not entry.cls:
                found.complain(_taken(first.package, package, f"the {entry.kind} {entry.name!r}"), package)
    found.components = {kind: dict(sorted(named.items())) for kind, named in found.components.items()}
    for folder, package in folders.items():
        _add_folder(found, folder, package)
    return found


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())


def _contents(point: EntryPoint) -> tuple[list[Entry], Path | None]:
    manager = pluggy.PluginManager(_hooks.PROJECT)
    manager.add_hookspecs(_hooks)
    manager.register(plugin := point.load())
    manager.check_pending()
    folder = yaml_files.folder_beside(point.module)
    if not manager.get_hookcallers(plugin) and not folder:
        raise KernwerkError(f"{point.value} has no function marked with @hookimpl")
    entries = []
    for kind, (hook, interface) in KINDS.items():
        for offered in getattr(manager.hook, hook)():
            if not (isinstance(offered, Mapping) and all(isinstance(name, str) for name in offered)):
                raise KernwerkError(f"{hook} must return {{name: class}}, not {offered!r}")
            for name, cls in offered.items():
                if not (isinstance(cls, type) and issubclass(cls, interface)):
                    raise KernwerkError(f"{name!r} is not a subclass of kernwerk.{interface.__name__}")
                entries.append(Entry(kind, name, cls, _package(point)))
    for entry in entries:  # Every command reads every signature, so an unreadable one must fail here.
        settings(entry.cls)
    return entries, folder


def _add_folder(found: Installed, folder: Path, package: str) -> None:
    files = yaml_files.files_in(folder, package)
    # Hydra prefers any file to a schema, so such a file would change what the component's name means.
    for named in found.components.values():
        for entry in named.values():
            name = f"task_{entry.name}" if entry.kind == "task" else f"{entry.kind}/{entry.name}"
            if name in files:
                message = (
                    f"Skipped the conf folder of {package}: its {name}.yaml would replace the {entry.kind} "
                    f"{entry.name!r} of {entry.package}. Rename that file."
                )
                found.complain(message, package)
                return
    found.folders[folder] = package
    for name, file in files.items():
        first = found.files.setdefault(name, file)
        if first is not file:
            group, _, option = name.rpartition("/")
            found.complain(_taken(first.package, package, f"the {group or 'config'} {option!r}"), package)


def _taken(first: str, second: str, what: str) -> str:
    return (
        f"Both {first} and {second} register {what}. That of {first} is used; rename the other to reach it."
    )


def _package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.module
