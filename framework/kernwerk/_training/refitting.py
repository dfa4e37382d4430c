"""The further fits that dependent rows need: without some blocks, and for further rows of known ones."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from kernwerk._data.dataset import Data
from kernwerk._data.dependence import Dependence
from kernwerk._distributed.ranks import Ranks
from kernwerk._errors import KernwerkError
from kernwerk._interfaces.data import Split
from kernwerk._interfaces.solver import Solver, check_held_out_residuals
from kernwerk._prediction.known import KnownRows, name_hashes
from kernwerk._prediction.predictor import Predictor
from kernwerk._training.preparation import PreparedData

# So many validation blocks, with so many rows, give the error and the intervals well enough.
_ENOUGH_BLOCKS, _ENOUGH_ROWS = 30, 100
# The folds of a solver that is done in one step, and of any other.
_QUICK_FOLDS, _FOLDS = 5, 3
# A longer run is not repeated for each fold.
_MAX_STEPS = 5000

_log = logging.getLogger("kernwerk")


class HeldOutScores(NamedTuple):
    """Rows in their own units, and their (n, outputs) scores from fits without their blocks."""

    rows: Split
    scores: Tensor


class KnownFit(NamedTuple):
    """The model for further rows of the training blocks, and the random rows that were kept to test it."""

    predictor: Predictor
    test: Split | None
    #: The checkpoint's entry, or None if nothing would send a row to this model.
    entry: dict[str, Any] | None


@dataclass(frozen=True)
class Refitter:
    """For data in memory that has blocks."""

    data: PreparedData
    #: Fits fresh copies of the run's components to the data, with or without calibrating intervals.
    fit: Callable[[Data, bool], Predictor]
    seed: int
    ranks: Ranks

    @property
    def dependence(self) -> Dependence:
        assert self.data.dependence is not None
        return self.data.dependence

    def across_blocks(self, predictor: Predictor, solver: Solver, steps: int) -> HeldOutScores | None:
        """From the solver's own folds, or else from further fits. None leaves it to the validation rows."""
        if solver.holds_out_blocks:
            found = solver.held_out_residuals()
            if own := self.ranks.on_first(
                lambda: self._of_solver(predictor, solver, found) if found else None
            ):
                return own
        validation = self.data.splits.get("validation")
        if validation is not None:
            if validation.blocks is None:  # They are the user's own.
                return None
            is_enough = len(validation.blocks.unique()) >= _ENOUGH_BLOCKS and len(validation) >= _ENOUGH_ROWS
            if is_enough or steps > _MAX_STEPS:
                return None
        rows = self._joined("train", "validation")
        assert rows.blocks is not None
        folds = rows.folds(_QUICK_FOLDS if steps == 1 else _FOLDS)
        scores = torch.empty(len(rows), self.data.shape.n_outputs, dtype=torch.float64)
        if steps > 1:
            _log.info(
                "Fitting %d more times, each without some blocks, to measure the error.", folds.max() + 1
            )
        for is_held in (folds == fold for fold in folds.unique()):
            blocks = replace(self.dependence, blocks=rows.blocks[~is_held])
            try:
                predictor = self.fit(self._data(rows[~is_held], None, blocks), False)
            except KernwerkError:  # The other blocks are too few, or lack an output.
                return None
            scores[is_held] = torch.from_numpy(predictor._scores(rows.inputs[is_held]))
        return HeldOutScores(rows, scores)

    def _of_solver(self, predictor: Predictor, solver: Solver, found: tuple[Tensor, Tensor]) -> HeldOutScores:
        check_held_out_residuals(solver, found, solver.problem.train)
        rows = cast(Split, self.data.splits["train"])[found[0].cpu()]
        targets = self.data.standardised_targets(rows.targets).double()
        return HeldOutScores(rows, self.data.targets.undo(targets - found[1].cpu() + predictor._offset.value))

    def for_known_rows(self, is_linear: bool, steps: int) -> KnownFit | None:
        """Fit as for independent rows, on all blocks. A linear model stays one, so its fit is only tested."""
        rows, source = self._joined("train", "validation", "source"), self.data.splits.get("source")
        assert rows.blocks is not None
        share = 0 if source is None or source.blocks is None else len(source) / len(rows)
        train, test = _with_random_test(rows, share, self.seed)
        assert train.blocks is not None
        recogniser, names = None, None if is_linear else cast(Data, self.data.given).group_names
        if rows.inputs.ndim == 2 and not is_linear:
            blocks = replace(self.dependence, blocks=train.blocks)
            recogniser = self.ranks.on_first(partial(KnownRows.of, train.inputs, blocks))
        is_used = recogniser is not None or names is not None
        if not (is_used or (is_linear and test is not None)):
            return None
        if steps > 1:
            _log.info("Fitting once more on a random split, for further rows of the same blocks.")
        predictor = self.fit(self._data(replace(train, blocks=None), test, "rows"), True)
        entry = {
            "member": predictor._checkpoint,
            "recogniser": recogniser and dict(recogniser.state_dict()),
            "column": names and names[0],
            "names": names and name_hashes(names[1], len(names[1])),
        }
        return KnownFit(predictor, test, entry if is_used else None)

    def _data(self, train: Split, source: Split | None, cv: str | Dependence) -> Data:
        given = cast(Data, self.data.given)
        return replace(given, train=train, source=source, target=None, validation=None, cv=cv)

    def _joined(self, *names: str) -> Split:
        """Those of these splits that are made of blocks, as one, in the order of the blocks."""
        parts = [vars(split) for name, split in self.data.splits.items() if name in names]
        parts = [part for part in parts if part["blocks"] is not None]
        rows = Split(
            **{k: torch.cat([part[k] for part in parts]) for k, v in parts[0].items() if v is not None}
        )
        assert rows.blocks is not None
        return rows[rows.blocks.argsort(stable=True)]


def _with_random_test(rows: Split, share: float, seed: int) -> tuple[Split, Split | None]:
    """Every block keeps a row in training, or its test rows would not be known."""
    assert rows.blocks is not None
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    order = order[rows.blocks[order].argsort(stable=True)]
    may_leave = order[1:][rows.blocks[order].diff() == 0]
    chosen = torch.randperm(len(may_leave), generator=torch.Generator().manual_seed(seed))
    is_test = torch.zeros(len(rows), dtype=torch.bool)
    is_test[may_leave[chosen[: round(share * len(rows))]]] = True
    return rows[~is_test], rows[is_test] if is_test.any() else None
