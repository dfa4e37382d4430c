"""Runs a component's contracts.

A contract is a function of a `Subject`. Its name is what the user reads, and its docstring is the way to mend
a breach.
"""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._registry.discovery import one_line
from kernwerk._registry.hooks import KINDS
from kernwerk.testing import _data_and_tasks, _kernels, _losses, _models, _solvers
from kernwerk.testing._assertions import Breach
from kernwerk.testing._subject import Subject, examples_of

Contract = Callable[[Subject], None]

_CONTRACTS: dict[str, Sequence[Contract]] = {
    "kernel": _kernels.CONTRACTS,
    "loss": _losses.CONTRACTS,
    "model": _models.CONTRACTS,
    "solver": _solvers.CONTRACTS,
    "data": _data_and_tasks.DATA_CONTRACTS,
    "task": _data_and_tasks.TASK_CONTRACTS,
}
# The settings, and the first contract of each kind: without them, the others would fail for the same reason.
_FOUNDATIONS = 2


@dataclass
class Verdict:
    passed: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    #: What was not run, and why.
    remarks: list[str] = field(default_factory=list)


def examine(cls: type, given: dict[str, Any]) -> Verdict:
    kinds = [kind for kind, (_, base) in KINDS.items() if isinstance(cls, type) and issubclass(cls, base)]
    if not kinds:
        raise KernwerkError(
            f"Give a subclass of Kernel, Loss, Model, Solver, Dataset or Task, not {cls!r}. "
            "Its settings follow it, as in check(RBF, sigma=2)."
        )
    verdict, examples = Verdict(), [given] if given else examples_of(cls)
    contracts = [_data_and_tasks.settings, *_CONTRACTS[kinds[0]]]
    if kinds[0] == "data" and not examples:
        contracts = contracts[:1]
        verdict.remarks.append("not loaded, as that may download: it has no example_settings")
    subjects = [Subject(kinds[0], cls, example) for example in examples or [{}]]
    for position, contract in enumerate(contracts):
        faults = (_fault(contract, subject) for subject in subjects)
        name = contract.__name__
        if fault := next(filter(None, faults), None):
            advice = " ".join((inspect.getdoc(contract) or "").split())
            verdict.failures.append(f"{name}: {fault} {advice}")
            if position < _FOUNDATIONS:
                verdict.remarks.append("the other contracts wait until this one holds")
                break
        else:
            verdict.passed.append(name)
    return verdict


def _fault(contract: Contract, subject: Subject) -> str | None:
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings():
        torch.default_generator.manual_seed(0)
        warnings.simplefilter("ignore", KernwerkWarning)  # They are about the made-up rows.
        try:
            contract(subject)
        except (Exception, SystemExit) as error:
            fault = str(error) if isinstance(error, Breach) else one_line(error)
            return fault.removesuffix(".") + (f" (with {subject.given})." if subject.given else ".")
    return None
