"""Quantiles and draws, against the distributions that made the data."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from kernwerk import Data, IntervalCalibration, KernwerkError, Predictor, Shape, Split, fit, load, read_table
from kernwerk_plugins.datasets import Table

STORED = Path(__file__).parents[2] / "stored"
LEVELS = [0.05, 0.25, 0.5, 0.75, 0.95]


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def prices(rows):
    """Inputs, means and targets, whose noise is skewed, grows with the mean, and with a column besides."""
    x = normal(rows, 4)
    means, shapes = 50 * (0.6 * x[:, :1]).exp(), 3 * (0.8 * x[:, 1:2]).exp()
    truth = stats.gamma(shapes.numpy(), scale=(means / shapes).numpy())
    return x, means, torch.from_numpy(truth.ppf(torch.rand(rows, 1).numpy())), truth


def calibrated(x, predictions, targets, **more):
    return IntervalCalibration.of(
        targets - predictions, x, predictions=predictions, training_targets=targets, **more
    )


def line(x, y):
    shape = Shape(x.shape[1:], tuple(f"y{index}" for index in range(y.shape[1])))
    return fit(Data(shape, Split(x, y)), "linear", "mse", "least_squares")


def test_quantiles_follow_the_scale_and_the_skew():
    calibration, (x, means, _, truth) = calibrated(*prices(2000)[:3]), prices(3000)
    found = calibration.quantiles(means, x, LEVELS)[..., 0].numpy()
    reached = truth.cdf(found)
    np.testing.assert_allclose(reached.mean(0), LEVELS, atol=0.025)
    for column in (0, 1):
        for fifth in x[:, column].argsort().chunk(5):
            assert 0.85 < (reached[fifth, -1] - reached[fifth, 0]).mean() < 0.97
    assert np.median((found[:, -1] - found[:, 2]) / (found[:, 2] - found[:, 0])) > 1.4


@pytest.mark.parametrize("rows", [12, 60, 500])
def test_quantiles_never_cross_and_hold_the_interval_and_the_draws(rows):
    calibration, (x, means, _, _) = calibrated(*prices(rows)[:3]), prices(30)
    x[:5], means[5:8], means[8:10] = 40 * x[:5], 1e4, -30
    levels = torch.rand(200, dtype=torch.float64) * 0.9 + 0.05
    assert (calibration.quantiles(means, x, levels)[:, levels.argsort()].diff(dim=1) >= 0).all()
    found = calibration.quantiles(means, x, [0.1, 0.9])
    torch.testing.assert_close(found, torch.stack(calibration.bounds(means, x, 0.8), 1))
    torch.testing.assert_close(found[3:4], calibration.quantiles(means[3:4], x[3:4], [0.1, 0.9]))
    draws = calibration.sample(means, x, 2000, 0)
    assert (draws < found[:, :1]).double().mean() < 0.11 > (draws > found[:, 1:]).double().mean()
    assert (draws <= found[:, :1]).double().mean() > 0.1 - 1 / rows - 0.01


@pytest.mark.parametrize("rows", [45, 300])
def test_normal_noise_keeps_its_coverage_and_the_symmetric_width(rows):
    x, noise = normal(rows + 300, 8), normal(rows, 60)
    predictions = x @ normal(8, 60)
    learned, plain = (
        IntervalCalibration.of(noise, x[:rows], predictions=given).bounds(predictions[rows:], x[rows:])
        for given in (predictions[:rows], None)
    )
    lower, upper = (stats.norm.cdf(bound - predictions[rows:]) for bound in learned)
    assert (upper - lower).mean() == pytest.approx(0.9, abs=0.02)
    assert (learned[1] - learned[0]).mean() < 1.01 * (plain[1] - plain[0]).mean()


def test_leave_one_out_predictions_do_not_foretell_their_own_residuals():
    """Within either category, the higher a row's target, the lower the mean of the others."""
    x = (torch.arange(200) % 2).double()[:, None]
    lower, upper = line(x, 5 * x + normal(200, 20)).predict_interval(x[:2])
    assert np.mean(stats.norm.cdf(upper - [[0], [5]]) - stats.norm.cdf(lower - [[0], [5]])) > 0.88


@pytest.mark.parametrize(("groups", "shared"), [(5, 0.95), (12, 0.7), (30, 0.9)])
def test_a_few_groups_cover_new_groups(groups, shared):
    """Three inputs tell the groups apart. Each output is another draw of their offsets."""
    own = torch.cat([torch.arange(groups).repeat_interleave(12), groups + torch.arange(200)])
    x, rows = torch.cat([normal(groups + 200, 3)[own], normal(len(own), 1)], 1), 12 * groups
    residuals = shared**0.5 * normal(groups, 150)[own[:rows]] + (1 - shared) ** 0.5 * normal(rows, 150)
    predictions = x @ normal(4, 150)
    calibration = IntervalCalibration.of(
        residuals, x[:rows], None, own[:rows], predictions=predictions[:rows]
    )
    lower, upper = (bound - predictions[rows:] for bound in calibration.bounds(predictions[rows:], x[rows:]))
    assert 0.87 < (stats.norm.cdf(upper) - stats.norm.cdf(lower)).mean() < 0.94


