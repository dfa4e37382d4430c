"""Fits and tests a LightningModule that has its own steps, under the Trainer of its own package.

`fit_and_test` has the steps. The callbacks here only watch, save and resume: the module, its batches and its
random numbers are those of a plain `Trainer.fit`.
"""

import math
import random
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Timer
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.data import IterableDataset

from kernwerk._data.dataset import defines, is_data_module
from kernwerk._data.lazy import Samples
from kernwerk._data.reading import CPU, seeded
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.task import Run
from kernwerk._storage.checkpoint import Checkpoint, read_checkpoint
from kernwerk._storage.folder import CHECKPOINT
from kernwerk._training.callbacks import PeriodicCheckpoint, Resume, keep_plain, loop_progress
from kernwerk._training.loop import (
    KeepSigterm,
    check_strategy,
    compiled,
    isolate_trainer,
    open_trainer,
    trainer_arguments,
)
from kernwerk._training.options import TrainerOptions
from kernwerk._training.preparation import PreparedData
from kernwerk.lightning import KernwerkDataModule
from kernwerk.lightning._packages import converted, either, package_of

# Between two epochs, a module holds the least that its checkpoint lacks, such as the counts of its metrics.
# An epoch that takes longer is also saved on its way.
_LONG_EPOCH_SECONDS = 600.0
# So many batches are kept to see what the steps do with them.
_BATCHES = 4


@dataclass(frozen=True)
class Outcome:
    steps: int
    #: By logged name, the steps and the values.
    curves: dict[str, tuple[list[float], list[float]]]
    #: What `test_step` has logged.
    tested: dict[str, float]
    #: A few training batches, or none of a stream.
    batches: list[Any]


def fit_and_test(
    module: Any,
    batches: Any,
    options: TrainerOptions,
    run: Run,
    metadata: dict[str, Any],
    resume_from: dict[str, Any] | None,
) -> Outcome:
    """`batches` is a data module, a loader, or None if the module has loaders. Checkpoints get `metadata`."""
    _check_checkpoint_keys(module, metadata)
    history, package = _History(), package_of(module)
    resume_from = resume_from and _state_to_resume(resume_from, options)
    saving, resume = _OwnCheckpoint(run, history, metadata), resume_from and _OwnResume(resume_from)
    builtin = [KeepSigterm(), *([resume] if resume else []), history, saving]
    datamodule, loader = (batches, None) if is_data_module(batches) else (None, batches)
    began_at = resume_from["training"]["position"] if resume_from else (0, 0)
    with isolate_trainer(run.ranks), resume.ckpt_path(module) if resume else nullcontext() as ckpt_path:
        if isinstance(datamodule, PreparedDataModule):  # The run has made that loader, not the user.
            warnings.filterwarnings("ignore", ".*but have no `validation_step`")
        warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
        arguments = _own_arguments(options, run, began_at[0])
        with (
            open_trainer(arguments, builtin, _OwnProgress(run.progress), package) as trainer,
            converted([datamodule], package),
        ):
            with compiled(module, "training_step", options.compile):
                trainer.fit(module, loader, datamodule=datamodule, ckpt_path=ckpt_path, weights_only=True)
            if history.position == (0, 0):
                raise KernwerkError(
                    "The trainer's settings or the data allowed no step of training. Check the loader, "
                    "max_epochs, max_steps and limit_train_batches."
                )
            if history.position != began_at:
                saving.save(trainer)  # Only now, since a callback may set the weights when training ends.
            steps = trainer.global_step  # A `BatchSizeFinder` resets it while testing.
            shown = _first_batches(trainer, module)  # Testing makes the Trainer forget their loader.
            return Outcome(steps, history.curves, _test(trainer, module, datamodule), shown)


