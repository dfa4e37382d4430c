"""The data module, and the form of its batches."""

from collections.abc import Callable, Iterator
from typing import Any

from pytorch_lightning import LightningDataModule
from torch import Tensor

from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.loss import Loss
from kernwerk._ranks import Ranks
from kernwerk.lightning._batches import Batches
from kernwerk.lightning._distributed import ranks_of

_VALIDATION_ROWS = 1024


class KernwerkDataModule(LightningDataModule):
    """Batches of `(inputs, targets)`, or `(inputs, targets, groups)` where the rows have groups.

    Rows in memory are sliced as they are, with no `DataLoader`. The order depends on seed and epoch alone,
    so a resumed fit goes on in mid-epoch. A last batch that is too small for the module's loss joins the
    one before it.

    Args:
        train: The training rows.
        validation: The validation rows, if any.
        batch_size: The rows of a step over all ranks, of which each rank gets its share. None is all rows.
        seed: Decides the order of the rows in each epoch.
    """

    def __init__(
        self, train: Split, validation: Split | None = None, *, batch_size: int | None = 32, seed: int = 0
    ) -> None:
        super().__init__()
        if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
            raise KernwerkError(f"batch_size is {batch_size!r}, but must be a whole number from 1 up.")
        self.train, self.validation, self.batch_size, self.seed = train, validation, batch_size, seed
        if validation is None:  # Lightning asks whether the method exists, not what it returns.
            vars(self)["val_dataloader"] = None

    def train_dataloader(self) -> "_Loader":
        batches = Batches(len(self.train), self.batch_size, self._loss(), self.seed)
        return _Loader(self.train, batches, self._ranks(), self._position)

    def val_dataloader(self) -> "_Loader":
        assert self.validation is not None
        # Large batches are quicker, but a limit on their number is meant in batches like those of training.
        limit = self.trainer.limit_val_batches if self.trainer else 1.0
        is_limited = isinstance(limit, int) or limit < 1
        size = self.batch_size if is_limited and self.batch_size else _VALIDATION_ROWS
        batches = Batches(len(self.validation), size, self._loss(), None)
        return _Loader(self.validation, batches, self._ranks(), lambda: (0, 0))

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
        epoch = 0 if self.trainer.overfit_batches else self.trainer.current_epoch
        return epoch, self.trainer.fit_loop.batch_idx + 1


class _Loader:
    def __init__(
        self, rows: Split, batches: Batches, ranks: Ranks, position: Callable[[], tuple[int, int]]
    ) -> None:
        self._rows, self._batches, self._ranks, self._position = rows, batches, ranks, position

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        # A generator, since Lightning makes the iterator before it has restored its position.
        yield from self.from_position(*self._position())

    def from_position(self, epoch: int, done: int) -> Iterator[tuple[Tensor, ...]]:
        for chosen in self._batches.of_epoch(epoch)[done:]:
            rows = self._rows[chosen]
            if 1 < self._ranks.count <= len(rows):
                rows = rows[self._ranks.share(len(rows))]
            yield as_batch(rows)

    # These two tell Lightning that the loader can resume. Its position is the Trainer's, so it stores none.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


def whole_epoch(loader: Any) -> Iterator[Any]:
    """The batches of any loader, from the first."""
    return loader.from_position(0, 0) if isinstance(loader, _Loader) else iter(loader)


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
