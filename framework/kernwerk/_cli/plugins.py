"""The command `kernwerk plugins`: it lists components, checks them, and writes a new package."""

import re
from collections.abc import Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path
from string import Template

from kernwerk._cli.showing import group_options, plugin_table
from kernwerk._config.composition import compose, resolve_config
from kernwerk._config.schemas import primary_config, store_schemas
from kernwerk._errors import KernwerkError, check_choice, suggestion
from kernwerk._registry.catalogue import KINDS
from kernwerk._registry.discovery import components, error_text, installed, lookup
from kernwerk._runs import terminal
from kernwerk.testing import CheckResult, run_contracts

_PLUGINS_HELP = """\
usage: kernwerk plugins [list | new NAME | check [NAME ...]]

  list              every component and experiment, with its package (the default)
  new NAME          write an installable plugin with a test into the folder NAME
  check [NAME ...]  run the contracts on these packages or components, or on all
"""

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


def run_plugins_command(words: list[str]) -> None:
    """`words` follow `kernwerk plugins`."""
    command, *names = words or ["list"]
    check_choice("plugins command", command, ["list", "new", "check", "help"])
    if command == "help":
        print(_PLUGINS_HELP, end="")
    elif command == "check":
        _check_installed(names)
    elif command == "new":
        if len(names) != 1:
            raise KernwerkError("Give one name, as in: kernwerk plugins new my-kernel")
        print(_write_package(names[0]), end="")
    elif names:
        raise KernwerkError("`kernwerk plugins list` takes no names. Leave them out.")
    else:
        terminal.show(plugin_table())


def _check_installed(names: list[str]) -> None:
    store_schemas()
    checks = list(_list_checks())
    load_errors = installed().load_errors
    known = {*load_errors.values(), *(word for _, name, package, _ in checks for word in (name, package))}
    for name in names:
        if _normalise(name) not in map(_normalise, known):
            advice = suggestion(name, sorted(known))
            raise KernwerkError(f"No installed package or component is called {name!r}. {advice}")
    wanted = {*map(_normalise, names or known)}
    passed = failed = 0
    for message, package in load_errors.items():
        if _normalise(package) in wanted:
            print(f"FAILED  package {package}\n          loading: {message}")
            failed += 1
    for kind, name, package, run_check in checks:
        if wanted & {_normalise(name), _normalise(package)}:
            result = run_check()
            if result.failures:
                print(f"FAILED  {kind} {name} ({package})", flush=True)
                failed += 1
            else:
                print(f"ok      {kind} {name} ({package}): {', '.join(result.passed)}", flush=True)
                passed += 1
            for line in (*result.failures, *result.skipped):
                print(f"          {line}")
    if failed:
        raise KernwerkError(f"{failed} failed and {passed} passed. The lines under FAILED say what to fix.")
    print(f"{passed} passed.")


def _list_checks() -> Iterator[tuple[str, str, str, partial[CheckResult]]]:
    for kind in KINDS:
        for entry in components(kind).values():
            yield kind, entry.name, entry.package, partial(_check_component, kind, entry.name)
    for name, file in group_options("experiment").items():
        yield "experiment", name, file.package, partial(_check_experiment, name)


def _check_component(kind: str, name: str) -> CheckResult:
    result = run_contracts(lookup(kind, name).cls, {})
    if kind == "task" and not result.failures:
        problem = _config_error(name, [])
        if problem:
            result.failures.append(f"config: {problem} Fix conf/{name}.yaml or the constructor's defaults.")
        else:
            result.passed.append("config")
    return result


def _check_experiment(name: str) -> CheckResult:
    """An experiment does not name its task, so it passes if it composes with any task."""
    problems = []
    for task in sorted(components("task"), key=lambda task: task != "train"):
        problem = _config_error(task, [f"experiment={name}"])
        if problem is None:
            return CheckResult(passed=[f"config for {task}"])
        problems.append(problem)
    return CheckResult(
        failures=[f"config: It works with no task. With train: {problems[0]} Fix experiment/{name}.yaml."]
    )


def _config_error(task: str, overrides: list[str]) -> str | None:
    try:
        resolve_config(task, compose(primary_config(lookup("task", task)), overrides), overrides)
    except Exception as error:  # Hydra, OmegaConf and YAML each have types of their own.
        return error_text(error).removesuffix(".") + "."
    return None


def _normalise(name: str) -> str:
    """Normalise a package name as pip does."""
    return re.sub(r"[-_.]+", "-", name).lower()


def _write_package(name: str) -> str:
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
        text = files(__package__).joinpath("template", template).read_text(encoding="utf-8")
        path = folder / Template(where).substitute(values)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(Template(text).substitute(values), encoding="utf-8")
    return Template(_NEXT_STEPS).substitute(values)
