"""The contracts that `kernwerk plugins check` runs, for a plugin's own tests."""

from typing import Any

from kernwerk.testing._runner import run_contracts

__all__ = ["check"]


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
