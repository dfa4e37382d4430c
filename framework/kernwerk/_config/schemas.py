"""Gives Hydra a config for every registered component."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from kernwerk._errors import KernwerkError
from kernwerk._instantiate import is_target
from kernwerk._registry.components import NAME
from kernwerk._registry.discovery import Entry, components, error_text, installed, lookup
from kernwerk._registry.hooks import KINDS, PROJECT
from kernwerk._registry.signatures import REQUIRED, settings

#: A task's primary config is stored under this and its name.
TASK_PREFIX = "task_"


class _ConfigSearchPath(SearchPathPlugin):
    # On the class, because Hydra makes the instances.
    config_path: ClassVar[Path | None] = None
    config_dir: ClassVar[Path | None] = None

    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        if self.config_path:
            search_path.prepend("--config-path", f"file://{self.config_path}", SearchPathQuery("main"))
        for folder, package in installed().folders.items():
            search_path.append(package, f"file://{folder}")
        if self.config_dir:
            search_path.append("--config-dir", f"file://{self.config_dir}")


def store_schemas(config_path: Path | None = None, config_dir: Path | None = None) -> None:
    """Hydra then searches `config_path`, Kernwerk's YAML files, the plugins', and `config_dir`."""
    _ConfigSearchPath.config_path = config_path.resolve() if config_path else None
    _ConfigSearchPath.config_dir = config_dir.resolve() if config_dir else None
    Plugins.instance().register(_ConfigSearchPath)
    # Plain dicts, not dataclasses: OmegaConf's types are narrower than Python's, so values are checked later.
    for kind in KINDS.keys() - {"task"}:
        for entry in list(components(kind).values()):
            try:
                store_option(kind, entry.name, {NAME: entry.name}, entry.package)
            except Exception as error:  # One plugin's bad defaults must not break the others.
                del components(kind)[entry.name]
                installed().warn_of(_schema_error(entry, error), entry.package)


def store_option(kind: str, option: str, config: Mapping[str, Any], provider: str) -> None:
    """Make a component's config an option of its group, with the constructor's defaults filled in."""
    node = config if is_target(config) else _schema(lookup(kind, config.get(NAME)), config, option, provider)
    ConfigStore.instance().store(option, dict(node), group=kind, provider=provider)


def primary_config(task: Entry) -> str:
    """The name of a config made from the task's constructor, with its YAML file on top if it has one."""
    try:
        return _store_primary(task)
    except Exception as error:
        raise KernwerkError(_schema_error(task, error)) from error


def _schema_error(entry: Entry, error: Exception) -> str:
    return (
        f"The {entry.kind} {entry.name!r} of {entry.package} cannot be used, because its constructor's "
        f"defaults make no config: {error_text(error)}"
    )


def _store_primary(task: Entry) -> str:
    schema = _schema(task, {}, task.name, task.package)
    del schema[NAME]
    file = installed().files.get(task.name)
    if file and file.package in (PROJECT, task.package):
        # The file chooses the components, and the constructor adds the plain settings that have a default.
        plain = {key: s.default for key, s in settings(task.cls).items() if s.default != REQUIRED}
        schema = {"defaults": ["_self_", task.name], **plain}
    else:
        schema["defaults"] = ["run", *schema["defaults"], {"experiment": None}]
    ConfigStore.instance().store(TASK_PREFIX + task.name, schema, provider=task.package)
    return TASK_PREFIX + task.name


def _schema(entry: Entry, given: Mapping[str, Any], option: str, provider: str) -> dict[str, Any]:
    """A component's settings as a Hydra config. Those that are components go into its defaults list."""
    defaults: list[Any] = ["_self_"]
    known = settings(entry.cls)
    schema = {"defaults": defaults, NAME: entry.name, **{key: s.default for key, s in known.items()}, **given}
    for key, setting in known.items():
        if setting.kind is None or setting.many:
            continue
        chosen = None if schema[key] in (None, REQUIRED) else schema.pop(key)
        if isinstance(chosen, dict):  # A separate option, so that another choice drops its settings.
            config, chosen = chosen, f"_{entry.kind}_{option}_{key}"
            store_option(setting.kind, chosen, config, provider)
        group = setting.kind if entry.kind == "task" and key == setting.kind else f"/{setting.kind}@{key}"
        defaults.append({group: chosen})
    default_loss = getattr(entry.cls, "default_loss", None)
    if default_loss:
        defaults.append({"override /loss@_global_.loss": default_loss})
    return schema
