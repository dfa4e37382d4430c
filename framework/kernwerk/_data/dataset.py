"""What a data set implements, and what it returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from kernwerk._data.images import ImagePreprocessing
from kernwerk._data.lazy import LazySplit
from kernwerk._interfaces.data import Shape, Split
from kernwerk._tables.encoding import Encoding


@dataclass(frozen=True)
class Data:
    """A data set in its own units. The host standardises it, from the training rows alone."""

    shape: Shape
    train: Split | LazySplit
    #: Test rows from the training distribution.
    source: Split | LazySplit | None = None
    #: Test rows from the shifted distribution.
    target: Split | LazySplit | None = None
    #: Remarks for the report: whom to credit, how the splits were made.
    notes: list[str] = field(default_factory=list)
    #: What made the inputs from a table's columns. It is stored, and applied to the rows given to `predict`.
    encoding: Encoding | None = None
    #: Rows for early stopping. Without them, the solver holds out a share of the training rows.
    validation: Split | LazySplit | None = None
    #: The inputs are on the scale that the model expects, and are not standardised again.
    normalised: bool = False
    #: What made the inputs from image files. It is stored, and applied to the files given to `predict`.
    images: ImagePreprocessing | None = None


class Dataset(ABC):
    """A source of training data. Its constructor only checks and stores; `load` does the reading."""

    @abstractmethod
    def load(self, seed: int) -> Data:
        """The same data for the same seed."""
