"""The public names and signatures change only on purpose.

public_surface.txt lists them, a fact a line. After a deliberate change, run this file to rewrite the list.
A line that goes needs an upgrade step in CHANGELOG.md.
"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

from kernwerk._registry import hooks
from kernwerk._registry.catalogue import KINDS
from kernwerk._registry.discovery import components

PINNED = Path(__file__).with_name("public_surface.txt")
PLUGINS = [
    "datasets",
    "granger",
    "hsic",
    "kernels",
    "linalg",
    "losses",
    "matrix_kernel",
    "models",
    "shift",
    "solvers",
]
MODULES = [
    "kernwerk",
    "kernwerk.lightning",
    "kernwerk.report",
    "kernwerk.testing",
    "kernwerk.utils",
    *(f"kernwerk_plugins.{name}" for name in PLUGINS),
]


def parameters(name, function):
    """A positional parameter is pinned with its position. Defaults may improve, but not go."""
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, parameter in enumerate(given):
        if not parameter.name.startswith("_"):
            is_positional = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
            place = position if is_positional else parameter.kind.description
            yield f"{name}({place}: {parameter.name}{'=' * (parameter.default is not parameter.empty)})"


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("kernwerk")]
    if any("__init__" in vars(base) for base in ours):
        yield from parameters(name, cls.__init__)
    exported = {key for module in map(import_module, MODULES) for key in module.__all__}
    # What a public base class gives is listed under that class.
    own = [cls, *(base for base in ours if base.__name__ not in exported)]
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for key, member in ((key, member) for base in own for key, member in vars(base).items()):
        if not key.startswith("_") and key not in fields:
            yield f"{name}.{key}"
            yield from parameters(f"{name}.{key}", getattr(cls, key)) if inspect.isroutine(member) else ()


def surface():
    for module in map(import_module, MODULES):
        for key in module.__all__:
            name, value = f"{module.__name__}.{key}", getattr(module, key)
            yield name
            if inspect.isclass(value):
                yield from members(name, value)
            elif inspect.isfunction(value):
                yield from parameters(name, value)
    yield from (f"hook {name}" for name in vars(hooks) if name.startswith("register_"))
    for kind in KINDS:
        for name, entry in components(kind).items():
            if entry.package == "kernwerk":
                yield from (f"{kind}={name} {key}".strip() for key in ["", *entry.settings])


def test_nothing_public_has_gone_or_changed():
    assert sorted(set(PINNED.read_text().splitlines()) - set(surface())) == []


def test_nothing_has_become_public_by_accident():
    assert sorted(set(surface()) - set(PINNED.read_text().splitlines())) == []


def test_every_public_name_is_in_the_manual():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text(encoding="utf-8")
    assert sorted(line[4:] for line in page.splitlines() if line.startswith("::: ")) == sorted(MODULES)


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in sorted(set(surface()))))
