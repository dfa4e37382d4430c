"""Further fits: by folds, where a run has no good held-out rows, and for further rows of known blocks.

They have no callbacks or loggers, and a resumed run repeats them. There are none for data that is read on
demand, or for a module that cannot be copied.
"""

import logging
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from kernwerk._data.dataset import Data
from kernwerk._data.dependence import Dependence
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split, concatenate
from kernwerk._interfaces.solver import Solver, check_held_out_residuals
from kernwerk._prediction.known import LIKELY, SURE, KnownRows, name_hashes
from kernwerk._prediction.predictor import Predictor, attach_known, pipeline_of
from kernwerk._training.preparation import PreparedData, latest_rows
from kernwerk.utils import permutation, warn

# So many validation blocks, with so many rows, give the error and the intervals well enough.
_ENOUGH_BLOCKS, _ENOUGH_ROWS = 30, 100
# The folds of a solver that is done in one step, and of any other.
_QUICK_FOLDS, _FOLDS = 5, 3
# A longer run is not repeated for each fold.
_MAX_STEPS = 5000
# The share of the rows that tests the model for known ones.
_KNOWN_TEST_SHARE = 0.1

_log = logging.getLogger("kernwerk")


class HeldOutScores(NamedTuple):
    """Rows in their own units, and their (n, outputs) scores from fits without them or their blocks."""

    rows: Split
    scores: Tensor


class Test(NamedTuple):
    """Rows, and a predictor whose scores for them come from a fit without them."""

    predictor: Predictor
    rows: Split
    #: What the rows count as, as in `Router.by_name`.
    named: Tensor | None = None


class Fitted(NamedTuple):
    predictor: Predictor
    #: The final checkpoint.
    content: dict[str, Any]
    #: With dependent rows, the scores from cross-validation.
    held_out: HeldOutScores | None
    #: By the split's name: test rows that the model has trained on, and a fit without them. Such a fit may
    #: be made only when it is called for, and may fail.
    tests: dict[str, Callable[[], Test | None]]
    #: The model's outputs for training samples that are read on demand, to spare another pass over them.
    train_outputs: Tensor | None
    #: As in `TrainingResult`.
    settled: dict[str, Any]


class Extras(IntEnum):
    """How much a fit does after training. Each includes those before it."""

    NONE = 0
    #: Calibration, with further fits only if they take one step each.
    CALIBRATION = 1
    ALL = 2


