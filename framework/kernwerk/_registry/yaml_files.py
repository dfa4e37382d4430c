"""Kernwerk's YAML files, and those in the folder `conf` beside a plugin's module."""

import sys
from dataclasses import dataclass
from importlib.resources import files
from itertools import takewhile
from pathlib import Path

from kernwerk._registry.hooks import PROJECT

CONFIG_PACKAGE = "kernwerk_conf"


@dataclass(frozen=True)
class YamlFile:
    path: Path
    package: str

    @property
    def description(self) -> str:
        """The first sentence of the comment at the top."""
        lines = self.path.read_text(encoding="utf-8", errors="replace").splitlines()
        comment = (line.lstrip("# ") for line in takewhile(lambda line: line.startswith("#"), lines))
        sentence, stop, _ = " ".join(line for line in comment if not line.startswith("@")).partition(". ")
        return sentence + stop.strip()


def built_in_files() -> dict[str, YamlFile]:
    return find_yaml_files(Path(str(files(CONFIG_PACKAGE))), PROJECT)


def conf_folder_of(module_name: str) -> Path | None:
    module = sys.modules[module_name]
    # A module outside any package lies in site-packages, where a folder conf would be someone else's.
    if not (module.__package__ and module.__file__):
        return None
    folder = Path(module.__file__).resolve().with_name("conf")
    return folder if folder.is_dir() else None


def find_yaml_files(folder: Path, package: str) -> dict[str, YamlFile]:
    paths = sorted(folder.rglob("*.yaml"))
    return {path.relative_to(folder).with_suffix("").as_posix(): YamlFile(path, package) for path in paths}
