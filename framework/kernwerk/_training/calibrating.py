"""Chooses the samples on which a classifier's probabilities and prediction sets are calibrated."""

from dataclasses import asdict
from typing import Any

from kernwerk._distributed.ranks import Ranks
from kernwerk._prediction.adaptation import intervals_entry
from kernwerk._prediction.calibration import Calibration
from kernwerk._prediction.intervals import set_calibration
from kernwerk._prediction.predictor import Predictor
from kernwerk._training.evaluation import scores_of
from kernwerk._training.preparation import PreparedData
from kernwerk._training.refitting import HeldOutScores

# A rule of thumb: with this many samples a parameter, a model hardly overfits its training set.
_SAMPLES_PER_PARAMETER = 20


def calibration_for(
    predictor: Predictor, data: PreparedData, held_out: HeldOutScores | None, ranks: Ranks
) -> dict[str, Any]:
    size = sum(tensor.numel() for tensor in predictor.model.state_dict().values())
    small = size * _SAMPLES_PER_PARAMETER <= len(data.splits["train"]) and data.dependence is None
    names = ["train"] * small + ["validation", "source", "train"]
    name = next(name for name in names if name in data.splits)
    name, split = (name, data.splits[name]) if held_out is None else ("blocks", held_out.rows)
    scores = scores_of(predictor, split, ranks) if held_out is None else held_out.scores
    trusted = name != "train" or small
    # A shift can change a label, and test samples must not affect the metrics measured on them.
    # Nor do a few blocks show the classes' shares.
    allow_shift = trusted and name != "source" and data.dependence is None
    calibration = Calibration.of(scores, split.targets, allow_shift)
    sets = set_calibration(calibration.logits(scores).softmax(1), split.targets.cpu())
    return {
        "calibration": {**asdict(calibration), "rows": name, "trusted": trusted},
        "intervals": intervals_entry(sets, name),
    }
