"""Takes the loaders and batch hooks out of a user's LightningDataModule, without importing Lightning."""

import platform
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from kernwerk._data.errors import wrap_user_error
from kernwerk._data.reading import Transfer
from kernwerk._data.seeding import reseed
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_LOADERS = {"train": "train_dataloader", "validation": "val_dataloader", "target": "test_dataloader"}


def is_data_module(source: Any) -> bool:
    """Check by duck typing, since `lightning` and `pytorch_lightning` each define the class."""
    return all(hasattr(source, name) for name in ("prepare_data", "setup", *_LOADERS.values(), *_BATCH_HOOKS))


def is_first_on_node(ranks: Ranks) -> bool:
    nodes = ranks.collect(platform.node())
    return nodes.index(nodes[ranks.index]) == ranks.index


class _TrainerStub:
    """Stands in for the data module's `self.trainer`, as data is read while no Trainer exists.

    It reports a single process, since a loader's batches are global batches, which Kernwerk shards.
    """

    world_size = num_devices = num_nodes = 1
    global_rank = local_rank = 0
    training = validating = testing = predicting = sanity_checking = False
    current_epoch = 0

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"Kernwerk gives a data module no trainer.{name}. Pass it the value instead.")


class DataModuleAdapter:
    """Calls a data module's hooks in the order in which a Trainer would."""

    def __init__(self, module: Any) -> None:
        self._module, self._trainer = module, _TrainerStub()
        self._stages: list[str] = []

    def loaders(self, ranks: Ranks, seed: int) -> Iterator[tuple[str, DataLoader[Any], Transfer | None]]:
        """Each split's name, loader and batch hooks. Call it inside `seeded`."""
        if not self._defines("train_dataloader"):
            raise KernwerkError(f"{type(self._module).__name__} has no train_dataloader. Define one.")
        self._prepare_data(ranks)
        for name, method in _LOADERS.items():
            if not self._defines(method):
                continue
            stage = "test" if name == "target" else "fit"
            if stage not in self._stages:
                # So that a random_split is the same on every rank, in both stages and in a resumed run.
                reseed(seed)
                self._call("setup", stage=stage)
                self._stages.append(stage)
            loader = self._call(method)
            if isinstance(loader, list | tuple) and len(loader) <= 1:
                loader = loader[0] if loader else None
            if isinstance(loader, DataLoader):
                yield name, loader, partial(self._transfer, name) if self.has_batch_hooks else None
            elif loader is not None or name == "train":
                raise KernwerkError(
                    f"{type(self._module).__name__}.{method} gave a {type(loader).__name__}. Return one "
                    "DataLoader; a ConcatDataset joins several data sets."
                )

    @property
    def has_batch_hooks(self) -> bool:
        return any(map(self._defines, _BATCH_HOOKS))

    def teardown(self) -> None:
        while self._stages:
            self._call("teardown", stage=self._stages.pop(0))

    def _prepare_data(self, ranks: Ranks) -> None:
        per_node = getattr(self._module, "prepare_data_per_node", True)
        prepares = is_first_on_node(ranks) if per_node else ranks.index == 0
        with ranks.failing_together():
            if prepares:
                self._call("prepare_data")

    def _transfer(self, split: str, batch: Any, device: torch.device, epoch: int | None) -> Any:
        trainer = self._trainer
        trainer.training, trainer.testing = epoch is not None, split == "target"
        trainer.validating, trainer.current_epoch = not (trainer.training or trainer.testing), epoch or 0
        batch = self._call("on_before_batch_transfer", batch, 0)
        batch = self._call("transfer_batch_to_device", batch, device, 0)
        return self._call("on_after_batch_transfer", batch, 0)

    def _defines(self, name: str) -> bool:
        return not str(getattr(getattr(self._module, name), "__module__", "")).endswith(".core.hooks")

    def _call(self, name: str, *arguments: Any, **named: Any) -> Any:
        previous, self._module.trainer = getattr(self._module, "trainer", None), self._trainer
        try:
            return getattr(self._module, name)(*arguments, **named)
        except Exception as error:
            raise wrap_user_error(error, f"{type(self._module).__name__}.{name}") from error
        finally:
            self._module.trainer = previous
