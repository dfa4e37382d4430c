"""What a data set implements, and what it returns."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from kernwerk._data.dependence import Dependence
from kernwerk._data.images import ImagePreprocessing
from kernwerk._data.lazy import LazySplit, Samples
from kernwerk._interfaces.data import Shape, Split
from kernwerk._tables.encoding import Encoding


@dataclass(frozen=True)
class Data:
    """A loaded data set in its original units. The framework standardises it by the training samples.

    Samples in memory are kept on the CPU and without gradients, wherever they come from.

    Attributes:
        shape: The shapes and names of the inputs and outputs.
        train: The training samples.
        source: The in-distribution test set.
        target: The shifted test set.
        notes: Sentences for the report, such as whom to credit and how the splits were made.
        encoding: How a table's columns became the inputs. It is stored, and `predict` applies it to new rows.
        validation: The samples for early stopping. With None, the solver's `validation_fraction` of `train`
            is held out.
        normalised: Whether the inputs are already on the model's scale, and are not to be standardised.
        images: How image files became the inputs. It is stored, and `predict` applies it to new files.
        target_columns: The columns of a table that hold the targets, where `adapt` looks for them.
        cv: How training rows are held out, as in `Dependence.of`; or the `Dependence` among them, if the data
            set has found it already.
        group_names: The column that names each row's group, and the groups' names. With them, `predict` can
            tell the rows of known groups from those of new ones.
        fix_typos: Whether to replace a training target that is plainly mistyped, as `clip_mistyped` does.
        continuous_groups: Whether the groups number the values of a continuous attribute in rising order.
    """

    shape: Shape
    train: Split | LazySplit
    source: Split | LazySplit | None = None
    target: Split | LazySplit | None = None
    notes: list[str] = field(default_factory=list)
    encoding: Encoding | None = None
    validation: Split | LazySplit | None = None
    normalised: bool = False
    images: ImagePreprocessing | None = None
    target_columns: tuple[str, ...] = ()
    cv: str | Dependence = "auto"
    group_names: tuple[str, tuple[str, ...]] | None = None
    fix_typos: bool = True
    continuous_groups: bool = False

    def __post_init__(self) -> None:
        for name, split in vars(self).items():
            if not isinstance(split, Split):
                continue
            if any(
                tensor.requires_grad or tensor.device.type != "cpu" for tensor in split._tensors().values()
            ):
                vars(self)[name] = split._map_tensors(lambda tensor: tensor.detach().cpu())

    @property
    def _splits(self) -> dict[str, Samples]:
        """Those that exist, by name."""
        names = "train", "validation", "source", "target"
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


class Dataset(ABC):
    """Base class of data sets. The constructor only checks and stores settings; `load` reads the data."""

    @abstractmethod
    def load(self, seed: int) -> Data:
        """Read or generate the data.

        Args:
            seed: The seed for all randomness. The same seed must give the same data.

        Returns:
            The splits with their shape.
        """
