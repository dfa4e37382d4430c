import pytest
import torch

from kernwerk import KernwerkError
from kernwerk_plugins.hsic import HSICLoss, Offset, hsic
from kernwerk_plugins.kernels import RBF


def test_a_plain_training_loop_finds_the_slope_and_the_offset_finds_the_intercept():
    x = torch.randn(256, 2)
    y = 5 + x @ torch.tensor([1.0, -0.5]) + 0.1 * torch.randn(256)
    model, loss = torch.nn.Linear(2, 1), HSICLoss()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(200):
        optimizer.zero_grad()
        loss(model(x), y, x).backward()
        optimizer.step()
    corrected = torch.nn.Sequential(model, Offset().fit(model(x), y))
    assert (model(x)[:, 0] - y).square().mean() > 10
    assert (corrected(x)[:, 0] - y).square().mean() < 0.015


def test_class_residuals_are_one_hot_minus_logits():
    x, logits, labels = torch.randn(40, 1, 4, 4), torch.randn(40, 3), torch.randint(3, (40,))
    expected = hsic(x.flatten(1), torch.eye(3)[labels] - logits, RBF(4.0), RBF(1.0))
    torch.testing.assert_close(HSICLoss(RBF(4.0), RBF(1.0))(logits, labels, x), expected)


def test_fitted_bandwidths_are_frozen_and_travel_in_the_state_dict():
    first, later = [(torch.randn(50), torch.randn(50) * s, torch.randn(50, 3) * s) for s in (1, 3)]
    loss, reloaded = HSICLoss(), HSICLoss()
    loss(*first)
    sigma = loss.input_kernel.sigma.item()
    reloaded.load_state_dict(loss.state_dict())
    assert reloaded(*later) == loss(*later) != HSICLoss()(*later)
    assert loss.input_kernel.sigma.item() == sigma


def test_offset_matches_a_known_mean_and_is_stored():
    prediction = torch.randn(30, 2)
    reloaded = Offset(2)
    reloaded.load_state_dict(Offset(2).match_mean(prediction, [3.0, -1.0]).state_dict())
    torch.testing.assert_close(reloaded(prediction).mean(0), torch.tensor([3.0, -1.0]))
    with pytest.raises(KernwerkError, match="outputs=2"):
        Offset().fit(prediction, prediction)
    with pytest.raises(KernwerkError, match="each of the 2"):
        reloaded.match_mean(prediction, 1.0)


def test_bad_settings_are_refused_at_construction():
    with pytest.raises(KernwerkError, match="Did you mean 'unbiased'"):
        HSICLoss(estimator="unbiassed")
    with pytest.raises(KernwerkError, match="such as RBF"):
        HSICLoss(input_kernel="rbf")
