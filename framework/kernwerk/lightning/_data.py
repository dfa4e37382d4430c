"""The data module: one plan of batches and one loader, for tensors and for data that is read on demand."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from pydantic import PositiveInt
from pytorch_lightning import Trainer
from torch import Tensor
from torch.utils.data import Dataset

from kernwerk._data.dataset import match_classes, wrap_as_split
from kernwerk._data.lazy import LazySplit, Samples
from kernwerk._data.reading import CPU, BatchReader
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Epoch, Split, TensorReader
from kernwerk._interfaces.loss import Loss
from kernwerk.lightning._packages import BaseDataModule
from kernwerk.utils import validate_settings


class KernwerkDataModule(BaseDataModule):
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

    #: Whether each rank gets only its shard of a batch. A run's module shards the forward pass instead.
    _shards_batches = True

    @validate_settings
    def __init__(
        self,
        train: Split | LazySplit | Dataset[Any],
        validation: Split | LazySplit | Dataset[Any] | None = None,
        *,
        batch_size: PositiveInt | None = 32,
        seed: int = 0,
        workers: int | None = None,
    ) -> None:
        super().__init__()
        splits = {"train": wrap_as_split(train, workers=workers)}
        if validation is None:  # Lightning asks whether the method exists, not what it returns.
            vars(self)["val_dataloader"] = None
        else:
            splits["validation"] = wrap_as_split(validation, workers=workers)
        splits = match_classes(splits, Ranks())
        self.train, self.validation = splits["train"], splits.get("validation")
        self.batch_size, self.seed = batch_size, seed
        self._readers: dict[str, TensorReader | BatchReader] = {}

    def train_dataloader(self) -> "_Loader":
        plan = BatchPlan(self.train, self.batch_size, self._loss(), self.seed)
        return _Loader(plan, self._open("train", self.train), self._position)

    def val_dataloader(self) -> "_Loader":
        assert self.validation is not None
        limit = self.trainer.limit_val_batches if self.trainer else 1.0
        return self._held_out_loader("validation", self.validation, limit)

    def teardown(self, stage: str) -> None:
        for reader in self._readers.values():
            reader.close()
        self._readers.clear()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def _held_out_loader(self, name: str, samples: Samples, limit: float) -> "_Loader":
        size = max(samples._eval_batch_size, self._loss().min_batch_size)
        # Large batches are faster, but the Trainer's `limit` is meant in batches of the training size.
        if self.batch_size and (isinstance(limit, int) or limit < 1):
            size = self.batch_size
        plan = BatchPlan(samples, size, self._loss(), seed=None)
        return _Loader(plan, self._open(name, samples), lambda: (0, 0))

    def _open(self, name: str, samples: Samples) -> Callable[[Epoch], Iterator[Split]]:
        """The function that reads this rank's batches. Its workers, if any, live until `teardown`."""
        ranks = ranks_of(self.trainer)
        whole = ranks.count == 1 or not self._shards_batches
        if not whole and (self.batch_size or len(self.train)) < 2 * ranks.count:
            raise KernwerkError(f"On {ranks.count} ranks, batch_size must be at least {2 * ranks.count}.")
        if name not in self._readers:
            self._readers[name] = samples._reader(self.trainer.strategy.root_device if self.trainer else CPU)
        return partial(self._readers[name].read, ranks=ranks, whole=whole)

    def _loss(self) -> Loss:
        loss = getattr(self.trainer and self.trainer.lightning_module, "loss", None)
        return loss if isinstance(loss, Loss) else Loss()

    def _position(self) -> tuple[int, int]:
        """The epoch, and how many of its batches are done."""
        if self.trainer is None or self.trainer.state.finished:
            return 0, 0
        epoch = 0 if getattr(self.trainer, "overfit_batches", 0) else self.trainer.current_epoch
        return epoch, self.trainer.fit_loop.batch_idx + 1


