"""What Hydra composes from: the search path, a config for each component, a user's file, and logger lists."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, cast

import hydra
import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.config_loader import ConfigLoader
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from kernwerk._config.overrides import has_place, key_of, path_of
from kernwerk._errors import KernwerkError, suggestion
from kernwerk._instantiate import TARGET, is_target
from kernwerk._registry.catalogue import KINDS, PROJECT, REQUIRED, Entry
from kernwerk._registry.configs import NAME
from kernwerk._registry.discovery import CONFIG_PACKAGE, components, error_text, installed, lookup

#: A task's primary config is stored under this and its name.
TASK_PREFIX = "task_"
#: The name in Hydra's store of a user's config file, and of each option that is made from it.
_STORED_FILE = "_file"
#: The prefix of the options that are made from the loggers of a run's config.
_STORED_LOGGER = "_stored_"


def store_schemas(config_path: Path | None = None, config_dir: Path | None = None) -> None:
    """Hydra then searches `config_path`, Kernwerk's YAML files, the plugins', and `config_dir`."""
    _ConfigSearchPath.config_path = config_path.resolve() if config_path else None
    _ConfigSearchPath.config_dir = config_dir.resolve() if config_dir else None
    Plugins.instance().register(_ConfigSearchPath)
    # Plain dicts, not dataclasses: OmegaConf's types are narrower than Python's, so values are checked later.
    for kind in {*KINDS} - {"task"}:
        for entry in list(components(kind).values()):
            try:
                _store_option(kind, entry.name, {NAME: entry.name}, entry.package)
            except Exception as error:  # One plugin's bad defaults must not break the others.
                del components(kind)[entry.name]
                installed().warn_of(_schema_error(entry, error), entry.package)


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


def _store_option(kind: str, option: str, config: Mapping[str, Any], provider: str) -> None:
    """Make a component's config an option of its group, with the constructor's defaults filled in."""
    node = config if is_target(config) else _schema(lookup(kind, config.get(NAME)), config, option, provider)
    ConfigStore.instance().store(option, dict(node), group=kind, provider=provider)


def primary_config(task: Entry) -> str:
    """The name of a config made from the task's constructor, with its YAML file on top if it has one."""
    try:
        return _store_primary(task)
    except Exception as error:
        raise KernwerkError(_schema_error(task, error)) from error


def _store_primary(task: Entry) -> str:
    schema = _schema(task, {}, task.name, task.package)
    del schema[NAME]
    file = installed().files.get(task.name)
    if file and file.package in (PROJECT, task.package):
        # The file chooses the components, and the constructor adds the plain settings that have a default.
        plain = {key: s.default for key, s in task.settings.items() if s.default != REQUIRED}
        schema = {"defaults": ["_self_", task.name], **plain}
    else:
        schema["defaults"] = ["run", *schema["defaults"], {"experiment": None}]
    ConfigStore.instance().store(TASK_PREFIX + task.name, schema, provider=task.package)
    return TASK_PREFIX + task.name


def _schema(entry: Entry, given: Mapping[str, Any], option: str, provider: str) -> dict[str, Any]:
    """A component's settings as a Hydra config. Those that are components go into its defaults list."""
    defaults: list[Any] = ["_self_"]
    known = entry.settings
    schema = {"defaults": defaults, NAME: entry.name, **{key: s.default for key, s in known.items()}, **given}
    for key, setting in known.items():
        if setting.kind is None or setting.many:
            continue
        chosen = None if schema[key] in (None, REQUIRED) else schema.pop(key)
        if isinstance(chosen, dict):  # A separate option, so that another choice drops its settings.
            config, chosen = chosen, f"_{entry.kind}_{option}_{key}"
            _store_option(setting.kind, chosen, config, provider)
        group = setting.kind if entry.kind == "task" and key == setting.kind else f"/{setting.kind}@{key}"
        defaults.append({group: chosen})
    if entry.default_loss:
        defaults.append({"override /loss@_global_.loss": entry.default_loss})
    return schema


def _schema_error(entry: Entry, error: Exception) -> str:
    return (
        f"The {entry.kind} {entry.name!r} of {entry.package} cannot be used, because its constructor's "
        f"defaults are not valid config values: {error_text(error)}"
    )


@contextmanager
def config_loader(optional: Collection[str] = ()) -> Iterator[ConfigLoader]:
    """Initialise Hydra on Kernwerk's search path. The `optional` keys apply to configs that have them."""
    with hydra.initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
        if optional:
            instance = cast(Any, GlobalHydra.instance().hydra)
            instance.config_loader = _LenientLoader(instance.config_loader.get_search_path(), optional)
        yield GlobalHydra.instance().config_loader()


class _LenientLoader(ConfigLoaderImpl):
    """Sweepers and launchers compose each job themselves, so only their loader can skip an override."""

    def __init__(self, search_path: ConfigSearchPath, optional: Collection[str]) -> None:
        super().__init__(search_path)
        self._optional = optional

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *others: Any, **named: Any
    ) -> DictConfig:
        try:
            return super().load_configuration(config_name, overrides, *others, **named)
        except HydraException as error:
            key = unknown_key(error)
            rest = [text for text in overrides if key_of(text) != key]
            if key is None or key not in self._optional or rest == overrides:
                raise
            config = self.load_configuration(config_name, rest, *others, **named)
            if has_place(key, config):  # So the fault is in its value.
                raise
        # A sweeper takes its overrides from this record.
        config.hydra.overrides.task = [text for text in overrides if text not in config.hydra.overrides.hydra]
        return config


