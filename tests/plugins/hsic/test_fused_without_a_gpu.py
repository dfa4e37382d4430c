"""What the fused path refuses, and that it compiles. tests/gpu checks its numbers."""

import os
import re
import sys
from importlib.util import find_spec
from itertools import product

import pytest
import torch

from kernwerk import KernwerkError, Ranks
from kernwerk_plugins.hsic import hsic
from kernwerk_plugins.hsic._backends import triton_checks as fused
from kernwerk_plugins.kernels import RBF, Linear
from reference.triton_compiler import compile_instead_of_launching, resources

needs_compiler = pytest.mark.skipif(
    not find_spec("triton") or "TRITON_INTERPRET" in os.environ,
    reason="Triton is not installed, or is set to interpret",
)


def rows(m=10, width=3):
    return torch.randn(m, width, dtype=torch.float64)


def test_another_kernel_is_refused():
    with pytest.raises(KernwerkError, match="that on y is not one"):
        hsic(rows(), rows(), RBF(), Linear(), fused=True)


def test_without_triton_only_the_fused_path_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert hsic(rows(), rows()) > 0
    with pytest.raises(KernwerkError, match="needs Triton"):
        hsic(rows(), rows(), fused=True)


@needs_compiler
def test_the_cpu_and_old_gpus_are_refused(monkeypatch):
    with pytest.raises(KernwerkError, match="rows are on cpu"):
        hsic(rows(), rows(), fused=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(KernwerkError, match=r"capability 8\.0 or more, not 7\.5"):
        fused._check_device(torch.device("cuda"))


@pytest.mark.slow
@needs_compiler
def test_every_variant_compiles_for_the_h100(monkeypatch, tmp_path):
    from kernwerk_plugins.hsic._backends.triton_launch import run_kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "1")
    variants = compile_instead_of_launching(monkeypatch)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda tensor, group: None)
    # Other sizes, widths and ranks must not add variants to the 6 of the first pass and 15 of the second.
    cases = [(1000, (1, 32, 784), Ranks()), (16, (1, 2, 33), Ranks()), (65, (1, 7, 65), Ranks(1, 2))]
    for m, widths, ranks in cases:
        for x_width, y_width, wanted in product(widths, widths, (False, True)):
            run_kernels(
                *(rows(m, width).requires_grad_(wanted) for width in (x_width, y_width)), False, ranks
            )
    assert len(variants) == 21
    for compiled in variants.values():
        code, used = compiled.asm["ptx"], resources(compiled, tmp_path)
        assert ".target sm_90" in code
        assert set(re.findall(r"wgmma\.mma_async\S*\.(f32\.\w+\.\w+)", code)) == {"f32.f16.f16"}
        # Beyond these, row sums cross warps, tiles spill from registers, or a unit holds only one program.
        assert code.count("shfl.sync") <= 32
        assert used.stack <= 256
        assert used.shared <= 112 * 1024
