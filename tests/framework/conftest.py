import sys
from copy import deepcopy

import pytest

from kernwerk._registry import discovery


@pytest.fixture
def add_site(monkeypatch, kernwerk):
    """A function that makes the packages in a folder count as installed, until the test ends."""
    from hydra.core.config_store import ConfigStore
    from hydra.core.plugins import Plugins

    Plugins.instance()  # Hydra's own plugins store their configs once, and the copy must not take them away.
    monkeypatch.setattr(ConfigStore.instance(), "repo", deepcopy(ConfigStore.instance().repo))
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