def unknown_key(error: Exception) -> str | None:
    """The key of the override for which Hydra found no place, if that is its error."""
    match = re.search(r"Could not override '([^']+)'", str(error))
    return match[1] if match else None


def load(primary: str, overrides: list[str], optional: Collection[str] = ()) -> DictConfig:
    """Let Hydra compose the config, with its own keys under `hydra`. The overrides are not rewritten."""
    with config_loader(optional):
        return hydra.compose(primary, overrides, return_hydra_config=True)


def chosen_options(group: str, primary: str, overrides: list[str]) -> list[str]:
    """The options of a group that may take a list. `hydra.runtime.choices` leaves lists out."""
    with config_loader() as loader:
        defaults = loader.compute_defaults_list(primary, overrides, RunMode.RUN).defaults
    # An option may include others of its group. Those count only if they have a package of their own.
    entries = [entry for entry in defaults if str(entry.config_path).startswith(f"{group}/")]
    placed = [entry for entry in entries if entry.package != group and group == "logger"]
    outermost = [entry for entry in entries if not (entry.parent or "").startswith(f"{group}/")]
    return [str(entry.config_path).removeprefix(f"{group}/") for entry in placed or outermost]


@dataclass(frozen=True)
class ConfigFile:
    """The primary config that --config-path or --config-name chooses: a user's own, or a run's."""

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
            content = self._prepare_rerun(words)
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

    def _prepare_rerun(self, words: list[str]) -> dict[str, Any]:
        """A rerun gets a new folder, unless the command line asks to reuse that of the file."""
        from kernwerk._registry.stored import upgrade_run_config
        from kernwerk._storage.upgrade import format_of_config

        if "experiment" in map(key_of, words):
            raise KernwerkError(
                f"{self.path} has every setting, so an experiment has no effect. Leave it out."
            )
        content = self.content
        with suppress(KernwerkError, OSError):  # A file that was written by hand may leave settings out.
            content = upgrade_run_config(content, format_of_config(self.path.read_text("utf-8")))
        dropped = NAME, "defaults", "out", "resume", "overwrite"
        content = {key: value for key, value in content.items() if key not in dropped}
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
            _store_option(group, option, node, _STORED_FILE)
        elif group == "logger" and node is not None and _are_loggers_resolved(node):
            option = _store_resolved_loggers(node)
        elif group == "callbacks" and isinstance(node, dict):
            ConfigStore.instance().store(option, node, group=group)
        else:
            continue
        del content[path]
        entries.append({f"override {key}": option})
    return entries


def store_logger_list(names: list[str]) -> str:
    """Store a `logger` option that nests each of these under its name, as Hydra would merge a list."""
    keys = {name.removeprefix(_STORED_LOGGER).replace("/", "_"): name for name in names if name != "none"}
    if len(keys) < 2:
        return next(iter(keys.values()), "none")
    option = "_" + "+".join(keys)
    defaults = [{f"/logger@{key}": name} for key, name in keys.items()]
    ConfigStore.instance().store(option, {"defaults": defaults}, group="logger")
    return option


def _store_resolved_loggers(resolved: Any) -> str:
    """Store an option for the logger or loggers of a run's config. Missing keys get their defaults."""
    options: list[str] = []
    for logger in resolved if isinstance(resolved, list) else [resolved]:
        name = logger.get(NAME) or str(logger[TARGET]).rpartition(".")[2]
        file = installed().files.get(f"logger/{name}")
        defaults = yaml.safe_load(file.path.read_text("utf-8")) if file else {}
        option = f"{_STORED_LOGGER}{name}"
        if option in options:
            option += str(len(options))
        ConfigStore.instance().store(option, defaults | logger, group="logger")
        if name != "none":
            options.append(option)
    return store_logger_list(options)


def resolve_loggers(node: Any) -> Any:
    """Return one logger unchanged, and several as a list. A shared key goes to each logger that has it."""
    if _are_loggers_resolved(node):
        return node
    loggers = {key: each for key, each in node.items() if is_logger(each)} if isinstance(node, dict) else {}
    if not loggers:
        raise KernwerkError(f"logger names no logger. Write logger=NAME, or logger.{TARGET}=MODULE.CLASS.")
    for key in (key for key in node if key not in loggers):
        owners = [logger for logger in loggers.values() if key in logger]
        if not owners:
            known = [name for logger in loggers.values() for name in logger if not name.startswith("_")]
            raise KernwerkError(
                f"None of the loggers {', '.join(loggers)} has the key {key!r}. {suggestion(key, known)} "
                f"To add it to one of them, write logger.{list(loggers)[-1]}.{key}=VALUE."
            )
        for logger in owners:
            logger[key] = node[key]
    return list(loggers.values())


def is_logger(node: Any) -> bool:
    return isinstance(node, Mapping) and (NAME in node or TARGET in node)


def _are_loggers_resolved(node: Any) -> bool:
    """Whether this is one logger or a list of them, as in a run's config."""
    return is_logger(node) or (isinstance(node, list) and bool(node) and all(map(is_logger, node)))
