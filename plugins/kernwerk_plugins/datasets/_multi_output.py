"""Public data with several outputs, for matrix-valued kernels."""

from typing import Annotated

import torch
from pydantic import Field

from kernwerk import Data, Dataset, KernwerkError, Shape, Split, numeric_columns, read_table
from kernwerk.utils import permutation, validate_settings
from kernwerk_plugins.datasets._files import require

# The split that Sindhwani et al. use.
_TRAINING_WEEKS = 25
_LEAVES_PER_CLASS = 16


class Stocks(Dataset):
    """Weekly log-returns of nine stocks in 2004, each predicted from the week before.

    The first 25 pairs of weeks are for training, and the last 26 are the shifted test set.

    Args:
        root: The folder that holds stock04/stock04.csv. By default `KERNWERK_DATA`, or the cache.
    """

    def __init__(self, root: str | None = None) -> None:
        self.root = root

    def load(self, seed: int) -> Data:
        source = "the R package MRCE: data(stock04); write.csv(stock04, 'stock04.csv', row.names=FALSE)"
        path = require(self.root, "stock04/stock04.csv", source)
        frame = read_table(path)
        if frame.shape != (52, 9):
            raise KernwerkError(f"{path} must have 52 rows and 9 columns. Get it from {source}.")
        names = tuple(frame.columns)
        returns = numeric_columns(frame, names)
        pairs = Split(returns[:-1], returns[1:])
        note = "Data: Yuan et al. 2007; Rothman et al. 2010. The shifted test set is the second half-year."
        shape = Shape((9,), names, columns=names)
        return Data(shape, pairs[:_TRAINING_WEEKS], target=pairs[_TRAINING_WEEKS:], notes=[note], cv="rows")


class Leaves(Dataset):
    """Leaves of 100 species, 16 of each, described by three views of 64 features.

    Args:
        train_per_class: The training samples of each species, from 1 to 15. The rest are the test set.
        root: The folder that holds leaves100/leaves100.csv. By default `KERNWERK_DATA`, or the cache.
    """

    @validate_settings
    def __init__(
        self, train_per_class: Annotated[int, Field(ge=1, lt=_LEAVES_PER_CLASS)] = 8, root: str | None = None
    ) -> None:
        self.train_per_class, self.root = train_per_class, root

    def load(self, seed: int) -> Data:
        source = (
            "UCI's 'One-hundred plant species leaves', joined into one CSV file with a numeric column "
            "label and the views' columns v0_0 to v2_63"
        )
        frame = read_table(require(self.root, "leaves100/leaves100.csv", source))
        columns = tuple(f"v{view}_{i}" for view in range(3) for i in range(64))
        species, labels = numeric_columns(frame, ["label"])[:, 0].long().unique(return_inverse=True)
        rows = Split(numeric_columns(frame, columns), labels)
        order = permutation(len(rows), seed)
        trains = torch.zeros(len(rows), dtype=torch.bool)
        for label in range(len(species)):
            trains[order[labels[order] == label][: self.train_per_class]] = True
        shape = Shape((len(columns),), tuple(species.tolist()), classification=True, columns=columns)
        note = "Data: Mallah, Cope and Orwell 2013, UCI. The split is Kernwerk's own, drawn from the seed."
        return Data(shape, rows[trains], rows[~trains], notes=[note])
