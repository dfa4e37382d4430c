from collections.abc import Sequence

from kernwerk import Result, Run, Task, fit
from kernwerk.report import Lines, Table
from kernwerk_robust.data import Spoiled
from kernwerk_robust.loss import Huber

# No standardised residual reaches the second delta, so that loss is the squared error.
DELTAS = {"huber": 0.1, "squared": 100.0}


class Breakdown(Task):
    """Measure how the error grows with the share of outliers, under Huber's loss and its control."""

    def __init__(self, shares: Sequence[float] = (0.0, 0.1, 0.2, 0.3), rows: int = 200) -> None:
        self.datasets = [Spoiled(rows, share) for share in shares]

    def run(self, run: Run) -> Result:
        errors: dict[str, list[float]] = {name: [] for name in DELTAS}
        for step, dataset in enumerate(self.datasets):
            run.progress(step, len(self.datasets), f"{dataset.share:.0%} outliers")
            data = dataset.load(run.seed)
            for name, delta in DELTAS.items():
                model = fit(data, "nystrom", Huber(delta), "reweighted", seed=run.seed)
                residuals = data.source.targets.numpy() - model.scores(data.source.inputs)
                errors[name].append(float(abs(residuals).mean()))
            run.log({name: values[-1] for name, values in errors.items()}, step)
        shares = [dataset.share for dataset in self.datasets]
        lines = {name: (shares, values) for name, values in errors.items()}
        return Result(
            "Breakdown under outliers",
            {f"{name}/worst_mae": max(values) for name, values in errors.items()},
            Table("Mean absolute error", ["share", *errors], [*zip(shares, *errors.values(), strict=True)]),
            [Lines("Error on clean rows", "share of outliers", "mean absolute error", lines)],
        )
