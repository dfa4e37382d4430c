"""Folds and intervals. They are private, but a comparison shows no folds, and only one interval a run."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal, stats

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.shift import kernel_mean_matching
from kernwerk_plugins.shift._plan import make_plan
from kernwerk_plugins.shift._statistics import dependence, paired_interval, random_effects_mean

LAYOUTS = {
    "seasons": np.arange(2000) // 500,
    "short seasons": np.arange(720) // 180,
    "4 sites at the same times": np.arange(2000) % 4,
    "10 sites at the same times": np.arange(2000) % 10,
    "days": np.arange(720) // 6,
    "months": np.arange(2000) // 100,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_intervals_cover_the_truth_where_neighbours_are_alike(layout):
    groups = LAYOUTS[layout]
    draws = signal.lfilter([1], [1, -0.9], np.random.default_rng(0).normal(size=(300, 1, len(groups))))
    covered = [paired_interval(first, 0 * first, groups).sign == 0 for first in draws]
    naive = stats.ttest_1samp(draws[:, 0], 0, axis=1).pvalue > 0.05
    assert 0.9 < np.mean(covered) < 0.995
    assert np.mean(naive) < 0.5


def test_an_interval_over_seeds_alone_is_the_paired_t_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 5, 1))
    ours = paired_interval(first.repeat(40, 1), second.repeat(40, 1), np.zeros(40, dtype=int))
    assert ours[1:] == pytest.approx(stats.ttest_rel(first[:, 0], second[:, 0]).confidence_interval())


def test_dependence_sees_a_curve_and_not_an_idle_feature():
    x, idle, noise = np.random.default_rng(0).normal(size=(3, 300, 1))
    (strong, sure), (weak, unsure) = (dependence(feature, x**2 + noise) for feature in (x, idle))
    assert sure < 0.01 < unsure
    assert 1 > strong > 4 * weak > 0
    assert dependence(x, x)[0] == pytest.approx(1)


@given(st.lists(st.integers(20, 40), min_size=2, max_size=15), st.integers(2, 12), st.sampled_from([0, 25]))
def test_no_fit_that_tunes_or_trains_a_fold_has_seen_its_rows(sizes, most_folds, test_rows):
    groups = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    plan = make_plan(groups, [*map(str, sizes)], len(groups), len(groups) + test_rows, most_folds, 0)
    held_out = np.concatenate([fold.test for fold in plan.outer])
    assert sorted(held_out) == list(range(len(groups), len(groups) + test_rows) or range(len(groups)))
    for fold, inner in zip(plan.outer, plan.inner_of, strict=True):
        assert not set(plan.groups[fold.train]) & set(plan.groups[fold.test])
        for tuning in (plan.inner[index] for index in inner):
            assert set(tuning.train) <= set(fold.train)
            assert set(tuning.test) & set(fold.train) - set(tuning.train)


def test_groups_count_alike_if_they_differ_and_by_their_rows_if_not():
    groups = np.repeat([0, 1, 2], [300, 30, 10])
    noise = np.resize([1.0, -1.0], len(groups))
    values = np.c_[noise + np.array([0, 30, 60])[groups], noise + np.array([0, 0.1, -0.1])[groups]]
    np.testing.assert_allclose(random_effects_mean(values, groups), [30, values[:, 1].mean()], rtol=1e-4)


def test_the_mean_of_groups_allows_for_gaps_single_rows_and_constants():
    nan = np.nan
    values = np.array([[1, nan, 2, nan], [3, nan, 2, 4], [nan, nan, 2, 8]])
    assert random_effects_mean(values, np.array([0, 0, 1])).tolist() == [2, 0, 2, 6]


@pytest.mark.parametrize(("rows", "groups", "spare"), [(12_000, 4, 0), (16_000, 4, 1000), (60_000, 2, 0)])
def test_only_a_large_table_spares_rows_and_no_fit_has_seen_them(rows, groups, spare):
    plan = make_plan(np.arange(rows) % groups, [*"abcd"][:groups], rows, rows, 12, 0)
    assert (len(plan.random) == 0) == (spare > 0)
    assert len(set(plan.random_rows())) == len(plan.random_rows()) >= 4000
    for fold in plan.outer:
        assert len(fold.spare) == spare
        assert sorted([*fold.train, *fold.test, *fold.spare]) == [*range(rows)]


def test_weights_match_frames_by_name_and_encode_their_categories():
    draw = np.random.default_rng(8)
    old = pd.DataFrame({"age": draw.normal(size=300), "ward": pd.Categorical(draw.integers(3, size=300))})
    new = pl.DataFrame({"ward": draw.choice(3, 300, p=[0.1, 0.8, 0.1]), "age": draw.normal(0.5, 1, 300)})
    with pytest.warns(KernwerkWarning, match="'name'"):
        weights = kernel_mean_matching(old.assign(name=[f"n{i}" for i in range(300)]), new)
    found = np.average(np.c_[old["age"], old["ward"] == 1], axis=0, weights=weights)
    np.testing.assert_allclose(found, [new["age"].mean(), (new["ward"] == 1).mean()], atol=0.1)
    with pytest.raises(KernwerkError, match="masked"):
        kernel_mean_matching(np.ma.masked_greater(old[["age"]].to_numpy(), 2), new[["age"]])
