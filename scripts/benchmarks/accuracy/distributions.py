"""The regressor's quantiles on six skewed tables, beside a quantile forest and symmetric intervals."""

import time
import warnings

import numpy as np
import torch
from quantile_forest import RandomForestQuantileRegressor

from kernwerk import Encoding, IntervalCalibration, read_table
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor
from kernwerk_plugins.matrix_kernel._base import HeldOut
from pages import Page, table
from reproductions.public_data import data_file

TABLES = ("diamonds", "check_times", "houses", "visits", "deliveries", "ames")
LEVELS = np.arange(1, 20) / 20


class WithControl(MatrixKernelRegressor):
    """Times the calibration, and makes the symmetric one from the same residuals."""

    def _make_calibration(self, held_out: HeldOut) -> IntervalCalibration | str:
        started = time.process_time()
        calibration = super()._make_calibration(held_out)
        self.seconds_, self.held_out_ = time.process_time() - started, held_out
        return calibration

    def symmetric_quantiles(self, rows: object) -> np.ndarray:
        residuals = self.held_out_.residuals * self._target_scaler.scale
        calibration = IntervalCalibration.of(residuals, self.held_out_.inputs, self.held_out_.training_inputs)
        predictions = torch.from_numpy(self.predict(rows))[:, None]
        return calibration.quantiles(predictions, self._transform(rows), LEVELS)[..., 0].numpy()


def trial(name: str, rows: int) -> tuple[dict[str, list[float]], float]:
    """Each method's pinball loss, coverage and worst coverage; and the calibration's cost over the rest's."""
    x = read_table(data_file(f"mixed/{name}.csv.gz"))
    y = x.pop("target").to_numpy(float)
    started = time.process_time()
    model = WithControl().fit(x[:rows], y[:rows])
    model.predict_interval(x[:1])  # A small fit is calibrated when it is first asked.
    cost = model.seconds_ / (time.process_time() - started - model.seconds_)
    encoded = Encoding.of(x[:rows]).apply(x).numpy()
    forest = RandomForestQuantileRegressor(
        200, min_samples_leaf=5, max_samples_leaf=None, max_features=0.33, random_state=0
    )
    quantiles = {
        "quantile forest": forest.fit(encoded[:rows], y[:rows]).predict(encoded[rows:], [*LEVELS]),
        "Kernwerk, symmetric": model.symmetric_quantiles(x[rows:]),
        "Kernwerk": model.predict_quantiles(x[rows:], LEVELS),
    }
    fifths, found = np.array_split(model.predict(x[rows:]).argsort(), 5), {}
    for label, own in quantiles.items():
        misses = y[rows:, None] - own
        covered = (misses[:, 0] >= 0) & (misses[:, -1] <= 0)
        worst = min(covered[fifth].mean() for fifth in fifths)
        found[label] = [np.mean(misses * (LEVELS - (misses < 0))), covered.mean(), worst]
    return found, cost


def run(page: Page, quick: bool) -> None:
    warnings.simplefilter("ignore")
    names = TABLES[3:4] if quick else TABLES
    trials, costs = zip(*(trial(name, 100 if quick else 1000) for name in names), strict=True)
    found = {label: np.array([each[label] for each in trials]).T for label in trials[0]}
    rows = []
    for label in [*found][1:]:
        ratios = found[label][0] / found["quantile forest"][0]
        rows.append(
            [f"pinball loss: {label}", *(f"{r:.3f}" for r in (*ratios, np.exp(np.log(ratios).mean())))]
        )
    shares = {
        f"{title}: {label}": own[index]
        for index, title in enumerate(("coverage", "in the worst fifth"), 1)
        for label, own in found.items()
    } | {"added fitting time": np.array(costs)}
    rows += [[label, *(f"{share:.1%}" for share in (*own, own.mean()))] for label, own in shares.items()]
    page.put("distributions", table(["", *names, "mean"], rows))
