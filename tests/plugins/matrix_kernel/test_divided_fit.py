import io
import warnings
from unittest.mock import patch

import psutil
import pytest
import torch

from kernwerk import Kernel, KernwerkError, Problem, Ranks, Shape, Split, build
from kernwerk_plugins.kernels import RBF, Linear
from kernwerk_plugins.matrix_kernel import (
    BlockDescent,
    MatrixKernelModel,
    VectorFieldModel,
    VectorFieldSolver,
)
from reference.fields import eddies, observed
from reference.matrix_kernel import additive_problem, take_steps
from reference.ranks import on_ranks

ROWS = 61
FOLDS = [([*range(60, 19, -1), 30], list(range(20)))]
# So many kernels on 200 rows that those on one column are held as factors.
WIDTHS = [1.05**power for power in range(34)]
MANY = {
    "kernels": [RBF()],
    "by": "group",
    "groups": {"a": [0], "b": [1], "c": [0, 1, 2]},
    "bandwidths": WIDTHS,
}
# The model's settings, the solver's, and the data's.
CASES = {
    "chosen penalty": ({"by": "input"}, {"lam": [0.3, 0.03], "cv": 2}, {}),
    "average": ({}, {}, {}),
    "average, factors": (MANY, {"lam": 0.03, "average": True}, {"rows": 200, "weighted": True}),
    "one kernel, own folds": (
        {"kernels": [RBF()]},
        {"lam": [0.1, 0.01], "cv": FOLDS, "ridge_step": "cg"},
        {},
    ),
    "preconditioned": ({"by": "input"}, {"lam": 0.003, "ridge_step": "preconditioned_cg"}, {"rows": 211}),
    "factors and matrices": (MANY, {"lam": 0.03, "route": "exact"}, {"rows": 200}),
    "only factors": (
        {"kernels": [Linear()], "by": "column", "bandwidths": WIDTHS},
        {"lam": [0.1, 0.01], "cv": 2},
        {"rows": 200},
    ),
    "missing targets": ({"by": "input"}, {"lam": 0.1}, {"missing": True}),
    "weights": ({}, {"lam": [0.3, 0.03], "cv": 2}, {"weighted": True}),
    "weights, low rank": ({"rank": 2}, {"lam": 0.1}, {"weighted": True}),
    "two rows": ({"kernels": [RBF()]}, {"lam": 0.1}, {"rows": 2}),
    "low rank": ({"rank": 2}, {"lam": [0.3, 0.03], "cv": 2}, {}),
    "low rank, missing targets": ({"rank": 3}, {"lam": 0.1}, {"missing": True}),
}


class Counting(Kernel):
    def __init__(self, error=0.0):
        super().__init__()
        self.error, self.entries = error, 0

    def forward(self, x, z):
        self.entries += len(x) * len(z)
        return torch.exp(-(x[:, None] - z).square().sum(2) / 4) * (1 + self.error)


class Indefinite(Kernel):
    """Only the first and the last row contradict each other, so each rank's own block is definite."""

    def forward(self, x, z):
        first, last = data().inputs[[0, -1], 0]
        a, b = x[:, :1], z[:, 0]
        return (a == b) + 2.0 * ((a == first) & (b == last) | (a == last) & (b == first)).double()


class BrokenOnOneRank(Linear):
    def forward(self, x, z):
        return x @ z.T * (torch.nan if torch.distributed.get_rank() == 1 else 1)


def data(rows=ROWS, missing=False, weighted=False):
    x, y = map(torch.tensor, additive_problem(rows, 2, columns=3))
    y[:7, 0] = torch.nan if missing else y[:7, 0]
    return Split(x, y, weights=x[:, 0].exp() if weighted else None)


def started(ranks, model, solver, **options):
    model, solver = MatrixKernelModel(Shape((3,), ("a", "b")), **model), BlockDescent(**solver)
    solver.start(Problem(model, build("loss", "mse"), data(**options), 0, ranks))
    return solver


def stepped(solver, steps=6):
    take_steps(solver, steps)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = solver.problem.model
        return solver.finish(), model(data(20).inputs), model.kernel_weights


def fitted(ranks, name):
    model, solver, options = CASES[name]
    return stepped(started(ranks, model, solver, **options))


def resumed(before, after, model):
    solver = started(before, model, {"lam": 0.01})
    stepped(solver, 2)
    stored = io.BytesIO()
    torch.save(solver.state_dict(), stored)
    solver = started(after, model, {"lam": 0.01})
    solver.load_state_dict(torch.load(io.BytesIO(before.collect(stored.getvalue())[0]), weights_only=True))
    return stepped(solver, 4)


