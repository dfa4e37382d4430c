import pytest
import torch
from sklearn import metrics

from kernwerk import KernwerkError
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.losses import AbsoluteError, CrossEntropy, GroupDRO, SquaredError, WeightedSum


@pytest.mark.parametrize("one_hot", [False, True])
def test_losses_on_classes_match_scikit_learn(one_hot):
    scores, labels = torch.randn(30, 3, dtype=torch.float64), torch.arange(30) % 3
    indicators = torch.eye(3)[labels]
    target = indicators if one_hot else labels
    assert CrossEntropy()(scores, target) == pytest.approx(metrics.log_loss(labels, scores.softmax(1)))
    assert SquaredError()(scores, target) == pytest.approx(metrics.mean_squared_error(indicators, scores))
    assert AbsoluteError()(scores, target) == pytest.approx(metrics.mean_absolute_error(indicators, scores))


def test_a_column_and_a_vector_do_not_broadcast():
    values = torch.randn(10)
    assert SquaredError()(values, values[:, None]) == AbsoluteError()(values[:, None], values) == 0


def test_a_weighted_sum_adds_values_and_inherits_properties():
    batch, hsic = (torch.randn(20), torch.randn(20), torch.randn(20, 2)), HSICLoss(estimator="unbiased")
    both = WeightedSum([hsic, SquaredError()], [10, 0.5])
    torch.testing.assert_close(both(*batch), 10 * hsic(*batch) + 0.5 * SquaredError()(*batch))
    assert (both.spans_batch, both.offset_free, both.min_batch_size) == (True, False, 4)
    assert WeightedSum([hsic, SquaredError()], torch.tensor([1.0, 0.0])).offset_free


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CrossEntropy()(torch.ones(4, 1), torch.ones(4)), "always 0"),
        (lambda: CrossEntropy()(torch.ones(2, 3), torch.tensor([0, 3])), "0 to 2"),
        (lambda: SquaredError()(torch.ones(4), torch.ones(1)), "same number of rows"),
        (lambda: WeightedSum([SquaredError()], [1, 2]), "1 losses but 2 weights"),
        (lambda: WeightedSum([SquaredError()], [0]), "positive weight"),
        (lambda: WeightedSum([SquaredError()], [-1]), "greater than or equal to 0"),
        (lambda: WeightedSum([SquaredError()], [float("inf")]), "finite"),
        (lambda: WeightedSum([SquaredError()], "atuo"), "Did you mean 'auto'"),
        (lambda: GroupDRO(SquaredError(), float("nan")), "step_size is nan"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(KernwerkError, match=message):
        call()
