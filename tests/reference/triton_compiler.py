"""Compiles Triton kernels for a GPU that is not there."""

import re
import subprocess
from types import SimpleNamespace


def compile_instead_of_launching(monkeypatch, capability=90):
    """Returns a dict that gains each variant. Triton specialises on the real arguments, as in a launch."""
    import triton
    from triton.backends.compiler import GPUTarget

    absent = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    variants = {}

    def launcher(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.warmup(*arguments, grid=grid, **options)
            variants[compiled.hash] = compiled

        return launch

    monkeypatch.setattr(triton.runtime.driver, "_active", absent)
    monkeypatch.setattr(triton.JITFunction, "__getitem__", launcher)
    return variants


def resources(compiled, folder):
    """Registers and bytes of stack for each thread, and bytes of shared memory for each program."""
    import triton

    (path := folder / "kernel.cubin").write_bytes(compiled.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path]
    registers, stack = re.search(
        r"REG:(\d+) STACK:(\d+)", subprocess.check_output(command, text=True)
    ).groups()
    return SimpleNamespace(registers=int(registers), stack=int(stack), shared=compiled.metadata.shared)
