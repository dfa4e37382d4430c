"""The further arguments that a loss passes on to the losses inside it."""

from torch import Tensor

from kernwerk import Loss


def extra_arguments(loss: Loss, **given: Tensor | None) -> dict[str, Tensor | None]:
    """Those of `groups` and `features` that this loss takes."""
    needs = {"groups": loss.needs_groups, "features": loss.needs_features}
    return {name: value for name, value in given.items() if needs[name]}
