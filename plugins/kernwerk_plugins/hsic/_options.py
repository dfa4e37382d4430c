"""The settings of an estimate."""

from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from kernwerk import KernwerkError, Ranks, check_choice

Estimator = Literal["biased", "unbiased"]

#: The smallest batches for which the normalisers (m−1)² and m(m−3) are positive.
MIN_ROWS = {"biased": 2, "unbiased": 4}
SINGLE_RANK = Ranks()


@dataclass(frozen=True)
class HSICOptions:
    """How an estimate is computed."""

    estimator: Estimator = "biased"
    #: The most features for each kernel, or None for the exact value.
    rank: int | None = None
    fused: bool = False
    #: They all have the same rows, and divide the work. Give it by name in traced code: torch.compile
    #: cannot read this default.
    ranks: Ranks = SINGLE_RANK
    #: What to call the two arguments in messages.
    names: tuple[str, str] = ("x", "y")

    def __post_init__(self) -> None:
        check_choice("estimator", self.estimator, MIN_ROWS)
        if self.rank is not None and not (isinstance(self.rank, Integral) and self.rank >= 1):
            raise KernwerkError(f"rank is {self.rank!r}, but must be a whole number from 1 up, or None.")
        if self.fused and self.rank is not None:
            raise KernwerkError("The fused kernel computes the exact HSIC. Leave out rank, or fused.")

    def normaliser(self, m: int) -> int:
        return m * (m - 3) if self.estimator == "unbiased" else (m - 1) ** 2