@pytest.mark.parametrize(("outputs", "gaps"), [(2, 0.0), (5, 0.15)])
def test_draws_follow_a_correlation_that_changes_with_the_inputs(outputs, gaps):
    x, noise = normal(1500, 3), normal(1500, outputs)
    correlation = 0.8 * (2 * x[:, 2]).tanh()
    noise[:, 1] = 100 * (correlation * noise[:, 0] + (1 - correlation**2).sqrt() * noise[:, 1])
    targets = (x[:, :1] + noise).masked_fill(torch.rand(noise.shape) < gaps, torch.nan)
    calibration = calibrated(x, x[:, :1].expand(-1, outputs), targets)
    new = torch.tensor([[0, 0, -1.0], [0, 0, 1.0]])
    low, high = (np.corrcoef(own.T) for own in calibration.sample(torch.zeros(2, outputs), new, 4000, 0))
    assert [low[0, 1], high[0, 1]] == pytest.approx([-0.77, 0.77], abs=0.2)
    assert np.abs(high[2:, :2]).max(initial=0) < 0.2


def test_more_outputs_than_rows_are_drawn_together():
    residuals = normal(50, 1) + 0.5 * normal(50, 120)
    draws = IntervalCalibration.of(residuals).sample(torch.zeros(1, 120), None, 3000, 0)[0]
    assert np.corrcoef(draws.T).mean() == pytest.approx(np.corrcoef(residuals.T).mean(), abs=0.06)


@pytest.mark.parametrize(
    ("make", "lower", "upper"),
    [
        (lambda z: torch.poisson(3 * (0.4 * z).exp()), 0, None),
        (lambda z: 1e5 * (0.4 * z).exp(), 0, None),
        (lambda z: (1.5 * z).sigmoid(), 0, 1),
        (lambda z: (3 + 1.1 * z).round().clamp(1, 5), 1, 5),
        (lambda z: z.clamp_max(0.7), None, 0.7),
        (lambda z: z, None, None),
        (lambda z: 30 + z, None, None),
        (lambda z: (3 * z).round(), None, None),
        (lambda z: 100 * (2 + z).sigmoid(), 0, 100),
        (lambda z: 70 - 5 * (0.4 * z).exp(), None, None),
        (lambda z: (0.8 * z - 1).sigmoid(), 0, 1),
    ],
    ids=[
        *("counts", "prices", "shares", "ratings", "capped", "normal", "positive", "rounded"),
        *("percentages", "left-skewed", "small shares"),
    ],
)
def test_limits_hold_exactly_and_only_where_the_targets_show_them(make, lower, upper):
    x = normal(400, 2)
    targets = make(0.8 * x[:, :1] + 0.6 * normal(400, 1))
    found = line(x, targets).predict_quantiles([[-300.0, 0], [300, 0], [0, 3000]], [0.01, 0.99])
    assert found.min() < min(targets.min(), 0) - 10 if lower is None else found.min() == lower
    assert found.max() > targets.max() + 10 if upper is None else found.max() == upper


def test_limits_only_clip_and_units_do_not_matter():
    x, means, targets, _ = prices(300)
    unlimited = IntervalCalibration.of(targets - means, x, predictions=means).quantiles(means, 9 * x, LEVELS)
    expected = unlimited.clamp_min(0)
    torch.testing.assert_close(calibrated(x, means, targets).quantiles(means, 9 * x, LEVELS), expected)
    tiny = calibrated(x, means * 2**-40, targets * 2**-40).quantiles(means * 2**-40, 9 * x, LEVELS)
    torch.testing.assert_close(tiny * 2**40, expected)


def test_a_stack_has_a_distribution_once_it_is_calibrated_and_keeps_it_in_its_file():
    x, means, targets, _ = prices(300)
    targets = torch.cat([targets, means + normal(300, 1)], 1)
    stack = Predictor.stack([line(x, targets), line(x[:150], targets[:150])], [0.5, 0.5])
    stack.calibrate(x, targets, stack.scores(x)).save("m.ckpt")
    assert stack.predict_quantiles(x[:7], LEVELS).shape == (7, 5, 2)
    assert stack.sample(x[:0], 3).shape == (0, 3, 2)
    np.testing.assert_array_equal(load("m.ckpt").sample(x[:7], 9, random_state=1), stack.sample(x[:7], 9, 1))
    assert not np.array_equal(stack.sample(x[:7], 9), stack.sample(x[:7], 9))


@pytest.mark.parametrize("rows", [40, 400])
def test_a_new_site_gives_its_own_distribution_and_lifts_a_limit_that_it_crosses(rows):
    def site(rows):
        x, _, targets, _ = prices(rows)
        return x, 3 * targets[:, 0] - 200

    x, _, targets, _ = prices(500)
    model, (new, truth) = line(x, targets).adapt(*site(rows)), site(3000)
    lower, upper = model.predict_quantiles(new, [0.1, 0.9]).T
    assert np.mean((lower <= truth.numpy()) & (truth.numpy() <= upper)) == pytest.approx(
        0.8, abs=1 / rows**0.5
    )
    assert model.sample(new[:20], 50, 0).min() < 0


