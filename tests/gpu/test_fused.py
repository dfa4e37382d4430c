"""The Triton kernels against the float64 reference."""

import warnings

import pytest
import torch

from kernwerk import KernwerkError, KernwerkWarning
from kernwerk_plugins.hsic import HSICLoss, hsic
from kernwerk_plugins.hsic._backends import triton_checks as _fused
from kernwerk_plugins.kernels import RBF
from reference import hsic as reference
from reference.devices import (
    DEVICE,
    REHEARSAL,
    assert_near,
    needs_gpu,
    needs_two_gpus,
    sample,
    value_and_gradients,
)

pytestmark = pytest.mark.filterwarnings("ignore::kernwerk.KernwerkWarning")
ROWS = 67 if REHEARSAL else 333
ESTIMATORS = ["biased", "unbiased"]


@pytest.fixture(autouse=True)
def answered(monkeypatch):
    """For each call, whether the kernels gave the answer: one from the torch tiles would prove nothing."""
    calls, original = [], _fused.fused_gaussian

    def recorded(*arguments):
        outcome = original(*arguments)
        calls.append(outcome is not None)
        return outcome

    monkeypatch.setattr(_fused, "fused_gaussian", recorded)
    return calls


def fused(sigmas=(1.0, 1.0), estimator="biased"):
    return lambda x, y: hsic(x, y, *map(RBF, sigmas), estimator, fused=True)


@pytest.fixture
def check(answered):
    def compare(x, y, sigmas=(1.0, 1.0), estimator="biased", tolerance=2e-5, by_kernels=True):
        found = value_and_gradients(fused(sigmas, estimator), x, y)
        expected = reference.value_and_gradients(x, y, *map(reference.gaussian, sigmas), estimator)
        assert answered[-1] == by_kernels
        assert_near(found, expected, tolerance)

    return compare


@pytest.mark.parametrize(
    ("x_width", "y_width", "estimator"),
    [
        (1, 1, "unbiased"),
        (32, 1, "biased"),
        (1, 33, "unbiased"),
        (2, 10, "unbiased"),
        (784, 10, "biased"),
        (64, 129, "unbiased"),
    ],
)
def test_every_pair_of_widths(check, x_width, y_width, estimator):
    check(*sample(ROWS, x_width, y_width), estimator=estimator)


@pytest.mark.parametrize(
    ("m", "estimator"), [(2, "biased"), (4, "unbiased"), (63, "biased"), (64, "unbiased")]
)
def test_sizes_up_to_one_block(check, m, estimator):
    x, y = sample(m)
    check(3 * x, 3 * y, estimator=estimator)


@pytest.mark.parametrize("widths", [(3, 1), (40, 3)])
def test_programs_that_take_several_tiles(check, monkeypatch, widths):
    monkeypatch.setattr("kernwerk_plugins.hsic._backends.triton_launch._PROGRAMS", 6)
    check(*sample(129, *widths))


@pytest.mark.parametrize("wanted", [(False, False), (True, False), (False, True)])
def test_only_the_gradients_that_are_wanted(answered, wanted):
    x, y = sample(40)
    found = value_and_gradients(fused(), x, y, wanted=wanted)
    expected = reference.value_and_gradients(x, y, *[reference.gaussian(1.0)] * 2)
    kept = [0, *(i + 1 for i in (0, 1) if wanted[i])]
    assert answered == [True]
    assert_near([found[i] for i in kept], [expected[i] for i in kept], 2e-5)


@pytest.mark.parametrize("widths", [(1, 1), (5, 1), (1, 5), (5, 5), (40, 1), (5, 40), (40, 40)])
def test_the_value_alone(answered, widths):
    x, y = sample(40, *widths)
    expected = reference.unbiased(*(reference.gaussian(1.0)(rows.double()) for rows in (x, y)))
    assert_near([fused(estimator="unbiased")(x.to(DEVICE), y.to(DEVICE))], [expected], 2e-5)
    assert answered == [True]


