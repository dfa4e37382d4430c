"""The statistics behind a diagnosis. They are private, but a comparison shows only one draw of each."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from scipy.signal import lfilter
from scipy.stats import norm

from kernwerk_plugins.shift import kernel_mean_matching
from kernwerk_plugins.shift._diagnosis import KINDS, split_rise
from kernwerk_plugins.shift._evaluation import stack_weights
from kernwerk_plugins.shift._statistics import two_sample_test
from kernwerk_plugins.shift._weighting import kernel_features

#: The mean of the first input at the new site, and what is added to its target.
SHIFTS = {
    "offset": (0, lambda x, noise: 1.5),
    "inputs": (1.5, lambda x, noise: 0),
    "relation": (0, lambda x, noise: -2 * x[:, 1]),
    "relation, by noise": (0, lambda x, noise: 4 * noise),
}


def residuals(random, mean=0, change=lambda x, noise: 0):
    """Of the best linear model of x₀²/2 + x₁, which is biased wherever x₀ has moved."""
    x, noise = random.normal(size=(600, 4)) + np.eye(4)[0] * mean, 0.4 * random.normal(size=600)
    return torch.tensor(x), (x[:, 0] ** 2 / 2 - 0.5 + noise + change(x, noise))[:, None]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("kind", SHIFTS)
def test_a_shift_of_one_kind_is_attributed_to_it(kind, seed):
    random = np.random.default_rng(seed)
    old, new = residuals(random), residuals(random, *SHIFTS[kind])
    rise = split_rise(*old, *new)
    total = np.mean(new[1] ** 2) - np.mean(old[1] ** 2)
    assert sum(getattr(rise, each) for each in KINDS) == pytest.approx(total)
    assert getattr(rise, kind.split(",")[0]) > 0.8 * total
    assert rise.causes[0] == kind.split(",")[0]


@pytest.mark.parametrize("kind", ["spikes", "drift"])
def test_chance_is_given_no_cause(kind):
    random, rises, named = np.random.default_rng(0), 0, 0
    for _ in range(40):
        x, noise = torch.tensor(random.normal(size=(500, 2))), random.normal(size=(500, 1))
        if kind == "spikes":
            noise += random.exponential(30, (500, 1)) * (random.random((500, 1)) < 0.05) - 1.5
        else:
            noise = lfilter([1], [1, -0.8], noise, axis=0)
        rises += np.mean(noise[250:] ** 2) > 1.1 * np.mean(noise[:250] ** 2)
        named += bool(split_rise(x[:250], noise[:250], x[250:], noise[250:]).causes)
    assert named <= 3 < 10 <= rises


def test_inputs_without_overlap_are_not_split():
    random = np.random.default_rng(0)
    assert not split_rise(*residuals(random), *residuals(random, 10)).is_separable


def p_value(first, second):
    features = kernel_features(torch.tensor(np.r_[first, second][:, None]), 12).numpy()
    return two_sample_test([features[: len(first)]], [features[len(first) :]])[1]


@pytest.mark.parametrize("persistence", [0, 0.9])
def test_the_two_sample_test_keeps_its_level_in_time(persistence):
    series = lfilter([1], [1, -persistence], np.random.default_rng(0).normal(size=(200, 900)))[:, 100:]
    assert np.mean([p_value(each[:400], each[400:]) <= 0.05 for each in series]) <= 0.06
    if persistence:  # The control: rows that are taken for independent.
        shuffled = (map(np.random.default_rng(0).permutation, np.split(each, 2)) for each in series[:40])
        assert np.mean([p_value(*pair) <= 0.05 for pair in shuffled]) > 0.5


@pytest.mark.parametrize("rows", [1, 5, 10])
def test_a_few_rows_that_agree_by_chance_have_not_moved(rows):
    samples = np.eye(3)[np.random.default_rng(0).choice(3, (200, 300 + rows), p=[0.6, 0.3, 0.1])]
    assert np.mean([two_sample_test([each[:300]], [each[300:]])[1] <= 0.05 for each in samples]) <= 0.05


def test_the_two_sample_test_sees_a_change_of_mean_or_of_spread():
    first, second = lfilter([1], [1, -0.5], np.random.default_rng(0).normal(size=(2, 400)))
    assert max(p_value(first, second + 1), p_value(first, 2.5 * second)) < 0.01


def effective_rows(weights):
    return weights.sum() ** 2 / np.square(weights).sum()


def test_the_weights_approach_the_ratio_of_the_densities():
    random = np.random.default_rng(0)
    x, z = random.normal(size=(2000, 1)), random.normal(0.7, 0.7, (2000, 1))
    weights, ratio = kernel_mean_matching(x, z), norm.pdf(x[:, 0], 0.7, 0.7) / norm.pdf(x[:, 0])
    assert np.corrcoef(weights, ratio)[0, 1] > 0.98
    assert effective_rows(weights) == pytest.approx(effective_rows(ratio), rel=0.1)
    assert effective_rows(kernel_mean_matching(x, random.normal(size=(2000, 1)))) > 1950


def test_the_stacks_weights_are_the_minimum_on_the_simplex():
    """Each of these methods adds enough to be kept."""
    random, groups = np.random.default_rng(0), np.repeat([0, 1], [80, 20])
    errors = (
        random.normal(size=(100, 1)) + random.normal(size=(4, 100, 1)) * np.c_[[1, 1.5, 1.5, 2]][..., None]
    )

    prior = np.array([0.5, 0.5, 1, 1])

    def mean_square(weights):
        parts = np.split(np.tensordot(weights, errors, 1), [80])
        return np.mean([part.var() + 0.3 * part.mean() ** 2 for part in parts])

    penalty = 0.5 / 2 * min(map(mean_square, np.eye(4)))
    peer = minimize(
        lambda w: mean_square(w) + penalty * prior.mean() * np.sum((w - prior / 3) ** 2 / prior),
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-12,
    )
    np.testing.assert_allclose(stack_weights(errors, groups, prior), peer.x, atol=1e-5)


def test_the_stack_drops_copies_and_members_that_add_only_noise():
    random = np.random.default_rng(0)
    noise, first, second, extra = random.normal(size=(4, 2000, 1)) * np.c_[[1, 0.4, 0.4, 0.5]][..., None]
    errors = noise + np.stack([first, first + 0.01 * extra, second, first + extra])
    weights = stack_weights(errors, np.arange(2000) % 4, np.ones(4))
    assert [*sorted(weights[:2]), *weights[2:]] == pytest.approx([0, 0.5, 0.5, 0], abs=0.05)
    assert np.count_nonzero(weights) == 2


def test_a_large_old_group_hides_none_of_a_new_offset():
    random = np.random.default_rng(0)
    groups, x = np.repeat([0, 1], [900, 100]), torch.from_numpy(random.normal(size=(2000, 1)))
    old, new = np.array([[2.0], [-2.0]])[groups], np.resize([[5.0], [1.0]], (1000, 1))
    assert split_rise(x[:1000], old, x[1000:], new, groups)[:3] == pytest.approx([9, 0, 0], abs=0.1)
