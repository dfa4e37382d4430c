"""The examples of the README and of docs/, in the order in which a page gives them."""

import re
import runpy
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pytest
import torch

from kernwerk.__main__ import main
from kernwerk._registry.catalogue import KINDS
from kernwerk._registry.discovery import components
from settings_tables import descriptions, with_tables

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
# The page on plugins needs its own package installed, and is run in test_plugin_packages.py.
RUNNABLE = [page for page in PAGES if page.name != "plugins.md"]
BESIDE_CODE = sorted([*ROOT.glob("scripts/*/*.md"), *ROOT.glob("examples/*/*.md")])
SHORTER = {
    "train": ["trainer.max_steps=3"],
    "compare": ["trainer.max_steps=3", "trainer.devices=1", "seeds=1", "losses=[hsic]", "baselines=[ridge]"],
}
# Commands that start other processes, fetch data or need the reader's own files have only their keys checked.
NOT_RUN = re.compile(r"launcher=|devices=|logger=wandb|experiment=|-m |_target_=my|path=(?!examples/)")


def page_id(page):
    return page.relative_to(ROOT).as_posix()


def run_commands(block):
    for line in re.findall(r"^kernwerk (.*)", block.replace("\\\n", ""), re.MULTILINE):
        words = shlex.split(line, comments=True)
        extra = ["--cfg", "job"] if NOT_RUN.search(line) else SHORTER.get(words[0], [])
        assert main([*words, *extra]) == 0, line


@pytest.fixture
def process_group(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize("page", RUNNABLE, ids=page_id)
def test_the_examples_run(page, request, monkeypatch):
    shutil.copytree(ROOT / "examples/tables", "examples/tables")
    names = {}
    if page.name == "devices.md":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        request.getfixturevalue("process_group")
        names = {"ddp_model": torch.nn.Linear(2, 1), "x": torch.randn(8, 2), "y": torch.randn(8)}
    for language, block in re.findall(r"```(python|bash)\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        run_commands(block) if language == "bash" else exec(block, names)


def test_the_lightning_module_to_copy_learns():
    trainer = runpy.run_path(str(ROOT / "examples/lightning_module.py"), run_name="__main__")["trainer"]
    assert trainer.callback_metrics["validation_error"] < 0.1


@pytest.mark.parametrize("page", PAGES + BESIDE_CODE, ids=page_id)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor and target.name != "api.md":  # MkDocs makes its headings, and checks them.
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], path


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_the_tables_of_settings_are_current(page):
    text = page.read_text("utf-8")
    assert text == with_tables(text), "Run python scripts/settings_tables.py"


def test_every_setting_is_documented():
    """In a docstring that the API reference shows, or by name on a page."""
    manual = "".join(page.read_text("utf-8") for page in PAGES if page.parent.name == "docs")
    modules = map(import_module, re.findall(r"^::: (.*)", manual, re.MULTILINE))
    public = [getattr(module, name) for module in modules for name in module.__all__]
    missing = [
        f"{kind}={entry.name}: {setting}"
        for kind in KINDS
        for entry in components(kind).values()
        for setting in entry.settings
        if not (entry.cls in public and setting in descriptions(entry.cls))
        and not re.search(rf"\b{setting}=|`({kind}\.)?{setting}`", manual)
    ]
    assert missing == []
