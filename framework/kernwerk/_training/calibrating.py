"""Chooses the rows on which a classifier's probabilities are calibrated."""

from dataclasses import asdict
from typing import Any

from kernwerk._data.reading import SINGLE_PROCESS
from kernwerk._distributed.ranks import Ranks
from kernwerk._prediction.calibration import Calibration
from kernwerk._prediction.predictor import Predictor
from kernwerk._training.evaluation import scores_of
from kernwerk._training.preparation import Prepared

# A model this much smaller than its data fits the training rows hardly better than new ones.
_ROWS_A_PARAMETER = 20


def calibration_for(predictor: Predictor, data: Prepared, ranks: Ranks = SINGLE_PROCESS) -> dict[str, Any]:
    size = sum(tensor.numel() for tensor in predictor.model.state_dict().values())
    small = size * _ROWS_A_PARAMETER <= len(data.splits["train"])
    names = ["train"] * small + ["validation", "source", "train"]
    name = next(name for name in names if name in data.splits)
    trusted, rows = name != "train" or small, data.splits[name]
    # A shift can change a label, and source rows must have no part in the figures measured on them.
    scores, allow_shift = scores_of(predictor, rows, ranks), trusted and name != "source"
    return {**asdict(Calibration.of(scores, rows.targets, allow_shift)), "rows": name, "trusted": trusted}
