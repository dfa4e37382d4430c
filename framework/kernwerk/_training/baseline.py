"""What a simple rule would have predicted for the test rows: ridge regression, the mean or the majority."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from kernwerk._data.lazy import Samples
from kernwerk._interfaces.data import Shape, Split
from kernwerk._interfaces.solver import Problem
from kernwerk._registry.components import build
from kernwerk._training.preparation import PreparedData
from kernwerk.utils import permutation
from kernwerk_conf import RIDGE

# Rows × inputs × the lesser of the two, over all fits: a few seconds at most. Longer tables are sampled.
_MAX_WORK = 1e10
# More rows hardly change a linear fit, and a smaller sample of them would be an unfair baseline.
_MAX_ROWS, _MIN_SAMPLE = 200_000, 1000


@dataclass(frozen=True)
class Baseline:
    #: "ridge", "mean" or "majority".
    name: str
    description: str
    #: For each test split, (n, outputs) scores in the targets' units.
    scores: dict[str, Tensor]


def baseline_for(data: PreparedData, tests: Mapping[str, Samples], seed: int) -> Baseline:
    """It is fitted to the model's own training rows. Every rank computes the same."""
    train = data.splits["train"]
    if data.shape.classification:
        name, what = "majority", "the commonest class of the training rows"
        constant = train.targets.cpu().bincount(minlength=data.shape.n_outputs).double()
    else:
        name, what = "mean", "the mean of the training rows"
        constant = train.targets.cpu().double().nanmean(0)
        in_memory = {key: split for key, split in tests.items() if isinstance(split, Split)}
        is_table = len(data.shape.inputs) == 1 and len(in_memory) == len(tests) > 0
        ridge = _fit_ridge(data, train, in_memory, seed) if is_table and isinstance(train, Split) else None
        if ridge is not None:
            return ridge
    return Baseline(name, what, {key: constant.expand(len(split), -1) for key, split in tests.items()})


@torch.no_grad()
def _fit_ridge(data: PreparedData, train: Split, tests: Mapping[str, Split], seed: int) -> Baseline | None:
    """None if it would take long."""
    width, outputs = data.shape.n_features, torch.arange(data.shape.n_outputs)
    fits = outputs.split(1) if train.targets.isnan().any() else (outputs,)  # Each on the rows that it has.
    per_input = _MAX_WORK / len(fits) / width
    rows = min(len(train), _MAX_ROWS, int(max(per_input / width, per_input**0.5)))
    if rows < min(len(train), _MIN_SAMPLE):
        return None
    order = permutation(len(train), seed)
    models = []
    for own in fits:
        chosen = order[~train.targets[:, own].isnan().any(1).cpu()[order]][:rows]
        x = data.inputs.apply(train.inputs[chosen].cpu(), torch.float64)
        sample = Split(x, data.targets.apply(train.targets[chosen].cpu(), torch.float64)[:, own])
        factory, loss, solver = (build(kind, config) for kind, config in RIDGE.items())
        models.append(factory(Shape((width,), tuple(own.tolist()))).double())
        solver.start(Problem(models[-1], loss, sample, seed))
        solver.step(sample)

    def scores(split: Split) -> Tensor:
        x = data.inputs.apply(split.inputs.cpu(), torch.float64)
        return data.targets.undo(torch.cat([model(x) for model in models], 1))

    which = "the same" if rows == len(train) else f"{rows:,} of the"
    what = f"ridge regression on {which} training rows"
    return Baseline("ridge", what, {name: scores(split) for name, split in tests.items()})
