"""Every installed component with its settings, and every YAML file, from entry points and `register`."""

import sys
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from importlib.resources import files
from itertools import takewhile
from pathlib import Path

from kernwerk._errors import KernwerkError, check_choice, warn
from kernwerk._registry.catalogue import KINDS, PROJECT, Catalogue, Entry

CONFIG_PACKAGE = "kernwerk_conf"

_registered: dict[tuple[str, str], Entry] = {}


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
        self.warn_of(
            f"Both {first} and {second} register {what}. The one from {first} is used; {advice}.", second
        )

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
    points = sorted(entry_points(group=PROJECT), key=lambda point: point.name)
    own = [point for point in points if _package(point) == PROJECT]
    # Our own components go first, so that a package cannot change what a built-in name means.
    catalogue = Catalogue([point.module for point in own])
    _add_components(found, catalogue.read())
    if not any(found.components.values()):
        _load_plugins(found, own)
        if not found.load_errors:
            catalogue.write([entry for named in found.components.values() for entry in named.values()])
    folders = _load_plugins(found, [point for point in points if point not in own])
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
    from kernwerk._registry.hooks import call_hooks

    package = (getattr(plugin, "__module__", None) or getattr(plugin, "__name__", "__main__")).split(".")[0]
    try:
        entries = call_hooks(plugin() if isinstance(plugin, type) else plugin, package)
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
            raise KernwerkError(
                f"{first.package} already has a {entry.kind} {entry.name!r}. Choose another name."
            )
    _registered.update({(entry.kind, entry.name): entry for entry in entries})
    installed.cache_clear()


def _load_plugins(found: Installed, points: list[EntryPoint]) -> dict[Path, str]:
    """Import the plugins and add their components. Return their conf folders, each with its package."""
    folders = {}
    for point in points:
        from kernwerk._registry.hooks import call_hooks

        package = _package(point)
        try:
            entries, folder = call_hooks(point.load(), package), _conf_folder_of(point.module)
            if entries is None and not folder:
                raise KernwerkError(f"{point.value} has no function marked with @hookimpl")
        except (Exception, SystemExit) as error:  # One broken plugin must not break the others.
            found.warn_of(f"Skipped the plugin {point.name!r} of {package}: {error_text(error)}", package)
            continue
        if folder:
            folders[folder] = package
        _add_components(found, entries or [])
    return folders


def _package(point: EntryPoint) -> str:
    return point.dist.name if point.dist else point.module


def _add_components(found: Installed, entries: list[Entry]) -> None:
    """Add one plugin's components. A name stays with the package that had it first."""
    for entry in entries:
        found.components[entry.kind].setdefault(entry.name, entry)
    for entry in entries:
        named = found.components[entry.kind]
        first = named[entry.name]
        if first is entry or first.cls is entry.cls:
            continue
        qualified = f"{entry.package}:{entry.name}"
        reachable = next((other for other in named.values() if other.cls is entry.cls), None)
        if reachable is None:
            reachable = named[qualified] = replace(entry, name=qualified)
            what = f"the {entry.kind} {entry.name!r}"
            found.warn_of_conflict(
                first.package, entry.package, what, f"the other is available as {qualified}"
            )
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
            found.warn_of_conflict(first.package, package, what, "rename the other to use it")


def error_text(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
