"""Kernels from their names."""

from collections.abc import Mapping
from typing import Any

from kernwerk import Kernel, KernwerkError, build
from kernwerk.utils import as_list


def as_kernels(given: Any) -> list[Kernel]:
    """Convert a `kernels` argument to a list of kernels.

    Args:
        given: One or several kernels, registered names, or configs as for `kernwerk.build`.

    Returns:
        The kernels in order. Kernel objects are not copied.

    Raises:
        KernwerkError: If an item is none of these.

    Examples:
        >>> as_kernels(["linear", {"_name_": "rbf", "sigma": 2}])
        [Linear(), RBF(sigma=2)]
    """
    kernels = [build("kernel", each) if isinstance(each, str | Mapping) else each for each in as_list(given)]
    for kernel in kernels:
        if not isinstance(kernel, Kernel):
            raise KernwerkError(f"kernels takes names or kernels such as RBF(), not {type(kernel).__name__}.")
    return kernels
