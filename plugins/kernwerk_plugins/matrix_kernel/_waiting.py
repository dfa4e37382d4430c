"""On a GPU, reading a number makes the host wait for all work before it. So inner loops seldom look."""

from torch import Tensor

_STEPS_BETWEEN_LOOKS = 8


def is_remote(tensor: Tensor) -> bool:
    return tensor.device.type != "cpu"


def may_look(step: int, tensor: Tensor) -> bool:
    """Whether a loop may test for its end after this many steps."""
    return not is_remote(tensor) or (step > 0 and step % _STEPS_BETWEEN_LOOKS == 0)
