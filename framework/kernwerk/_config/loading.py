"""Questions to Hydra's config loader, asked outside a job."""

from collections.abc import Iterator
from contextlib import contextmanager

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.types import RunMode
from omegaconf import DictConfig

from kernwerk._plugins.yaml_files import CONFIG_PACKAGE


@contextmanager
def config_loader() -> Iterator[ConfigLoader]:
    with hydra.initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
        yield GlobalHydra.instance().config_loader()


def load(primary: str, overrides: list[str], with_hydra: bool = False) -> DictConfig:
    """Hydra's composition of the overrides just as they are."""
    with config_loader():
        return hydra.compose(primary, overrides, return_hydra_config=with_hydra)


def chosen_options(group: str, primary: str, overrides: list[str]) -> list[str]:
    """The options of a group that may take a list. `hydra.runtime.choices` leaves lists out."""
    with config_loader() as loader:
        defaults = loader.compute_defaults_list(primary, overrides, RunMode.RUN).defaults
    paths = [entry.config_path for entry in defaults if not (entry.parent or "").startswith(f"{group}/")]
    return [path.removeprefix(f"{group}/") for path in paths if path.startswith(f"{group}/")]
