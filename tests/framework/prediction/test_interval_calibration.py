import math
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from kernwerk import IntervalCalibration, KernwerkError, KernwerkWarning, centroids, read_tensors


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def radius(calibration, inputs, level=0.9, outputs=1):
    zeros = torch.zeros(1 if inputs is None else len(inputs), outputs, dtype=torch.float64)
    lower, upper = calibration.bounds(zeros, inputs, level)
    assert torch.equal(lower, -upper)
    return upper


@given(st.integers(19, 190), st.integers(50, 95), st.integers(0, 99))
def test_the_constant_width_is_each_outputs_finite_sample_quantile(rows, percent, seed):
    residuals = np.random.default_rng(seed).standard_t(3, (rows + 9, 2))
    residuals[:9, 1] = np.nan
    known = [sorted(abs(column[~np.isnan(column)])) for column in residuals.T]
    expected = [sizes[math.ceil((len(sizes) + 1) * Fraction(percent, 100)) - 1] for sizes in known]
    found = radius(IntervalCalibration.of(torch.from_numpy(residuals)), None, percent / 100, 2)
    assert found[0].tolist() == expected


@pytest.mark.parametrize("level", [0.01, 0.5, 0.9])
def test_thinned_scores_miss_at_most_the_level_and_nearly_that(level):
    found = radius(IntervalCalibration.of(torch.arange(1.0, 4000)[:, None]), None, level).item()
    assert 0.989 * (1 - level) <= 1 - found / 4000 <= 1 - level + 1e-12


def test_a_rarely_known_output_keeps_all_its_residuals_in_a_long_table():
    residuals = torch.stack([torch.linspace(0, 1, 50_000), torch.full((50_000,), math.nan)], 1)
    residuals[:19, 1] = torch.arange(1.0, 20)
    found = radius(IntervalCalibration.of(residuals), None, outputs=2)[0]
    assert found.tolist() == [pytest.approx(0.9, abs=0.015), 18]


def test_too_few_residuals_warn_and_still_widen_with_the_level():
    assert radius(IntervalCalibration.of(torch.arange(1.0, 10)[:, None]), None) == 9
    few = IntervalCalibration.of(torch.tensor([[1.0], [-2.0], [3.0]]))
    with pytest.warns(KernwerkWarning, match="90% intervals need 9 .* on 3.* as little as 75%"):
        usual = radius(few, None)
    with pytest.warns(KernwerkWarning, match="99% intervals need 99 "):
        assert radius(few, None, 0.75) == 3 < usual < radius(few, None, 0.99) < 20


@pytest.mark.parametrize("rows", [30, 31, 200])
def test_a_training_rows_distance_is_to_the_centroids_without_it(rows):
    x = normal(rows, 3).float().double()
    points = np.arcsinh(x.numpy())
    # A tiny column of its own shows which centroid each row belongs to.
    members = centroids(np.c_[points, 1e-9 * np.eye(rows)], rows)[:, 3:].numpy() > 0
    distances = []
    for row in range(rows):
        without = [points[own & (np.arange(rows) != row)].mean(0) for own in members]
        distances.append(np.sort(cdist(points[[row]], without)[0])[:5].mean())
    stored = IntervalCalibration.of(normal(rows, 1), x).state_dict()["scale"]
    assert stored["typical"] == pytest.approx(np.quantile(distances, 0.5, method="lower"), abs=1e-6)
    assert stored["farthest"] == pytest.approx(max(distances), abs=1e-6)


def awkward_inputs(rows, columns):
    """Normal columns beside a constant one, a heavy-tailed one and rare categories."""
    x = normal(rows, columns)
    x[:, 1], x[:, 2], x[:, 3:6] = 0, (2 * x[:, 2]).exp(), (x[:, 3:6] > 2.3).double()
    return (x - x.mean(0)) / x.std(0).clamp_min(1e-12)


@pytest.mark.parametrize(("rows", "columns"), [(900, 8), (3000, 8), (900, 300)])
def test_even_noise_gets_its_level_at_nearly_the_ideal_width_and_more_far_away(rows, columns):
    x = awkward_inputs(rows + 2000, columns)
    calibration = IntervalCalibration.of(normal(rows, 4), x[:rows], x[:rows])
    found = radius(calibration, x[rows:], outputs=4)
    assert torch.erf(found / 2**0.5).mean() == pytest.approx(0.9, abs=0.015)
    assert found.mean() < 1.1 * 1.645
    ray = torch.zeros(5, columns, dtype=torch.float64)
    ray[:, 0] = torch.tensor([0, 30, 300, 1e4, 1e5])
    along = radius(calibration, ray, outputs=4)
    assert (along.diff(dim=0) > 0).all()
    assert (along[4] > 9 * along[3]).all()


