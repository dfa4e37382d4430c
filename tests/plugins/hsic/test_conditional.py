"""`hsic_test(given=)`."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.hsic import hsic_test
from kernwerk_plugins.kernels import RBF, Delta, Linear


def noise(count, n, seed=0):
    return np.random.default_rng(seed).normal(size=(count, n))


def with_categories(z, w, a, b):
    kind = np.digitize(w, [-0.5, 0.5])
    shared = z * (kind - 1) + kind
    return shared + a, shared + b, pd.DataFrame({"z": z, "kind": np.array([*"cab"])[kind]})


def heavy_tailed(z, w, a, b):
    given = np.c_[z * np.exp(z**2 / 2), w * np.exp(w**2 / 2)]
    return given.sum(1) + a, given.sum(1) + b, given


#: x, y and what explains their dependence, unless their noises a and b are related.
CASES = {
    "post-non-linear": lambda z, w, a, b: (np.tanh(z + a), (z + b) ** 3, z),
    "heteroscedastic": lambda z, w, a, b: (np.exp(z) * a, np.exp(z) * b, z),
    "interaction": lambda z, w, a, b: (2 * z * w + a, 2 * z * w + b, np.c_[z, w]),
    "categories": with_categories,
    "heavy tails": heavy_tailed,
}


@pytest.mark.parametrize("case", CASES)
def test_it_sees_through_a_common_cause_and_finds_a_direct_link(case):
    z, w, a, b = noise(4, 300)
    x, y, given = CASES[case](z, w, a, b)
    assert hsic_test(x, y).p_value < 0.001
    assert hsic_test(x, y, given=given).p_value > 0.01
    x, y, given = CASES[case](z, w, a, b + a / 2)
    assert hsic_test(x, y, given=given).p_value < 0.001


@pytest.mark.slow
def test_level():
    samples = (case(*noise(4, 100, [k, seed])) for k, case in enumerate(CASES.values()) for seed in range(40))
    p_values = np.array([hsic_test(x, y, given=z, time_series=False).p_value for x, y, z in samples])
    assert np.mean(p_values <= 0.05) <= 0.08
    assert np.mean(p_values <= 0.5) > 0.3


@pytest.mark.parametrize(
    "cause",
    [
        lambda z: np.where(z[0] > 0, 2 * (z[1] > 0.5), np.where(z[2] > -0.3, 1, -1)),
        lambda z: 2 * np.sin(1.5 * z[0] * z[1]) + z[2] ** 2,
    ],
    ids=["thresholds", "a wavy pair among five columns"],
)
def test_a_common_cause_that_jumps_or_interacts_is_no_link(cause):
    *z, a, b = noise(7, 400)
    x, y, given = cause(z) + a / 2, cause(z) + b / 2, np.transpose(z)
    assert hsic_test(x, y, given=given).p_value > 0.01
    assert hsic_test(x, y + a / 4, given=given).p_value < 0.001


def test_a_jump_along_a_slanted_edge_is_no_link():
    *z, a, b = noise(5, 2000)
    cause, given = 3.0 * (z[0] + z[1] > 0), np.transpose(z)
    assert hsic_test(cause + a / 2, cause + b / 2, given=given).p_value > 0.01
    assert hsic_test(cause + a / 2, cause + b / 2 + a / 10, given=given).p_value < 0.001


def test_rare_events_that_never_coincide_are_no_evidence():
    x, y, z = np.zeros(400), np.zeros(400), noise(1, 400)[0]
    x[::20], y[1::20] = 1, 1  # Chance gives one coincidence.
    assert hsic_test(x, y, given=z, time_series=False).p_value > 0.05


@pytest.mark.parametrize("link", ["changes its sign", "oscillates", "is a variance", "is a collider"])
def test_it_finds_links_without_a_correlation(link):
    z, a, b = noise(3, 400)
    x, y, given = {
        "changes its sign": (a, b + z * a / 2, z),
        "oscillates": (z + a, b + np.sin(3 * (z + a)), z),
        "is a variance": (z + a, z + b * np.abs(a), z),
        "is a collider": (a, b, a + b + z),
    }[link]
    assert hsic_test(x, y, given=given).p_value < 0.001


def test_linear_kernels_given_categories_are_the_robust_test_of_a_covariance_within_them():
    from scipy.stats import chi2

    a, b = noise(2, 2000)
    kind = np.arange(2000) % 3
    x, y = 3 * kind + a * (1 + kind), 3 * (kind == 1) + b * (1 + kind) + a / 6
    products = np.prod([v - pd.Series(v).groupby(kind).transform("mean") for v in (x, y)], 0)
    result = hsic_test(x, y, Linear(), Linear(), given=kind)
    assert result.statistic == pytest.approx((products.sum() / 1999) ** 2)
    expected = chi2.sf(products.sum() ** 2 / np.square(products).sum(), 1)
    assert 1e-6 < expected < 0.1
    assert 0.7 < result.p_value / expected < 1.5


def test_units_names_and_containers_have_no_effect():
    x, y, given = with_categories(*noise(4, 100))
    expected = hsic_test(x, y, given=given)
    renamed = given.assign(z=1e6 * given.z + 1e7, kind=given.kind.map({"a": 7, "b": 0, "c": 3}))
    with torch.inference_mode():
        found = hsic_test(torch.tensor(1e-8 * x), pd.Series(y), given=renamed)
    assert found.p_value == pytest.approx(expected.p_value, rel=1e-3)
    assert hsic_test(y, x, given=given).p_value == pytest.approx(expected.p_value, rel=0.2)
    labels = pd.Index(np.arange(100) * 3)
    paired = hsic_test(pd.Series(x, labels), pd.Series(y, labels), given=given.set_axis(labels)[::-1])
    assert paired == expected
    assert (expected.null, expected.scaling) == ("gamma", ("standard", "standard"))


def test_given_kernels_a_rank_and_codes():
    z, a, b = noise(3, 200)
    codes = np.digitize(z + a, [-1, 1])
    for kernels, rank in (((), None), ((Delta(), RBF()), None), ((), 4)):
        assert hsic_test(codes, z + b, *kernels, given=z, rank=rank).p_value > 0.01
        assert hsic_test(codes, z + b + a, *kernels, given=z, rank=rank).p_value < 0.001


def test_what_given_determines_is_independent_and_a_constant_explains_nothing():
    z, a, b = noise(3, 100)
    assert hsic_test(2 * z, z + b, given=z).p_value == 1
    assert hsic_test(np.ones(100), b, given=z).p_value == 1
    assert hsic_test(a, a + b, given=np.ones((100, 2))).p_value < 0.001


def test_a_fine_common_cause_is_followed_and_a_finer_one_gets_a_warning():
    z, a, b = noise(3, 600)
    assert hsic_test(np.sin(20 * z) + a / 2, np.sin(20 * z) + b / 2, given=z).p_value > 0.01
    with pytest.warns(KernwerkWarning, match="more detail than the test can follow"):
        hsic_test(np.sin(200 * z) + a / 9, np.sin(200 * z) + b / 9, given=z)


def test_series_and_clusters_are_refused_until_given_explains_them():
    z, a, b = noise(3, 300)
    x, y = lfilter([1], [1, -0.8], [a, b])
    cluster = np.arange(300) // 15
    u, v = np.stack([a, b]) + noise(2, 20, seed=1)[:, cluster]
    for pair in ((x, y), (u, v)):
        with pytest.raises(KernwerkError, match="Add the earlier values of a series, or each row's cluster"):
            hsic_test(*pair, given=z)
        hsic_test(*pair, given=z, time_series=False)
    assert hsic_test(x[:-1], y[1:], given=y[:-1]).p_value > 0.01
    assert hsic_test(u, v, given=cluster).p_value > 0.01


def test_sorted_rows_are_no_series():
    z, a, b = noise(3, 200)
    x, y = np.sin(3 * z) + a, np.sin(3 * z) + a + b
    for order in (z.argsort(), x.argsort()):
        assert hsic_test(x[order], y[order], given=z[order]).p_value < 0.001


def test_refusals():
    z, x, y = noise(3, 50)
    for message, call in {
        "Leave out time_series": lambda: hsic_test(x, y, given=z, time_series=True),
        "Leave out null": lambda: hsic_test(x, y, given=z, null="permutation"),
        "50 in x and 40 in given": lambda: hsic_test(x, y, given=z[:40]),
        "NaN or infinity in given": lambda: hsic_test(x, y, given=np.where(z > 1, np.nan, z)),
        "at least 20 rows": lambda: hsic_test(x[:19], y[:19], given=z[:19]),
        "rank is 0": lambda: hsic_test(x, y, given=z, rank=0),
    }.items():
        with pytest.raises(KernwerkError, match=message):
            call()