def _own_arguments(options: TrainerOptions, run: Run, epochs_done: int) -> dict[str, Any]:
    keys = trainer_arguments(options, run)
    strategy = keys.get("strategy", "auto")
    if not check_strategy(strategy, run.ranks.count):
        # The variants of DDP also differ in how they start ranks, which are running already.
        variant = "ddp_find_unused_parameters_true" if strategy.endswith("true") else "ddp"
        strategy = "auto" if run.ranks.count == 1 else variant
    if 0 <= keys.get("max_epochs", -1) < epochs_done:  # Lightning would refuse a run that is simply done.
        keys["max_epochs"] = epochs_done
    return keys | {"strategy": strategy}


def _test(trainer: Trainer, module: Any, datamodule: Any) -> dict[str, float]:
    """Run `test_step`, if there is one. With Kernwerk's data, each name begins with that of its split."""
    if not defines(module, "test_step"):
        return {}
    found: dict[str, float] = {}
    if isinstance(datamodule, PreparedDataModule):
        for split in datamodule.tests:
            datamodule.tested = split
            (values,) = trainer.test(module, datamodule=datamodule, verbose=False) or [{}]
            found |= {f"{split}/{name}": value for name, value in values.items()}
    elif defines(module, "test_dataloader") or defines(datamodule, "test_dataloader"):
        for values in trainer.test(module, datamodule=datamodule, verbose=False):
            found |= values
    return found


class PreparedDataModule(KernwerkDataModule):
    """Kernwerk's data as standardised `(inputs, targets)`, with classes as indices."""

    #: The split that `test_dataloader` serves.
    tested: str

    def __init__(self, data: PreparedData, batch_size: int | None, seed: int) -> None:
        splits = {name: split._convert(partial(_for_step, data)) for name, split in data.splits.items()}
        super().__init__(
            splits.pop("train"), splits.pop("validation", None), batch_size=batch_size, seed=seed
        )
        self.tests: dict[str, Samples] = splits

    def test_dataloader(self) -> Any:
        return self._held_out_loader(self.tested, self.tests[self.tested], self.trainer.limit_test_batches)  # type: ignore[union-attr]


def _for_step(data: PreparedData, batch: Split) -> Split:
    ready = replace(data.standardise_batch(CPU, batch), groups=None)
    return replace(ready, targets=batch.targets) if data.shape.classification else ready


def _loaders(trainer: Trainer) -> list[Any]:
    return trainer.fit_loop._combined_loader.flattened  # type: ignore[union-attr]


def _first_batches(trainer: Trainer, module: Any) -> list[Any]:
    """A few training batches as a step gets them, on the CPU."""
    datasets = (getattr(each, "dataset", None) for each in _loaders(trainer))
    if any(isinstance(each, IterableDataset) for each in datasets):
        return []
    with seeded(0):
        drawn = map(trainer.precision_plugin.convert_input, islice(trainer.train_dataloader or (), _BATCHES))
        return [module._apply_batch_transfer_handler(module._on_before_batch_transfer(b), CPU) for b in drawn]


# Watching


class _History(Callback):
    """Keeps what the module logs, after each validation and each epoch, and how far training has come."""

    def __init__(self) -> None:
        self.curves: dict[str, tuple[list[float], list[float]]] = {}
        #: The epoch, and how many of its batches are done.
        self.position = (0, 0)
        self._seen: dict[str, Tensor] = {}

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._seen = dict(trainer.callback_metrics)  # Left by the trials of a `LearningRateFinder`.

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._record(trainer)  # At an epoch's end, the module's own hook would be yet to log.
        self.position = max(self.position, (trainer.current_epoch, 0))

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        is_last = trainer.is_last_batch or index + 1 == trainer.num_training_batches
        self.position = (trainer.current_epoch + 1, 0) if is_last else (trainer.current_epoch, index + 1)

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if not trainer.sanity_checking:
            self._record(trainer)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        self._record(trainer)

    def _record(self, trainer: Trainer) -> None:
        for name, value in trainer.callback_metrics.items():
            if value is not self._seen.get(name) and torch.as_tensor(value).numel() == 1:
                self._seen[name] = value  # Lightning keeps a value until it is logged again.
                steps, values = self.curves.setdefault(name, ([], []))
                if steps[-1:] == [trainer.global_step]:
                    del steps[-1], values[-1]
                steps.append(trainer.global_step)
                values.append(float(value))

    def state_dict(self) -> dict[str, Any]:
        return {"curves": self.curves, "position": self.position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)


