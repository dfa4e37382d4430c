"""Other machines' rules, imitated; and caches that are damaged or stale."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import kernwerk_plugins.hsic
from kernwerk_plugins.hsic import CKA, GroupHSICLoss, HSICLoss, Offset, cka, hsic, hsic_test
from kernwerk_plugins.hsic._backends.cpu.simd import cache_on_disk
from kernwerk_plugins.kernels import RBF, Laplacian, Matern
from reference import hsic as reference


class WithoutFloat64(TorchFunctionMode):
    """Tensors stay on the CPU. Those that were moved to MPS, or computed there, carry a mark."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        given = tree_leaves((args, kwargs))
        is_there = any(vars(each).get("on_mps") for each in given if isinstance(each, torch.Tensor))
        if function == torch.Tensor.is_mps.__get__:
            return is_there
        if function == torch.Tensor.is_cpu.__get__:
            return not is_there
        if function == torch.Tensor.device.__get__:
            return torch.device("mps" if is_there else "cpu")
        if function is torch.Tensor.cpu:
            return args[0].clone()
        moves = any(isinstance(each, str | torch.device) and str(each) == "mps" for each in given)
        args, kwargs = tree_map_only(
            (str, torch.device), lambda v: "cpu" if str(v) == "mps" else v, (args, kwargs)
        )
        result = function(*args, **kwargs)
        result = result.clone() if moves else result
        for each in tree_leaves(result) if moves or is_there else ():
            if isinstance(each, torch.Tensor):
                assert each.dtype != torch.float64, "MPS has no float64."
                each.on_mps = True
        return result


def cka_metric(x, y, device):
    return CKA(RBF()).to(device)(x, y)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y, at: hsic(x, y, RBF(learnable=True).to(at), Laplacian().to(at)),
        lambda x, y, at: HSICLoss().to(at)(x, y, y),
        lambda x, y, at: GroupHSICLoss().to(at)(x, y, y, y[:, 0], x),
        lambda x, y, at: cka(x, y),
        cka_metric,
        lambda x, y, at: Offset(2).to(at).fit(x, y)(x).square().sum(),
        lambda x, y, at: Matern().to(at)(x, y).sum(),
        lambda x, y, at: x.sum() * hsic_test(x, y, RBF().to(at), permutations=9).statistic,
    ],
)
def test_a_device_without_float64(function):
    x, y = torch.randn(30, 2, requires_grad=True), torch.randn(30, 2)
    expected = function(x, y, "cpu")
    with WithoutFloat64():
        found = function(x.to("mps"), y.to("mps"), "mps")
        assert found.is_mps
    assert_close(*((value, *torch.autograd.grad(value, x)) for value in (found, expected)))


def test_a_rank_needs_no_median_with_indices():
    """CUDA refuses that under deterministic algorithms."""

    class Deterministic(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            assert not isinstance(result, torch.return_types.median | torch.return_types.nanmedian)
            return result

    x = torch.randn(300)
    with Deterministic():
        assert_close(hsic(x, x.sin(), rank=64), hsic(x, x.sin()))


def halved(x):
    return x / 2


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[data.index(b"halved")] ^= 1
    path.write_bytes(data)


def swap_in_another(path):
    shutil.copy(path.with_name(path.name.replace(".1.", ".2.")), path)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [("*.nbi", lambda path: os.truncate(path, 30)), ("*.1.nbc", flip_a_byte), ("*.1.nbc", swap_in_another)],
)
def test_a_damaged_numba_cache_is_rebuilt(pattern, damage, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    first, second, third = (cache_on_disk(numba.njit(halved)) for _ in range(3))
    assert (first(3.0), first(3)) == (1.5, 1.5)
    damage(next(tmp_path.rglob(pattern)))
    assert (second(5.0), third(7.0)) == (2.5, 3.5)
    assert (len(second.stats.cache_hits), len(third.stats.cache_hits)) == (0, 1)


def test_a_numba_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    function = cache_on_disk(numba.njit(halved))
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "cache").touch()
    assert function(3.0) == 1.5


def printed(program, **variables):
    output = subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables, text=True)
    return torch.tensor([*map(float, output.split())], dtype=torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize("vector_bytes", [32, 128], ids=["Arm", "AVX-512"])
def test_other_vector_widths(vector_bytes, tmp_path):
    program = f"""
import torch
from kernwerk_plugins.hsic._backends.cpu import simd
simd.VECTOR_BYTES = {vector_bytes}
from kernwerk_plugins.hsic import hsic
from kernwerk_plugins.kernels import RBF
x, y = torch.randn(2, 333, 3, generator=torch.Generator().manual_seed(0)).requires_grad_().unbind()
value = hsic(x, y, RBF(2.0), RBF(1.0))
print(value.item(), *torch.cat(torch.autograd.grad(value, (x, y))).flatten().tolist())
"""
    found = printed(program, NUMBA_CACHE_DIR=str(tmp_path))
    x, y = torch.randn(2, 333, 3, generator=torch.Generator().manual_seed(0))
    value, *gradients = reference.value_and_gradients(x, y, *map(reference.gaussian, (2.0, 1.0)), "biased")
    assert found[0].item() == pytest.approx(value.item(), rel=1e-4)
    assert (found[1:] - torch.cat(gradients).flatten()).norm() < 1e-4 * found[1:].norm()


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
def test_the_compilers_cache_of_another_backward_formula_is_not_used(tmp_path):
    program = """
import torch
from kernwerk_plugins.hsic import HSICLoss
from kernwerk_plugins.kernels import RBF
torch._inductor.config.compile_threads = 1
loss, x = HSICLoss(RBF(1.0), RBF(2.0)), torch.linspace(0, 5, 40)
for function in (loss, torch.compile(loss, fullgraph=True)):
    prediction = x.sin().requires_grad_()
    function(prediction, x, x).backward()
    print(prediction.grad[3].item())
"""
    plugins = Path(kernwerk_plugins.hsic.__file__).parents[1]
    source = shutil.copytree(plugins, tmp_path / "other" / plugins.name) / "hsic" / "_autograd.py"
    formula = source.read_text(encoding="utf-8").replace("gradient * outer", "-gradient * outer")
    source.write_text(formula, encoding="utf-8")
    cache, path = str(tmp_path / "cache"), [str(tmp_path / "other"), *sys.path]
    eager, compiled = printed(program, TORCHINDUCTOR_CACHE_DIR=cache, PYTHONPATH=os.pathsep.join(path))
    assert compiled / eager == pytest.approx(-1, rel=1e-4)
    assert any(Path(cache, "aotautograd").iterdir())
    eager, compiled = printed(program, TORCHINDUCTOR_CACHE_DIR=cache)
    assert compiled / eager == pytest.approx(1, rel=1e-4)