def work_done(ranks, **model):
    solver = started(ranks, {"kernels": [Counting()], **model}, {"lam": [0.1, 0.01], "cv": 2}, rows=300)
    solver.step(solver.problem.train)
    portion = solver._shard.stack
    held = portion.dense.untyped_storage().nbytes() if portion else 0
    return solver.problem.model.expansion.terms[0].kernel.entries, held


def refusal(ranks, model, solver, **options):
    try:
        return stepped(started(ranks, model, {"lam": 0.1, **solver}, **options), 1)[0]["low_rank"]
    except KernwerkError as error:
        return str(error)


def fit_field(ranks):
    x, y = map(torch.tensor, observed(eddies, 40))
    model, solver = VectorFieldModel(Shape((2,), ("u", "v")), "helmholtz", bandwidths=2), VectorFieldSolver()
    solver.start(Problem(model, build("loss", "mse"), Split(x, y), 0, ranks))
    solver.step(solver.problem.train)
    return solver.finish(), model(x)


def everything(ranks):
    found = {name: fitted(ranks, name) for name in CASES}
    for route, model in {"exact": {"by": "input"}, "low_rank": {"rank": 3}}.items():
        found[f"from one, {route}"] = resumed(Ranks(), ranks, model)
        found[f"to one, {route}"] = resumed(ranks, Ranks(), model)
        found[f"work, {route}"] = work_done(ranks, rank=model.get("rank"))
        found[f"broken, {route}"] = refusal(ranks, {"kernels": [BrokenOnOneRank()]}, {"route": route})
    found["rounding"] = stepped(started(ranks, {"kernels": [Counting(1e-12 * ranks.index)]}, {"lam": 0.1}))
    found["indefinite"] = refusal(ranks, {"kernels": [Indefinite()]}, {})
    found["fits when divided"] = refusal(ranks, *TIGHT)
    found["field"] = fit_field(ranks)
    free = psutil.virtual_memory()._replace(available=1.5e5 if ranks.index == 1 else 1e10)
    with patch.object(psutil, "virtual_memory", lambda: free):
        found["short"] = [refusal(ranks, {"kernels": [Linear()]}, {"route": r}) for r in ("auto", "exact")]
    return found


TIGHT = {"by": "input"}, {"route": "exact", "memory_gb": 8 * ROWS**2 * 9 / 1e9}


def assert_same_fit(found, expected, name):
    assert found[0] == pytest.approx(expected[0], rel=1e-5, abs=1e-7), name
    torch.testing.assert_close(found[1:], expected[1:], rtol=0, atol=1e-6, msg=lambda text: f"{name}: {text}")


@pytest.mark.usefixtures("forked")
def test_ranks_divide_the_work_and_match_one_process():
    count = 3
    results, alone = on_ranks(everything, count), Ranks()
    expected = {name: fitted(alone, name) for name in CASES}
    expected["field"] = fit_field(alone)
    expected["rounding"] = stepped(started(alone, {"kernels": [Counting()]}, {"lam": 0.1}))
    for route, model in {"exact": {"by": "input"}, "low_rank": {"rank": 3}}.items():
        whole = stepped(started(alone, model, {"lam": 0.01}))
        expected |= {f"from one, {route}": whole, f"to one, {route}": whole}
    assert "needs at least" in refusal(alone, *TIGHT)
    for found in results:
        for name, fit in expected.items():
            assert_same_fit(found[name], fit, name)
        assert found["work, exact"] == (300**2 // count, 8 * 300**2 // count)
        assert all("gave NaN" in found[f"broken, {route}"] for route in ("exact", "low_rank"))
        assert "not positive semi-definite" in found["indefinite"]
        assert found["fits when divided"] == 0
        assert found["short"][0] == 1
        assert f"Each of {count} ranks" in found["short"][1]
    # The first rank also chooses the landmarks. The pass visits each row, and each held-out row twice more.
    assert [found["work, low_rank"][0] for found in results[1:]] == [3 * 900 // count] * (count - 1)
    assert sum(found["work, low_rank"][0] for found in results) == work_done(alone, rank=3)[0]


def test_a_low_rank_state_resumes_when_the_compressed_rows_have_turned():
    solver = started(Ranks(), {"rank": 2}, {"lam": 0.01})
    stepped(solver, 2)
    state = solver.state_dict()
    coefficients = state["descent"]["point"]["coefficients"]
    state["descent"]["point"]["coefficients"] = -coefficients[1:]
    solver.load_state_dict(state)
    torch.testing.assert_close(solver.state_dict()["descent"]["point"]["coefficients"], coefficients)
