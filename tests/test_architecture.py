"""The rules of CONTRIBUTING.md that import-linter cannot state."""

import ast
import re
from importlib import import_module
from importlib.metadata import distribution
from pathlib import Path

ROOT = Path(__file__).parents[1]
PUBLIC = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)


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
    points = distribution("kernwerk").entry_points
    plugins = [point.load() for point in points if point.module.startswith("kernwerk_plugins")]
    hooks = [hook for plugin in plugins for key, hook in vars(plugin).items() if key.startswith("register_")]
    names = {name for hook in hooks for name in hook()}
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
