"""The data module, and the form of its batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import Dataset

from kernwerk._data.adapters import wrap_as_split
from kernwerk._data.classes import relabelled_splits
from kernwerk._data.lazy import LazySplit
from kernwerk._data.reading import CPU, BatchReader
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.loss import Loss
from kernwerk.lightning._batches import BatchIndices
from kernwerk.lightning._distributed import ranks_of
from kernwerk.lightning._requests import LazyBatches

# Validation keeps no graph, so its batches can be large. A round number.
_VALIDATION_BATCH_SIZE = 1024


class KernwerkDataModule(LightningDataModule):
    """Serves batches of `(inputs, targets)`, or `(inputs, targets, groups)` for data with groups.

    Samples in memory are sliced directly, without a `DataLoader`. Others are read on demand, each rank
    reading its shard. The order and any random transforms depend on seed and epoch alone, so a fit can resume
    in mid-epoch. A last batch that is too small for the module's loss joins the one before it.

    Args:
        train: The training samples: a `Split`, a `LazySplit`, or a torch `Dataset` that `LazySplit` takes. A
            `LazySplit` made from a `DataLoader` keeps that loader's batches.
        validation: The validation samples, if any, in the same forms.
        batch_size: The global batch size, which is sharded over the ranks. None is the whole training set.
        seed: The seed of the shuffling.
        workers: The number of processes that read a torch `Dataset`, on each rank. A `LazySplit` has its own.

    Attributes:
        train: The training samples, as a `Split` or a `LazySplit`.
        validation: The validation samples likewise, or None.
    """

    def __init__(
        self,
        train: Split | LazySplit | Dataset[Any],
        validation: Split | LazySplit | Dataset[Any] | None = None,
        *,
        batch_size: int | None = 32,
        seed: int = 0,
        workers: int | None = None,
    ) -> None:
        super().__init__()
        if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
            raise KernwerkError(f"batch_size is {batch_size!r}, but must be a whole number from 1 up.")
        self.train = wrap_as_split(train, workers=workers)
        self.validation = None if validation is None else wrap_as_split(validation, workers=workers)
        relabelled = relabelled_splits({"train": self.train, "validation": self.validation}, Ranks())
        self.validation = relabelled.get("validation", self.validation)
        self.batch_size, self.seed = batch_size, seed
        self._readers: dict[str, BatchReader] = {}
        if validation is None:  # Lightning asks whether the method exists, not what it returns.
            vars(self)["val_dataloader"] = None

    def train_dataloader(self) -> "_ResumableLoader":
        return self._loader("train", self.train, self.batch_size, self.seed, self._position)

    def val_dataloader(self) -> "_ResumableLoader":
        assert self.validation is not None
        # Large batches are faster, but `limit_val_batches` is meant in batches of the training size.
        limit = self.trainer.limit_val_batches if self.trainer else 1.0
        is_limited = isinstance(limit, int) or limit < 1
        split = self.validation
        large = split._eval_batch_size if isinstance(split, LazySplit) else _VALIDATION_BATCH_SIZE
        size = self.batch_size if is_limited and self.batch_size else max(large, self._loss().min_batch_size)
        return self._loader("validation", split, size, None, lambda: (0, 0))

    def teardown(self, stage: str) -> None:
        for reader in self._readers.values():
            reader.close()
        self._readers.clear()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def _loader(
        self,
        name: str,
        split: Split | LazySplit,
        size: int | None,
        seed: int | None,
        position: Callable[[], tuple[int, int]],
    ) -> "_ResumableLoader":
        if isinstance(split, Split):
            return _InMemoryLoader(
                split, BatchIndices(len(split), size, self._loss(), seed), self._ranks(), position
            )
        if name not in self._readers:
            self._readers[name] = BatchReader(
                split._source, self.trainer.strategy.root_device if self.trainer else CPU
            )
        # The ranks share the reading also where each is to get whole batches.
        read = partial(self._readers[name].read, ranks=ranks_of(self.trainer), whole=self._ranks().count == 1)
        return _LazyLoader(read, LazyBatches(split, size, self._loss(), seed), position)

    def _loss(self) -> Loss:
        loss = getattr(self.trainer and self.trainer.lightning_module, "loss", None)
        return loss if isinstance(loss, Loss) else Loss()

    def _ranks(self) -> Ranks:
        """The ranks over which a batch is sharded."""
        ranks = ranks_of(self.trainer)
        if ranks.count > 1 and (self.batch_size or len(self.train)) < 2 * ranks.count:
            raise KernwerkError(f"On {ranks.count} ranks, batch_size must be at least {2 * ranks.count}.")
        return ranks

    def _position(self) -> tuple[int, int]:
        """The epoch, and how many of its batches are done."""
        if self.trainer is None or self.trainer.state.finished:
            return 0, 0
        epoch = 0 if getattr(self.trainer, "overfit_batches", 0) else self.trainer.current_epoch
        return epoch, self.trainer.fit_loop.batch_idx + 1


class _ResumableLoader(ABC):
    def __init__(self, batches: Sized, position: Callable[[], tuple[int, int]]) -> None:
        self._length, self._position = len(batches), position

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        # A generator, since Lightning makes the iterator before it has restored its position.
        yield from map(as_batch, self.from_position(*self._position()))

    @abstractmethod
    def from_position(self, epoch: int, done: int, augment: bool = True) -> Iterator[Split]:
        """The epoch's batches, after those that are done."""

    # These two tell Lightning that the loader can resume. Its position is the Trainer's, so it stores none.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


class _InMemoryLoader(_ResumableLoader):
    def __init__(
        self, split: Split, batches: BatchIndices, ranks: Ranks, position: Callable[[], tuple[int, int]]
    ) -> None:
        super().__init__(batches, position)
        self._split, self._batches, self._ranks = split, batches, ranks

    def from_position(self, epoch: int, done: int, augment: bool = True) -> Iterator[Split]:
        for chosen in self._batches.of_epoch(epoch, self._split.inputs.device)[done:]:
            batch = self._split[chosen]
            yield batch[self._ranks.share(len(batch))] if 1 < self._ranks.count <= len(batch) else batch


class _LazyLoader(_ResumableLoader):
    def __init__(
        self,
        read: Callable[..., Iterator[Split]],
        requests: LazyBatches,
        position: Callable[[], tuple[int, int]],
    ) -> None:
        super().__init__(requests, position)
        self._read, self._requests = read, requests

    def from_position(self, epoch: int, done: int, augment: bool = True) -> Iterator[Split]:
        return self._read(self._requests.of_epoch(epoch, augment)[done:])


def whole_epoch(loader: Any) -> Iterator[Any]:
    """The batches of any loader, from the first. Those of this data module come without augmentation."""
    return (
        map(as_batch, loader.from_position(0, 0, False))
        if isinstance(loader, _ResumableLoader)
        else iter(loader)
    )


def as_batch(batch: Split) -> tuple[Tensor, ...]:
    return (
        (batch.inputs, batch.targets) if batch.groups is None else (batch.inputs, batch.targets, batch.groups)
    )


def batch_to_split(batch: Any) -> Split:
    if not (
        isinstance(batch, tuple | list) and len(batch) in (2, 3) and all(isinstance(p, Tensor) for p in batch)
    ):
        raise KernwerkError(
            "A batch must be the tensors (inputs, targets) or (inputs, targets, groups), but this "
            f"{type(batch).__name__} is not. Convert it in the loader's collate_fn."
        )
    return Split(*batch)