def test_no_stored_matrix_has_a_row_of_inputs_or_scores():
    def matrices(content):
        if isinstance(content, dict | list):
            for part in content.values() if isinstance(content, dict) else content:
                yield from matrices(part)
        elif isinstance(content, torch.Tensor) and content.ndim == 2 and content.shape[1] >= 3:
            yield content[:, :3].double()

    x = normal(120, 3).repeat(2, 1)
    line(x, x[:, :1] + normal(240, 1)).adapt(x[:30], x[:30, 0] ** 2).save("numbers.ckpt")
    data = Data(Shape((3,), (*"abc",), classification=True), Split(x, x.argmax(1)))
    classifier = fit(data, "linear", "mse", "least_squares")
    classifier.save("classes.ckpt")
    numbers, classes = torch.load("numbers.ckpt"), torch.load("classes.ckpt")
    coordinates = ((x - numbers["inputs"]["mean"]) / numbers["inputs"]["scale"]).asinh()
    correction = numbers["corrections"][0]
    labelled = (coordinates - correction["centre"]) / correction["radius"]
    rows = torch.cat([coordinates, labelled, torch.from_numpy(classifier.scores(x))])
    assert torch.cdist(torch.cat([*matrices([numbers, classes])]), rows).min() > 1e-3


def test_format_3_gives_quantiles_and_draws_from_its_intervals():
    folder = STORED / "format_3_patients"
    model, rows = load(folder / "linear"), read_table(folder / "table.csv")[:20]
    middle, lower, upper = np.loadtxt(folder / "linear/scores.txt").T
    found = model.predict_quantiles(rows, [0.05, 0.5, 0.95])
    np.testing.assert_allclose(found, np.c_[lower, middle, upper], rtol=1e-6)
    draws = model.sample(rows, 500, 0)
    assert np.mean((found[:, :1] <= draws) & (draws <= found[:, 2:])) == pytest.approx(0.9, abs=0.02)


def test_predict_writes_each_quantile_in_order(kernwerk, table):
    fit(Table("train.csv", "y"), "linear", "mse", "least_squares").save("run")
    words = "predict run=run data.path=shifted.csv"
    found = pd.read_csv(kernwerk(words, "quantiles=[0.9,0.1] interval=0.8").folder / "predictions.csv")
    assert [*found.columns[-5:]] == ["lower_y", "upper_y", "quantile_0.1_y", "quantile_0.9_y", "predicted_y"]
    expected = load("run").predict_quantiles("shifted.csv", [0.1, 0.9])
    np.testing.assert_allclose(found.iloc[:, -5:-1], np.tile(expected, 2))
    assert "quantiles is [10, 90], but must be less than 1" in kernwerk(words, "quantiles=[10,90]").error
    words = f"predict run={STORED}/format_2/classes data.path={STORED}/format_2/table.csv quantiles=0.5"
    assert "predicts classes" in kernwerk(words).error


def test_bad_arguments_are_named():
    y = normal(20, 2)
    calibration = IntervalCalibration.of(y)
    old = IntervalCalibration.from_state_dict({k: calibration.state_dict()[k] for k in ("scores", "counts")})
    for call, message in [
        (lambda: calibration.quantiles(y, None, []), "levels is empty"),
        (lambda: calibration.quantiles(y, None, [0.5, 1]), "must be less than 1"),
        (lambda: calibration.quantiles(y, None, "median"), "must be a valid number"),
        (lambda: calibration.sample(y, None, 0), "draws is 0"),
        (lambda: calibration.sample(y, None, 1, "a"), "random_state is 'a'"),
        (lambda: old.sample(y, None, 1), "resume=true"),
        (lambda: IntervalCalibration.of(y, predictions=y[:3]), r"must have \(20, 2\)"),
        (lambda: IntervalCalibration.of(y, predictions=y * torch.nan), "predictions holds NaN"),
        (lambda: IntervalCalibration.of(y, training_targets=y), "Pass predictions"),
    ]:
        with pytest.raises(KernwerkError, match=message):
            call()


def test_the_noisy_side_of_a_jump_in_the_noise_is_covered():
    found = []
    for _ in range(10):
        x = 3.4 * torch.rand(2500, 2, dtype=torch.float64) - 1.7
        is_noisy = x[:, 1] < -0.9
        y = x[:, :1] + torch.where(is_noisy, 2.0, 0.2)[:, None] * normal(2500, 1)
        lower, upper = calibrated(x[:500], x[:500, :1], y[:500]).bounds(x[500:, :1], x[500:])
        found.append(((lower <= y[500:]) & (y[500:] <= upper))[is_noisy[500:]].double().mean())
    assert np.mean(found) > 0.8
