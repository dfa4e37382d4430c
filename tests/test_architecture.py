"""The rules of docs/architecture.md that import-linter cannot state."""

import ast
import dataclasses
import inspect
import re
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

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


def test_no_two_classes_share_a_name():
    classes = (node for top in ("framework", "plugins") for _, node in nodes(top))
    counts = Counter(node.name.lstrip("_") for node in classes if isinstance(node, ast.ClassDef))
    # The data set and the report's block were both released under this name.
    assert {name: count for name, count in counts.items() if count > 1} == {"Table": 2}


def documented(module):
    """Each public function, class and method that Kernwerk defines, with its parameters' names."""
    for key in import_module(module).__all__:
        value = getattr(import_module(module), key)
        if inspect.isfunction(value):
            yield key, value.__doc__, inspect.signature(value).parameters
        elif inspect.isclass(value):
            ours = [base for base in value.__mro__ if base.__module__.startswith("kernwerk")]
            if dataclasses.is_dataclass(value) or any({"__init__", "_fields"} & {*vars(b)} for b in ours):
                yield key, value.__doc__, inspect.signature(value).parameters
            else:
                yield key, value.__doc__, {}
            foreign = {name for base in value.__mro__ if base not in ours for name in vars(base)}
            for name in {name for base in ours for name in vars(base) if not name.startswith("_")} - foreign:
                if inspect.isroutine(method := getattr(value, name)) and "kernwerk" in method.__module__:
                    yield f"{key}.{name}", inspect.getdoc(method), inspect.signature(method).parameters


@pytest.mark.parametrize("module", PUBLIC)
def test_help_lists_every_parameter(module):
    missing = []
    for name, text, parameters in documented(module):
        listed = re.findall(r"^ +\**(\w+)(?: \(.*\))?: \S", text or "", re.MULTILINE)
        missing += [] if text else [name]
        missing += [f"{name}({key})" for key in parameters if key not in [*listed, "self"] and key[0] != "_"]
    assert sorted(missing) == []
