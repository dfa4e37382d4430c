"""The contracts that `kernwerk plugins check` runs, for a plugin's own tests."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from kernwerk._errors import KernwerkError, KernwerkWarning
from kernwerk._registry.discovery import error_text
from kernwerk._registry.hooks import INTERFACES
from kernwerk.testing._contracts import (
    DATA_CONTRACTS,
    KERNEL_CONTRACTS,
    LOSS_CONTRACTS,
    MODEL_CONTRACTS,
    SOLVER_CONTRACTS,
    TASK_CONTRACTS,
    any_settings,
)
from kernwerk.testing._subject import ContractViolation, Subject, examples_of

__all__ = ["check"]

# A contract is named KIND_NAME. When it fails, the user sees NAME, and its docstring as the fix.
Contract = Callable[[Subject], None]

_CONTRACTS: dict[str, Sequence[Contract]] = {
    "kernel": KERNEL_CONTRACTS,
    "loss": LOSS_CONTRACTS,
    "model": MODEL_CONTRACTS,
    "solver": SOLVER_CONTRACTS,
    "data": DATA_CONTRACTS,
    "task": TASK_CONTRACTS,
}
# `settings` and the first contract of each kind. If one fails, the rest would fail for the same reason.
_PREREQUISITES = 2


def check(component: type, /, **settings: Any) -> list[str]:
    """Run the contracts on a component's class.

    Args:
        component: A subclass of `Kernel`, `Loss`, `Model`, `Solver`, `Dataset` or `Task`.
        **settings: Arguments for its constructor. Without any, each dictionary in the class's
            `example_settings` is tried, or else its defaults.

    Returns:
        The names of the contracts that passed.

    Raises:
        AssertionError: If any contract fails. The message names each, and how to fix it.

    Examples:
        >>> from kernwerk import Kernel
        >>> class Dot(Kernel):
        ...     def forward(self, x, z):
        ...         return x @ z.T
        >>> check(Dot)[:3]
        ['settings', 'shape', 'symmetry']
    """
    result = run_contracts(component, settings)
    if result.failures:
        raise AssertionError("\n  ".join([f"{component.__name__} breaks its contracts.", *result.failures]))
    return result.passed


@dataclass
class CheckResult:
    passed: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    #: What was not run, and why.
    skipped: list[str] = field(default_factory=list)


def run_contracts(cls: type, given: dict[str, Any]) -> CheckResult:
    kinds = [kind for kind, base in INTERFACES.items() if isinstance(cls, type) and issubclass(cls, base)]
    if not kinds:
        raise KernwerkError(
            f"Give a subclass of Kernel, Loss, Model, Solver, Dataset or Task, not {cls!r}. "
            "Its settings follow it, as in check(RBF, sigma=2)."
        )
    result = CheckResult()
    examples = [given] if given else examples_of(cls)
    contracts = [any_settings, *_CONTRACTS[kinds[0]]]
    if kinds[0] == "data" and not examples:
        contracts = contracts[:1]
        result.skipped.append("not loaded, as that may download: it has no example_settings")
    subjects = [Subject(kinds[0], cls, example) for example in examples or [{}]]
    for position, contract in enumerate(contracts):
        name = contract.__name__.partition("_")[2]
        messages = (_run_contract(contract, subject) for subject in subjects)
        message = next(filter(None, messages), None)
        if message:
            advice = " ".join((inspect.getdoc(contract) or "").split())
            result.failures.append(f"{name}: {message} {advice}")
            if position < _PREREQUISITES:
                result.skipped.append("the other contracts wait until this one holds")
                break
        else:
            result.passed.append(name)
    return result


def _run_contract(contract: Contract, subject: Subject) -> str | None:
    """Return what went wrong, or None if the contract holds."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad(), warnings.catch_warnings():
        torch.default_generator.manual_seed(0)
        warnings.simplefilter("ignore", KernwerkWarning)  # They are about the synthetic data.
        try:
            contract(subject)
        except (Exception, SystemExit) as error:
            message = str(error) if isinstance(error, ContractViolation) else error_text(error)
            return message.removesuffix(".") + (f" (with {subject.given})." if subject.given else ".")
    return None
