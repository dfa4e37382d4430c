"""The exact HSIC's value and gradient, beside the ways in which others compute it."""

import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from subprocess import check_output
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.timing import agree, cost_of, median_seconds, rates
from kernwerk import Kernel, KernwerkWarning
from kernwerk.report import Lines
from kernwerk_plugins.hsic import hsic
from kernwerk_plugins.hsic._backends.cpu import statistic
from kernwerk_plugins.hsic._backends.tiled import tiled_hsic
from kernwerk_plugins.kernels import RBF, Delta, Laplacian, Linear, Matern, Polynomial
from pages import Page, table

Form = Callable[[Tensor, Tensor], Tensor]

# The textbook form is cubic: the next size would take five minutes a call.
_MOST_TEXTBOOK_ROWS = 4096


class Case(NamedTuple):
    rows: int
    inputs: int = 32
    outputs: int = 1
    #: Each bandwidth is this times the root of the number of columns.
    width: float = 1.0

    @property
    def sigmas(self) -> tuple[float, float]:
        return self.width * self.inputs**0.5, self.width * self.outputs**0.5

    def sample(self) -> tuple[Tensor, Tensor]:
        torch.manual_seed(0)
        x = torch.randn(self.rows, self.inputs)
        return x, (x[:, : self.outputs].sin() + 0.5 * torch.randn(self.rows, self.outputs)).requires_grad_()


CASES = [
    *(Case(rows) for rows in (32, 256, 1024, 4096, 16384)),
    *(Case(rows, 784, 10) for rows in (32, 256, 4096)),
    *(Case(rows, width=0.1) for rows in (256, 4096)),
]


def gram(x: Tensor, sigma: float) -> Tensor:
    norms = x.square().sum(1)
    return torch.exp(-(norms[:, None] + norms - 2 * x @ x.T) / (2 * sigma**2))


def textbook(x: Tensor, y: Tensor, sigmas: tuple[float, float]) -> Tensor:
    centring = torch.eye(len(x)) - 1 / len(x)
    return torch.trace(gram(x, sigmas[0]) @ centring @ gram(y, sigmas[1]) @ centring) / (len(x) - 1) ** 2


def dense(x: Tensor, y: Tensor, sigmas: tuple[float, float]) -> Tensor:
    return of_grams(gram(x, sigmas[0]), gram(y, sigmas[1]))


def of_grams(k: Tensor, other: Tensor) -> Tensor:
    means = k.mean(0)
    return ((k - means - means[:, None] + means.mean()) * other).sum() / (len(k) - 1) ** 2


def keops(x: Tensor, y: Tensor, sigmas: tuple[float, float]) -> Tensor:
    from pykeops.torch import LazyTensor

    u, v = x / sigmas[0], y / sigmas[1]
    k, other = ((-LazyTensor(z[:, None]).sqdist(LazyTensor(z[None])) / 2).exp() for z in (u, v))
    means = k.sum(1) / len(x)
    shifts = means - means.mean() / 2
    return ((k - LazyTensor(shifts[:, None]) - LazyTensor(shifts[None])) * other).sum(1).sum() / (
        len(x) - 1
    ) ** 2


