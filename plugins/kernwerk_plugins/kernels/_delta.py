"""The kernel of categories."""

import torch
from torch import Tensor

from kernwerk import Kernel
from kernwerk_plugins.kernels._distances import check_block


class Delta(Kernel):
    """The share of the columns in which two rows are equal, for codes of groups or tokens.

    On one column it is 1 for equal codes and 0 for others. It maps samples of shapes (a, d) and (b, d) to an
    (a, b) Gram block, which has no gradient.

    Examples:
        >>> Delta()(torch.tensor([[7, 1]]), torch.tensor([[7, 1], [7, 2], [8, 2]]))
        tensor([[1.0000, 0.5000, 0.0000]])
    """

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        check_block(x, z, takes_codes=True)
        matches = torch.zeros(len(x), len(z), device=x.device)
        # By column, since all at once would take a number for each pair and column.
        for own, other in zip(x.T, z.T, strict=True):
            matches = matches + (own[:, None] == other)
        return (matches.to(x.dtype) if x.is_floating_point() else matches) / x.shape[1]