class BatchPlan:
    """Which samples make up each batch. Seed and epoch alone decide, so all ranks and resumed runs agree.

    With no `seed`, the samples stay in order and are not augmented. With one, they are shuffled, unless the
    sampler of the user's DataLoader sets the order. With no `batch_size`, they form one batch.
    """

    def __init__(self, samples: Samples, batch_size: int | None, loss: Loss, seed: int | None) -> None:
        self.samples, self._indices, self._seed = samples, samples._indices, seed
        self._shuffles = seed is not None and batch_size is not None
        self._sampler = None if seed is None else samples._sampler
        if self._sampler is None:
            self._spans = _cut_into_batches(len(samples), batch_size or len(samples), loss)
            return
        size, length = self._sampler.batch_size, self._sampler.length(self._indices)
        if size < loss.min_batch_size:
            raise KernwerkError(
                f"The DataLoader has batch_size={size}, but the loss needs at least {loss.min_batch_size} "
                "rows. Raise it."
            )
        if self._sampler.makes_batches:  # Only their number is known before they are drawn.
            self._spans = [slice(0)] * length
        elif self._sampler.drop_last and length > size:
            self._spans = _cut_into_batches(length - length % size, size, loss)
        else:
            self._spans = _cut_into_batches(length, size, loss)

    def __len__(self) -> int:
        return len(self._spans)

    def epoch(self, number: int, done: int = 0, augment: bool = True) -> Epoch:
        """An epoch's batches, after those that are done."""
        indices, spans = self._indices, self._spans
        if self._seed is None:
            return Epoch(indices, spans[done:], in_order=True)
        if self._sampler is not None and self._sampler.makes_batches:
            batches = self._sampler.batches(self._seed, number)
            indices = np.concatenate(batches)
            spans = [slice(*ends) for ends in pairwise(accumulate(map(len, batches), initial=0))]
        elif self._sampler is not None:
            indices = self._sampler.order(indices, self._seed, number)
        elif self._shuffles:
            indices = indices[np.random.default_rng([self._seed, number]).permutation(len(indices))]
        in_order = indices is self._indices
        if not augment:
            return Epoch(indices, spans[done:], in_order)
        return Epoch(indices, spans[done:], in_order, self._seed, number)


def _cut_into_batches(n_samples: int, size: int, loss: Loss) -> list[slice]:
    # A batch statistic is mostly noise on few samples, so a last batch under half the size is merged.
    smallest = max(loss.min_batch_size, size // 2 if loss.spans_batch else 1)
    starts = list(range(0, n_samples, size))
    if len(starts) > 1 and n_samples - starts[-1] < smallest:
        starts.pop()
    return [slice(*ends) for ends in pairwise([*starts, n_samples])]


class _Loader:
    """What Lightning iterates over: the plan's batches, from the Trainer's position on."""

    def __init__(
        self,
        plan: BatchPlan,
        read: Callable[[Epoch], Iterator[Split]],
        position: Callable[[], tuple[int, int]],
    ) -> None:
        self.plan, self.read, self._position = plan, read, position
        self.dataset = plan.samples  # `Tuner.scale_batch_size` stops at its length.

    def __len__(self) -> int:
        return len(self.plan)

    def __iter__(self) -> Iterator[tuple[Tensor, ...]]:
        # A generator, since Lightning makes the iterator before it has restored its position.
        yield from map(_split_to_batch, self.read(self.plan.epoch(*self._position())))

    # These two tell Lightning that the loader can resume. Its position is the Trainer's, so it stores none.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        return None


def whole_epoch(loader: Any) -> Iterator[Any]:
    """The batches of any loader, from the first. Those of this data module come without augmentation."""
    if isinstance(loader, _Loader):
        return map(_split_to_batch, loader.read(loader.plan.epoch(0, augment=False)))
    return iter(loader)


def _split_to_batch(samples: Split) -> tuple[Tensor, ...]:
    """The form in which Lightning's hooks and the user's callbacks see a batch."""
    if samples.groups is None:
        return samples.inputs, samples.targets
    return samples.inputs, samples.targets, samples.groups


def ranks_of(trainer: Trainer | None) -> Ranks:
    return Ranks.current() if trainer is not None and trainer.world_size > 1 else Ranks()
