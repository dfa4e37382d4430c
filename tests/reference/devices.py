"""Where tests/gpu runs: on a GPU, or as a rehearsal on the CPU under Triton's interpreter."""

import os

import pytest
import torch

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"

if not (REHEARSAL or torch.cuda.is_available()):
    pytest.skip("tests/gpu needs a GPU; test_gpu_script.py rehearses it", allow_module_level=True)

needs_two_gpus = pytest.mark.skipif(REHEARSAL or torch.cuda.device_count() < 2, reason="needs two GPUs")
needs_gpu = pytest.mark.skipif(REHEARSAL, reason="means nothing without a real GPU")


def sample(m, x_width=4, y_width=1):
    """Dependent rows on the CPU, for which a bandwidth of 1 is neither narrow nor wide."""
    generator = torch.Generator().manual_seed(m)
    x, noise = (torch.randn(m, width, generator=generator) for width in (x_width, y_width))
    return x / x_width**0.5, (x[:, :1].sin() + 0.3 * noise) / y_width**0.5


def value_and_gradients(function, x, y, device=DEVICE, wanted=(True, True)):
    x, y = (rows.detach().to(device).requires_grad_(each) for rows, each in zip((x, y), wanted, strict=True))
    value = function(x, y)
    assert value.device == x.device
    if any(wanted):
        value.backward()
    return value.detach(), x.grad, y.grad


def assert_near(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (torch.as_tensor(each).cpu().double() for each in (ours, theirs))
        assert ours.shape == theirs.shape
        assert (ours - theirs).norm() <= tolerance * theirs.norm()
