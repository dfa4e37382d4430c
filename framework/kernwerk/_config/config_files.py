"""A YAML file as the primary config: a run's config.yaml, or a file of the user's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, cast

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

from kernwerk._config.loading import config_loader, load
from kernwerk._config.logger_lists import are_loggers_resolved, store_resolved_loggers
from kernwerk._config.overrides import key_of, path_of
from kernwerk._config.schemas import primary_config, store_option
from kernwerk._errors import KernwerkError
from kernwerk._instantiate import is_target
from kernwerk._registry.components import NAME
from kernwerk._registry.discovery import components, lookup
from kernwerk._registry.hooks import KINDS

#: The name in Hydra's store of the file as a whole, and of each option that is made from it.
_STORED_FILE = "_file"


@dataclass(frozen=True)
class ConfigFile:
    name: str
    path: Path
    content: dict[str, Any]

    @classmethod
    def find(cls, name: str) -> Self:
        """The first config of that name on Hydra's search path."""
        name = name.removesuffix(".yaml")
        with config_loader() as loader:
            source = next((each for each in loader.get_sources() if each.is_config(name)), None)
            if source is None:
                raise KernwerkError(
                    f"Found no {name}.yaml. Write --config-path FOLDER --config-name NAME for "
                    "FOLDER/NAME.yaml."
                )
            content = OmegaConf.to_container(source.load_config(name).config)
        path = Path(source.path, f"{name}.yaml")
        if not isinstance(content, dict):
            raise KernwerkError(f"{path} holds a list. A config is a mapping from keys to values.")
        return cls(name, path, cast(dict[str, Any], content))

    def find_task(self, requested: str | None) -> str:
        """The task: named in a run's config, requested, or implied by the file's name or defaults list."""
        if requested and self.content.get(NAME, requested) != requested:
            raise KernwerkError(f"{self.path} is a config for {self.content[NAME]}. Leave out {requested!r}.")
        named = [name for name in components("task") if name == self.name or name in self._defaults]
        return lookup("task", self.content.get(NAME) or requested or next(iter(named), "train")).name

    def store_primary(self, task: str, words: list[str]) -> str:
        """Store a primary config that lays this file over the task's, and return its name.

        A file that chooses its own config groups is Hydra's primary config as it stands.
        """
        base = primary_config(lookup("task", task))
        defaults = [base if entry == task else entry for entry in self._defaults]
        content = {key: value for key, value in self.content.items() if key not in (NAME, "defaults")}
        if NAME in self.content:
            content = self._prepare_rerun(content, words)
        if all(entry == "_self_" or _is_override(entry) for entry in defaults):
            overridden = [entry for entry in defaults if entry != "_self_"]
            defaults = [base, "_self_", *_move_to_options(content, base), *overridden]
        ConfigStore.instance().store(_STORED_FILE, {"defaults": defaults, **content}, provider=str(self.path))
        return _STORED_FILE

    @property
    def _defaults(self) -> list[Any]:
        defaults = self.content.get("defaults", [])
        if not isinstance(defaults, list):
            raise KernwerkError(
                f"In {self.path}, defaults must be a list, as in `defaults: [train, _self_]`."
            )
        return defaults

    def _prepare_rerun(self, content: dict[str, Any], words: list[str]) -> dict[str, Any]:
        """A rerun gets a new folder, unless the command line asks to reuse that of the file."""
        if "experiment" in map(key_of, words):
            raise KernwerkError(
                f"{self.path} has every setting, so an experiment has no effect. Leave it out."
            )
        content = {key: value for key, value in content.items() if key not in ("out", "resume", "overwrite")}
        if {"resume=true", "overwrite=true"} & {word.lower() for word in words}:
            content["out"] = str(self.path.parent)
        return content


def _is_override(entry: Any) -> bool:
    return isinstance(entry, dict) and all(str(key).startswith("override ") for key in entry)


def _move_to_options(content: dict[str, Any], base: str) -> list[dict[str, str]]:
    """Move each component from `content` to an option of its group. Returns the entries that choose them.

    Left in place, it would be merged with the default component, and `model=linear` could not replace it.
    """
    entries = []
    for key in load(base, []).hydra.runtime.choices:
        group, path = key.partition("@")[0], path_of(key)
        node, option = content.get(path), f"{_STORED_FILE}_{path}"
        if group in KINDS and isinstance(node, dict) and (NAME in node or is_target(node)):
            store_option(group, option, node, _STORED_FILE)
        elif group == "logger" and node is not None and are_loggers_resolved(node):
            option = store_resolved_loggers(node)
        elif group == "callbacks" and isinstance(node, dict):
            ConfigStore.instance().store(option, node, group=group)
        else:
            continue
        del content[path]
        entries.append({f"override {key}": option})
    return entries
