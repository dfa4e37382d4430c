"""Runs a comparison's fits on all ranks, and keeps their predictions so that a cut-off run can go on."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from kernwerk import (
    Data,
    Dataset,
    KernwerkError,
    KernwerkWarning,
    Predictor,
    Run,
    Split,
    fit_many,
    load,
    read_tensors,
)
from kernwerk_plugins.datasets import TableRows
from kernwerk_plugins.shift._plan import Fold, FoldPlan, Method, sample
from kernwerk_plugins.shift._rows import Rows, SampleRows, final_rows, predict, select
from kernwerk_plugins.shift._statistics import random_effects_mean
from kernwerk_plugins.shift._weighting import drop_elapsed_time, kernel_mean_matching

#: The files of finished fits, in the run folder. They go when the comparison finishes.
STORED_FITS = ".fits/*.pt"
# Their names begin so. An unfinished comparison has no config, and nothing else tells its release.
_SINCE_FORMAT_4 = "format4-"
# Each rank makes so many fits before all are stored. Fewer would leave ranks waiting for each other.
_FITS_PER_ROUND = 6
# Each rank may stack so many fits. More would gain little, and an interruption would lose them all.
_FITS_PER_STACK = 8 * _FITS_PER_ROUND
# Encoded folds are kept for the next methods: so many, and more if they fit into so many bytes.
_ENCODED_FOLDS, _ENCODED_BYTES = 4, 2**27
# So many training rows give a fit's mean residual to within 3% of the residuals' deviation.
_CENTRING_ROWS = 2000
# The warnings that a method has not been tried as its name says.
_IDLE_PENALTY = ".*(had no penalty|full weight)"


class FitJob(NamedTuple):
    method: Method
    setting: str
    fold: Fold
    seed: int


class FitResult(NamedTuple):
    #: For the fold's test rows, and then its spare ones.
    predictions: np.ndarray
    kept_warm_start: bool
    #: (outputs,): what centres the predictions among the training groups. For classes it is 0.
    centring: np.ndarray


def began_before_format_4(run: Run) -> bool:
    files = run.folder.glob(STORED_FITS) if run.resume else ()
    return run.ranks.first(any(not file.name.startswith(_SINCE_FORMAT_4) for file in files))


class FitPool:
    """A fit is known by its rows and its config, so it is made once. A failed one gives its message."""

    def __init__(
        self,
        rows: Rows,
        plan: FoldPlan,
        run: Run,
        trainer: dict[str, Any],
        max_rows: int,
        is_format_3: bool,
    ) -> None:
        self._rows, self._groups = replace(rows, groups=torch.from_numpy(plan.groups)), plan.groups
        self._run, self._trainer, self._max_rows = run, trainer, max_rows
        self._encoded: dict[tuple[Fold, bool], Data] = {}
        self._table, self._is_format_3 = _fingerprint(rows, plan, run, is_format_3), is_format_3
        self._results: dict[str, FitResult | str] = run.ranks.on_first(self._load_stored)
        self._used: set[str] = set()

    @property
    def fits(self) -> int:
        """Those of an earlier attempt count too."""
        return len(self._used)

    def has_begun(self, method: Method, folds: Sequence[Fold]) -> bool:
        """Whether an earlier attempt has fitted this method on one of these folds."""
        jobs = (FitJob(method, setting, fold, self._run.seed) for setting in method.solvers for fold in folds)
        return any(self._key(job) in self._results for job in jobs)

    def check(self, job: FitJob) -> None:
        """Take one step of this fit, so that a mistake shows now and not after all the other fits."""
        with warnings.catch_warnings(action="ignore", category=KernwerkWarning):
            (result,) = self._fit_and_predict([job], max_steps=1)
        if isinstance(result, str):
            raise KernwerkError(result)

    def results(self, jobs: Sequence[FitJob], stage: str) -> list[FitResult | str]:
        """Each job's result. The fits that are new are divided among the ranks, and stored round by round."""
        ranks, keys = self._run.ranks, [*map(self._key, jobs)]
        wanted = [
            (key, job) for key, job in dict(zip(keys, jobs, strict=True)).items() if key not in self._results
        ]
        self._used.update(keys)
        own = [job for _, job in wanted[ranks.index :: ranks.count]]
        stacks = (own[start : start + _FITS_PER_STACK] for start in range(0, len(own), _FITS_PER_STACK))
        results, size = chain.from_iterable(map(self._fit_and_predict, stacks)), _FITS_PER_ROUND * ranks.count
        for start in range(0, len(wanted), size):
            made = {}
            for place in range(start + ranks.index, min(start + size, len(wanted)), ranks.count):
                key, job = wanted[place]
                self._run.progress(
                    self.fits - len(wanted) + place, self.fits + 1, f"{stage} {job.method.name}"
                )
                # Warnings such as an unseen category are expected when a group is held out.
                with warnings.catch_warnings(action="ignore", category=KernwerkWarning):
                    warnings.filterwarnings("default", _IDLE_PENALTY, KernwerkWarning)
                    made[key] = next(results)
            found = {key: result for share in ranks.collect(made) for key, result in share.items()}
            self._results |= found
            if ranks.index == 0:
                self._store(found)
        return [_centre_if_asked(job, self._results[key]) for job, key in zip(jobs, keys, strict=True)]

    def refit(self, parts: Sequence[tuple[Method, str]], weights: np.ndarray | None) -> list[Predictor]:
        """Each method with its setting on all rows, including those of a table's test file."""
        ranks, rows = self._run.ranks, self._rows
        if isinstance(rows, TableRows):
            rows = replace(rows, weights=None if weights is None else torch.from_numpy(weights))
        data, own = rows.data(torch.from_numpy(final_rows(rows))), {}
        places = range(ranks.index, len(parts), ranks.count)
        self._run.progress(self.fits, self.fits + 1, "refitting")
        with ranks.failing_together():
            for is_baseline in (False, True):
                chosen = [place for place in places if (parts[place][0].role == "baseline") == is_baseline]
                fits = ({"data": data, **_arguments(*parts[place], self._run.seed)} for place in chosen)
                with _without_advice() if is_baseline else nullcontext():
                    predictors = [*fit_many(fits, trainer=self._trainer, intervals=False)]
                for place, predictor in zip(chosen, predictors, strict=True):
                    if isinstance(predictor, KernwerkError):
                        raise predictor
                    if parts[place][0].is_centred:
                        self._centre(predictor)
                    own[place] = _to_bytes(predictor)
        self._used.update(f"refit of {method.name}" for method, _ in parts)
        found = {place: packed for share in ranks.collect(own) for place, packed in share.items()}
        return [_from_bytes(found[place]) for place in range(len(parts))]

    def delete_stored(self) -> None:
        for file in self._run.folder.glob(STORED_FITS):
            file.unlink()
        with suppress(OSError):  # There is none, or it holds a user's files.
            (self._run.folder / STORED_FITS).parent.rmdir()

    def _key(self, job: FitJob) -> str:
        method, trainer = job.method, {k: v for k, v in self._trainer.items() if k != "devices"}
        trainer |= {k: v for k, v in self._run.config["trainer"].items() if k == "accelerator"}  # As given.
        model = method.model
        if self._is_format_3 and isinstance(model, dict):  # It had no such setting, and kept the rows.
            model = {k: v for k, v in model.items() if (k, v) != ("centroids", False)}
        parts = model, method.loss_of(job.setting), method.solvers[job.setting], method.is_weighted, trainer
        text = json.dumps([self._table, *parts, job.seed, self._run.seed, self._max_rows], default=str)
        rows = (each.tobytes() for each in (job.fold.train, job.fold.test, job.fold.spare))
        return hashlib.sha256(b"|".join([text.encode(), *rows])).hexdigest()

    def _load_stored(self) -> dict[str, FitResult | str]:
        if not self._run.resume:
            self.delete_stored()
        found: dict[str, FitResult | str] = {}
        for file in self._run.folder.glob(STORED_FITS):
            with suppress(KernwerkError):  # It was cut off while it was written, so its fits are made again.
                found |= {
                    key: FitResult(values.numpy(), kept, centring.numpy())
                    for key, (values, kept, centring) in read_tensors(file).items()
                }
        return found

    def _store(self, found: dict[str, FitResult | str]) -> None:
        file = self._run.folder / STORED_FITS.replace("*", _SINCE_FORMAT_4 + next(iter(found))[:16])
        file.parent.mkdir(exist_ok=True)
        done = {
            key: (torch.tensor(each.predictions), each.kept_warm_start, torch.tensor(each.centring))
            for key, each in found.items()
            if not isinstance(each, str)
        }
        with file.open("wb") as stream:
            torch.save(done, stream)

    def _fit_and_predict(self, jobs: Sequence[FitJob], **limits: int) -> Iterator[FitResult | str]:
        fits = (
            {"data": _FoldData(self._data, job), **_arguments(job.method, job.setting, job.seed)}
            for job in jobs
        )
        for job, found in zip(
            jobs, fit_many(fits, trainer=self._trainer | limits, intervals=False), strict=True
        ):
            try:
                yield str(found) if isinstance(found, KernwerkError) else self._predict(found, job.fold)
            except KernwerkError as error:
                yield str(error)

    def _predict(self, predictor: Predictor, fold: Fold) -> FitResult:
        rows, test = self._rows, np.r_[fold.test, fold.spare]
        kept_warm_start = bool(predictor.solver_figures.get("kept_warm_start"))
        if predictor.shape.classification:
            no_centring = np.zeros(predictor.shape.n_outputs)
            return FitResult(predict(predictor.probabilities, rows, test), kept_warm_start, no_centring)
        known = sample(fold.train, _CENTRING_ROWS, self._run.seed)
        scores, fitted = np.split(predict(predictor.scores, rows, np.r_[test, known]), [len(test)])
        return FitResult(scores, kept_warm_start, self._centring(known, fitted))

    def _centring(self, numbers: np.ndarray, scores: np.ndarray) -> np.ndarray:
        return random_effects_mean(self._rows.values.numpy()[numbers] - scores, self._groups[numbers])

    def _centre(self, predictor: Predictor) -> None:
        numbers = sample(np.arange(len(self._groups)), _CENTRING_ROWS, self._run.seed)
        rows = select(self._rows, numbers)
        scores = predictor.scores(rows)
        predictor.set_target_mean((scores.mean(0) + self._centring(numbers, scores)).tolist(), rows)

    def _data(self, job: FitJob) -> Data:
        if isinstance(self._rows, SampleRows):  # They need no encoding, so none is worth keeping.
            return self._encode_fold(job.fold, is_weighted=False)
        key, kept = (job.fold, job.method.is_weighted), self._encoded
        kept[key] = kept.pop(key) if key in kept else self._encode_fold(*key)
        sizes = [cast(Split, data.train).inputs.nbytes for data in kept.values()]
        if len(kept) > _ENCODED_FOLDS and sum(sizes) > _ENCODED_BYTES:
            del kept[next(iter(kept))]
        return kept[key]

    def _encode_fold(self, fold: Fold, is_weighted: bool) -> Data:
        data = self._rows.data(torch.from_numpy(sample(fold.train, self._max_rows, self._run.seed)))
        if not is_weighted:
            return data
        assert data.encoding is not None
        assert isinstance(data.train, Split)
        new = data.encoding.apply(select(self._rows, fold.test), warn=False)
        samples = (drop_elapsed_time(each, data.encoding) for each in (data.train.inputs, new))
        weights = torch.from_numpy(kernel_mean_matching(*samples))
        return replace(data, train=replace(data.train, weights=weights))


