"""Uses Hydra outside `hydra.main`."""

from collections.abc import Iterator
from contextlib import contextmanager

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig

from kernwerk._registry.yaml_files import CONFIG_PACKAGE


@contextmanager
def config_loader() -> Iterator[ConfigLoader]:
    """Initialise Hydra on Kernwerk's search path."""
    with hydra.initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
        yield GlobalHydra.instance().config_loader()


def load(primary: str, overrides: list[str]) -> DictConfig:
    """Let Hydra compose the config, with its own keys under `hydra`. The overrides are not rewritten."""
    with config_loader():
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
