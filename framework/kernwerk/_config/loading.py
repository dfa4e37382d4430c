"""Uses Hydra's config loader outside a job."""

from collections.abc import Iterator
from contextlib import contextmanager

import hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from kernwerk._registry.yaml_files import CONFIG_PACKAGE


@contextmanager
def config_loader() -> Iterator[ConfigLoader]:
    with hydra.initialize_config_module(CONFIG_PACKAGE, version_base="1.3"):
        yield GlobalHydra.instance().config_loader()


def load(primary: str, overrides: list[str], with_hydra: bool = False) -> DictConfig:
    """Compose the config, without rewriting the overrides."""
    with config_loader():
        return hydra.compose(primary, overrides, return_hydra_config=with_hydra)


def load_as_job(primary: str, overrides: list[str]) -> tuple[DictConfig, DictConfig]:
    """The config as the first job would get it, in which ${hydra:...} resolves, and Hydra's own config."""
    composed = load(primary, overrides, with_hydra=True)
    composed.hydra.job.num, composed.hydra.job.id = 0, "0"
    composed.hydra.runtime.output_dir = composed.hydra.runtime.cwd
    HydraConfig.instance().set_config(composed)
    job = OmegaConf.masked_copy(composed, [str(key) for key in composed if key != "hydra"])
    return job, composed.hydra


def chosen_options(group: str, primary: str, overrides: list[str]) -> list[str]:
    """The options of a group that may take a list. `hydra.runtime.choices` leaves lists out."""
    with config_loader() as loader:
        defaults = loader.compute_defaults_list(primary, overrides, RunMode.RUN).defaults
    # An option may include others of its group. Those count only if they have a package of their own.
    entries = [entry for entry in defaults if str(entry.config_path).startswith(f"{group}/")]
    placed = [entry for entry in entries if entry.package != group and group == "logger"]
    entries = placed or [entry for entry in entries if not (entry.parent or "").startswith(f"{group}/")]
    return [str(entry.config_path).removeprefix(f"{group}/") for entry in entries]
