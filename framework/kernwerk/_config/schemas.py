"""Gives Hydra a config for every registered component."""

from typing import Any

from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.search_path_plugin import SearchPathPlugin

from kernwerk._config.components import NAME
from kernwerk._config.signatures import REQUIRED, settings
from kernwerk._errors import KernwerkError
from kernwerk._hooks import PROJECT
from kernwerk._plugins.yaml_files import CONFIG_PACKAGE as CONFIG_PACKAGE
from kernwerk._registry import KINDS, Entry, components, installed, lookup, one_line


class _PluginFolders(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for folder, package in installed().folders.items():
            search_path.append(package, f"file://{folder}")


def store_schemas() -> None:
    Plugins.instance().register(_PluginFolders)
    # Plain dicts, not dataclasses: OmegaConf's types are narrower than Python's, so values are checked later.
    for kind in KINDS.keys() - {"task"}:
        for entry in list(components(kind).values()):
            try:
                ConfigStore.instance().store(entry.name, _schema(entry), group=kind, provider=entry.package)
            except Exception as error:  # One plugin's defaults must not take the others with them.
                del components(kind)[entry.name]
                installed().complain(_no_config(entry, error), entry.package)


def primary_config(task: Entry) -> str:
    """The name of a config made from the task's constructor, with its YAML file on top if it has one."""
    try:
        return _store_primary(task)
    except Exception as error:
        raise KernwerkError(_no_config(task, error)) from error


def _no_config(entry: Entry, error: Exception) -> str:
    return (
        f"The {entry.kind} {entry.name!r} of {entry.package} cannot be used, because its constructor's "
        f"defaults make no config: {one_line(error)}"
    )


def _store_primary(task: Entry) -> str:
    schema = _schema(task)
    del schema[NAME]
    file = installed().files.get(task.name)
    if file and file.package in (PROJECT, task.package):
        # The file chooses the components, and the constructor adds the plain settings that have a default.
        plain = {key: s.default for key, s in settings(task.cls).items() if s.default != REQUIRED}
        schema = {"defaults": ["_self_", task.name], **plain}
    else:
        schema["defaults"] = ["run", *schema["defaults"], {"experiment": None}]
    ConfigStore.instance().store(f"task_{task.name}", schema, provider=task.package)
    return f"task_{task.name}"


def _schema(entry: Entry) -> dict[str, Any]:
    defaults: list[Any] = ["_self_"]
    schema = {"defaults": defaults, NAME: entry.name}
    for key, setting in settings(entry.cls).items():
        if setting.kind is None or setting.many:
            schema[key] = setting.default
            continue
        chosen = None if setting.default == REQUIRED else setting.default
        if isinstance(chosen, dict):  # An option of its own, so that its settings lapse with another choice.
            variant = {**_schema(lookup(setting.kind, chosen[NAME])), **chosen}
            chosen = f"_{entry.kind}_{entry.name}_{key}"
            ConfigStore.instance().store(chosen, variant, group=setting.kind, provider=entry.package)
        group = setting.kind if entry.kind == "task" and key == setting.kind else f"/{setting.kind}@{key}"
        defaults.append({group: chosen})
        if chosen is None:
            schema[key] = setting.default
    if default_loss := getattr(entry.cls, "default_loss", None):
        defaults.append({"override /loss@_global_.loss": default_loss})
    return schema
