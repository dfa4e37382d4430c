"""The optional arguments that a composite loss passes on to its parts."""

from torch import Tensor

from kernwerk import Loss


def extra_arguments(loss: Loss, **given: Tensor | None) -> dict[str, Tensor | None]:
    """Keep `groups` and `features` only if this loss takes them."""
    needs = {"groups": loss.needs_groups, "features": loss.needs_features}
    return {name: value for name, value in given.items() if needs[name]}
