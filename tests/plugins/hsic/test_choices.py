"""What `hsic_test` and the other functions make of ordered rows, wild cells, codes, arrays and frames."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.signal import lfilter
from scipy.stats import rankdata
from torch.testing import assert_close

from kernwerk import KernwerkError, build
from kernwerk_plugins.hsic import CKA, HSICLoss, cka, hsic, hsic_test
from kernwerk_plugins.kernels import RBF, Delta
from reference import hsic as reference


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def autoregressive(noise, weights):
    return lfilter([1], weights, noise)[..., 100:]


SERIES = {
    "slow": lambda e: autoregressive(e, [1, -0.85]),
    "alternating": lambda e: autoregressive(e, [1, 0.8]),
    "weekly": lambda e: autoregressive(e, [1, 0, 0, 0, 0, 0, 0, -0.7]),
    "volatile": lambda e: np.exp(autoregressive(e, [1, -0.9]) / 2) * np.sign(e[:, :-100]),
    "regimes": lambda e: np.digitize(autoregressive(e, [1, -0.9]), [-1, 1]),
}


@pytest.mark.parametrize("kind", SERIES)
def test_series_get_the_shift_null(kind):
    x, y = SERIES[kind](normal(2, 400))
    assert hsic_test(x, y) == hsic_test(x, y, time_series=True)
    assert hsic_test(x, y).null == "shift" != hsic_test(x, y, time_series=False, permutations=9).null


@pytest.mark.slow
@pytest.mark.parametrize("phi", [0.4, 0.9, 1])
def test_the_default_keeps_its_level_on_series(phi):
    pairs = autoregressive(normal(500, 2, 250), [1, -phi])
    assert 0.02 < np.mean([hsic_test(*pair, permutations=99).p_value <= 0.05 for pair in pairs]) <= 0.08


def test_independent_rows_on_one_side_or_on_both_are_no_series():
    found = [hsic_test(x, x + 0.1 * noise) for x, noise in normal(30, 2, 300)]
    assert max(each.p_value for each in found) < 1e-20
    slow, noise = autoregressive(normal(400), [1, -0.9]), normal(300, seed=1)
    assert hsic_test(slow, noise) == hsic_test(slow, noise, time_series=False)


@pytest.mark.parametrize("noise", [0, 0.003, 0.03, 0.1, 0.5])
@pytest.mark.parametrize("x", [np.linspace(-2, 2, 300), np.sort(normal(300))[::-1]], ids=["grid", "sorted"])
def test_sorting_the_rows_hides_no_curve(x, noise):
    for curve in (np.square, np.exp, np.sin):
        assert hsic_test(x, curve(x) + noise * normal(300, seed=1)).p_value < 0.004


def clustered(random, owners, noise):
    return random.normal(size=(2, owners.max() + 1))[:, owners] + noise * random.normal(size=(2, len(owners)))


@pytest.mark.parametrize("is_even", [True, False])
def test_the_default_keeps_its_level_on_clusters(is_even):
    random, rejected = np.random.default_rng(0), []
    for _ in range(100):
        owners = np.arange(200) // 10 if is_even else (random.random(200) < 0.1).cumsum()
        pair = clustered(random, owners, 0.2)
        found = hsic_test(*pair, permutations=59), hsic_test(*pair, time_series=True)
        rejected.append([each.p_value <= 0.05 for each in found])
    default, shifts = np.mean(rejected, 0)
    assert default <= 0.1 < shifts  # A level of 5% exceeds 10% in one such set of 90.


@pytest.mark.parametrize("kernel", [None, RBF(1.0)])
def test_dependence_between_clusters_is_found(kernel):
    x, noise = clustered(np.random.default_rng(0), np.arange(320) // 8, 0.3)
    levels = x.reshape(-1, 8).mean(1).repeat(8)
    found = hsic_test(x, 2 * levels + noise, kernel)
    assert (found.clusters, found.p_value < 0.01) == (40, True)


def test_dependence_within_clusters_is_found():
    x, y = clustered(np.random.default_rng(0), np.arange(320) // 8, 0.2) + 0.2 * normal(320, seed=1)
    found = hsic_test(x, y)
    assert (found.clusters, found.p_value < 1e-4) == (40, True)
    assert hsic_test(x, y, time_series=False).clusters == 0


def test_a_category_that_varies_within_clusters_is_seen():
    random = np.random.default_rng(0)
    (x, y), coin = clustered(random, np.arange(200) // 10, 0.3), random.integers(2, size=200)
    found = hsic_test(pd.DataFrame({"x": x, "coin": pd.Categorical(coin)}), y + coin)
    assert (found.clusters, found.p_value < 1e-4) == (20, True)


def test_the_arms_of_a_study_are_clusters_and_separate_regimes_are_not():
    random = np.random.default_rng(0)
    arms, (_, y) = random.integers(2, size=30).repeat(10), clustered(random, np.arange(300) // 10, 0.3)
    assert hsic_test(arms, y).clusters == 30
    assert hsic_test(*random.poisson(0.3, (2, 200)).cumsum(1).astype(float)).clusters == 0


def test_a_few_runs_may_be_classes_or_subjects_and_are_refused_if_that_matters():
    x, y = np.array([[0, 3, 6], [3, 0, 6]]).repeat([50, 60, 41], 1) + normal(2, 151)
    with pytest.raises(KernwerkError, match=r"3 runs.*time_series=False"):
        hsic_test(x, y, seed=np.int64(1))
    found = hsic_test(*(np.stack([x, y]) + normal(151, seed=1)))
    assert (found.clusters, found.p_value < 0.01) == (3, True)


def test_a_table_that_is_sorted_by_a_third_column_is_refused_unless_its_rows_are_dated():
    x, y = np.sort(normal(200, seed=2)) + normal(2, 200)
    with pytest.raises(KernwerkError, match=r"time_series=False.*time_series=True"):
        hsic_test(x, y)
    assert hsic_test(x, y, time_series=False).p_value < 1e-6
    dated = hsic_test(pd.Series(x, pd.date_range("2020", periods=200)), y)
    assert (dated.differences, dated.p_value > 0.05) == (1, True)


def test_a_clock_beside_a_series_is_no_sort_key():
    x, y = autoregressive(normal(2, 500), [1, -0.8])
    assert hsic_test(np.c_[np.arange(400.0), x], y).null == hsic_test(np.arange(400.0), y).null == "shift"


@pytest.mark.parametrize(
    ("grow", "rounds"),
    [
        (lambda e: e.cumsum(1), 1),
        (lambda e: e.cumsum(1).cumsum(1), 2),
        (lambda e: np.exp(e.cumsum(1) / 5), 1),
    ],
    ids=["walks", "their totals", "prices"],
)
def test_walks_are_tested_by_their_steps(grow, rounds):
    steps = normal(2, 400, seed=3)
    found, expected = hsic_test(*grow(steps)), hsic_test(*steps[:, rounds:])
    assert (found.differences, found.null) == (rounds, "gamma")
    assert (found.statistic, found.p_value) == pytest.approx((expected.statistic, expected.p_value), rel=1e-3)
    with pytest.raises(KernwerkError, match="Give their differences"):
        hsic_test(*grow(steps), RBF())


def test_a_long_series_needs_no_rank():
    x, noise = autoregressive(normal(2, 10_200), [1, -0.5])
    found = hsic_test(x, x**2 + noise)
    assert (found.null, found.p_value) == ("shift", pytest.approx(1 / len(x)))


def test_what_does_not_fit_into_the_memory_is_refused(monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "1")
    with pytest.raises(KernwerkError, match=r"0\.2 GB.*rank=64"):
        hsic_test(*normal(2, 3000, 3), time_series=True)
    with pytest.raises(KernwerkError, match="random sample"):
        CKA().update(*torch.zeros(2, 100, 20_000))


@pytest.mark.parametrize("wild", [-9999, 1e30])
def test_a_column_with_a_wild_cell_counts_by_its_ranks(wild):
    x = normal(250, 4)
    y = x[:, 2] + normal(250, seed=1)
    x[11, 2] = wild
    found = hsic_test(x, y)
    x[:, 2] = rankdata(x[:, 2])
    expected = hsic_test(x, y)
    assert (found.scaling, expected.scaling) == (("standard+ranks", "standard"), ("standard", "standard"))
    assert found.statistic == pytest.approx(expected.statistic)
    assert found.p_value < 1e-6


def matches(codes):
    codes = codes.reshape(len(codes), -1)
    return (codes[:, None] == codes).double().mean(2)


@pytest.mark.parametrize("shape", [(60,), (60, 3)])
def test_integers_are_compared_by_the_delta_kernel(shape):
    codes = torch.tensor([4, 5, -7, 10**12])[torch.randint(4, shape)]
    x = torch.randn(60, 1, dtype=torch.float64) + (codes.reshape(60, -1)[:, :1] == 5)
    k, delta = reference.gaussian(1.0)(x.requires_grad_()), matches(codes)
    expected = reference.biased(k, delta)
    for found in (hsic(x, codes, RBF(1.0)), HSICLoss(None, RBF(1.0))(x, 0 * x.detach(), codes)):
        assert_close(*((v, *torch.autograd.grad(v, x, retain_graph=True)) for v in (found, expected)))
    own = reference.unbiased(k, k) * reference.unbiased(delta, delta)
    assert_close(cka(x, codes, RBF(1.0)), reference.unbiased(k, delta) / own.sqrt())
    assert_close(build("kernel", "delta")(*[codes.reshape(60, -1).double()] * 2), delta)


def test_pixels_are_amounts():
    pixels, y = torch.randint(256, (40, 3, 3), dtype=torch.uint8), torch.randn(40)
    assert_close(hsic(pixels, y), hsic(pixels.float(), y))


def test_the_test_ignores_the_names_of_codes():
    codes = np.random.default_rng(0).integers(12, size=360)
    y = codes % 2 + normal(360, seed=1)
    found = hsic_test(codes, y, null="permutation", permutations=19)
    assert (found.scaling, found.p_value) == (("codes", "standard"), 0.05)
    for renamed in (codes * 5 % 12, pd.Series(codes / 7).astype("category"), pd.Series(codes).astype(str)):
        again = hsic_test(renamed, y, null="permutation", permutations=19)
        assert (again.statistic, again.p_value) == (pytest.approx(found.statistic), 0.05)
    mixed = pd.DataFrame({"site": codes, "size": normal(360, seed=1)})
    assert hsic_test(mixed, y, permutations=9).scaling[0] == "standard+codes"


def test_many_codes_get_the_delta_kernel_itself():
    codes, y = torch.arange(300).repeat(10)[torch.randperm(3000)], torch.randn(3000, dtype=torch.float64)
    expected = hsic_test(torch.eye(300)[codes], y, RBF(0.05), RBF(1.0), permutations=19)
    found = hsic_test(codes, y, None, RBF(1.0), permutations=19)
    assert (found.scaling, found.statistic) == (("codes", "none"), pytest.approx(expected.statistic))
    assert found.p_value == pytest.approx(expected.p_value, abs=0.01)


def test_integers_that_seldom_repeat_are_amounts_or_refused():
    x = normal(300)
    assert hsic_test((1e5 * x).astype(int), x).scaling[0] == "standard"
    with pytest.raises(KernwerkError, match="amounts or codes"):
        hsic_test(fifties := x.argsort().argsort() // 6, x)
    assert hsic_test(fifties, x, Delta(), permutations=19).p_value <= 0.05


def test_counts_are_amounts_and_tokens_by_frequency_are_codes():
    random, y = np.random.default_rng(0), normal(400)
    counts, tokens = random.poisson(5, 400), np.minimum(random.geometric(0.25, 400), 15)
    assert hsic_test(counts, y) == hsic_test(counts.astype(float), y)
    assert hsic_test(tokens, y, permutations=9).scaling[0] == "codes"


def metric(x, y):
    return CKA()(x, y)


@pytest.mark.parametrize("function", [hsic, cka, metric, lambda x, y: hsic_test(x, y).statistic])
def test_any_kind_of_array_or_frame(function):
    x = normal(260, 2)
    y = x[:, 0] ** 2 + x[:, 1]
    expected = float(function(torch.tensor(x), torch.tensor(y)))
    labels, polars = [f"row {i}" for i in range(260)], pytest.importorskip("polars")
    for pair in (
        (x[::-1], y[::-1]),
        (np.broadcast_to(x, x.shape), np.ma.array(y)),
        (pd.DataFrame(x, labels), pd.Series(y, labels).sort_values()),
        (polars.DataFrame(x), polars.Series(y)),
    ):
        assert float(function(*pair)) == pytest.approx(expected)
    with pytest.raises(KernwerkError, match="masked"):
        function(x, np.ma.masked_greater(y, 3))


@pytest.mark.parametrize(
    "draw",
    [
        lambda random: np.exp(random.normal(0.02, 0.008, (2, 60)).cumsum(1)),
        lambda random: random.normal(size=(2, 15)).cumsum(1),
        lambda random: random.random((2, 30)).cumsum(1),
        lambda random: random.lognormal(0, 1.5, (2, 40)).cumsum(1),
        lambda random: random.exponential(size=(2, 100)).cumsum(1).cumsum(1),
    ],
    ids=["growth", "short walks", "short totals", "totals of rare jumps", "totals of totals"],
)
def test_short_or_rising_series_are_not_taken_for_independent_rows(draw):
    found = [hsic_test(*draw(np.random.default_rng(seed))).p_value for seed in range(40)]
    assert np.mean(np.array(found) <= 0.05) <= 0.15  # A level of 5% exceeds that in one such set of 300.


def test_a_tables_integers_are_amounts_or_codes_as_the_test_finds_and_categories_are_codes():
    random = np.random.default_rng(0)
    counts, codes = random.poisson(30, 300), random.integers(60, size=300)
    assert cka(counts, counts + normal(300)) == cka(counts.astype(float), counts + normal(300)) > 0.9
    metric = CKA()
    for part in np.split(counts, 30):
        metric.update(part, 1.0 * part)
    assert metric.compute() == pytest.approx(1)
    with pytest.raises(KernwerkError, match="Categorical"):
        cka(codes, counts)
    y = normal(60)[codes]
    assert cka(pd.Categorical(codes), y) == pytest.approx(cka(torch.tensor(59 - codes), y).item())
    assert hsic_test(pd.Categorical(codes), y).scaling[0] == "codes"