def test_a_loss_with_learnable_bandwidths_on_strided_rows(answered):
    x, y = sample(50, 6, 3)
    results = []
    for device, dtype, is_fused in ((DEVICE, torch.float32, True), ("cpu", torch.float64, False)):
        loss = HSICLoss(RBF(learnable=True), RBF(learnable=True), fused=is_fused).to(device)
        inputs, target = (rows.to(device, dtype).T.contiguous().T for rows in (x, y))
        value = loss(torch.zeros_like(target), target, inputs[:, ::2])
        results.append([value.detach(), *torch.autograd.grad(value, [*loss.parameters()])])
    assert answered == [True]
    assert_near(*results, 1e-4)


def test_inputs_offset_by_ten_thousand(check):
    x, y = sample(ROWS)
    check(x + 10_000, y + 10_000)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_duplicate_rows(check, estimator):
    check(*(rows.repeat(2, 1) for rows in sample(ROWS // 2)), estimator=estimator)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_narrow_bandwidths(check, estimator):
    check(*sample(ROWS, 32), (0.12, 1e-2), estimator, tolerance=2e-4)


def test_wide_bandwidths(check):
    check(*sample(ROWS), (4.0, 3.0), tolerance=1e-4)


def test_a_wild_outlier_in_a_single_column(check):
    x, y = sample(ROWS)
    y[0] = 1e6
    check(x, y)


def test_autocast_and_tf32_change_nothing():
    rows = sample(40)
    expected = value_and_gradients(fused(), *rows)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(DEVICE, torch.bfloat16):
            found = value_and_gradients(fused(), *rows)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_near(found, expected, 0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy sees the overflow.
def test_what_float32_cannot_do_is_left_to_the_tiles(check):
    x, y = sample(40)
    check(x.double(), y.double(), tolerance=1e-10, by_kernels=False)
    check(x, y, (1.0, 1000.0), by_kernels=False)
    check(x.index_fill(0, torch.tensor(0), 1e3), y, by_kernels=False)
    check(x, y.index_fill(0, torch.tensor(0), 1e12), by_kernels=False)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("side", "bad"), [(0, torch.nan), (1, torch.inf)])
def test_nan_and_infinity(side, bad):
    rows = sample(40)
    rows[side][3] = bad
    with pytest.raises(KernwerkError, match=f"NaN or infinity in {'xy'[side]}"):
        value_and_gradients(fused(), *rows)


def test_a_kernel_that_sees_nothing_is_warned_of(answered):
    x, y = (rows.to(DEVICE) for rows in sample(40, 100))
    with pytest.warns(KernwerkWarning, match="on x is nearly the identity"):
        fused((0.1, 1.0))(x, y)
    with warnings.catch_warnings(action="error", category=KernwerkWarning):
        fused()(x, y)
    assert answered == [True, True]


@needs_gpu
@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(("m", "widths"), [(50_001, (32, 1)), (20_000, (1, 10)), (9_000, (784, 100))])
def test_many_rows_are_accurate_and_repeat_to_the_bit(answered, m, widths, estimator):
    x, y = sample(m, *widths)
    found, again = (value_and_gradients(fused(estimator=estimator), x, y) for _ in range(2))
    tiles = value_and_gradients(
        lambda *rows: hsic(*rows, RBF(1.0), RBF(1.0), estimator), x.double(), y.double()
    )
    assert answered == [True, True]
    assert_near(found, tiles, 1e-4)
    assert_near(found, again, 0)


@needs_gpu
def test_no_gram_block_is_stored(answered):
    rows = sample(65_536, 32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    value_and_gradients(fused(), *rows, wanted=(False, True))
    assert answered == [True]
    assert torch.cuda.max_memory_allocated() - before < 200e6


@needs_gpu
def test_the_host_waits_once():
    step, rows = fused(), [each.to(DEVICE) for each in sample(1000)]
    value_and_gradients(step, *rows)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            value_and_gradients(step, *rows)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


@needs_two_gpus
def test_rows_on_a_gpu_that_is_not_the_current_one():
    found, expected = (value_and_gradients(fused(), *sample(ROWS), device) for device in ("cuda:1", "cuda:0"))
    assert_near(found, expected, 1e-6)
