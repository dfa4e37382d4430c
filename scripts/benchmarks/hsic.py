"""Times HSIC's value and gradient beside the textbook and dense forms, on the same inputs in one run.

Run it on a quiet machine:  .venv/bin/python scripts/benchmark_hsic.py [--sizes 32 4096] [--device cuda]
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from kernwerk_plugins.hsic import hsic
from kernwerk_plugins.kernels import RBF

Form = Callable[[Tensor, Tensor], Tensor]


def gram(x: Tensor, sigma: float) -> Tensor:
    norms = x.square().sum(1)
    return torch.exp(-(norms[:, None] + norms - 2 * x @ x.T) / (2 * sigma**2))


def forms(sigma: float) -> dict[str, Form]:
    kernels = RBF(sigma), RBF(1.0)

    def textbook(x: Tensor, y: Tensor) -> Tensor:
        centring = torch.eye(len(x), device=x.device) - 1 / len(x)
        return torch.trace(gram(x, sigma) @ centring @ gram(y, 1.0) @ centring) / (len(x) - 1) ** 2

    def dense(x: Tensor, y: Tensor) -> Tensor:
        k = gram(x, sigma)
        means = k.mean(0)
        return ((k - means - means[:, None] + means.mean()) * gram(y, 1.0)).sum() / (len(x) - 1) ** 2

    return {"textbook": textbook, "dense centred": dense, "kernwerk": lambda x, y: hsic(x, y, *kernels)}


def value_and_gradient(form: Form, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    value = form(x, y)
    return value.detach(), torch.autograd.grad(value, y)[0]


def median_seconds(candidates: dict[str, Form], x: Tensor, y: Tensor, budget: float) -> dict[str, float]:
    """The forms take turns, so that a busy moment slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in candidates}
    deadline = time.perf_counter() + budget
    while time.perf_counter() < deadline or len(times["kernwerk"]) < 3:
        for name, form in candidates.items():
            turn_ends = time.perf_counter() + 0.1
            while (start := time.perf_counter()) < turn_ends:
                value_and_gradient(form, x, y)[1][0, 0].item()  # Reading a number waits for a GPU.
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[32, 256, 1024, 4096])
    parser.add_argument("--columns", type=int, default=32)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    torch.manual_seed(0)
    candidates = forms(sigma=options.columns**0.5)
    print(f"d={options.columns}, one output, float32, {options.device}, {torch.get_num_threads()} threads\n")
    print("| m | textbook, ms | dense centred, ms | Kernwerk, ms | against textbook | against dense |")
    print("| ---: " * 6 + "|")
    for m in options.sizes:
        x = torch.randn(m, options.columns, device=options.device)
        y = (x[:, :1].sin() + 0.5 * torch.randn_like(x[:, :1])).requires_grad_()
        expected = value_and_gradient(candidates["dense centred"], x.double(), y.double())
        for name, form in candidates.items():
            for found, wanted in zip(value_and_gradient(form, x, y), expected, strict=True):
                if (found - wanted).norm() > 1e-3 * wanted.norm():
                    raise SystemExit(f"At m={m}, the form {name!r} disagrees with float64.")
        textbook, dense, ours = (1000 * s for s in median_seconds(candidates, x, y, budget=5).values())
        ratios = f"{textbook / ours:.1f}× | {dense / ours:.1f}×"
        print(f"| {m} | {textbook:.4g} | {dense:.4g} | {ours:.4g} | {ratios} |")


if __name__ == "__main__":
    main()
