"""The GPU's tables, in Markdown. scripts/gpu runs this; under Triton's interpreter it is a rehearsal."""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from benchmarks.hsic import dense
from benchmarks.timing import agree, median_seconds
from kernwerk_plugins.hsic import hsic, hsic_test
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.matrix_kernel import MatrixKernelRegressor

REHEARSAL = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if REHEARSAL else "cuda"
#: Rows, input columns and outputs.
SHAPES = [(256, 32, 1), (4096, 32, 1), (16_384, 32, 1), (16_384, 32, 10), (16_384, 784, 10), (65_536, 32, 1)]
_RANK = 256
# The dense form holds at most so many matrices at once.
_DENSE_MATRICES = 10

Form = Callable[[Tensor, Tensor], Tensor]


def row(*cells: object) -> None:
    print("|", " | ".join(f"{c:.3g}" if isinstance(c, float) else str(c) for c in cells), "|")


def header(title: str, *cells: str) -> None:
    print(f"\n{title}\n")
    row(*cells)
    row(*["---:"] * len(cells))


def sample(m: int, columns: int, outputs: int) -> tuple[Tensor, Tensor]:
    """Scaled for a bandwidth of 1."""
    x, noise = torch.randn(m, columns, device=DEVICE), torch.randn(m, outputs, device=DEVICE)
    return x / columns**0.5, (x[:, :outputs].sin() + 0.5 * noise) / outputs**0.5


def ours(**options: Any) -> Form:
    return partial(hsic, x_kernel=RBF(1.0), y_kernel=RBF(1.0), **options)


def step(form: Form, x: Tensor, y: Tensor) -> tuple[float, Tensor]:
    value = form(x, y := y.detach().requires_grad_())
    (gradient,) = torch.autograd.grad(value, y)
    return value.item(), gradient  # Reading a number waits for all that the GPU was given.


def milliseconds(work: dict[str, Callable[[], object]]) -> dict[str, float]:
    seconds = median_seconds(work, budget=0, least=1) if REHEARSAL else median_seconds(work, budget=2)
    return {name: 1000 * each for name, each in seconds.items()}


def exact_hsic() -> None:
    title = "HSIC and its gradient in y, float32. The error is that of the fused gradient against float64."
    header(title, "m", "d", "outputs", "dense, ms", "default, ms", "fused, ms", "dense / fused", "error")
    for shape in [(40, 32, 1)] if REHEARSAL else SHAPES:
        x, y = sample(*shape)
        forms = {"dense": partial(dense, sigmas=(1.0, 1.0)), "default": ours(), "fused": ours(fused=True)}
        if not REHEARSAL and _DENSE_MATRICES * 4 * len(x) ** 2 > torch.cuda.mem_get_info()[1]:
            del forms["dense"]
        expected = step(ours(), x.double(), y.double())
        found = {name: step(form, x, y) for name, form in forms.items()}
        for name, results in found.items():
            for pair in zip(results, expected, strict=True):
                agree(f"At {shape}, {name}", *pair, 1e-2 if name == "dense" else 1e-3)
        error = ((found["fused"][1] - expected[1]).norm() / expected[1].norm()).item()
        times = milliseconds({name: partial(step, form, x, y) for name, form in forms.items()})
        ratio = times["dense"] / times["fused"] if "dense" in times else ""
        row(*shape, times.get("dense", "too large"), times["default"], times["fused"], ratio, error)


def linear_time_hsic() -> None:
    header(f"The same with rank={_RANK}, d=32 and one output.", "m", "ms", "value / exact")
    for m in [300] if REHEARSAL else [16_384, 100_000, 1_000_000]:
        x, y = sample(m, 32, 1)
        work = partial(step, ours(rank=_RANK), x, y)
        value = work()[0]
        row(m, milliseconds({"rank": work})["rank"], value / ours()(x, y).item() if m <= 100_000 else "")


def beside_the_cpu(name: str, work: Callable[[str], Any], tolerance: float) -> None:
    work(DEVICE)  # The first call loads CUDA's libraries.
    results, seconds = [], []
    for device in ("cpu", DEVICE):
        start = time.perf_counter()
        results.append(work(device))
        seconds.append(time.perf_counter() - start)
    agree(name, results[1], results[0], tolerance)
    row(name, *seconds, seconds[0] / seconds[1])


def whole_jobs() -> None:
    title = f"One run each, with {torch.get_num_threads()} threads on the CPU."
    header(title, "work", "CPU, s", "GPU, s", "CPU / GPU")
    x, y = sample(50 if REHEARSAL else 4000, 32, 1)
    beside_the_cpu(f"`hsic_test`, n={len(x)}", lambda at: hsic_test(x.to(at), y.to(at)).statistic, 1e-3)
    random = np.random.default_rng(0)
    for rows, columns in [(30, 3)] if REHEARSAL else [(600, 10), (3000, 10)]:
        inputs = random.normal(size=(rows, columns))
        targets = np.sin(2 * inputs[:, :3]) @ random.normal(size=(3, 40)) + random.normal(size=(rows, 40))
        beside_the_cpu(f"matrix kernels, l={rows}, λ=0.01", partial(objective, inputs, targets), 1e-2)


def objective(inputs: np.ndarray, targets: np.ndarray, device: str) -> float:
    return MatrixKernelRegressor(lam=0.01, device=device).fit(inputs, targets).objective_


def main() -> None:
    torch.manual_seed(0)
    card = "A rehearsal on the CPU, whose times mean nothing" if REHEARSAL else torch.cuda.get_device_name()
    print(f"\n## {card}\n\ntorch {torch.__version__}, Triton {triton.__version__}")
    failures = []
    for table in (exact_hsic, linear_time_hsic, whole_jobs):
        try:
            table()
        except (Exception, SystemExit) as error:  # The other tables are still worth having.
            failures.append(f"error: {table.__name__} stopped with {error!r}")
    raise SystemExit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()
