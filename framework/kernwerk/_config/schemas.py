"""Gives Hydra a config for every registered component."""

from importlib.resources import files
from typing import Any

from hydra.core.config_store import ConfigStore

from kernwerk._config.components import NAME
from kernwerk._config.signatures import REQUIRED, settings
from kernwerk._registry import KINDS, Entry, components, lookup

CONFIG_PACKAGE = "kernwerk_conf"


def store_schemas() -> None:
    # Plain dicts, not dataclasses: OmegaConf's types are narrower than Python's, so values are checked later.
    for kind in KINDS.keys() - {"task"}:
        for entry in components(kind).values():
            ConfigStore.instance().store(entry.name, _schema(entry), group=kind, provider=entry.package)


def primary_config(task: Entry) -> str:
    """The name of a config made from the task's constructor, with its YAML file on top if it has one."""
    schema = _schema(task)
    del schema[NAME]
    if files(CONFIG_PACKAGE).joinpath(f"{task.name}.yaml").is_file():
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
