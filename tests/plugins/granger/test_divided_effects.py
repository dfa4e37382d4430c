import os
import warnings
from collections import Counter
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special

from kernwerk import KernwerkError, Ranks, build
from kernwerk_plugins.granger import granger
from kernwerk_plugins.kernels import RBF
from kernwerk_plugins.matrix_kernel import BatchedProblem
from reference.ranks import on_ranks
from reference.series import chain


def products():
    x = np.random.default_rng(0).normal(size=(150, 5))
    x[1:, 4] += 1.5 * x[:-1, 0] * x[:-1, 1]
    return x


CASES = {
    "chosen lags": (chain(0, 4), {}),
    "groups and offsets": (
        chain(1, 6, 30) + 3 * np.arange(6)[:, None, None],
        {"lags": 1, "groups": {"A": [0], "B": [1, 2], "C": [3]}},
    ),
    "products": (products(), {"lags": 1}),
    "candidates and windows": (
        chain(0, 4),
        {"lags": 1, "causes": "x[01]", "covariates": "x3", "stability": 2},
    ),
    "two joint nodes": (chain(2, 2)[:, :, 1:3], {"lags": 2, "form": "joint"}),
    "too short, one constant": (chain(3, 1, 25)[0] * [1, 1, 1, 0], {"lags": 1}),
}


def analysed(ranks, series, settings):
    with warnings.catch_warnings(record=True, action="always") as issued:
        return granger(series, **settings, ranks=ranks), [str(warning.message) for warning in issued]


def work_done(ranks):
    """How many effects, or fits of one, go through each costly step."""
    work = Counter()

    def counted(module, name, size):
        inner = getattr(module, name)
        return patch.object(module, name, lambda *a, **k: work.update({name: size(*a)}) or inner(*a, **k))

    with (
        counted(BatchedProblem, "residuals", lambda _, coefficients: coefficients.shape[2]),  # Additive fits.
        counted(special, "fdtrc", lambda df, *_: df.size if df.ndim == 3 else 0),  # Tests of edges.
        counted(torch, "cholesky_solve", lambda *_: 1),  # Joint fits.
        counted(RBF, "fit", lambda *_: 1),  # Features, joint kernels and checks of residuals.
    ):
        analysed(ranks, np.random.default_rng(0).normal(size=(60, 6)), {"lags": 1, "form": "joint"})
    return work


def everything(ranks):
    found = {name: analysed(ranks, *case) for name, case in CASES.items()}
    found["work"] = work_done(ranks)
    # Far coarser than any machine's rounding, and different on each rank.
    with patch.object(torch.Tensor, "mean", skewed(torch.Tensor.mean, 0.05 * ranks.index)):
        found["rounding"] = analysed(ranks, *CASES["products"])[0].edges
    with (
        patch.dict(os.environ, {"SLURM_MEM_PER_NODE": "1"} if ranks.index == 1 else {}),
        pytest.raises(KernwerkError, match=f"on each of {ranks.count} ranks"),
    ):
        granger(chain(0), ranks=ranks)
    with pytest.raises(KernwerkError, match="nowhere"):
        granger(pd.DataFrame(products()).add_prefix("x"), time="nowhere", ranks=ranks)
    return found


def skewed(function, size):
    random = np.random.default_rng(0)
    return lambda *args, **kwargs: function(*args, **kwargs) * (1 + size * random.uniform())


@pytest.mark.slow
def test_ranks_divide_the_effects_and_match_one_process():
    count = 3  # So the shares are uneven, and with two nodes one rank has none.
    results = on_ranks(everything, count)
    for name, case in CASES.items():
        expected, issued = analysed(None, *case)
        for found, warned in (result[name] for result in results):
            assert (found.notes, found.warnings, warned) == (expected.notes, expected.warnings, issued)
            for key, value in expected.choices.items():
                assert found.choices[key] == pytest.approx(value), (name, key)
            for table in ("edges", "linear_edges", "same_step", "shapes"):
                pair = [getattr(r, table) for r in (found, expected)]
                pair = (each.set_index([*each][:2]).sort_index(kind="stable") for each in pair)
                pd.testing.assert_frame_equal(*pair, rtol=1e-6, atol=1e-9, obj=name)
            pd.testing.assert_frame_equal(found.nodes, expected.nodes, rtol=1e-6, obj=name)
            for node, kernel in expected.output_kernels.items():
                pd.testing.assert_frame_equal(found.output_kernels[node], kernel, rtol=1e-6)
    assert results[0]["products"][0].nodes["form"][4] == "joint"
    alone = work_done(Ranks())
    assert [amount > 0 for amount in alone.values()] == [True] * 4
    for result in results:
        assert {step: count * amount for step, amount in result["work"].items()} == alone
        pd.testing.assert_frame_equal(result["rounding"], results[0]["rounding"], check_exact=True)


def test_a_trainer_setting_that_cannot_be_honoured_is_refused():
    with pytest.raises(KernwerkError, match="Did you mean 'devices'"):
        build("task", {"_name_": "granger", "data": {"path": "f.csv"}, "trainer": {"device": 2}})
