"""Random probes that are the same wherever a fit runs or resumes."""

import torch
from torch import Tensor


def seeded_normal(*shape: int) -> Tensor:
    """In float32 on the CPU. One seed gives other numbers on a GPU, and under another default dtype."""
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