class _Local(Callback):
    """A loader's workers may get a pickle of the data module with its Trainer, and need none of this."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _OwnProgress(_Local):
    def __init__(self, show: Callable[[int, int | None, str], None]) -> None:
        self._show = show

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # Batches, because each optimiser of a module counts as a step.
        done, total = (
            trainer.fit_loop.total_batch_idx + 1,
            trainer.num_training_batches * (trainer.max_epochs or -1),
        )
        if trainer.max_steps > 0:
            done, total = trainer.global_step, trainer.max_steps
        self._show(done, int(total) if 0 < total < math.inf else None, f"epoch {trainer.current_epoch + 1}")


# Saving and resuming


def _check_checkpoint_keys(module: Any, metadata: dict[str, Any]) -> None:
    added: dict[str, Any] = defaultdict(dict)
    with suppress(Exception):  # The hook may need what only training makes.
        module.on_save_checkpoint(added)
    for key in added.keys() & {*metadata, *Checkpoint.__annotations__, "training"}:
        raise KernwerkError(
            f"{type(module).__name__}.on_save_checkpoint stores {key!r}, as a run does. Rename that key."
        )


class _OwnCheckpoint(PeriodicCheckpoint, _Local):
    """Saves between epochs or between batches, with what each rank needs to go on from there.

    A limit on steps or time may cut an epoch short. Lightning then runs the hooks of an epoch's end, which a
    longer run would not run yet. So the last checkpoint also holds the state before them, as `cut`.
    """

    def __init__(self, run: Run, history: _History, metadata: dict[str, Any]) -> None:
        super().__init__(run.folder / CHECKPOINT, run.ranks)
        self._history, self._metadata, self._is_cut = history, metadata, False

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        super().on_train_start(trainer, module)
        self._began_at = self._history.position
        _hook(trainer, "advance", self._save_between_batches)
        _hook(trainer, "on_advance_end", self._save_before_last_validation)

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        self._is_long_from, self._epoch_random = (
            time.monotonic() + _LONG_EPOCH_SECONDS,
            _random_state(trainer),
        )
        super().on_train_epoch_start(trainer, module)

    def on_train_batch_start(self, *_: Any) -> None:
        return None  # By now, reading the batch has drawn random numbers.

    def _save_between_batches(self, trainer: Trainer) -> None:
        super().on_train_batch_start(trainer, None, None, self._history.position[1])

    def _save_before_last_validation(self, trainer: Trainer) -> None:
        """That is, before one that only the stop brings about."""
        loop = trainer.fit_loop
        if trainer.should_stop and trainer.enable_validation:
            index = loop.batch_idx if trainer.check_val_every_n_epoch else loop.total_batch_idx
            if (index + 1) % (trainer.val_check_batch or math.inf):
                self.on_train_epoch_end(trainer, None)

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        is_last = (
            trainer.should_stop and trainer.fit_loop._can_stop_early
        ) or 0 <= trainer.max_steps <= trainer.global_step
        if is_last and self._history.position[1] and not self._is_cut:
            self.save(trainer)
            self._is_cut = True

    def _is_due(self) -> bool:
        position = self._history.position
        is_suitable = position[1] == 0 or time.monotonic() >= self._is_long_from
        return super()._is_due() and is_suitable and position != self._began_at

    def on_save_checkpoint(self, trainer: Trainer, module: Any, checkpoint: dict[str, Any]) -> None:
        if not self._is_saving:  # The files of a `ModelCheckpoint` stay plain.
            return
        if any(each.isnan().any() for each in module.parameters() if not is_lazy(each)):
            raise KernwerkError(
                f"Training diverged to NaN by step {trainer.global_step}. Lower the learning rate."
            )
        timers = (each for each in trainer.callbacks if isinstance(each, either(Timer)))  # type: ignore[attr-defined]
        is_out_of_time = any((each.time_remaining() or 0) < 0 for each in timers)
        own = {"random": _random_state(trainer)}
        if self._history.position[1] and not self._is_cut:
            own |= {"epoch_random": self._epoch_random, **_unfinished_sums(trainer, module)}
        checkpoint |= self._metadata
        checkpoint["training"] = {
            "steps": trainer.global_step,
            "position": self._history.position,
            "solved": trainer.should_stop and not is_out_of_time,
            "ranks": self._ranks.collect(own),
        }

    def _content(self, checkpoint: dict[str, Any]) -> dict[str, Any]:
        """Only what loads without running code. The module's hook has had its turn by now."""
        content = keep_plain(checkpoint)
        if self._is_cut:
            content["training"]["cut"] = _sharing_tensors(read_checkpoint(self._file), content)
        return content