class _FoldData(Dataset):
    """Encodes the fold inside its fit, so that a failure is that fit's alone."""

    def __init__(self, encode: Callable[[FitJob], Data], job: FitJob) -> None:
        self._encode, self._job = encode, job

    def load(self, seed: int) -> Data:
        return self._encode(self._job)


def _arguments(method: Method, setting: str, seed: int) -> dict[str, Any]:
    return {
        "model": method.model,
        "loss": method.loss_of(setting),
        "solver": method.solvers[setting],
        "seed": seed,
    }


@contextmanager
def _without_advice() -> Iterator[None]:
    """Cut Kernwerk's warnings to their first sentence. The rest names settings, and a baseline has none."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    for each in caught:
        text = str(each.message)
        if issubclass(each.category, KernwerkWarning) and ". " in text:
            text = f"{text.partition('. ')[0]}."
        warnings.warn_explicit(text, each.category, each.filename, each.lineno)


def _centre_if_asked(job: FitJob, found: FitResult | str) -> FitResult | str:
    if isinstance(found, str) or not job.method.is_centred:
        return found
    return found._replace(predictions=found.predictions + found.centring)


def _to_bytes(predictor: Predictor) -> bytes:
    """As a checkpoint, for the other ranks. A user's module need not allow pickling."""
    with TemporaryDirectory() as folder:
        predictor.save(file := Path(folder, "model.ckpt"))
        return file.read_bytes()


def _from_bytes(packed: bytes) -> Predictor:
    with TemporaryDirectory() as folder:
        (file := Path(folder, "model.ckpt")).write_bytes(packed)
        return load(file, trust=True)  # Its config is this run's own.


def _fingerprint(rows: Rows, plan: FoldPlan, run: Run, is_format_3: bool) -> str:
    import pandas as pd

    if isinstance(rows, SampleRows):  # Only its settings tell how the samples are read and augmented.
        data = {key: value for key, value in run.config["data"].items() if not key.endswith("workers")}
        return json.dumps([rows.fingerprint(), data], default=str)
    later = () if is_format_3 else (rows.cv, rows.fix_typos)
    settings = (list(rows.frame), rows.outputs, rows.categorical, rows.missing, *later)
    digest = hashlib.sha256(repr(settings).encode())
    for part in (
        pd.util.hash_pandas_object(rows.frame, index=False).to_numpy(),
        rows.values.numpy(),
        plan.groups,
    ):
        digest.update(part.tobytes())
    return digest.hexdigest()