def value_and_gradient(form: Form, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    value = form(x, y)
    return value.detach(), torch.autograd.grad(value, y)[0]


def ours(case: Case) -> Form:
    kernels = [RBF(sigma) for sigma in case.sigmas]
    return lambda x, y: hsic(x, y, *kernels)


def seconds_of(case: Case, quick: bool) -> dict[str, float]:
    peers = {"textbook": textbook} if case.rows <= _MOST_TEXTBOOK_ROWS else {}
    peers["dense"] = dense
    if not quick:  # Both need a compiler, and take seconds for each shape.
        torch.compiler.reset()
        peers |= {"compiled": torch.compile(dense, dynamic=False), "KeOps": keops}
    forms = {name: partial(form, sigmas=case.sigmas) for name, form in peers.items()} | {
        "Kernwerk": ours(case)
    }
    x, y = case.sample()
    # On the largest batch, float64 would not fit in memory.
    wide = (x.double(), y.double()) if case.rows <= _MOST_TEXTBOOK_ROWS else (x, y)
    expected = value_and_gradient(forms["dense"], *wide)
    slow = {}
    for name, form in forms.items():
        with redirect_stdout(StringIO()):  # KeOps reports what it compiles.
            started = time.perf_counter()
            found = value_and_gradient(form, x, y)
        # A call of many seconds is not worth repeating. Only torch.compile compiles anew for each size.
        if (seconds := time.perf_counter() - started) > 4 and case.rows >= 4096 and name != "compiled":
            slow[name] = seconds
        for part, wanted in zip(found, expected, strict=True):
            agree(f"At {case}, {name}", part, wanted, 1e-3 if name == "Kernwerk" else 2e-2)
    work = {name: partial(value_and_gradient, form, x, y) for name, form in forms.items() if name not in slow}
    times = slow | median_seconds(work, budget=0.2 if quick else 3, least=1 if case.rows > 4096 else 3)
    return {name: times[name] for name in forms}


class Cauchy(Kernel):
    """As a plugin would write it, with only `forward`."""

    def forward(self, x: Tensor, z: Tensor) -> Tensor:
        return 1 / (1 + torch.cdist(x, z).square() / x.shape[1])


def _matern(x: Tensor) -> Tensor:
    r = torch.cdist(x, x) * (5 / x.shape[1]) ** 0.5
    return (1 + r + r * r / 3) * (-r).exp()


#: Each kernel for d columns, and its Gram matrix by the plain formula.
KERNELS: dict[str, tuple[Callable[[int], Kernel], Callable[[Tensor], Tensor]]] = {
    "RBF": (lambda d: RBF(d**0.5), lambda x: gram(x, x.shape[1] ** 0.5)),
    "Laplacian": (Laplacian, lambda x: (torch.cdist(x, x, p=1) / -x.shape[1]).exp()),
    "Matérn": (lambda d: Matern(d**0.5), _matern),
    "polynomial": (lambda _: Polynomial(), lambda x: (x @ x.T / x.shape[1] + 1) ** 3),
    "linear": (lambda _: Linear(), lambda x: x @ x.T),
    "delta": (lambda _: Delta(), lambda x: (x == x.T).float()),
    "a plugin's": (lambda _: Cauchy(), partial(lambda forward, x: forward(x, x), Cauchy().forward)),
}


def over_dense(names: tuple[str, str], rows: int, quick: bool) -> float:
    """The dense form's time over Kernwerk's. The gradient is in y, or in x if y holds codes."""
    sample = [each.detach() for each in Case(rows).sample()]
    x, y = ((2 * z[:, :1]).round().long() if n == "delta" else z for z, n in zip(sample, names, strict=True))
    kernels = [KERNELS[name][0](z.shape[1]) for z, name in zip((x, y), names, strict=True)]
    forms: dict[str, Form] = {
        "dense": lambda x, y: of_grams(KERNELS[names[0]][1](x), KERNELS[names[1]][1](y)),
        "Kernwerk": lambda x, y: hsic(x, y, kernels[0], kernels[1]),
    }

    def step(form: Form, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        leaf = (y if y.is_floating_point() else x).requires_grad_()
        return (value := form(x, y)).detach(), torch.autograd.grad(value, leaf)[0]

    expected = step(forms["dense"], *(z.double() if z.is_floating_point() else z for z in (x, y)))
    for part, wanted in zip(step(forms["Kernwerk"], x, y), expected, strict=True):
        agree(f"With {names} at {rows} rows, Kernwerk", part, wanted, 1e-3)
    work = {name: partial(step, form, x, y) for name, form in forms.items()}
    times = median_seconds(work, budget=0 if quick else 1, least=1 if quick else 3)
    return times["dense"] / times["Kernwerk"]


def other_kernels(quick: bool) -> str:
    sizes = [128] if quick else [128, 512, 2048]
    rows = []
    for name in [*KERNELS][1:]:
        places = (name, "RBF"), ("RBF", name), (name, name)
        cells = [
            None
            if pair == ("delta", "delta")
            else ", ".join(f"{over_dense(pair, m, quick):.2g}" for m in sizes)
            for pair in places
        ]
        rows.append([name, *cells])
    return table(["Kernel", "On x", "On y", "On both"], rows)


def floor(case: Case) -> float:
    """Each pair of rows once: two distances, two exponentials, and its part in the gradients of both rows."""
    flops = 2 * case.inputs + 2 * case.outputs + 4 * (case.outputs + 1)
    return case.rows**2 / 2 * (flops / rates().flops + 2 / rates().exponentials)


def one_call(rows: int, on_tiles: bool) -> Callable[[], float]:
    if on_tiles:  # In a process of its own.
        statistic.numba_hsic = tiled_hsic
    small, case = Case(500), Case(rows)
    value_and_gradient(ours(small), *small.sample())
    x, y = case.sample()
    return lambda: value_and_gradient(ours(case), x, y)[0].item()


def first_calls(quick: bool) -> str:
    """In fresh processes, after importing Kernwerk, with Numba's cache empty and then filled."""
    calls = {
        "`hsic` on 128 rows": "hsic(x[:128], y[:128])",
        "then on 4,000, in float32": "hsic(x, y)",
        "then in float64": "hsic(x.double(), y.double())",
        "then `hsic_test`, on one column and on five": "hsic_test(x[:, 0], y[:, 0]), hsic_test(x, y)",
    }
    calls = dict([*calls.items()][: 1 if quick else None])
    program = "import time, torch; from kernwerk_plugins.hsic import hsic, hsic_test"
    program += "; x, y = torch.randn(2, 4000, 5)"
    for call in calls.values():
        program += f"; start = time.perf_counter(); {call}; print(time.perf_counter() - start)"
    with TemporaryDirectory() as cache:
        settings = os.environ if quick else os.environ | {"NUMBA_CACHE_DIR": cache}
        runs = [
            check_output([sys.executable, "-c", program], env=settings, text=True).split() for _ in range(2)
        ]
    rows = [[name, *map(float, seconds)] for name, *seconds in zip(calls, *runs, strict=True)]
    return table(["First call, seconds", "On a new installation", "In each later process"], rows)


def run(page: Page, quick: bool) -> None:
    warnings.simplefilter("ignore", KernwerkWarning)  # The narrow kernels are narrow on purpose.
    times = {case: seconds_of(case, quick) for case in ([Case(32), Case(500)] if quick else CASES)}
    names, rows = list(next(iter(times.values()))), []
    for case, seconds in times.items():
        own, best = seconds["Kernwerk"], min(value for name, value in seconds.items() if name != "Kernwerk")
        label = f"{case.rows:,}, {case.inputs}, {case.outputs}{', narrow' * (case.width < 1)}"
        ratios = (f"{ratio:.3g}×" for ratio in (seconds["dense"] / own, best / own, own / floor(case)))
        rows.append([label, *(1000 * seconds[n] if n in seconds else None for n in names), *ratios])
    columns = ["Rows, inputs, outputs", *names, "Against dense", "Against the best", "Over the floor"]
    usual = {case.rows: seconds for case, seconds in times.items() if case == Case(case.rows)}
    curves = {
        n: tuple(zip(*((m, 1000 * s[n]) for m, s in usual.items() if n in s), strict=True)) for n in names
    }
    plot = Lines("HSIC: value and gradient", "rows", "milliseconds", curves, log_x=True, log_y=True)
    page.put("hsic", f"{table(columns, rows)}\n\n{page.figure('hsic-speed', plot)}")
    page.put("hsic-kernels", other_kernels(quick))
    large = 2000 if quick else 65_536
    fused, tiles = (cost_of(one_call, large, on_tiles) for on_tiles in (False, True))
    page.put(
        "hsic-memory",
        f"At {large:,} rows it takes {fused.seconds:.3g} s, or {fused.seconds / floor(Case(large)):.2g} "
        f"times the floor, and {fused.megabytes:.0f} MB beyond the inputs.\nThe torch tiles, which serve "
        f"other devices, take {tiles.seconds / fused.seconds:.2g} times as long.",
    )
    page.put("first-call", first_calls(quick))
