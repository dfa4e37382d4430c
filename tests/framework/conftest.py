import sys

import pytest

# Nothing public makes a running process look for plugins again, or forget one. Only this file does that.
from kernwerk._registry import discovery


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
