import numpy as np
import pytest
import torch
from scipy.signal import lfilter
from scipy.stats import gamma

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.hsic import hsic, hsic_test
from kernwerk_plugins.kernels import RBF, Laplacian, Linear
from reference import hsic as reference


def rejections(make, runs, **settings):
    random = np.random.default_rng(0)
    return np.mean([hsic_test(*make(random), **settings).p_value <= 0.05 for _ in range(runs)])


@pytest.mark.parametrize("settings", [{}, {"null": "permutation", "permutations": 59}], ids=str)
@pytest.mark.parametrize("columns", [1, pytest.param(30, marks=pytest.mark.slow)])
def test_level_on_independent_rows(columns, settings):
    assert 0.02 < rejections(lambda r: r.normal(size=(2, 60, columns)), 400, **settings) < 0.08


def test_only_the_shift_null_keeps_its_level_on_autocorrelated_series():
    def pair(random):
        return lfilter([1], [1, -0.9], random.normal(size=(2, 250)))[:, 50:]

    assert rejections(pair, 300, time_series=True) <= 0.08 < 0.5 < rejections(pair, 50)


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
        (["a"] * 9, {}, "rows of numbers"),
        (np.r_[1:9, np.nan], {}, "NaN"),
        (np.arange(9), {"null": "gama"}, "Did you mean 'gamma'"),
        (np.arange(9), {"null": "gamma", "time_series": True}, "leave it out"),
        (np.arange(9), {"rank": 0}, "whole number"),
        (np.arange(10_001), {"time_series": True}, "or a rank"),
    ],
)
def test_bad_input(x, settings, message):
    with pytest.raises(KernwerkError, match=message):
        hsic_test(x, x, **settings)


def test_units_do_not_matter_and_rare_values_are_warned_of():
    x = np.random.default_rng(0).normal(size=(300, 2))
    assert hsic_test(x * [1, 1000], x[:, 0]).p_value < 1e-10
    with pytest.warns(KernwerkWarning, match="null='permutation'"):
        hsic_test(x[:, 0] > 2, x[:, 1])


def centred(gram):
    return gram - gram.mean(0) - gram.mean(1, keepdim=True) + gram.mean()


def u_centred(gram):
    m, off = len(gram), gram - gram.diagonal().diag()
    sums = off.sum(0)
    return (off - (sums + sums[:, None]) / (m - 2) + sums.sum() / ((m - 1) * (m - 2))).fill_diagonal_(0)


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
    ids=["any kernel", "float64", "features", "too narrow for features", "float32", "repeated values"],
)
def test_each_path_to_the_gamma_null_gives_the_textbook_value(m, columns, kernel, change, tolerance):
    x, y = change(torch.randn(2, m, columns, dtype=torch.float64))
    grams = [{RBF: reference.gaussian, Laplacian: reference.laplacian}[kernel](1.5)(rows) for rows in (x, y)]
    k, other = map(centred, grams)
    total, mean = (k * other).sum(), k.trace() * other.trace() / (m - 1)
    variance = 2 * np.prod([u_centred(gram).square().sum() for gram in grams]) / (m * (m - 3))
    result = hsic_test(x, y, kernel(1.5), kernel(1.5))
    assert result.statistic == pytest.approx(total.item() / (m - 1) ** 2, rel=tolerance)
    assert result.p_value == pytest.approx(
        gamma.sf(total, mean**2 / variance, 0, variance / mean), abs=tolerance
    )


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


def test_few_features_keep_the_level():
    assert 0.02 < rejections(lambda r: r.normal(size=(2, 60, 10)), 250, rank=4) < 0.09


@pytest.mark.parametrize(
    "settings", [{}, {"null": "permutation", "permutations": 99}, {"time_series": True}], ids=str
)
def test_a_rank_lifts_the_limit_on_rows(settings):
    x, noise = torch.randn(2, 10_240)
    y = 0.1 * x**2 + noise
    result = hsic_test(x, y, RBF(1.0), RBF(1.0), rank=32, **settings)
    assert result.p_value <= 0.01 < hsic_test(x, noise, RBF(1.0), RBF(1.0), rank=32, **settings).p_value
    assert result.statistic == hsic(x, y, RBF(1.0), RBF(1.0), rank=32).item()
