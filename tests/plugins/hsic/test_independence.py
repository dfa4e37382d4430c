import numpy as np
import pytest
import torch
from scipy.signal import lfilter

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.hsic import hsic_test
from kernwerk_plugins.kernels import RBF, Linear
from reference import hsic as reference


def rejections(make, runs, **settings):
    random = np.random.default_rng(0)
    return np.mean([hsic_test(*make(random), **settings).p_value <= 0.05 for _ in range(runs)])


@pytest.mark.parametrize("settings", [{}, {"null": "permutation", "permutations": 59}], ids=str)
@pytest.mark.parametrize("columns", [1, 30])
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
def test_a_constant_depends_on_nothing(settings):
    assert hsic_test(torch.randn(40), np.ones(40), **settings).p_value == 1


@pytest.mark.parametrize(
    ("x", "settings", "message"),
    [
        (np.arange(4), {}, "at least 6"),
        (["a"] * 9, {}, "rows of numbers"),
        (np.r_[1:9, np.nan], {}, "NaN"),
        (np.arange(9), {"null": "gama"}, "Did you mean 'gamma'"),
        (np.arange(9), {"null": "gamma", "time_series": True}, "leave it out"),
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
