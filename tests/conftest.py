import gc
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import settings

# Nothing public makes a running process look for plugins again, or forget one. Only this file does that.
from kernwerk._registry import discovery
from reference.plots import blank_plots

gc.set_threshold(50_000)  # As in a run: collections cost much once torch is loaded.
settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own folder, cache and seed, and no wandb login."""
    monkeypatch.chdir(tmp_path)
    for name in [name for name in os.environ if name.startswith(("WANDB_", "HYDRA_"))]:
        monkeypatch.delenv(name)
    for name in ("XDG_CACHE_HOME", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in (
        "WANDB_BASE_URL",
        "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL",
    ):  # Else a cloud's own address.
        monkeypatch.setenv(name, "http://127.0.0.1:9")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def fork_exec():
    from reference.forking import fork_server

    with fork_server() as replacement:
        yield replacement


@pytest.fixture
def forked(request, monkeypatch):
    """The test's Python subprocesses begin with torch imported. Not for a claim about imports or start-up."""
    if sys.platform == "linux":
        monkeypatch.setattr(subprocess, "_fork_exec", request.getfixturevalue("fork_exec"))
        monkeypatch.setattr(subprocess, "_USE_POSIX_SPAWN", False)


@pytest.fixture
def undrawn():
    """Reports have blank plots. For many runs on ordinary data, with a claim about something else."""
    with blank_plots():
        yield


@pytest.fixture
def real_data():
    """A function that gives the path of a public data file, or skips the test."""

    def path_of(name):
        root = os.environ.get("KERNWERK_DATA")
        if not root or not (Path(root) / name).exists():
            pytest.skip(f"needs {name} in the folder that KERNWERK_DATA names")
        return Path(root) / name

    return path_of


@dataclass
class Finished:
    code: int
    out: str
    err: str
    folder: Path

    @property
    def metrics(self):
        assert self.code == 0, self.err
        return json.loads((self.folder / "metrics.json").read_text())

    @property
    def error(self):
        """The message of a refusal, which must be one line."""
        assert self.code == 1, self.out
        (line,) = [line for line in self.err.splitlines() if line.startswith("error: ")]
        assert self.err.endswith(line + "\n")
        return line


@pytest.fixture
def kernwerk(capsys, tmp_path):
    """Runs the command line in this process. A string is split at spaces; a list is taken as it is."""
    from kernwerk.__main__ import main

    folders = (tmp_path / f"run{number}" for number in range(1000))

    def run(*parts, out=None):
        folder = tmp_path / out if out else next(folders)
        words = [word for part in parts for word in (part.split() if isinstance(part, str) else part)]
        capsys.readouterr()
        code = main(words if words[:1] == ["plugins"] else [*words, f"out={folder}"])
        return Finished(code, *capsys.readouterr(), folder)

    return run


@pytest.fixture
def add_site(monkeypatch, kernwerk):
    """A function that makes the packages in a folder count as installed, as they stand at that call.

    When the test ends they are forgotten, and so is whatever it has passed to `register`.
    """
    from hydra.core.config_store import ConfigStore
    from hydra.core.plugins import Plugins

    Plugins.instance()  # Hydra's own plugins store their configs once, and the copy must not take them away.
    monkeypatch.setattr(ConfigStore.instance(), "repo", copy_folders(ConfigStore.instance().repo))
    monkeypatch.setattr(discovery, "_registered", {})
    folders = []

    def add(folder):
        folders.append(str(folder))
        monkeypatch.syspath_prepend(folder)
        discovery.installed.cache_clear()

    yield add
    discovery.installed.cache_clear()
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(tuple(folders)):
            del sys.modules[name]


def copy_folders(store):
    """Hydra's store with folders of its own. The configs in them are replaced, but never changed."""
    return {name: copy_folders(each) if isinstance(each, dict) else each for name, each in store.items()}


@pytest.fixture
def table(tmp_path):
    """train.csv and shifted.csv, in which y = 100 + 3a − 2b + noise and kind is the sign of a."""
    random = np.random.default_rng(0)
    frames = []
    for name, rows, shift in (("train", 300, 0), ("shifted", 100, 1)):
        a, b = random.normal(shift, 1, rows), random.normal(0, 1, rows)
        y = 100 + 3 * a - 2 * b + random.normal(0, 0.3, rows)
        frames.append(pd.DataFrame({"a": a, "b": 1e6 + b, "y": y, "kind": np.where(a > 0, "up", "down")}))
        frames[-1].to_csv(tmp_path / f"{name}.csv", index=False)
    return frames