@dataclass(frozen=True)
class Refitter:
    """For data in memory that has blocks, or of which the training holds out nothing."""

    data: PreparedData
    #: Fits fresh copies of the run's components to the data.
    fit: Callable[[Data, Extras], Fitted]
    seed: int
    ranks: Ranks

    @property
    def dependence(self) -> Dependence:
        assert self.data.dependence is not None
        return self.data.dependence

    def across_folds(
        self, predictor: Predictor, solver: Solver, steps: int, extras: Extras
    ) -> HeldOutScores | None:
        """From the solver's own folds, or else from further fits. None leaves it to the validation rows."""
        if solver.holds_out_blocks:
            found = solver_residuals(solver, solver.problem.train, self.ranks)
            if found is not None:
                rows = cast(Split, self.data.splits["train"])[found[0]]
                outputs = self.data.standardise_targets(rows.targets).double() - found[1]
                return HeldOutScores(rows, pipeline_of(predictor).outputs_to_scores(outputs))
        validation = self.data.splits.get("validation")
        is_long = steps > (_MAX_STEPS if extras == Extras.ALL else 1)
        if is_long and (validation is not None or self.data.dependence is None):
            return None
        if validation is not None:
            if validation.blocks is None:  # They are the user's own.
                return None
            if len(validation.blocks.unique()) >= _ENOUGH_BLOCKS and len(validation) >= _ENOUGH_ROWS:
                return None
        rows = cast(Split, self.data.splits["train"])
        if rows.blocks is not None:
            rows = self._join_splits("train", "validation")
        folds = rows.folds(_QUICK_FOLDS if steps == 1 else _FOLDS)
        scores = torch.empty(len(rows), self.data.shape.n_outputs, dtype=torch.float64)
        if steps > 1:
            _log.info("Fitting %d more times, each without some rows, to measure the error.", folds.max() + 1)
        for is_held in (folds == fold for fold in folds.unique()):
            blocks = "rows" if rows.blocks is None else replace(self.dependence, blocks=rows.blocks[~is_held])
            try:
                predictor = self.fit(self._data(rows[~is_held], None, blocks), Extras.NONE).predictor
            except KernwerkError:  # The other rows are too few, or lack an output.
                return None
            scores[is_held] = pipeline_of(predictor).scores(rows.inputs[is_held])
        return HeldOutScores(rows, scores)

    def before_latest_rows(self) -> Test | None:
        """A fit without the test rows of a series, and those rows."""
        try:
            found = self.fit(replace(self.data.given, source=None, target=None), Extras.CALIBRATION)
        except KernwerkError as error:
            warn(f"There is no test on the latest rows. {error}")
            return None
        return Test(found.predictor, cast(Split, latest_rows(self.data.given)))

    def add_model_for_known_rows(self, fitted: Fitted, is_linear: bool, steps: int) -> None:
        """Fit on all blocks at once. A linear model stays one, so its fit is only tested."""
        rows = self._join_splits("train", "validation", "source")
        blocks = replace(self.dependence, blocks=cast(Tensor, rows.blocks))
        given = self.data.given
        # A linear model with an input for each subject knows nothing of those that were held out.
        is_linear = is_linear and not (blocks.kind == "groups" and len(blocks.columns) > 1)
        is_tested = given.source is not None and given.source.blocks is not None
        drift = self.ranks.on_first(partial(blocks.within, rows, given._time_columns))
        recogniser, names = None, None if is_linear else given.group_names
        if rows.inputs.ndim == 2 and not is_linear:
            recogniser = self.ranks.on_first(partial(KnownRows.of, rows.inputs, blocks))
        is_used = recogniser is not None or names is not None
        if not (is_used or (is_linear and is_tested)):
            return
        if steps > 1:
            _log.info("Fitting once more, for further rows of known groups or periods.")

        if drift is None:
            train, test = _hold_out_within_blocks(rows, _KNOWN_TEST_SHARE if is_tested else 0, self.seed)
            known = self.fit(self._data(replace(train, blocks=None), test, "rows"), Extras.ALL)
        else:
            rows, test = replace(rows, blocks=None), None
            data = self._data(rows, None, drift)
            if is_tested:
                earlier, latest = drift.hold_out(rows, _KNOWN_TEST_SHARE, self.seed, last=True)
                test = replace(rows[latest], blocks=blocks.blocks[latest])
                data = self._data(
                    rows[earlier],
                    replace(test, blocks=drift.blocks[latest]),
                    replace(drift, blocks=drift.blocks[earlier]),
                )
            known = self.fit(replace(data, group_names=None), Extras.ALL)
        if test:
            fitted.tests["known"] = partial(_test_of_known_rows, fitted.predictor, known, test)
        if is_used:
            fitted.content["known"] = {
                "member": known.content,
                "recogniser": recogniser and dict(recogniser.state_dict()),
                "column": names and names[0],
                "names": names and name_hashes(names[1], len(names[1])),
            }
            attach_known(fitted.predictor, known.predictor, fitted.content["known"])

    def _data(self, train: Split, source: Split | None, cv: str | Dependence) -> Data:
        return replace(self.data.given, train=train, source=source, target=None, validation=None, cv=cv)

    def _join_splits(self, *names: str) -> Split:
        """Those of these splits that are made of blocks, as one, in the order of the blocks."""
        splits = (cast(Split, split) for name, split in self.data.splits.items() if name in names)
        rows = concatenate([split for split in splits if split.blocks is not None])
        return rows[cast(Tensor, rows.blocks).argsort(stable=True)]


def solver_residuals(solver: Solver, train: Split, ranks: Ranks) -> tuple[Tensor, Tensor] | None:
    """Rank 0's `Solver.held_out_residuals`, checked and on the CPU. Every rank takes part in finding them."""
    found = solver.held_out_residuals()

    def check() -> tuple[Tensor, Tensor] | None:
        if found is None:
            return None
        check_held_out_residuals(solver, found, train)
        return found[0].cpu(), found[1].cpu()

    return ranks.on_first(check)


def _test_of_known_rows(whole: Predictor, known: Fitted, rows: Split) -> Test | None:
    """Each row gets the narrow or the wide interval, as it would from `predict_interval`."""
    found = known.tests["source"]() if "source" in known.tests else Test(known.predictor, rows)
    if found is None or whole.known is None:
        return found and Test(found.predictor, rows)
    routed, router = copy(whole), pipeline_of(whole).router
    routed.known = found.predictor
    levels = router.levels(rows.inputs) if router.names is None else torch.full((len(rows),), SURE)
    return Test(routed, rows, levels.clamp_min(LIKELY))  # The model for new rows has trained on them.


def _hold_out_within_blocks(rows: Split, share: float, seed: int) -> tuple[Split, Split | None]:
    """Every block keeps a row in training, or its test rows would not be known."""
    assert rows.blocks is not None
    order = permutation(len(rows), seed)
    order = order[rows.blocks[order].argsort(stable=True)]
    may_leave = order[1:][rows.blocks[order].diff() == 0]
    chosen = permutation(len(may_leave), seed)
    is_test = torch.zeros(len(rows), dtype=torch.bool)
    is_test[may_leave[chosen[: round(share * len(rows))]]] = True
    return rows[~is_test], rows[is_test] if is_test.any() else None