def _hook(trainer: Trainer, method: str, hook: Callable[[Trainer], None]) -> None:
    """Call it before a method of the epoch's loop. Lightning's own hooks come after a loader is read."""
    loop = trainer.fit_loop.epoch_loop
    vars(loop)[method] = partial(_call_both, hook, trainer, getattr(loop, method))


def _call_both(hook: Callable[[Trainer], None], trainer: Trainer, method: Any, fetcher: Any) -> None:
    hook(trainer)
    method(fetcher)


def _unfinished_sums(trainer: Trainer, module: Any) -> dict[str, Any]:
    """What the batches so far have added to the epoch's logged values, and to the next step's gradients."""
    logged = {
        key: {name: value.cpu() for name, value in metric.metric_state.items()}
        for key, metric in trainer.fit_loop.epoch_loop._results.items()
        if metric.is_tensor and metric.meta.on_epoch
    }
    is_open = trainer.fit_loop._should_accumulate() or not module.automatic_optimization
    gradients = {
        name: p.grad.cpu() for name, p in module.named_parameters() if is_open and p.grad is not None
    }
    return {"logged": logged, "gradients": gradients}


def _sharing_tensors(entry: Any, other: Any) -> Any:
    """The entry with the other's tensors where they are equal, so that a file holds those only once."""
    if isinstance(entry, dict) and isinstance(other, dict):
        entry.update({key: _sharing_tensors(entry[key], other[key]) for key in entry.keys() & other.keys()})
    elif isinstance(entry, list) and isinstance(other, list) and len(entry) == len(other):
        return [*map(_sharing_tensors, entry, other)]
    elif isinstance(entry, Tensor) and isinstance(other, Tensor) and not entry.is_sparse:
        return other if entry.dtype == other.dtype and entry.equal(other.cpu()) else entry
    return entry


def _generators(trainer: Trainer) -> list[torch.Generator]:
    """torch's own, and those that the training loaders were given."""
    loaders = _loaders(trainer)
    owners = *loaders, *(getattr(each, "sampler", None) for each in loaders)
    found = [torch.default_generator, *(getattr(each, "generator", None) for each in owners)]
    device = trainer.strategy.root_device
    found += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
    return [each for each in found if isinstance(each, torch.Generator)]


def _random_state(trainer: Trainer) -> dict[str, Any]:
    kind, keys, *rest = np.random.get_state()
    states = [each.get_state() for each in _generators(trainer)]
    return {"python": random.getstate(), "numpy": (kind, np.asarray(keys).tolist(), *rest), "torch": states}