def test_errors_that_grow_in_sparse_regions_are_covered_there_better_than_by_a_constant():
    x = normal(4000, 2)
    spread = 0.2 + x.square().sum(1, keepdim=True)
    residuals, outer = spread * normal(4000, 1), x[1000:].norm(dim=1) > 2
    scaled = radius(IntervalCalibration.of(residuals[:1000], x[:1000]), x[1000:])
    constant = radius(IntervalCalibration.of(residuals[:1000]), None)
    ours, plain = (torch.erf(r / spread[1000:] / 2**0.5)[outer].mean() for r in (scaled, constant))
    assert ours > plain + 0.1
    assert scaled.mean() < constant


@pytest.mark.parametrize("distinct", [1, 2, 4])
def test_few_distinct_rows_give_finite_intervals_that_widen_elsewhere(distinct):
    x = torch.eye(4, dtype=torch.float64)[torch.arange(40) % distinct]
    near, far = radius(IntervalCalibration.of(normal(40, 1), x, x), torch.stack([x[0], x[0] + 50]))
    assert 1 < near < 3 < far


@pytest.mark.parametrize("columns", [6, 200])
def test_an_interval_does_not_depend_on_the_other_rows(columns):
    x = awkward_inputs(100, columns)
    calibration, new = IntervalCalibration.of(normal(100, 1), x, x), torch.cat([x[:5], 1e6 * x[5:7]])
    alone = torch.cat([radius(calibration, row[None]) for row in new])
    torch.testing.assert_close(radius(calibration, new), alone, rtol=1e-13, atol=0)
    assert radius(calibration, new[:0]).shape == (0, 1)


@pytest.mark.parametrize(("rows", "columns"), [(60_000, 3), (1100, 2000)])
def test_the_state_is_small_and_loads_without_pickles(rows, columns, tmp_path):
    x = torch.randn(rows, columns)
    calibration = IntervalCalibration.of(normal(rows, 2), x, x)
    torch.save(calibration.state_dict(), "state.pt")
    assert (tmp_path / "state.pt").stat().st_size < 600_000
    again = IntervalCalibration.from_state_dict(read_tensors("state.pt"))
    assert torch.equal(radius(again, x[:9] + 1, outputs=2), radius(calibration, x[:9] + 1, outputs=2))


def test_bad_arguments_are_named():
    x, y = normal(20, 3), normal(20, 1)
    of, bounds = IntervalCalibration.of, IntervalCalibration.of(y, x).bounds
    for call, message in [
        (lambda: of(y[:, 0]), r"residuals has shape \(20,\)"),
        (lambda: of(y / 0), "residuals holds infinity"),
        (lambda: of(y * math.nan), "no held-out residual"),
        (lambda: of(y[:0]), "no held-out residual"),
        (lambda: of(y, x[:5]), r"must have \(20, k\)"),
        (lambda: of(y, x, x[:, :2]), r"training_inputs .* \(n, 3\)"),
        (lambda: bounds(y, x, 90), "level is 90"),
        (lambda: bounds(y, None), "depend on the inputs"),
        (lambda: bounds(y, x * math.nan), "inputs holds NaN"),
        (lambda: bounds(y, x * 1e300), "infinitely wide"),
        (lambda: bounds(x, x), r"predictions .* \(n, 1\)"),
    ]:
        with pytest.raises(KernwerkError, match=message):
            call()


@pytest.mark.parametrize("name", ["andro", "jura", "slump", "oes97", "atp7d", "scpf"])
def test_ridges_leave_one_out_residuals_cover_real_tables(name, real_data):
    frame, covered = pd.read_csv(real_data(f"multi_output/{name}.csv.gz")), []
    x, y = (frame.filter(regex=f"^{letter}").to_numpy(float) for letter in "xy")
    for seed in range(100, 110):
        train, test, targets, truth = train_test_split(x, y, test_size=0.3, random_state=seed)
        train, test = map(StandardScaler().fit(train).transform, (train, test))
        ridge = RidgeCV([30.0], store_cv_results=True).fit(train, targets)
        sizes, train, test = map(torch.from_numpy, (np.sqrt(ridge.cv_results_[..., 0]), train, test))
        calibration = IntervalCalibration.of(sizes, train, train)
        lower, upper = calibration.bounds(torch.from_numpy(ridge.predict(test.numpy())), test)
        covered.append(np.mean((lower.numpy() <= truth) & (truth <= upper.numpy())))
    assert 0.87 <= np.mean(covered) <= 0.94
