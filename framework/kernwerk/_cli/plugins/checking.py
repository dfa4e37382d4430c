"""`kernwerk plugins check`: the contracts, and what only shows once a plugin is installed."""

import re
from collections.abc import Iterator
from functools import partial

from kernwerk._cli.help import options
from kernwerk._config.composition import compose, settle
from kernwerk._config.schemas import primary_config, store_schemas
from kernwerk._errors import KernwerkError, suggestion
from kernwerk._registry.discovery import components, installed, lookup, one_line
from kernwerk._registry.hooks import KINDS
from kernwerk.testing._runner import Verdict, examine


def check_installed(names: list[str]) -> None:
    store_schemas()
    subjects = list(_subjects())
    complaints = installed().complaints
    known = {*complaints.values(), *(word for _, name, package, _ in subjects for word in (name, package))}
    for name in names:
        if _folded(name) not in map(_folded, known):
            advice = suggestion(name, sorted(known))
            raise KernwerkError(f"No installed package or component is called {name!r}. {advice}")
    wanted = {*map(_folded, names or known)}
    passed = failed = 0
    for message, package in complaints.items():
        if _folded(package) in wanted:
            print(f"FAILED  package {package}\n          loading: {message}")
            failed += 1
    for kind, name, package, judge in subjects:
        if wanted & {_folded(name), _folded(package)}:
            verdict = judge()
            held = f": {', '.join(verdict.passed)}" if not verdict.failures else ""
            print(f"{'FAILED' if verdict.failures else 'ok':<8}{kind} {name} ({package}){held}", flush=True)
            for line in (*verdict.failures, *verdict.remarks):
                print(f"          {line}")
            passed, failed = passed + (not verdict.failures), failed + bool(verdict.failures)
    if failed:
        raise KernwerkError(f"{failed} failed and {passed} passed. The lines under FAILED say what to mend.")
    print(f"{passed} passed.")


def _subjects() -> Iterator[tuple[str, str, str, partial[Verdict]]]:
    for kind in KINDS:
        for entry in components(kind).values():
            yield kind, entry.name, entry.package, partial(_component, kind, entry.name)
    for name, file in options("experiment").items():
        yield "experiment", name, file.package, partial(_experiment, name)


def _component(kind: str, name: str) -> Verdict:
    verdict = examine(lookup(kind, name).cls, {})
    if kind == "task" and not verdict.failures:
        if fault := _config_fault(name, []):
            verdict.failures.append(f"config: {fault} Mend conf/{name}.yaml or the constructor's defaults.")
        else:
            verdict.passed.append("config")
    return verdict


def _experiment(name: str) -> Verdict:
    """An experiment does not name its task, so one that takes it is enough."""
    faults = []
    for task in sorted(components("task"), key=lambda task: task != "train"):
        fault = _config_fault(task, [f"experiment={name}"])
        if fault is None:
            return Verdict(passed=[f"config for {task}"])
        faults.append(fault)
    return Verdict(
        failures=[f"config: No task takes it. For train: {faults[0]} Mend experiment/{name}.yaml."]
    )


def _config_fault(task: str, overrides: list[str]) -> str | None:
    try:
        settle(task, compose(primary_config(lookup("task", task)), overrides), overrides)
    except Exception as error:  # Hydra, OmegaConf and YAML each have types of their own.
        return one_line(error).removesuffix(".") + "."
    return None


def _folded(name: str) -> str:
    """As pip compares names."""
    return re.sub(r"[-_.]+", "-", name).lower()