def _set_random_state(trainer: Trainer, state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    for generator, stored in zip(_generators(trainer), state["torch"], strict=False):
        if stored.shape == generator.get_state().shape:  # Or it is another kind of device's.
            generator.set_state(stored)


def _state_to_resume(checkpoint: dict[str, Any], options: TrainerOptions) -> dict[str, Any]:
    """The state at which an epoch was cut short, if the limits now allow its further batches."""
    state, limits = checkpoint["training"], defaultdict(lambda: math.inf, options.keys)
    goes_on = state["steps"] < limits["max_steps"] and not 0 <= limits["max_epochs"] <= state["position"][0]
    return state.get("cut", checkpoint) if goes_on and not state["solved"] else checkpoint


class _OwnResume(Resume, _Local):
    """Begins the epoch as it began before. Inside one, it then reads past the batches that are done."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        super().__init__(checkpoint)
        self._state, self._has_begun = checkpoint["training"], False
        #: This rank's part of the state. Each entry is taken out once it is restored.
        self._own: dict[str, Any] = {}
        for key in {"optimizer_states", "lr_schedulers"} - checkpoint.keys():
            raise KernwerkError(f"This run cannot be resumed, since its checkpoint could not hold {key}.")

    def _fit_loop(self, module: Any) -> dict[str, Any]:
        stored, (epoch, done) = self._checkpoint["loops"]["fit_loop"], self._state["position"]
        batches = loop_progress(stored["epoch_loop.batch_progress"]["total"]["completed"], done)
        return {key: value for key, value in stored.items() if "val_loop" not in key} | {
            "epoch_progress": loop_progress(epoch, epoch),
            "epoch_loop.batch_progress": batches | {"is_last_batch": False},
        }

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop |= self._state["solved"]
        # A loop that does not know of the restart makes its loader's iterator anew, as in any later epoch.
        trainer.fit_loop.on_iteration_done()
        trainer.fit_loop.epoch_loop.on_iteration_done()
        trainer.fit_loop.epoch_loop.restarting = self._state["position"][1] > 0

    def on_train_epoch_start(self, trainer: Trainer, module: Any) -> None:
        if self._has_begun:
            return
        self._has_begun, ranks = True, self._state["ranks"]
        if trainer.global_rank < len(ranks):  # Or it is a further rank.
            self._own = dict(ranks[trainer.global_rank])
            _set_random_state(trainer, self._own.get("epoch_random") or self._own["random"])
        if self._state["position"][1]:
            _hook(trainer, "advance", self._catch_up)

    def _catch_up(self, trainer: Trainer) -> None:
        loop, module, stored = trainer.fit_loop, trainer.lightning_module, self._checkpoint
        (epoch, done), fetcher = self._state["position"], cast(Any, loop._data_fetcher)
        if not loop.epoch_loop.restarting:
            return
        loop.epoch_loop.on_iteration_done()
        if not all(hasattr(each, "load_state_dict") for each in _loaders(trainer)):
            fetcher.fetched -= done  # Lightning has counted them already.
            if epoch:  # It makes the first epoch's iterator before any hook.
                iter(fetcher)
            for _ in range(done):
                next(fetcher)
        # The hooks of the epoch's start have run once more, and may have changed any of these.
        module.on_load_checkpoint(stored)
        module.load_state_dict(stored.get("current_model_state", stored["state_dict"]), strict=False)
        trainer.strategy.load_optimizer_state_dict(stored)
        if self._own:
            _set_random_state(trainer, self._own["random"])
            for name, gradient in self._own.pop("gradients").items():
                module.get_parameter(name).grad = gradient.to(module.device)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        """Lightning makes the sum of a logged value only when it is first logged."""
        metrics, earlier = trainer.fit_loop.epoch_loop._results, self._own.get("logged", {})
        for key in earlier.keys() & metrics.keys():
            metric = metrics[key]
            is_extreme = metric.meta.is_max_reduction or metric.meta.is_min_reduction
            for name, value in earlier.pop(key).items():
                join = metric.meta.reduce_fx if is_extreme else torch.add
                setattr(metric, name, join(getattr(metric, name), value.to(metric.value.device)))

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.on_train_batch_end(trainer)
        self._own.clear()
