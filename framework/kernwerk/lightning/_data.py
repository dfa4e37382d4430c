"""The data module, and the form of its batches."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sized
from functools import partial
from typing import Any

from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import Dataset

from kernwerk._data.adapters import as_rows
from kernwerk._data.lazy import LazySplit
from kernwerk._data.reading import CPU, Reader
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.loss import Loss
from kernwerk.lightning._batches import Batches
from kernwerk.lightning._distributed import ranks_of
from kernwerk.lightning._requests import Requests

_VALIDATION_ROWS = 1024


class KernwerkDataModule(LightningDataModule):
    """Batches of `(inputs, targets)`, or `(inputs, targets, groups)` where the rows have groups.

    Rows in memory are sliced as they are, with no `DataLoader`. Others are read on demand, each rank its
    share. The order and a data set's random transforms depend on seed and epoch alone, so a resumed fit goes
    on in mid-epoch. A last batch that is too small for the module's loss joins the one before it.

    Args:
        train: The training rows: a `Split`, a `LazySplit`, or a torch `Dataset` as a `LazySplit` takes it.
            One that was made of a `DataLoader` keeps that loader's batches.
        validation: The validation rows, if any, in the same forms.
        batch_size: The rows of a step over all ranks, of which each rank gets its share. None is all rows.
        seed: Decides the order of the rows in each epoch.
        workers: The processes that read a torch `Dataset`, on each rank. A `LazySplit` has its own.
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
        self.train = as_rows(train, workers=workers)
        self.validation = None if validation is None else as_rows(validation, workers=workers)
        self.batch_size, self.seed = batch_size, seed
        self._readers: dict[str, Reader] = {}
        if validation is None:  # Lightning asks whether the method exists, not what it returns.
            vars(self)["val_dataloader"] = None

    def train_dataloader(self) -> "_Loader":
        return self._loader("train", self.train, self.batch_size, self.seed, self._position)

    def val_dataloader(self) -> "_Loader":
        assert self.validation is not None
        # Large batches are quicker, but a limit on their number is meant in batches like those of training.
        limit = self.trainer.limit_val_batches if self.trainer else 1.0
        is_limited = isinstance(limit, int) or limit < 1
        rows = self.validation
        large = rows._rows_at_once if isinstance(rows, LazySplit) else _VALIDATION_ROWS
        size = self.batch_size if is_limited and self.batch_size else max(large, self._loss().min_batch_size)
        return self._loader("validation", rows, size, None, lambda: (0, 0))

    def teardown(self, stage: str) -> None:
        for reader in self._readers.values():
            reader.close()
        self._readers.clear()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def _loader(
        self,
        name: str,
        rows: Split | LazySplit,
        size: int | None,
        seed: int | None,
        position: Callable[[], tuple[int, int]],
    ) -> "_Loader":
        if isinstance(rows, Split):
            return _Sliced(rows, Batches(len(rows), size, self._loss(), seed), self._ranks(), position)
        if name not in self._readers:
            self._readers[name] = Reader(
                rows._source, self.trainer.strategy.root_device if self.trainer else CPU
            )
        # The ranks share the reading also where each is to get whole batches.
        read = partial(self._readers[name].read, ranks=ranks_of(self.trainer), whole=self._ranks().count == 1)
        return _Lazy(read, Requests(rows, size, self._loss(), seed), position)

    def _loss(self) -> Loss:
        loss = getattr(self.trainer and self.trainer.lightning_module, "loss", None)
        return loss if isinstance(loss, Loss) else Loss()

    def _ranks(self) -> Ranks:
        """Those among which a batch is shared."""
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


class _Loader(ABC):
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


class _Sliced(_Loader):
    def __init__(
        self, rows: Split, batches: Batches, ranks: Ranks, position: Callable[[], tuple[int, int]]
    ) -> None:
        super().__init__(batches, position)
        self._rows, self._batches, self._ranks = rows, batches, ranks

    def from_position(self, epoch: int, done: int, augment: bool = True) -> Iterator[Split]:
        for chosen in self._batches.of_epoch(epoch)[done:]:
            rows = self._rows[chosen]
            yield rows[self._ranks.share(len(rows))] if 1 < self._ranks.count <= len(rows) else rows


class _Lazy(_Loader):
    def __init__(
        self,
        read: Callable[..., Iterator[Split]],
        requests: Requests,
        position: Callable[[], tuple[int, int]],
    ) -> None:
        super().__init__(requests, position)
        self._read, self._requests = read, requests

    def from_position(self, epoch: int, done: int, augment: bool = True) -> Iterator[Split]:
        return self._read(self._requests.of_epoch(epoch, augment)[done:])


def whole_epoch(loader: Any) -> Iterator[Any]:
    """The batches of any loader, from the first. Those of this data module come without augmentation."""
    return map(as_batch, loader.from_position(0, 0, False)) if isinstance(loader, _Loader) else iter(loader)


def as_batch(rows: Split) -> tuple[Tensor, ...]:
    return (rows.inputs, rows.targets) if rows.groups is None else (rows.inputs, rows.targets, rows.groups)


def as_split(batch: Any) -> Split:
    if not (
        isinstance(batch, tuple | list) and len(batch) in (2, 3) and all(isinstance(p, Tensor) for p in batch)
    ):
        raise KernwerkError(
            "A batch must be the tensors (inputs, targets) or (inputs, targets, groups), but this "
            f"{type(batch).__name__} is not. Convert it in the loader's collate_fn."
        )
    return Split(*batch)
