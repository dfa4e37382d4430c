"""`kernwerk plugins check`: runs the contracts, and checks that installed plugins load and compose."""

import re
from collections.abc import Iterator
from functools import partial

from kernwerk._cli.help import group_options
from kernwerk._config.composition import compose, resolve_config
from kernwerk._config.schemas import primary_config, store_schemas
from kernwerk._errors import KernwerkError, suggestion
from kernwerk._registry.discovery import components, error_text, installed, lookup
from kernwerk._registry.hooks import KINDS
from kernwerk.testing._runner import CheckResult, run_contracts


def check_installed(names: list[str]) -> None:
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
        failures=[f"config: No task takes it. For train: {problems[0]} Fix experiment/{name}.yaml."]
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
