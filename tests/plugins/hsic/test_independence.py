import itertools

import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from scipy.stats import hypergeom, pearson3, skew

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.hsic import hsic, hsic_test
from kernwerk_plugins.hsic._backends.low_rank import BoundKernel
from kernwerk_plugins.hsic._independence import gamma, products
from kernwerk_plugins.kernels import RBF, Laplacian, Linear
from reference import hsic as reference


def rejections(make, runs, **settings):
    random = np.random.default_rng(0)
    return np.mean([hsic_test(*make(random), **settings).p_value <= 0.05 for _ in range(runs)])


@pytest.mark.filterwarnings("ignore:A few samples dominate")
@pytest.mark.parametrize(
    "settings", [{"null": "gamma"}, {"null": "permutation", "permutations": 59}], ids=str
)
@pytest.mark.parametrize("columns", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_level_on_independent_rows(columns, settings):
    assert 0.02 < rejections(lambda r: r.normal(size=(2, 60, columns)), 400, **settings) < 0.08


@pytest.mark.filterwarnings("ignore:A few samples dominate")
def test_only_the_shift_null_keeps_its_level_on_autocorrelated_series():
    def pair(random):
        return lfilter([1], [1, -0.9], random.normal(size=(2, 250)))[:, 50:]

    assert rejections(pair, 300, time_series=True) <= 0.08 < 0.5 < rejections(pair, 50, null="gamma")


@pytest.mark.parametrize("settings", [{}, {"null": "permutation"}, {"time_series": True}], ids=str)
def test_it_finds_dependence_without_correlation(settings):
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    assert hsic_test(x, x**2 + noise, **settings).p_value <= 0.01


def test_the_shift_null_is_the_textbook_statistic_at_every_shift():
    x, y = torch.randn(2, 300, 2, dtype=torch.float64)
    k, other = reference.gaussian(1.0)(x), reference.linear(y)
    draws = torch.stack([reference.biased(k, other.roll((s, s), (0, 1))) for s in range(300)])
    result = hsic_test(x, y, RBF(1.0), Linear(), time_series=True)
    assert (result.statistic, result.p_value) == pytest.approx(
        (draws[0].item(), (draws >= draws[0]).sum().item() / 300)
    )


def test_gamma_is_near_seeded_permutations():
    x, y = torch.randn(2, 300, 2)
    y += 0.12 * x
    first, again, other = (hsic_test(x, y, null="permutation", seed=s).p_value for s in (1, 1, 2))
    assert first == again != other
    assert hsic_test(x, y).p_value == pytest.approx(first, abs=0.04)


@pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")
@pytest.mark.parametrize("settings", [{}, {"null": "permutation"}, {"time_series": True}], ids=str)
@pytest.mark.parametrize("rank", [None, 4])
def test_a_constant_depends_on_nothing(settings, rank):
    assert hsic_test(torch.randn(40), np.ones(40), rank=rank, **settings).p_value == 1


@pytest.mark.parametrize(
    ("x", "settings", "message"),
    [
        (np.arange(4), {}, "at least 6"),
        (["a"] * 9, {}, "real numbers"),
        (np.r_[1:9, np.nan], {}, "NaN"),
        (np.arange(9), {"null": "gama"}, "Did you mean 'gamma'"),
        (np.arange(9), {"null": "gamma", "time_series": True}, "leave it out"),
        (np.arange(9), {"rank": 0}, "whole number"),
        (np.arange(10_001), {"null": "permutation"}, "or a rank"),
    ],
)
def test_bad_input(x, settings, message):
    with pytest.raises(KernwerkError, match=message):
        hsic_test(x, x, **settings)


def test_units_do_not_matter_and_gamma_on_rare_values_is_warned_of():
    x = np.random.default_rng(0).normal(size=(300, 2))
    assert hsic_test(x * [1, 1000], x[:, 0]).p_value < 1e-10
    with pytest.warns(KernwerkWarning, match="A few samples dominate"):
        assert hsic_test(x[:, 0] > 2, x[:, 1], null="gamma").null == "gamma"


def centred(gram):
    return gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()


def u_centred(gram):
    m, off = len(gram), gram - gram.diagonal().diag()
    sums = off.sum(0)
    return (off - (sums + sums[:, None]) / (m - 2) + sums.sum() / ((m - 1) * (m - 2))).fill_diagonal_(0)


@pytest.fixture
def nulls(monkeypatch):
    """The moments behind each gamma p-value."""
    found, p_value = [], gamma.NullMoments.p_value
    monkeypatch.setattr(gamma.NullMoments, "p_value", lambda null, t: found.append(null) or p_value(null, t))
    return found


@pytest.mark.parametrize(
    ("m", "columns", "kernel", "change", "tolerance"),
    [
        (500, 2, Laplacian, torch.clone, 1e-10),
        (500, 2, RBF, lambda x: x**3 + 1e4, 1e-8),
        (2100, 1, RBF, torch.clone, 1e-6),
        (2100, 1, RBF, lambda x: 30 * x, 1e-8),
        (2100, 2, RBF, torch.clone, 1e-5),
        (2100, 2, RBF, torch.sign, 2e-4),
    ],
    ids=["any kernel", "float64", "grid", "too narrow for a grid", "float32", "repeated values"],
)
def test_each_path_to_the_gamma_null_gives_the_textbook_value(m, columns, kernel, change, tolerance, nulls):
    x, y = change(torch.randn(2, m, columns, dtype=torch.float64))
    grams = [{RBF: reference.gaussian, Laplacian: reference.laplacian}[kernel](1.5)(rows) for rows in (x, y)]
    k, other = map(centred, grams)
    total, mean = (k * other).sum(), k.trace() * other.trace() / (m - 1)
    variance = 2 * np.prod([u_centred(gram).square().sum() for gram in grams]) / (m * (m - 3))
    variance += (k.diagonal().var() * other.diagonal().var()) * (m - 1) * (m / (m - 2)) ** 2
    result = hsic_test(x, y, kernel(1.5), kernel(1.5), null="gamma")
    assert result.statistic == pytest.approx(total.item() / (m - 1) ** 2, rel=tolerance)
    skewness = max(nulls[0].skewness, 2 * variance.sqrt() / mean)
    assert result.p_value == pytest.approx(pearson3.sf(total, skewness, mean, variance.sqrt()), abs=tolerance)


@pytest.mark.filterwarnings("ignore:A few samples dominate")
def test_the_mean_and_variance_are_those_of_all_permutations(nulls):
    x, y = torch.randn(2, 7, 2, dtype=torch.float64) ** 3
    k, other = (centred(reference.gaussian(1.0)(rows)) for rows in (x, y))
    orders = torch.tensor([*itertools.permutations(range(7))])
    draws = (k * other[orders[:, :, None], orders[:, None]]).sum((1, 2))
    hsic_test(x, y, RBF(1.0), RBF(1.0), null="gamma")
    assert (nulls[0].mean, nulls[0].variance) == pytest.approx(
        (draws.mean().item(), draws.var(correction=0).item())
    )


@pytest.mark.parametrize("rank", [None, 4])
def test_the_skewness_of_a_rare_coincidence_is_the_hypergeometric_one(rank, nulls):
    x, y = np.arange(2000) < 30, np.arange(2000) % 50 == 7
    with pytest.warns(KernwerkWarning):
        hsic_test(x, y, null="gamma", rank=rank)
    chances, squares = hypergeom.pmf(np.arange(31), 2000, 30, 40), (np.arange(31) - 0.6) ** 2
    second, third = (chances @ (squares - chances @ squares) ** power for power in (2, 3))
    assert nulls[0].variance / nulls[0].mean ** 2 == pytest.approx(second / (chances @ squares) ** 2)
    assert nulls[0].skewness == pytest.approx(third / second**1.5, rel=0.05)


@pytest.mark.filterwarnings("ignore:A few samples dominate")
def test_gamma_keeps_its_level_over_the_permutations_of_heavy_tails(nulls):
    random = np.random.default_rng(0)
    x, y = torch.from_numpy(random.standard_cauchy((2, 300, 10)))
    hsic_test(x, y, RBF(20.0), RBF(20.0), null="gamma")
    k, other = (centred(reference.gaussian(20.0)(rows)).numpy() for rows in (x, y))
    orders = (random.permutation(300) for _ in range(3000))
    draws = [np.vdot(k, other.take(order, 0).take(order, 1)) for order in orders]
    assert nulls[0].skewness == pytest.approx(skew(draws), rel=0.2)
    p_values = np.array([*map(nulls[0].p_value, draws)])
    assert 0.04 < np.mean(p_values <= 0.05) < 0.06
    assert 0.005 < np.mean(p_values <= 0.01) < 0.015


@pytest.mark.filterwarnings("ignore:The kernel on")
@pytest.mark.parametrize(("m", "events", "rank"), [(100, 3, None), (3000, 12, None), (3000, 12, 8)])
def test_rare_events_get_the_p_value_of_fishers_test(m, events, rank):
    x = np.arange(m) < events
    result = hsic_test(x, np.roll(x, events - 1), rank=rank, time_series=False)
    assert (result.null, result.p_value) == (
        "permutation",
        pytest.approx(hypergeom.sf(0, m, events, events), rel=0.35),
    )


@pytest.mark.filterwarnings("ignore:The kernel on")
def test_one_coincidence_beyond_the_limit_on_rows_is_no_proof():
    x = np.zeros((10_240, 2))
    x[:50] = 3 + np.random.default_rng(0).normal(size=(50, 2))
    result = hsic_test(x, np.roll(x, 49, 0), RBF(1.0), RBF(1.0), time_series=False, permutations=99)
    assert result.null == "permutation"
    assert result.p_value > 0.05


@pytest.mark.filterwarnings("ignore:The kernel on")
@pytest.mark.parametrize("kind", ["small", "sparse", "cauchy", "linear", "ties"])
def test_where_few_rows_count_the_default_decides_as_permutations_do(kind):
    random = np.random.default_rng(0)
    for seed in range(8):
        x, y = {
            "small": random.normal(size=(2, 8)),
            "sparse": random.normal(size=(2, 100, 3)) * (random.random((2, 100, 3)) < 0.05),
            "cauchy": random.standard_cauchy((2, 100, 10)),
            "linear": random.standard_cauchy((2, 200)),
            "ties": np.eye(40)[random.integers(40, size=(2, 100))],
        }[kind]
        y[: 3 * seed] = x[: 3 * seed]
        kernels = [Linear(), Linear()] if kind == "linear" else []
        found, full = (
            hsic_test(x, y, *kernels, null=null, permutations=99) for null in (None, "permutation")
        )
        assert found.null == "permutation"
        assert np.clip(found.p_value, 0.01, 0.0501) == pytest.approx(min(full.p_value, 0.0501))


@pytest.mark.filterwarnings("ignore:The kernel on")
def test_small_p_values_are_resolved_beyond_the_permutations():
    x = np.arange(200) < 10
    assert hsic_test(x, x, permutations=99).p_value < 1e-6


@pytest.mark.filterwarnings("ignore:The kernel on")
@pytest.mark.parametrize(("m", "events", "shared"), [(300, 5, 3), (300, 5, 4), (500, 10, 4), (500, 10, 6)])
def test_those_p_values_are_no_smaller_than_the_exact_ones_of_rare_events(m, events, shared):
    x = np.arange(m) < events
    found = hsic_test(x, np.roll(x, events - shared), time_series=False, permutations=99)
    assert hypergeom.sf(shared - 1, m, events, events) <= found.p_value < 1e-3


@pytest.mark.filterwarnings("ignore:The kernel on")
def test_permutations_that_tie_with_a_coincidence_count_against_it():
    x = np.isin(np.arange(1000), [296, 426])
    y = np.isin(np.arange(1000), [151, 271, 296, 414, 456, 572, 578, 662, 866, 978])
    assert hsic_test(x, y, time_series=False).p_value == pytest.approx(
        hypergeom.sf(0, 1000, 2, 10), abs=0.015
    )


@pytest.mark.filterwarnings("ignore:The kernel on")
@pytest.mark.parametrize("m", [50, 1100])
def test_a_kernel_that_tells_all_rows_apart_finds_nothing(m):
    x, y = np.random.default_rng(0).permuted(np.tile(np.arange(m), (2, 1)), axis=1)
    assert hsic_test(x, y, RBF(0.01), RBF(0.01)).p_value == 1


def test_the_order_of_the_pairs_does_not_matter():
    x, y = torch.randn(2, 600, 3, dtype=torch.float64)
    order = torch.randperm(600)
    first, second = (hsic_test(*pair, RBF(1.0), RBF(1.0)) for pair in ((x, y), (x[order], y[order])))
    assert first.null == "gamma"
    assert first.p_value == pytest.approx(second.p_value)


@pytest.mark.parametrize(
    ("m", "columns", "rank"), [(301, 1, None), (301, 6, None), (300, 6, None), (300, 2, 150)]
)
def test_draws_from_features_and_from_gram_matrices_are_the_textbook_ones(m, columns, rank):
    x, y = torch.randn(2, m, columns, dtype=torch.float64)
    k, other = (centred(reference.gaussian(2.0)(rows)) for rows in (x, y))
    generator, index = torch.Generator().manual_seed(3), torch.arange(m)
    permuted = [index, *(torch.randperm(m, generator=generator) for _ in range(49))]
    for settings, orders in (
        ({"null": "permutation", "permutations": 49, "seed": 3}, permuted),
        ({"time_series": True}, [index.roll(shift) for shift in range(m)]),
    ):
        draws = torch.stack([(k * other[order][:, order]).sum() for order in orders])
        result = hsic_test(x, y, RBF(2.0), RBF(2.0), rank=rank, **settings)
        assert result.statistic == pytest.approx(draws[0].item() / (m - 1) ** 2, rel=1e-6)
        assert result.p_value == pytest.approx((draws >= draws[0]).double().mean().item())


@pytest.mark.filterwarnings("ignore:A few samples dominate")
def test_few_features_keep_the_level():
    assert 0.02 < rejections(lambda r: r.normal(size=(2, 60, 10)), 250, rank=4, null="gamma") < 0.09


@pytest.mark.parametrize(
    "settings", [{}, {"null": "permutation", "permutations": 99}, {"time_series": True}], ids=str
)
def test_a_rank_lifts_the_limit_on_rows(settings):
    x, noise = torch.randn(2, 10_240)
    y = 0.1 * x**2 + noise
    result = hsic_test(x, y, RBF(1.0), RBF(1.0), rank=32, **settings)
    assert result.p_value <= 0.01 < hsic_test(x, noise, RBF(1.0), RBF(1.0), rank=32, **settings).p_value
    assert result.statistic == hsic(x, y, RBF(1.0), RBF(1.0), rank=32).item()


FACTORS = {(1, 1): 0.1, (6**0.5, 6**0.5): 0.7, (0.5, 0.5): 0.1, (0.5, 6**0.5): 0.05, (6**0.5, 0.5): 0.05}


def standardised(x):
    return (x - x.mean(0)) / x.std(0, correction=0)


@pytest.mark.parametrize(
    ("m", "columns", "way", "tolerance"),
    [
        (300, 2, "_Fused", 1e-9),
        (2100, 2, "_Fused", 1e-4),
        (1100, 1, "_OnGrid", 1e-5),
        (600, 2, "_Tiles", 1e-9),
    ],
)
def test_each_way_gives_the_textbook_totals_at_every_bandwidth(m, columns, way, tolerance, monkeypatch):
    if way == "_Tiles":
        monkeypatch.setattr(gamma, "products_of", lambda *arguments: products._Tiles(*arguments[:3]))
    x, y = torch.randn(2, m, columns, dtype=torch.float64)
    test = gamma.CombinedTest([BoundKernel(RBF(0.9), rows, "") for rows in (x, y)], True, False)
    found, order = test._statistics, torch.randperm(m)
    assert type(found._products).__name__ == way
    grams = [{f: centred(reference.gaussian(0.9 * f)(rows)) for f in (1, 6**0.5, 0.5)} for rows in (x, y)]
    for index, (a, b) in enumerate(FACTORS):
        k, other = grams[0][a], grams[1][b]
        assert found.totals[index] == pytest.approx((k * other).sum().item(), rel=tolerance)
        assert found.moments[index].mean == pytest.approx(
            (k.trace() * other.trace()).item() / (m - 1), rel=tolerance
        )
        squares = found.moments[index].sides[0].squares
        assert squares == pytest.approx(u_centred(k).square().sum().item(), rel=tolerance)
        expected = (k * other[order][:, order]).sum().item()
        assert found.reordered([order])[0, index] == pytest.approx(expected, rel=tolerance)


def test_the_default_is_simes_combination_of_five_tests_with_the_median_statistic():
    x, noise = torch.randn(2, 1500, 2, dtype=torch.float64)
    x, y = standardised(x), standardised(0.04 * x + noise)
    sigmas = [RBF().fit(rows).sigma.item() for rows in (x, y)]
    tests = [hsic_test(x, y, RBF(a * sigmas[0]), RBF(b * sigmas[1]), null="gamma") for a, b in FACTORS]
    p_values, weights = np.array([test.p_value for test in tests]), np.array([*FACTORS.values()])
    result = hsic_test(x, y)
    assert result.statistic == pytest.approx(hsic(x, y).item(), rel=1e-9)
    # The tests sample other rows for their skewness.
    assert result.p_value == pytest.approx(min(p / weights[p_values <= p].sum() for p in p_values), rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "signal", [lambda x: 0.15 * x, lambda x: 0.4 * np.sin(4 * x)], ids=["linear", "waves"]
)
def test_several_bandwidths_find_more_than_the_median(signal):
    def pair(random):
        x, noise = random.normal(size=(2, 300))
        return x, signal(x) + noise

    single = np.mean(
        [hsic_test(*pair(np.random.default_rng(s)), RBF(), RBF()).p_value <= 0.05 for s in range(300)]
    )
    assert rejections(pair, 300) > single + 0.1
