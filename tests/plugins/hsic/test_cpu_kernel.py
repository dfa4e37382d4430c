"""What is particular to the fused CPU back end: its edges, its threads and its cache."""

import os
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernwerk import Ranks
from kernwerk_plugins.hsic import hsic
from kernwerk_plugins.hsic._backends.common import gaussian_input
from kernwerk_plugins.hsic._backends.cpu import packing, simd, statistic, tiles
from kernwerk_plugins.kernels import RBF
from reference import hsic as reference

pytestmark = pytest.mark.usefixtures("always_fused")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def value_and_gradients(m=1500):
    x, y = torch.randn(2, m, 3, generator=torch.Generator().manual_seed(0)).requires_grad_().unbind()
    value = hsic(x, y, RBF(2.0), RBF(1.0))
    return torch.cat([part.flatten() for part in (value, *torch.autograd.grad(value, (x, y)))])


@pytest.mark.filterwarnings("ignore:The kernel on")
@given(
    m=st.integers(4, 40) | st.sampled_from([95, 96, 97, 191, 192, 193, 384, 385, 590]),
    widths=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    wanted=st.sampled_from([(True, True), (True, False), (False, True), (False, False)]),
    estimator=st.sampled_from(["biased", "unbiased"]),
    dtypes=st.tuples(*[st.sampled_from([torch.float32, torch.float64])] * 2),
)
def test_any_shape_and_choice_of_gradients(m, widths, wanted, estimator, dtypes):
    torch.manual_seed(m)
    x, y = (
        torch.randn(d, m, dtype=t).T.requires_grad_(w) for d, t, w in zip(widths, dtypes, wanted, strict=True)
    )
    sigmas = [d**0.5 for d in widths]
    value = hsic(x, y, *map(RBF, sigmas), estimator)
    if any(wanted):
        value.backward()
    expected, *gradients = reference.value_and_gradients(x, y, *map(reference.gaussian, sigmas), estimator)
    assert value.item() == pytest.approx(expected.item(), rel=1e-4, abs=1e-6 / m)
    for rows, gradient, is_wanted in zip((x, y), gradients, wanted, strict=True):
        assert (rows.grad - gradient).norm() <= 1e-4 * gradient.norm() if is_wanted else rows.grad is None


@pytest.mark.parametrize(("dtype", "lowest"), [(np.float32, -60), (np.float64, -500)])
def test_the_exponential_is_exact_to_three_roundings(dtype, lowest):
    import numba

    @numba.njit
    def in_place(values):
        for at in range(0, len(values), simd.lanes(values)):
            simd.store(values, at, simd.exp2(simd.load(values, at)))

    exponents = np.r_[-1e30, np.linspace(lowest, 0, 2**16 - 1)].astype(dtype)
    in_place(found := exponents.copy())
    np.testing.assert_allclose(found, np.exp2(exponents.clip(lowest).astype(float)), 3 * np.finfo(dtype).eps)
    assert found[-1] == 1


@pytest.mark.parametrize("has_openmp", [True, False])
def test_any_number_of_threads_gives_the_same_bits(has_openmp, set_threads, monkeypatch):
    set_threads(1)
    expected, teams, on_threads = value_and_gradients(), [], tiles._on_threads
    monkeypatch.setattr(tiles, "_on_threads", lambda work, n: teams.append(n) or on_threads(work, n))
    if not has_openmp:
        monkeypatch.setattr(tiles, "_torch_openmp", lambda: None)
    for threads in (1, 2, 3, 5):
        set_threads(threads)
        assert all(torch.equal(value_and_gradients(), expected) for _ in range(3))
    assert {*teams} == {2, 3, 5}


@pytest.mark.skipif(sys.platform != "linux", reason="only on Linux is torch known to use GNU's OpenMP")
def test_it_works_on_the_threads_that_torch_has_started(set_threads):
    set_threads(3)
    torch.ones(10**6).exp()
    before, seen = {thread.id for thread in psutil.Process().threads()}, []
    tiles._on_threads(lambda _=None: seen.append(threading.get_native_id()), 3)
    assert len({*seen}) == 3
    assert {*seen} <= before


def test_several_callers_at_once():
    expected = value_and_gradients()
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(each, expected) for each in pool.map(value_and_gradients, [1500] * 6))


def test_an_interrupt_stops_all_threads_and_is_raised(set_threads, monkeypatch):
    set_threads(2)
    calls, sweep = [], statistic._sweep

    def interrupted(*arguments):
        calls.append(0)
        if len(calls) == 3:
            raise KeyboardInterrupt
        sweep(*arguments)

    monkeypatch.setattr(tiles, "_WORK_IN_A_CALL", 0)
    monkeypatch.setattr(statistic, "_sweep", interrupted)
    with pytest.raises(KeyboardInterrupt):
        value_and_gradients(6000)
    assert len(calls) < 100


@pytest.mark.parametrize("count", [2, 3, 7])
def test_the_ranks_rounds_cover_each_pair_of_rows_once(count):
    x = y = packing.pack(gaussian_input(torch.randn(800, 2)), np.float64, "x")
    sums = np.zeros((1, len(x.rows)))
    arguments = x, y, np.zeros((2, len(x.rows))), sums, sums[:0], sums[:0]
    for index in range(count):
        tiles.run(statistic._sweep, arguments, 800, 1, Ranks(index, count))
    gram = np.exp2(-np.square(y.rows[:800, None] - y.rows[:800]).sum(2) / 2)
    np.testing.assert_allclose(sums[0, :800] + 799 * y.offset, gram.sum(1) - 1)


def test_memory_is_linear_in_the_rows():
    value_and_gradients()
    tracemalloc.start()
    value_and_gradients(8000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 8000 * 24 < peak < 8000 * 500


@pytest.mark.slow
def test_a_second_process_compiles_nothing_and_any_processor_will_do(tmp_path):
    program = (
        "import torch; from kernwerk_plugins.hsic import hsic; x = torch.linspace(0, 9, 300);"
        "print('value', hsic(x, x.sin()).item())"
    )
    # Numba then assumes no vector instructions beyond the architecture's first.
    settings = {"NUMBA_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1", "NUMBA_CPU_NAME": "generic"}
    first, second = (
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | settings, text=True)
        for _ in range(2)
    )
    assert ("data saved" in first, "data saved" in second, "data loaded" in second) == (True, False, True)
    x = torch.linspace(0, 9, 300)
    assert float(second.split("value")[1]) == pytest.approx(hsic(x, x.sin()).item(), rel=1e-5)
