"""`kernwerk plugins new`: the files of a package that adds one kernel."""

import re
from importlib.resources import files
from pathlib import Path
from string import Template

from kernwerk._errors import KernwerkError

# The module lies under src/, so the package's own folder can never be imported in its place.
_FILES = {
    "pyproject.toml": "pyproject.txt",
    "README.md": "readme.txt",
    "src/$module/__init__.py": "module.txt",
    "tests/test_$module.py": "test.txt",
}
_NEXT_STEPS = """\
Wrote $folder, a package that adds the kernel '$kernel'. Next:

  pip install -e "./$folder[test]"
  pytest $folder
  kernwerk plugins check $package
  kernwerk train loss.input_kernel=$kernel
"""


def write_package(name: str) -> str:
    """Write the package into ./name, and return what to do next."""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9]*([-_][A-Za-z0-9]+)*", name):
        raise KernwerkError(
            f"{name!r} cannot name a package. Start with a letter, and use letters, digits and single "
            "hyphens or underscores, as in my-kernel."
        )
    folder, module = Path(name), name.lower().replace("-", "_")
    if folder.exists() or folder.is_symlink():
        raise KernwerkError(f"{name} exists already. Choose another name, or move it away.")
    kernel = re.sub(r"^kernwerk_(?=[a-z])", "", module)
    values = {
        "folder": name,
        "package": module.replace("_", "-"),
        "module": module,
        "kernel": kernel,
        "Class": kernel.removesuffix("_kernel").title().replace("_", "") + "Kernel",
    }
    for where, template in _FILES.items():
        text = files("kernwerk._cli").joinpath("template", template).read_text(encoding="utf-8")
        path = folder / Template(where).substitute(values)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(text).substitute(values), encoding="utf-8")
    return Template(_NEXT_STEPS).substitute(values)
