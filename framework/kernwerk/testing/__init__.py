"""The contracts that `kernwerk plugins check` runs, for a plugin's own tests."""

from typing import Any

from kernwerk.testing._runner import examine

__all__ = ["check"]


def check(component: type, /, **settings: Any) -> list[str]:
    """Run the contracts on a subclass of `Kernel`, `Loss`, `Model`, `Solver`, `Dataset` or `Task`.

    The settings go to its constructor. Without any, each dictionary in the class's `example_settings` is
    tried, or else its defaults. Returns the names of the contracts that held. If one is broken, an
    `AssertionError` names each such contract and the way to mend it.

    >>> from kernwerk import Kernel
    >>> class Dot(Kernel):
    ...     def forward(self, x, z):
    ...         return x @ z.T
    >>> check(Dot)[:3]
    ['settings', 'shape', 'symmetry']
    """
    verdict = examine(component, settings)
    if verdict.failures:
        raise AssertionError("\n  ".join([f"{component.__name__} breaks its contracts.", *verdict.failures]))
    return verdict.passed
