"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
import re
from importlib import import_module
from pathlib import Path

from kernwerk._registry.discovery import components
from kernwerk._registry.hooks import KINDS

ROOT = Path(__file__).parents[1]
PUBLIC = re.findall(r"^::: (.*)", (ROOT / "docs/python-api.md").read_text("utf-8"), re.MULTILINE)


def nodes(top):
    for path in sorted((ROOT / top).rglob("*.py")):
        module = ".".join(path.relative_to(ROOT / top).with_suffix("").parts)
        yield from ((module, node) for node in ast.walk(ast.parse(path.read_text("utf-8"))))


def imported(node):
    """The full name of everything that a statement imports."""
    if isinstance(node, ast.ImportFrom):
        return [f"{'.' * node.level}{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def test_a_built_in_plugin_imports_only_what_a_third_party_could():
    public = {*PUBLIC, *(f"{module}.{name}" for module in PUBLIC for name in import_module(module).__all__)}
    private = [
        f"{module}: {name}"
        for module, node in nodes("plugins")
        for name in imported(node)
        if name.startswith(("kernwerk", "."))
        and name not in public
        and name.split(".")[:2] != module.split(".")[:2]
    ]
    assert private == []


def test_the_core_knows_no_plugin_by_name():
    names = {
        name
        for kind in KINDS
        for name, entry in components(kind).items()
        if entry.cls.__module__.startswith("kernwerk_plugins")
    }
    # These are also metrics, or ordinary words.
    names -= {"mse", "mae", "cross_entropy", "table", "sum", "anchor"}
    found = [
        f"{module}: {node.value}"
        for module, node in nodes("framework")
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
        if node.value in names or node.value.startswith("kernwerk_plugins.")
    ]
    assert {"hsic", "gradient", "rbf"} <= names
    assert found == []
